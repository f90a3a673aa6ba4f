"""The step on CUDA, through Triton and NCCL, and the faults that only that device has."""

import contextlib
import functools
import io
import os
import pickle
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fmpt
from fmpt import _compat
from fmpt.ops import kernels
from fmpt.runtime.tf32 import without_tf32
from fmpt.sharding.comm.connections import TIMEOUT, Connections
from fmpt.tools import worker
from tests import cuda, models
from tests.experts import mixtures
from tests.laws.test_experiments import contrastive
from tests.laws.test_matrix import AMPS, SETTINGS, language
from tests.laws.test_unusual_models import Experts, Reentrant, Stack, TorchLayers
from tests.oracle import law_on, obeys_law, plain, same_bits
from tests.ranks import on, own_ranks, rank
from tests.sweep import trial

pytestmark = pytest.mark.gpu


def test_the_cards_line_lowers_the_loss_on_real_text_as_plain_pytorch_does():
    def run():
        text = torch.tensor(list(topics["specialnames"].encode()[:1600])).view(10, 10, 16)
        batches = [{"input_ids": ids, "labels": ids} for ids in text]
        torch.manual_seed(0)
        model = models.gpt2(vocab_size=256)
        step = fmpt.build_step(models.own_loss, amp="fp16", zero=2, accum=5)
        state, applied, losses = step.init(model), [], []
        for batch in batches:
            state, metrics = step(state, step.shard(batch))
            if not metrics.skipped:
                applied.append(batch)
                losses.append(float(metrics.loss))
        proven = kernels(state.step.device)
        assert set(proven.chosen.values()) == {proven.fused} and proven.fused.__name__ == "fmpt.ops.gpu"
        if cuda.SIMULATED:
            variant = next(variant for name, variant in reversed(cuda.driver.launches) if name == "update_kernel")
            assert state.step.device.index == rank() and cuda.driver.compiled(variant, 90).asm["cubin"]
        _, history = plain(model, models.own_loss, applied, torch.optim.AdamW)
        assert losses == pytest.approx([loss for loss, _ in history], rel=1e-3)
        assert len(losses) > 6 and losses[-1] < losses[0] - 0.3

    on(2, run)


@pytest.mark.parametrize(
    ("ranks", "make", "keywords"),
    [
        (2, mixtures.balanced, {"ep": 2, "zero": 1, "remat": True}),
        (2, mixtures.to_all_experts, {"ep": 2, "amp": "bf16"}),
        pytest.param(4, mixtures.gpt_oss, {"ep": 2, "zero": 3, "accum": 2}, marks=pytest.mark.long),
        pytest.param(4, mixtures.lora(), {"ep": 2, "tp": 2}, marks=pytest.mark.long),
    ],
)
def test_the_law_with_spread_experts(ranks, make, keywords):
    law_on(ranks, make, models.own_loss, models.text(1, 8, 10), **keywords)


@pytest.mark.parametrize(("amp", "zero", "accum", "saving"), SETTINGS)
@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.sweep(every=8)
def test_the_law(ranks, amp, zero, accum, saving):
    def run():
        savers = {"remat": saving, "offload": saving, "donate": saving != (accum > 1)}
        _, state = language(steps=2, amp=amp, zero=zero, accum=accum, **savers)
        assert state.step.is_cuda and state.master["transformer.wte.weight"].is_cpu == saving

    on(ranks, run)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(2, {"tp": 2, "amp": "fp16"}), (4, {"tp": 2, "zero": 3, "amp": "bf16"}), (4, {"tp": 4, "tp_mode": "2d"})],
    ids=str,
)
def test_tensor_parallel(ranks, settings):
    on(ranks, lambda: language(models.llama, steps=2, remat=True, **settings) and None)


@pytest.mark.parametrize(
    "settings", [{"zero": 3, "amp": "bf16", "remat": True}, {"zero": 1, "amp": "fp16", "accum": 2}], ids=str
)
@pytest.mark.parametrize("make", [Experts, Reentrant, TorchLayers])
@pytest.mark.sweep(every=2)
def test_unusual_models(make, settings):
    def run():
        obeys_law(make, models.mse, models.points(2), lr=0.02, **settings)

    on(2, run)


@pytest.mark.parametrize(("ranks", "settings"), [(1, {"amp": "bf16"}), (2, {"zero": 3, "amp": "fp16"})], ids=str)
@pytest.mark.sweep(every=2)
def test_compile(ranks, settings):
    def run():
        before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        obeys_law(Stack, models.mse, models.points(2), lr=0.02, compile=True, **settings)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before

    on(ranks, run)


def test_a_step_never_waits_for_the_device_and_resumes_exactly(tmp_path):
    optimizer = fmpt.optim.adamw(fmpt.schedules.cosine(0.1, 9))
    step = fmpt.build_step(
        lambda model, batch, scale: models.mse(model, batch) * scale, amp="fp16", clip=1.0, accum=2, optimizer=optimizer
    )
    batch, scale = models.points()[0], torch.tensor([0.5])
    state, _ = step(step.init(models.mlp(nn.Dropout())), batch, scale)
    torch.cuda.set_sync_debug_mode("error")
    try:
        after, _ = step(state, batch, scale)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert same_bits(step(fmpt.load(fmpt.save(state, tmp_path), like=state), batch, scale)[0], after)


def waits_a_step(train):
    """How often the host waits for all of the device's work, in each further step of `train(steps)`."""
    counts = []
    for steps in (2, 2, 5):
        before = cuda.simulated.counters.waits
        train(steps)
        counts.append(cuda.simulated.counters.waits - before)
    return (counts[2] - counts[1]) / 3


@pytest.mark.gpu(simulated=True)
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(1, {}), (2, {"zero": 2, "donate": True}), pytest.param(2, {"tp": 2}, marks=pytest.mark.long)],
    ids=str,
)
@pytest.mark.sweep(every=2)
def test_fit_never_waits_and_counting_on_the_device_waits_once(ranks, settings):
    def loss_fn(model, batch):
        return models.mse(model, batch), {"mean": batch["x"].mean()}

    def run():
        count = functools.partial(fmpt.count_tokens, shift=False)
        step = fmpt.build_step(loss_fn, accum=4, amp="fp16", weight=count, **settings)
        on_host = {**models.points()[0], "labels": torch.ones(10, 5, dtype=torch.int64)}
        on_device = {key: values.cuda() for key, values in on_host.items()}

        def train(batch, steps):
            _, history = fmpt.fit(step, step.init(models.mlp()), [batch] * steps, progress=False)
            assert history["weight"] == [50 * step.data_ranks] * steps

        assert waits_a_step(functools.partial(train, on_host)) == 0
        assert waits_a_step(functools.partial(train, on_device)) == 1 + ("tp" in settings)  # which compares the rows
        assert type(fmpt.count_tokens(on_device)) is int

    on(ranks, run)


SQUARE = torch.eye(4) * 3
NO_16_BIT_KERNELS = {
    "fft": lambda w, x: torch.fft.irfft(torch.fft.rfft(x) * torch.view_as_complex(w[:3, :2].contiguous())),
    "fft of a weight": lambda w, x: x * torch.fft.fft2(w).real.sum(0),
    "solve": lambda w, x: torch.linalg.solve(w + SQUARE.to(w), x.T).T,
    "inverse": lambda w, x: x @ torch.linalg.inv(A=w + SQUARE.to(w)),
    "cholesky": lambda w, x: x @ torch.linalg.cholesky(w + w.T + SQUARE.to(w)),
    "singular values": lambda w, x: x * torch.linalg.svdvals(w),
    "polar": lambda w, x: torch.polar(w[0], x).real,
    "quantile": lambda w, x: x * w.quantile(0.3, 0),
    "index_copy": lambda w, x: x.index_copy(1, torch.tensor([1], device=x.device), w[0, :1].expand(len(x), 1)),
}


@pytest.mark.parametrize("name", NO_16_BIT_KERNELS)
def test_operators_that_only_cpu_autocast_runs_in_fp32(name):
    class Layer(nn.Linear):
        def forward(self, x):
            return NO_16_BIT_KERNELS[name](self.weight, x[:, :4])[:, :3]

    obeys_law(lambda: Layer(4, 4, bias=False), models.mse, models.points(2), amp="bf16")


def test_check_takes_tensors_anywhere_among_its_arguments_and_is_not_misled_by_tf32():
    def loss_fn(model, images, scale, more):
        return (model(images).mean((2, 3)) * scale + more["shift"]).square().mean()

    step, model = fmpt.build_step(loss_fn, accum=2), nn.Conv2d(32, 32, 3)
    assert fmpt.check(step, model, torch.randn(4, 32, 16, 16), torch.rand(32), {"shift": torch.rand(32)}).ok
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_unpad_keeps_padding_that_has_only_a_small_effect():
    """Nyströmformer's convolution over the positions reads it."""
    assert "keeps its padding" in trial.fused_and_unpadded(*trial.trainable("MaskedLM/nystromformer"))
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


class Gathers(nn.Linear):
    def forward(self, x):
        rows = super().forward(x)
        return rows * fmpt.gather(rows).sum(0).tanh()


@pytest.mark.parametrize("own_checkpoint", [False, True])
def test_gather_inside_a_recomputed_block(own_checkpoint):
    def loss_fn(model, batch):
        return checkpoint(models.mse, model, batch, use_reentrant=False) if own_checkpoint else models.mse(model, batch)

    def run():
        obeys_law(
            lambda: Stack(lambda: Gathers(16, 16), 2), loss_fn, models.points(2), lr=0.01, remat=not own_checkpoint
        )
        obeys_law(Stack, contrastive, models.points(2, rows=11), lr=0.01, zero=3)

    on(2, run)


def test_a_recurrent_layer_that_flattens_its_parameters():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(6, 3)

        def forward(self, x):
            self.lstm.flatten_parameters()
            return self.lstm(x[None])[0][0]

    def as_cudnn_does(layer):
        for weight in (weight for weight in layer._flat_weights if weight.is_cuda):
            weight.data = weight.data.clone()

    with (
        mock.patch.object(nn.LSTM, "flatten_parameters", as_cudnn_does) if cuda.SIMULATED else contextlib.nullcontext(),
        without_tf32,  # which cuDNN uses by default, and the plain result on the CPU does not
    ):
        for amp in AMPS:
            obeys_law(Tagger, models.mse, models.points(2), amp=amp)


CRITERION = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2.0, 3.0]))


class Criterion(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.BCEWithLogitsLoss(pos_weight=CRITERION.pos_weight.clone())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, model, batch):
        self.calls += 1
        return self.inner(model(batch["x"]), batch["y"].sigmoid())


def by_argument(model, batch, criterion):
    return criterion(model(batch["x"]), batch["y"].sigmoid())


def test_a_criterion_whose_buffers_are_on_the_host():
    module = Criterion()
    losses = [module, module.forward, lambda *args: module(*args), functools.partial(by_argument, criterion=CRITERION)]
    for loss_fn in [*losses, lambda *args: by_argument(*args, CRITERION)]:
        step, _ = obeys_law(models.mlp, loss_fn, models.points(2))
    assert fmpt.check(step, models.mlp(), models.points()[0]).ok
    step = fmpt.build_step(by_argument)
    assert not step(step.init(models.mlp()), models.points()[0], CRITERION)[1].skipped
    assert module.calls == 3 * 2 * 2 and {buffer.device.type for buffer in module.buffers()} == {"cpu"}


def test_a_tensor_left_on_the_host_gets_a_remedy():
    scale = torch.ones(3)
    step = fmpt.build_step(lambda model, batch: (model(batch["x"]) * scale).mean())
    with pytest.raises(RuntimeError, match=r"(?s)same device.*step\(state, batch, tensor"):
        step(step.init(models.mlp()), models.points()[0])


def test_launch_puts_arguments_on_each_ranks_own_gpu():
    weight, file = nn.Parameter(torch.arange(6.0).cuda()), io.BytesIO()
    worker.Pickler(file).dump([weight, weight, weight.detach()[2:], weight.device])
    elsewhere = torch.device("cpu")  # any device but the sender's shows that the receiver chooses
    with mock.patch.object(worker, "compute_device", lambda: elsewhere):
        first, second, view, _ = pickle.loads(file.getvalue())
    assert first is second and type(first) is nn.Parameter and first.requires_grad
    assert first.device == view.device == elsewhere and view.tolist() == [2, 3, 4, 5]

    def train(x, device):
        assert x.device == device == torch.device("cuda", torch.cuda.current_device())
        step = fmpt.build_step(lambda model, x: model(x).mean(), zero=3)
        return step(step.init(nn.Linear(6, 6)), x[None])

    state, metrics = fmpt.launch(train, 2, (weight.detach(), weight.device))
    assert metrics.weight == 2 and state.step.is_cpu and state.step == 1


def test_offload_pins_only_what_travels_and_updates_on_the_ranks_share_of_the_cores():
    step = fmpt.build_step(models.mse, amp="bf16", offload=True)
    state, host = step.init(models.mlp()), kernels(torch.device("cpu"))
    with (
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="8"),
        mock.patch.object(os, "sched_getaffinity", lambda process: range(24)),
        mock.patch.object(torch, "get_num_threads", lambda: 1),
        mock.patch.object(host._C, "update", wraps=host._C.update) as update,
        mock.patch.object(host, "update", wraps=host.update) as shards,
    ):
        new, _ = step(state, models.points()[0])
    assert {call.args[1] for call in update.call_args_list} == {3}
    assert all(call.args[0].grad.is_pinned() and call.args[0].params.is_pinned() for call in shards.call_args_list)
    for each in (state, new):
        assert not any(part.is_pinned() for part in [*each.master.values(), *each.opt_state["exp_avg"].values()])


def test_the_collectives_and_the_timeout_of_real_nccl():
    """NCCL takes one rank a GPU, so on one GPU this is the only test that calls it."""

    def run():
        connections = Connections(_compat.default_group_timeout(torch.device("cuda")))
        connections.gloo([[0]])
        group, values = connections.nccl([[0]]), torch.arange(64.0, device="cuda")
        inbox = torch.empty_like(values)
        _compat.reduce_scatter(values, values, group).wait()
        _compat.all_gather(values, values, group).wait()
        torch.distributed.all_to_all_single(inbox, values, group=group, async_op=True).wait()
        assert inbox.tolist() == list(range(64)) and connections.timeout == TIMEOUT
        connections.hang_up()

    with own_ranks(1) as ranks:
        ranks.run(run)

"""What no simulated device shows: races between streams, the libraries' own kernels, and the real allocator."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fmpt
from tests import models
from tests.oracle import distance, obeys_law, plain, same_bits, trained

pytestmark = pytest.mark.gpu(simulated=False)


class Lag(torch.autograd.Function):
    """Keeps the stream busy for some milliseconds in each pass, so that the host runs far ahead of it."""

    @staticmethod
    def forward(ctx, x):
        torch.cuda._sleep(20_000_000)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        torch.cuda._sleep(20_000_000)
        return grad


def lagging(model, batch):
    return nn.functional.mse_loss(Lag.apply(model(Lag.apply(batch["x"]))), batch["y"])


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        *({}, {"offload": True}, {"offload": True, "compact": True, "accum": 2}),
        *({"zero": 3, "remat": True, "accum": 2}, {"remat": fmpt.remat(offload=True), "accum": 2}),
    ],
    ids=str,
)
def test_a_host_that_runs_ahead_gets_the_bits_of_one_that_waits(settings, own_stream, tmp_path):
    model, batches = models.mlp(width=512), models.points(5)
    step = fmpt.build_step(lagging, amp="bf16", clip=1.0, donate=True, **settings)
    waited = [step.init(model, seed=0)]
    for batch in batches:
        waited.append(step(copy.deepcopy(waited[-1]), batch)[0])
        torch.cuda.synchronize()

    reused = {key: torch.empty_like(leaf, pin_memory=True) for key, leaf in batches[0].items()}
    with torch.cuda.stream(torch.cuda.Stream()) if own_stream else contextlib.nullcontext():
        state = step.init(model, seed=0)
        for number, batch in enumerate(batches):
            if number == 3:
                saving = fmpt.save(state, tmp_path, background=True)
            state, _ = step(state, {key: reused[key].copy_(leaf) for key, leaf in batch.items()})
        assert same_bits(state, waited[-1])
        assert same_bits(fmpt.load(saving.wait(), like=state), waited[3])


def under_autocast(model, batch):
    with torch.autocast("cuda", torch.bfloat16):
        return model(**{key: leaf.cuda() for key, leaf in batch.items()}).loss


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"zero": 3, "remat": True, "accum": 2, "fuse": True},
        {"unpad": True, "compile": True},
        {"remat": fmpt.remat(offload=True, keep_attention=True)},
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
def test_each_fused_attention_is_as_accurate_as_under_plain_autocast(backend, settings):
    def sgd(weights):
        return torch.optim.SGD(weights, 0.1)

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_key_value_heads": 4}
    model, ids = models.llama(**sizes, use_cache=False), torch.randint(3, models.VOCABULARY, (4, 128))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    want = trained(plain(copy.deepcopy(model), models.own_loss, [batch] * 2, sgd)[0])
    with sdpa_kernel(getattr(SDPBackend, backend)):
        theirs = trained(plain(copy.deepcopy(model).cuda(), under_autocast, [batch] * 2, sgd)[0].cpu())
        step = fmpt.build_step(models.own_loss, optimizer=fmpt.optim.sgd(0.1), amp="bf16", **settings)
        state = step.init(model)
        for _ in range(2):
            state, _ = step(state, batch)
    assert distance(fmpt.state_dict(state), want, trained(model)) < 1.5 * distance(theirs, want, trained(model))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("settings", [{}, {"accum": 2}, {"zero": 3, "remat": True, "amp": "fp16"}], ids=str)
def test_cudnns_convolutions_and_batch_norm(settings, memory_format):
    def make():
        blocks = [nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh()) for _ in range(2)]
        return nn.Sequential(*blocks).to(memory_format=memory_format)

    def loss_fn(model, images):
        return (model(images) - images[..., 2:-2, 2:-2]).square().mean()

    batches = [torch.randn(6, 8, 12, 12, generator=torch.Generator().manual_seed(seed)) for seed in range(2)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        _, state = obeys_law(make, loss_fn, batches, **settings)
    torch.manual_seed(0)
    want, _ = plain(make(), loss_fn, batches, lambda weights: torch.optim.SGD(weights, 0.1, 0.9, weight_decay=0.01))
    got = fmpt.state_dict(state)
    for name, statistic in want.named_buffers():
        torch.testing.assert_close(got[name], statistic, rtol=0, atol=1e-3 if "amp" in settings else 1e-5)


@pytest.mark.parametrize("donate", [False, True])
def test_a_step_that_runs_out_of_memory_loses_nothing(donate):
    def loss_fn(model, batch, spare):
        return models.mse(model, batch) + torch.zeros(spare, device="cuda").sum()

    model, batch = models.mlp(), models.points()[0]
    step = fmpt.build_step(loss_fn, amp="bf16", accum=2, donate=donate)
    state = step.init(model, seed=0)
    with pytest.raises(torch.OutOfMemoryError):
        step(state, batch, 2**40)
    assert same_bits(step(state, batch, 1)[0], step(step.init(model, seed=0), batch, 1)[0])

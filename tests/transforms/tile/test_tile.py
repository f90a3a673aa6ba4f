"""`tile` gives plain PyTorch's result, and no position-wise module has activations for the whole row."""

import functools
from collections import Counter

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fmpt
from tests import cuda, models
from tests.oracle import distance, obeys_law, same_bits
from tests.ranks import on

long = functools.partial(pytest.param, marks=pytest.mark.long)
INNER = 48  # the width of the tiny Llama's MLP


class Products(TorchDispatchMode):
    """Notes the rows of each product that goes into an MLP, which only a forward of it makes."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.silu.default and args[0].shape[-1] == INNER:
            self.rows.append(args[0].numel() // INNER)
        return op(*args, **(kwargs or {}))


def with_lora():
    model = peft.get_peft_model(models.llama(), peft.LoraConfig(r=2, target_modules="all-linear"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.02)
    return model


def checkpointing(reentrant):
    model = models.llama(use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def experts():
    """transformers' choice of kernels asks more of a device than the simulated one knows."""
    choice = {"experts_implementation": "eager"} if cuda.SIMULATED else {}
    return models.llama("Mixtral", num_local_experts=4, **choice)


def hybrid():
    """unpad cannot pack a block with a convolution, and packs its parts."""
    model = models.llama(
        "Lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False, use_cache=False
    )
    model.gradient_checkpointing_enable()
    return model


MODELS = {
    "a convolution for attention": (hybrid, "feed_forward"),
    "llama": (models.llama, "input_layernorm, post_attention_layernorm, mlp"),
    "gpt2": (models.gpt2, "mlp"),
    "gemma2": (functools.partial(models.llama, "Gemma2"), "pre_feedforward_layernorm, mlp, post_feedforward"),
    "qwen3": (functools.partial(models.llama, "Qwen3"), "self_attn.q_norm"),
    "mixtral": (experts, "post_attention_layernorm, mlp"),
    "lora": (with_lora, "input_layernorm, post_attention_layernorm, mlp"),
    "its own checkpoints": (functools.partial(checkpointing, False), "mlp"),
    "reentrant checkpoints": (functools.partial(checkpointing, True), "mlp"),
}


def law(name, **settings):
    make, parts = MODELS[name]
    step, _ = obeys_law(make, models.own_loss, models.text(2, 5), tile=settings.pop("tile", 10), **settings)
    assert parts in str(step), str(step)


@pytest.mark.any_device
@pytest.mark.parametrize("settings", [{}, {"remat": True}, {"amp": "bf16", "remat": True}, {"amp": "fp16"}], ids=str)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sweep(every=8)
def test_the_law_on_models(name, settings):
    law(name, **settings)


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("ranks", "name", "settings"),
    [
        (1, "llama", {"unpad": True, "remat": fmpt.remat(offload=True, keep_attention=True), "fuse": True}),
        (2, "llama", {"zero": 3, "amp": "bf16", "accum": 2, "remat": True, "tile": 4}),
        (2, "qwen3", {"tp": 2, "amp": "fp16", "remat": True}),
        (2, "gpt2", {"pp": 2, "accum": 2, "remat": True}),
        (1, "a convolution for attention", {"unpad": True}),
        long(1, "its own checkpoints", {"unpad": True}),
        (2, "llama", {"cp": 2, "remat": fmpt.remat(keep_attention=True), "amp": "bf16"}),
        long(2, "a convolution for attention", {"cp": 2}),
        long(2, "mixtral", {"zero": 3}),
        long(2, "llama", {"zero": 2, "amp": "fp16"}),
        long(2, "lora", {"zero": 1, "unpad": True}),
        long(2, "gpt2", {"tp": 2, "unpad": True}),
        long(4, "gpt2", {"tp": 4, "tp_mode": "2d", "amp": "bf16"}),
        long(1, "llama", {"compile": True}),
        long(1, "its own checkpoints", {"compile": True, "amp": "bf16"}),
        long(2, "llama", {"compile": True, "zero": 3, "amp": "bf16", "remat": True}),
        long(2, "qwen3", {"compile": True, "tp": 2, "unpad": True}),
    ],
    ids=str,
)
@pytest.mark.sweep(every=2)
def test_the_law_with_other_transforms(ranks, name, settings):
    on(ranks, functools.partial(law, name, **settings))


@pytest.mark.parametrize(
    ("family", "remat", "runs"), [("Llama", False, 2), ("Llama", True, 2), ("Gemma2", False, 2), ("Gemma2", True, 3)]
)
def test_the_mlp_runs_in_tiles_and_a_third_time_only_for_a_norm_behind_it(family, remat, runs):
    model = models.llama(family, hidden_act="silu", hidden_activation="silu", use_cache=False)
    batch = {key: leaf[:, :11] for key, leaf in models.text(1, 2)[0].items()}
    step = fmpt.build_step(models.own_loss, tile=8, remat=remat)
    state, _ = step(step.init(model), batch)
    with Products() as products:
        step(state, batch)
    layers = 2
    assert Counter(products.rows) == {8: 2 * layers * runs, 6: layers * runs}
    step.evaluate(state, batch)  # which has trials of its own
    with Products() as products:
        step.evaluate(state, batch)
    assert products.rows == [8, 8, 6] * layers


def test_a_short_batch_runs_as_it_is():
    model, batch = models.llama(), models.text(1, 2)[0]
    steps = [fmpt.build_step(models.own_loss, tile=tile) for tile in (None, 24)]
    assert same_bits(*(step(step.init(model, seed=0), batch)[0] for step in steps))
    assert "no position-wise module with more than 24" in str(steps[1])


@pytest.mark.any_device
def test_tiles_and_offloading_can_be_added_to_a_running_state():
    model, batches, sgd = models.llama(), models.text(3, 3), fmpt.optim.sgd(0.1)
    plain = fmpt.build_step(models.own_loss, optimizer=sgd)
    saving = fmpt.build_step(models.own_loss, optimizer=sgd, tile=9, remat=fmpt.remat(offload=True))
    start = got = want = plain.init(model)
    for step, batch in zip([plain, saving, plain], batches, strict=True):
        got, want = step(got, batch)[0], plain(want, batch)[0]
    assert distance(*map(fmpt.state_dict, [got, want, start])) < 1e-4 and "mlp" in str(saving)


def test_a_quantized_model():
    model, batch = with_lora(), models.text(1, 3)[0]
    steps = [
        fmpt.build_step(models.own_loss, optimizer=fmpt.optim.sgd(0.1), quantize="nf4", tile=tile) for tile in (None, 9)
    ]
    start = steps[0].init(model)
    want, got = (fmpt.state_dict(step(start, batch)[0]) for step in steps)
    assert distance(got, want, fmpt.state_dict(start)) < 1e-4 and "mlp" in str(steps[1])


class Mlp(nn.Module):
    def __init__(self, between=torch.tanh):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(6, 10), nn.Linear(10, 6), between

    def forward(self, x):
        return self.down(self.between(self.up(x.view(-1, 6)).view(*x.shape[:-1], 10)))


class Mixing(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.part = part

    def forward(self, x):
        return x + self.part(x.cumsum(1) / 4)


def stack(make):
    return nn.Sequential(Mixing(make()), Mixing(make()))


def sequences(count=2, rows=3, length=13):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(rows, length, 6, generator=generator) for _ in range(count)]


def squares(model, x):
    return model(x).float().square().mean() / 4


def penalised(model, x):
    x = x.clone().requires_grad_()
    loss = squares(model, x)
    slopes = torch.autograd.grad(loss, [x, model[0].part.up.weight], create_graph=True)
    return loss + sum(slope.float().square().sum() for slope in slopes)


def with_a_gradient_hook(model, x):
    if not model[0].part.up.weight._backward_hooks:
        model[0].part.up.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return squares(model, x)


def with_a_hook_on_the_part(model, x):
    with model[0].part.register_forward_hook(lambda module, args, output: output - output.mean(1, keepdim=True)):
        return squares(model, x)


def with_a_computed_attribute(model, x):
    gain = model[1].part.down.bias.float().sum().cos()
    model[0].part.between = lambda values: values.tanh() * gain
    loss = squares(model, x)
    model[0].part.between = torch.tanh
    return loss


@pytest.mark.parametrize("settings", [{}, {"amp": "bf16", "remat": True}, long({"amp": "bf16"})], ids=str)
@pytest.mark.parametrize(
    "loss_fn", [penalised, with_a_gradient_hook, with_a_hook_on_the_part, with_a_computed_attribute]
)
def test_what_a_loss_may_do(loss_fn, settings):
    step, _ = obeys_law(functools.partial(stack, Mlp), loss_fn, sequences(), tile=9, lr=0.02, **settings)
    assert "tile runs part on" in str(step)


def test_a_hook_inside_a_part_sees_the_whole_rows_once():
    seen = []

    def loss_fn(model, x):
        hooks = [block.part.up.register_forward_hook(lambda *args: seen.append(args[-1].shape)) for block in model]
        loss = squares(model, x)
        for hook in hooks:
            hook.remove()
        return loss

    obeys_law(functools.partial(stack, Mlp), loss_fn, sequences(1), tile=9)
    assert seen == [(39, 10)] * 4  # in the step, and in plain PyTorch


class Counting(Mlp):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


NOT_POSITION_WISE = {
    "a mean over positions": lambda: Mlp(lambda x: x - x.mean(1, keepdim=True)),
    "a convolution": lambda: Mlp(lambda x: x + F.pad(x, (0, 0, 1, -1))),
    "attention": lambda: Mlp(lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0]),
    "a counter": Counting,
}


@pytest.mark.parametrize("name", NOT_POSITION_WISE)
def test_a_module_that_is_not_position_wise_runs_whole(name):
    step, _ = obeys_law(functools.partial(stack, NOT_POSITION_WISE[name]), squares, sequences(), tile=9, lr=0.02)
    assert "tile has met no" in str(step)


def test_a_module_that_drops_out_its_input_in_place_runs_whole():
    step = fmpt.build_step(squares, tile=9)
    step(step.init(stack(lambda: nn.Sequential(nn.Dropout(0.5, inplace=True), Mlp()))), sequences(1)[0])
    assert "tile runs part.* on" in str(step)


@pytest.mark.any_device
@pytest.mark.parametrize("remat", [False, True])
def test_backward_replays_each_tiles_dropout(remat):
    """The loss is linear in the last gain, so that gain times its gradient is the loss, for the same masks."""

    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(6))

        def forward(self, x):
            return F.dropout(F.dropout(x, 0.5) * self.gain, 0.2)

    def loss_fn(model, x):
        y = model(x)
        return (y * x).sum(), {"kept": (y != 0).float().mean(), "y": (y[:, :50] == y[:, 50:100]).float().mean()}

    step = fmpt.build_step(loss_fn, optimizer=fmpt.optim.sgd(1.0), tile=100, remat=remat)
    state, metrics = step(step.init(nn.Sequential(Dropping(), Dropping())), torch.ones(2, 400, 6))
    for gain in fmpt.state_dict(state).values():
        assert float((1 - gain).sum()) == pytest.approx(float(metrics.loss), rel=1e-5)
    assert float(metrics.aux["kept"]) == pytest.approx(0.16, abs=0.03) and metrics.aux["y"] < 0.9
    assert "whole blocks" in str(step)


@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), long(2, {"tp": 2}), long(1, {"compile": True})], ids=str)
def test_a_16_bit_weights_gradient_is_summed_in_fp32(ranks, settings):
    """In bf16, a sum of equal terms stops growing at 256 of them."""

    def run():
        torch.manual_seed(0)
        model = nn.Sequential(Mlp(), Mlp())
        x = torch.randn(6).expand(1, 2 * 330, 6).contiguous()
        step, _ = obeys_law(
            lambda: model, lambda model, x: model(x).float().mean(), [x], tile=2, amp="bf16", **settings
        )
        assert "whole blocks" in str(step)

    on(ranks, run)


@pytest.mark.gpu(simulated=True)
@pytest.mark.parametrize("remat", [False, True])
def test_the_peak_hardly_depends_on_the_width_of_the_mlp(remat):
    x = sequences(1, 1, 4096)[0].cuda()

    def peak(width, tile):
        model = stack(lambda: nn.Sequential(nn.Linear(6, width), nn.GELU(), nn.Linear(width, 6)))
        step = fmpt.build_step(squares, tile=tile, remat=remat)
        state, _ = step(step.init(model), x)
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        step(state, x)
        return cuda.simulated.counters.peak_bytes - start

    whole_row = 4096 * 256 * 4
    assert peak(256, 128) - peak(8, 128) < whole_row / 4
    assert peak(256, None) - peak(8, None) > 2 * whole_row


def test_plan_sees_the_tiles():
    from fmpt.state import layout_of, template_of
    from fmpt.step.step import recipe_of
    from fmpt.tools.activations import trace

    def peak(**settings):
        step = fmpt.build_step(lambda model, ids: model(ids).logits.sum(), remat=True, **settings)
        state = step.init(models.llama(intermediate_size=512, num_hidden_layers=1, use_cache=False))
        found = trace(recipe_of(step), template_of(state), layout_of(state), torch.ones(1, 256).long())
        return found.as_pass().peak

    assert peak(tile=64) < peak() - 2 * 256 * 512 * 4


@pytest.mark.long
def test_one_compiled_graph_serves_tiles_of_all_sizes():
    def make():
        return nn.Sequential(Mlp(), Mlp())

    torch._dynamo.reset()
    counted = torch._dynamo.utils.counters["stats"]
    step, state = obeys_law(make, squares, sequences(), tile=12, compile=True, remat=True, lr=0.02)
    before = counted["unique_graphs"]
    step(state, sequences(1, length=22)[0])
    assert counted["unique_graphs"] == before > 0


@pytest.mark.long
@pytest.mark.parametrize("remat", [False, fmpt.remat(keep_attention=True)], ids=str)
def test_under_the_losss_own_compiler(remat):
    def loss_fn(model, batch):
        return torch.compile(model, backend="aot_eager")(**batch).loss

    torch._dynamo.reset()
    step, _ = obeys_law(models.llama, loss_fn, models.text(1, 3), whole_loss=models.own_loss, tile=9, remat=remat)
    assert "mlp" in str(step)


def test_a_model_without_blocks_is_warned_of():
    with pytest.warns(UserWarning, match="tile found no repeated blocks"):
        fmpt.build_step(models.mse, tile=8).init(nn.Linear(2, 2))


class AddsInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.ReLU(), nn.Linear(4, 4))

    def forward(self, x):
        x = x.cumsum(1)
        x += self.mlp(x)
        return x


def test_a_block_may_write_to_what_it_has_given_a_tiled_module():
    batches = list(torch.randn(2, 2, 9, 4, generator=torch.Generator().manual_seed(0)) / 4)
    step, _ = obeys_law(
        lambda: nn.Sequential(AddsInPlace(), AddsInPlace()), lambda model, x: model(x).square().mean(), batches, tile=4
    )
    assert "tile runs mlp" in repr(step)

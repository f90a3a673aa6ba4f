"""Nothing that a loss, a hook or `fmpt.apply` does reaches a state, the caller's model, or the rest of torch."""

import copy
import functools
import types
from unittest import mock

import pytest
import torch
from torch import nn

import fmpt
from tests import models
from tests.laws.test_unusual_models import Stack, lora
from tests.oracle import obeys_law, same_bits
from tests.ranks import on

BATCH = models.points(1)[0]


@pytest.mark.parametrize("make", [models.mlp, lambda: models.mlp(nn.BatchNorm1d(16))])
def test_functional_call_binds_new_weights_and_every_buffer_in_each_call(make):
    step, model = fmpt.build_step(models.mse), make()
    state = step.init(model)
    with mock.patch.object(torch.func, "functional_call", wraps=torch.func.functional_call) as spy:
        step(state, BATCH), step.evaluate(state, BATCH), fmpt.apply(state, models.mse, BATCH)
    bound = [list(call.args[1].values()) for call in spy.call_args_list]
    assert [len(tensors) for tensors in bound] == [len(model.state_dict())] * 3
    assert len({id(tensor) for tensors in bound for tensor in tensors}) == 3 * len(model.state_dict())


def assign_data(layer):
    layer.weight.data = layer.weight.data * 2


def replace_parameter(layer):
    layer.weight = nn.Parameter(layer.weight.detach() * 2)


WRITES = {
    "data": lambda layer: layer.weight.data.mul_(2),
    "a view of data": lambda layer: layer.weight.data[0].zero_(),
    "a vector's data": lambda layer: layer.bias.data.add_(1),
    "detach": lambda layer: layer.weight.detach().neg_(),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight.data], 2),
    "out": lambda layer: torch.ones(layer.weight.shape, out=layer.weight.data),
    "numpy": lambda layer: layer.bias.detach().numpy().fill(3),
    "assigning data": assign_data,
    "a new parameter": replace_parameter,
}


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(1, {}), (1, {"donate": True, "amp": fmpt.amp("fp16", init_scale=4)}), (2, {"zero": 3}), (2, {"tp": 2})],
    ids=str,
)
def test_a_write_to_a_weight_is_refused_and_reaches_no_state(ranks, settings):
    def run():
        good = fmpt.build_step(models.mse, **settings)
        state, _ = good(good.init(Stack()), BATCH)
        before = copy.deepcopy(state)
        for name, write in WRITES.items():
            step = fmpt.build_step(
                lambda model, batch, write=write: (write(model.blocks[1]), models.mse(model, batch))[1], **settings
            )
            with pytest.raises(fmpt.ModelError, match=r"changed the weight blocks\.1\.(weight|bias) in place"):
                step(state, BATCH)
            assert same_bits(state, before), name
        assert same_bits(good(state, BATCH)[0], good(before, BATCH)[0])

    on(ranks, run)


@pytest.mark.any_device
@pytest.mark.parametrize("compile", [False, True])
def test_a_write_inside_a_block(compile):
    class Clamped(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-0.01, 0.01)
            return super().forward(x)

    step = fmpt.build_step(models.mse, compile=compile)
    state = step.init(Stack(lambda: Clamped(16, 16)))
    before = copy.deepcopy(state)
    with pytest.raises(fmpt.ModelError, match=r"blocks\.0\.weight in place"):
        step(state, BATCH)
    assert same_bits(state, before)


@pytest.mark.any_device
def test_a_write_that_begins_later_is_refused_too_and_asking_for_an_address_is_not():
    def loss_fn(model, batch, writes):
        assert model[0].weight.data_ptr()
        if writes:
            model[0].weight.data.zero_()
        return models.mse(model, batch)

    step = fmpt.build_step(loss_fn)
    state, _ = step(step(step.init(models.mlp()), BATCH, False)[0], BATCH, False)
    before = copy.deepcopy(state)
    with pytest.raises(fmpt.ModelError, match=r"0\.weight in place"):
        step(state, BATCH, True)
    assert same_bits(state, before)


def test_apply_may_merge_an_adapter_and_that_ends_with_the_call():
    step, (batch,) = fmpt.build_step(models.own_loss), models.text(1)
    state = step.init(lora())
    before, (want, _) = copy.deepcopy(state), step(state, batch)
    loss = step.evaluate(state, batch).loss
    merged = fmpt.apply(state, lambda model: model.merge_and_unload())
    assert not any("lora" in name for name, _ in merged.named_parameters())
    torch.testing.assert_close(models.own_loss(merged, batch), loss)
    assert same_bits(state, before) and same_bits(step(state, batch)[0], want)


def test_apply_may_change_a_modules_class():
    step = fmpt.build_step(models.mse)
    state = step.init(models.mlp())
    want, _ = step(state, BATCH)
    fmpt.apply(state, lambda model: nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh()) and 0)
    assert same_bits(step(state, BATCH)[0], want)


def test_what_a_loss_keeps_neither_changes_later_nor_makes_a_donating_step_copy():
    weights, losses = [], []

    def loss_fn(model, batch, keeps_weight):
        if keeps_weight:
            weights.append(model[0].weight)
            return models.mse(model, batch)
        losses.append(models.mse(model, batch))
        return losses[-1]

    step = fmpt.build_step(loss_fn, donate=True)
    state = step.init(models.mlp())
    first, address = state.master["0.weight"].clone(), state.master["0.weight"].data_ptr()
    assert step(copy.deepcopy(state), BATCH, True)[0].step == 1 and torch.equal(weights[0], first)
    for _ in range(3):
        state, _ = step(state, BATCH, False)
    assert state.master["0.weight"].data_ptr() == address


class KeptElsewhere(Stack):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.linspace(-1, 1, 16))
        first, second, third, fourth = (block.weight for block in self.blocks)
        self.nested = {"pairs": [(first, self.shift)]}
        self.scales = {second: 0.5}
        self.times_third = functools.partial(torch.matmul, third)
        self.holder = types.SimpleNamespace(times=lambda h: h @ fourth)

    def middle(self, h, x):
        ((first, shift),), ((second, scale),) = self.nested["pairs"], self.scales.items()
        assert shift is self.shift and self.scales[self.blocks[1].weight] == scale
        return self.holder.times(self.times_third((h @ first + shift).T).T @ second * scale)


class Tapped(Stack):
    """Its hooks and its patched forward close over the module that they were made for."""

    def __init__(self):
        super().__init__()
        self.seen, original = [], self.last.forward
        self.first.register_forward_hook(lambda module, args, output: self.seen.append(output))
        self.blocks[0].register_forward_hook(lambda module, args, output, other=self.blocks[1]: other(output))
        self.last.forward = functools.wraps(original)(lambda h: original(h) * 2)

    def middle(self, h, x):
        return super().middle(h, x) + self.seen.pop().square()


@pytest.mark.parametrize("make", [KeptElsewhere, Tapped])
@pytest.mark.parametrize("settings", [{}, {"zero": 3, "accum": 2}, {"tp": 2}], ids=str)
def test_weights_that_containers_and_closures_lead_to_are_the_states(make, settings):
    on(2, lambda: obeys_law(make, models.mse, models.points(), lr=0.02, **settings) and None)


def test_the_callers_own_weights_are_out_of_reach_in_every_kind_of_call():
    model = models.mlp()
    transposed, before = model[0].weight.T, copy.deepcopy(model.state_dict())
    uses = [
        lambda own, batch: models.mse(model, batch),
        lambda own, batch: models.mse(own, batch) + torch.no_grad()(models.mse)(model, batch),
        lambda own, batch: models.mse(own, batch) + model[0].weight.data.zero_().sum(),
    ]
    state = fmpt.build_step(len).init(model)
    for loss_fn in uses:
        step = fmpt.build_step(loss_fn)
        for call in (step, step.evaluate, lambda state, batch, fn=loss_fn: fmpt.apply(state, fn, batch)):
            with pytest.raises(fmpt.LossError, match=r"0\.weight of the model that was given to step\.init"):
                call(state, BATCH)
    with pytest.raises(fmpt.LossError, match=r"given to step\.init"):
        fmpt.build_step(lambda own, batch: (batch["x"] @ transposed).mean())(state, BATCH)
    asks_for_its_device = fmpt.build_step(lambda own, batch: models.mse(own, batch).to(model[0].weight.device))
    assert not asks_for_its_device(state, BATCH)[1].skipped
    assert same_bits(dict(model.state_dict()), dict(before))
    assert all(type(weight) is nn.Parameter and weight.grad is None for weight in model.parameters())


@pytest.mark.any_device
def test_no_kernel_stays_registered_with_torch():
    def registered():
        keys = "AutocastCPU", "AutocastCUDA", "BackendSelect"
        return [set(torch._C._dispatch_get_registrations_for_dispatch_key(key)) for key in keys]

    def loss_fn(model, batch, fails):
        during.append(registered())
        return models.mse(model, batch) * (1 // (not fails))

    before, during, step = registered(), [], fmpt.build_step(loss_fn, amp="bf16")
    state, _ = step(step.init(models.mlp()), BATCH, False)
    with pytest.raises(ZeroDivisionError):
        step(state, BATCH, True)
    assert registered() == before != during[0] and "aten::exp" not in before[0]


@pytest.mark.parametrize("settings", [{}, {"donate": True, "accum": 2}], ids=str)
def test_parameters_that_a_loss_has_cached_stand_for_the_present_ones(settings):
    cached = functools.cache(lambda model: list(model.parameters()))

    def loss_fn(model, batch):
        return models.mse(model, batch) + sum(weight.square().sum() for weight in cached(model))

    obeys_law(models.mlp, loss_fn, models.points(), **settings)


def test_a_gradient_hook_must_be_registered_in_every_step():
    def loss_fn(model, batch, once):
        if not (once and hasattr(model, "hooked")):
            model.hooked = bool(model[2].weight.register_hook(torch.triu))
        return models.mse(model, batch)

    obeys_law(models.mlp, functools.partial(loss_fn, once=False), models.points())
    with pytest.raises(fmpt.ModelError, match=r"gradient hook on 2\.weight.*every forward"):
        obeys_law(models.mlp, functools.partial(loss_fn, once=True), models.points())


def test_the_callers_model_may_be_passed_as_a_reference_and_is_guarded_where_trainable_unfreezes_it():
    model = models.mlp().requires_grad_(False)
    step = fmpt.build_step(lambda own, batch, first: (own(batch["x"]) - first(batch["x"])).square().mean())
    state = step.init(model, trainable="4")
    assert step(state, BATCH, model)[1].loss == 0
    with pytest.raises(fmpt.LossError, match=r"4\.weight of the model"):
        step(state, BATCH, lambda x: model(x))

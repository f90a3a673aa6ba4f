"""`step.gradients` and `step.update`, and what can be done between them."""

import copy
import sys

import pytest
import torch
from torch import nn

import fmpt
from tests import models
from tests.laws.test_unusual_models import OddWeights
from tests.oracle import TOLERANCE, distance, leaves, same_bits, trained, tree_map
from tests.programs import ROOT
from tests.ranks import on

COMPOSITIONS = [
    (1, {}),
    (2, {"zero": 1, "accum": 3, "amp": "bf16", "clip": 0.1, "donate": True}),
    (3, {"zero": 2, "offload": True}),
    (2, {"zero": 3, "remat": True, "amp": fmpt.amp("fp16", init_scale=256)}),
    (4, {"tp": 2, "zero": 3}),
    (4, {"tp": 4, "tp_mode": "2d", "clip": 0.1}),
]
everywhere = pytest.mark.parametrize(("ranks", "settings"), COMPOSITIONS, ids=str)


def tolerance(settings):
    amp = settings.get("amp")
    return TOLERANCE["fp16" if isinstance(amp, fmpt.Transform) else amp]


def started(settings, make=OddWeights):
    torch.manual_seed(0)
    model, step = make(), fmpt.build_step(models.mse, optimizer=fmpt.optim.sgd(0.1), **settings)
    return model, step, step.init(model)


@pytest.mark.any_device
@everywhere
@pytest.mark.sweep(every=2)
def test_the_halves_give_the_bits_of_a_step(ranks, settings):
    def run():
        _, step, state = started(settings, lambda: models.mlp(nn.BatchNorm1d(16), nn.Dropout()))
        for batch in map(step.shard, [*models.points(2, 24), models.poisoned(models.points(1, 24)[0])]):
            want, want_metrics = step(copy.deepcopy(state), batch)
            state, metrics = step.update(state, step.gradients(state, batch))
            assert same_bits(state, want) and repr(metrics) == repr(want_metrics)
        assert metrics.skipped

    on(ranks, run)


@pytest.mark.any_device
@everywhere
def test_norms_and_surgery_equal_plain_pytorch(ranks, settings):
    def run():
        (model, step, state), (batch,) = started(settings), models.points(1)
        start = copy.deepcopy(trained(model))
        models.mse(model, batch).backward()
        plain = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
        grads = step.gradients(state, step.shard(batch))
        want = {name: float(plain[name].norm()) if name in plain else 0 for name in state.master}
        assert {name: float(norm) for name, norm in grads.norms().items()} == pytest.approx(
            want, rel=tolerance(settings)
        )

        # Adding a constant also shows that padding stays out of the norm, and that unused weights now move.
        grads = grads.with_values(tree_map(lambda grad: grad.tanh() + 0.01, grads.values))
        state, metrics = step.update(state, grads)
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.grad = plain.get(name, torch.zeros_like(weight)).tanh() + 0.01
        norm = nn.utils.clip_grad_norm_(model.parameters(), settings.get("clip", torch.inf))
        torch.optim.SGD(model.parameters(), 0.1).step()
        assert float(metrics.grad_norm) == pytest.approx(float(norm), rel=tolerance(settings))
        assert distance(fmpt.state_dict(state), trained(model), start) < tolerance(settings)

    on(ranks, run)


def plain_sam(model, batches, radius):
    for batch in batches:
        uphill = copy.deepcopy(model)
        grads = torch.autograd.grad(models.mse(model, batch), model.parameters())
        norm = torch.cat([grad.flatten() for grad in grads]).norm()
        for weight, grad in zip(uphill.parameters(), grads, strict=True):
            weight.data += grad * radius / norm
        there = torch.autograd.grad(models.mse(uphill, batch), uphill.parameters())
        for weight, grad in zip(model.parameters(), there, strict=True):
            weight.data -= 0.1 * grad


@pytest.mark.parametrize(("ranks", "settings"), [each for each in COMPOSITIONS if "clip" not in each[1]], ids=str)
def test_the_example_of_sharpness_aware_minimisation(ranks, settings):
    def run():
        sys.path.append(str(ROOT / "examples"))
        from examples.sam import sam_step

        model, step, state = started(settings, models.mlp)
        start = copy.deepcopy(trained(model))
        for batch in models.points():
            state, _ = sam_step(step, state, step.shard(batch), radius=0.5)
        plain_sam(model, models.points(), radius=0.5)
        assert distance(fmpt.state_dict(state), trained(model), start) < tolerance(settings)

    on(ranks, run)


def test_values_that_are_not_finite_on_one_rank_skip_the_step_and_lower_the_scale():
    def run():
        _, step, state = started({"zero": 2, "amp": fmpt.amp("fp16", init_scale=64)}, models.mlp)
        grads = step.gradients(state, models.points()[0])
        spoilt = {"2.weight": grads.values["2.weight"] / step.data_rank}
        new, metrics = step.update(state, grads.with_values(spoilt))
        assert metrics.skipped and new.scaler.scale == 32 and same_bits(new.master, state.master)

    on(2, run)


@pytest.mark.parametrize("ranks", [1, 2])
def test_grads_of_another_state_are_refused(ranks):
    def run():
        (model, step, state), (batch,) = started({"zero": 1}, models.mlp), models.points(1)
        grads = step.gradients(state, batch)
        later, _ = step.update(state, grads)
        moved = state.replace(master=later.master)
        doubled = tree_map(lambda leaf: leaf * 2, state)
        for other in (later, moved, doubled, step.init(model), step.init(models.mlp(width=8))):
            with pytest.raises(fmpt.StateError, match=r"another state.*with_values"):
                step.update(other, grads)
        with pytest.raises(fmpt.StateError, match="takes Grads, not a Flat"):
            step.update(state, grads.values)
        with pytest.raises(fmpt.StateError, match=r"leaf .* is no longer"):
            grads.with_values(tree_map(torch.sum, grads.values))
        assert same_bits(step.update(copy.deepcopy(state), grads)[0], later)
        assert step.update(state.replace(lr_factor=0.5), grads)[1].lr == 0.05

    on(ranks, run)


def test_a_leaf_is_a_weight():
    model, step, state = started({"amp": "bf16"})
    state = fmpt.build_step(models.mse, amp="bf16").init(state)
    shapes = {name: weight.shape for name, weight in trained(model).items()}
    for tree in (state.master, state.opt_state["exp_avg"], step.gradients(step.init(state), models.points()[0]).values):
        assert dict(tree_map(lambda leaf: leaf.shape, tree)) == shapes and len(leaves(tree)) == len(shapes)
    assert len(leaves(state.params)) == len(list(model.parameters()))
    unit = state.replace(master=tree_map(lambda weight: weight / weight.norm(), state.master))
    for name, weight in trained(model).items():
        torch.testing.assert_close(fmpt.state_dict(unit)[name], weight / weight.norm())
        assert torch.equal(unit.params[name], unit.master[name].to(state.params[name].dtype))

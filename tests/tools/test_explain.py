"""`diagnose` names planted faults, and `check` tells right set-ups from wrong ones."""

import functools

import pytest
import torch
from torch import nn

import fmpt
from tests import models
from tests.laws.test_experiments import contrastive
from tests.oracle import same_bits
from tests.ranks import on


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def diagnosed(between, batch, scale=256, loss_fn=models.mse, **settings):
    torch.manual_seed(0)
    step = fmpt.build_step(loss_fn, amp=fmpt.amp("fp16", init_scale=scale), accum=2, donate=True, **settings)
    state = step.init(models.mlp(*between))
    weights = fmpt.state_dict(state)
    report = fmpt.diagnose(step, state, step.shard(batch))
    assert same_bits(fmpt.state_dict(state), weights) and bool(step(state, step.shard(batch))[1].skipped) != report.ok
    return report


@pytest.mark.parametrize("settings", [{}, {"zero": 3, "remat": True}])
@pytest.mark.any_device
@pytest.mark.sweep(every=2)
def test_diagnose_names_a_fault_in_either_pass(settings):
    def run():
        find, (batch,) = functools.partial(diagnosed, **settings), models.points(1)
        report = find([Apply(torch.log)], batch)
        assert (report.cause, report.where) == ("forward", "1 (Apply)")
        report = find([Apply(lambda x: x + (x * 0).sqrt())], batch)
        assert (report.cause, report.where) == ("gradient", "SqrtBackward0 in 1 (Apply)")

    on(2, run)


@pytest.mark.parametrize("settings", [pytest.param({}, marks=pytest.mark.long), {"zero": 3, "remat": True}])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.long])])
def test_diagnose_names_the_planted_fault(device, settings):
    def run():
        find, (batch,) = functools.partial(diagnosed, **settings), models.points(1)
        report = find([], models.poisoned(batch))
        assert (report.cause, report.where, report.rank, report.microbatch) == ("input", "batch['x']", 1, 1)
        silence = {**batch, "x": batch["x"].index_fill(0, torch.tensor(0), -torch.inf)}
        assert find([], silence).cause == "input"

        loud = nn.Linear(16, 16)
        loud.weight.data.fill_(6e4)
        report = find([loud, nn.LayerNorm(16)], batch)
        assert (report.cause, report.where) == ("overflow", "1 (Linear)") and "bf16" in repr(report)

        report = find([], batch, scale=2**30)
        assert report.cause == "scale" and "finite at" in repr(report)
        report = find([Apply(lambda x: x + (x * 0).sqrt())], batch, scale=2**30)
        assert (report.cause, report.where) == ("gradient", "SqrtBackward0 in 1 (Apply)")

        masked = Apply(lambda x: x.masked_fill(torch.arange(16, device=x.device) == 3, -torch.inf))
        report = find([masked, nn.Softmax(1)], batch)
        assert report.ok and report.where is None and report.underflow < 0.05
        assert find([], batch, scale=1, loss_fn=lambda *args: models.mse(*args) * 1e-7).underflow > 0.5

        loud.weight.data[3, 3] = torch.nan
        report = find([loud], batch)
        assert (report.cause, report.where) == ("weights", "1.weight")

    on(2, run)


@pytest.mark.parametrize(
    ("ranks", "settings"), [(1, {}), (2, {"amp": "bf16", "zero": 3, "clip": 0.1}), (2, {"amp": "fp16"})]
)
@pytest.mark.any_device
@pytest.mark.sweep(every=2)
def test_check_passes_what_is_right_and_blames_what_is_wrong(ranks, settings):
    def run():
        def cause(loss_fn, model, batch, *transforms, **more):
            torch.manual_seed(0)
            report = fmpt.check(
                fmpt.build_step(loss_fn, *transforms, **{"accum": 2, **settings, **more}), model(), batch
            )
            assert report.ok == (report.cause == "none") and ("FAILS" in repr(report)) != report.ok
            return report.cause

        text, (points,), dropping = models.text()[0], models.points(1, 12), functools.partial(models.gpt2, 0.3)
        assert cause(models.own_loss, dropping, text, weight=fmpt.count_tokens) == "none"
        assert cause(models.mse, models.mlp, fmpt.Microbatches(models.points())) == "none"
        assert cause(contrastive, models.mlp, points, accum=1) == "none"
        assert cause(models.own_loss, dropping, text) == "none"
        assert cause(models.mse, lambda: models.mlp(nn.BatchNorm1d(16)), points) == "none"
        local = functools.partial(contrastive, gather=lambda x: x)
        assert cause(local, models.mlp, points) == ("none" if ranks == 1 else "coupled")
        assert cause(local, models.mlp, fmpt.Microbatches(models.points())) == "coupled"
        doubling = fmpt.Transform("double", adjust=lambda inner, state, grads: inner(state, grads.times(2)))
        assert cause(models.mse, models.mlp, points, doubling) == "step"
        assert cause(models.mse, models.mlp, models.poisoned(points)) == "skipped"

    on(ranks, run)


@pytest.mark.parametrize("amp", ["fp16", "bf16"])
@pytest.mark.any_device
def test_check_allows_the_rounding_of_plain_autocast_and_nothing_else(amp):
    torch.manual_seed(0)
    model, (batch,) = models.mlp(), models.points(1, 12)
    batch["y"] = model(batch["x"]).detach() + 2e-3 * torch.randn(12, 3)  # near a minimum, where rounding is much

    def check(*transforms, amp=amp):
        return fmpt.check(fmpt.build_step(models.mse, *transforms, amp=amp, accum=2), model, batch)

    report = check()
    assert report.ok and 0.04 < report.error < report.tolerance and "Plain autocast" in repr(report)
    slight = fmpt.Transform("slight", adjust=lambda inner, state, grads: inner(state, grads.times(1.01)))
    assert check(slight).cause == "step"
    assert check(amp=fmpt.amp("fp16", loss_scale=1e-4)).cause == "precision"

"""With the default scale, fp16's first call takes its batch again until it does not overflow."""

import copy
import functools

import pytest
import torch

import fmpt
from tests import models
from tests.oracle import TOLERANCE, distance, plain, same_bits, trained
from tests.ranks import on

pytestmark = pytest.mark.any_device
build = functools.partial(fmpt.build_step, models.mse, optimizer=fmpt.optim.sgd(1e-3))


def loud():
    """A batch whose last row overflows at the usual scale, so that only one rank meets it."""
    (batch,) = models.points(1)
    batch["y"][-1] *= 300
    return batch


@pytest.mark.parametrize(
    ("ranks", "settings"), [(1, {"accum": 2}), (2, {"zero": 3, "remat": True}), (2, {"tp": 2}), (2, {"pp": 2})]
)
@pytest.mark.sweep(every=2)
def test_the_first_batch_is_not_dropped(ranks, settings):
    def run():
        torch.manual_seed(0)
        model, step = models.mlp(), build(amp="fp16", **settings)
        first, batch = step.init(model), step.shard(loud())
        state, metrics = step(first, batch)
        want, _ = plain(copy.deepcopy(model), models.mse, [loud()], functools.partial(torch.optim.SGD, lr=1e-3))
        assert distance(fmpt.state_dict(state), trained(want), trained(model)) < TOLERANCE["fp16"]
        assert metrics.loss_scale == state.scaler.scale < 2**14 and state.calls == state.step == 1

        other = build(amp="fp16", **settings)
        assert same_bits(other.update(first, step.gradients(first, batch))[0], state)
        chosen = build(amp=fmpt.amp("fp16", init_scale=float(state.scaler.scale)), **settings)
        assert same_bits(chosen(chosen.init(model), batch)[0], state)

    on(ranks, run)


def test_in_all_other_cases_the_update_is_skipped_and_the_scale_halved():
    def scale_after_a_skip(step, state, batch):
        state, metrics = step(state, batch)
        assert metrics.skipped
        return state.scaler.scale

    model, step, chosen = models.mlp(), build(amp="fp16"), build(amp=fmpt.amp("fp16", init_scale=2**16))
    first = step.init(model)
    assert fmpt.diagnose(step, first, loud()).ok
    assert scale_after_a_skip(chosen, chosen.init(model), loud()) == 2**15
    assert scale_after_a_skip(step, first.replace(scaler=first.scaler._replace(scale=2.0**18)), loud()) == 2**17
    assert scale_after_a_skip(step, first.replace(calls=1), loud()) == 2**15
    assert scale_after_a_skip(step, first, models.poisoned(loud())) == 2**15
    floored = build(amp=fmpt.amp("fp16", min_scale=2**14))
    assert scale_after_a_skip(floored, floored.init(model), loud()) == 2**15

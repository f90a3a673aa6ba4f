import pytest
import torch

import fmpt
from examples.custom_transform import average_weights, gradient_noise, tree_map
from tests import models
from tests.oracle import same_bits
from tests.ranks import on


@pytest.mark.parametrize("ranks", [1, 4])
def test_the_examples_keep_the_laws(ranks):
    for report in on(ranks, fmpt.check_transform, average_weights(0.9), gradient_noise(0.01)):
        assert report.ok, report


@pytest.mark.any_device
def test_the_examples_compute_what_they_say():
    def run():
        step = fmpt.build_step(
            lambda m, x: m["w"].sum() * 0,
            average_weights(0.75),
            gradient_noise(0.5),
            zero=3,
            optimizer=fmpt.optim.sgd(1),
        )
        state, _ = step(step.init({"w": torch.zeros(100, 100)}), torch.ones(1))
        weights, average = (
            fmpt.state_dict(state.replace(master=m))["w"] for m in (state.master, state.extras["average"])
        )
        assert weights.std() == pytest.approx(0.5, rel=0.03) and torch.equal(average, weights / 4)
        assert not same_bits(step(state, torch.ones(1))[0].master, tree_map(lambda w: 2 * w, state.master))

    on(2, run)


def shard_norm(inner, state, grads):
    return inner(state, grads.times(1 / sum(bucket.norm() * grads.factor for bucket in grads.sums.buckets)))


def forgets_the_factor(inner, state, grads):
    return inner(state, grads.plus(grads.sums))


def decays_in_finish(inner, state, grads):
    return inner(state.replace(master=tree_map(lambda weights: weights * 0.9, state.master)), grads)


def draws_globally(inner, state, grads):
    return inner(state, grads.times(torch.rand(())))


@pytest.mark.parametrize(
    ("hook", "wrapper", "law"),
    [
        ("adjust", shard_norm, "layout and accumulation do not matter"),
        ("adjust", forgets_the_factor, "the loss scale does not matter"),
        ("finish", decays_in_finish, "a skip leaves no mark"),
        ("adjust", draws_globally, "a step is pure"),
    ],
)
def test_a_faulty_transform_breaks_its_law(hook, wrapper, law):
    assert law in on(2, fmpt.check_transform, fmpt.Transform("faulty", **{hook: wrapper}))[0].broken


def test_a_difference_that_only_one_rank_sees_is_reported_by_all():
    def init(inner, state):
        return inner(state.replace(extras={"held": torch.zeros(())}))

    def finish(inner, state, grads):
        held = sum(part.numel() for part in state.master.values()) * torch.distributed.get_rank()
        return inner(state.replace(extras={"held": torch.tensor(float(held))}), grads)

    for report in on(2, fmpt.check_transform, fmpt.Transform("by_rank", init=init, finish=finish)):
        assert "layout and accumulation do not matter" in report.broken


def test_an_update_that_changes_the_weights_is_void_on_a_skip():
    def update(inner, state, grads):
        new = inner(state, grads)
        return new.replace(master=tree_map(lambda weights: weights * 0.9, new.master))

    transform = fmpt.Transform("shrink", update=update)
    assert on(2, fmpt.check_transform, transform)[0].ok
    with pytest.raises(fmpt.StateError, match=r"lacks the extras.*step.init\(state\)"):
        fmpt.build_step(models.mse, average_weights(0.9))(
            fmpt.build_step(models.mse).init(models.mlp()), models.points()[0]
        )

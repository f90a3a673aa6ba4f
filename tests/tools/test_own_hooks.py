"""The tools never take a user's hook for a built-in one, and a step that they replay keeps all of its hooks."""

import contextlib
import functools
from dataclasses import replace

import cloudpickle
import pytest
import torch

import fmpt
from tests import models

TIGHT = 0.01  # a norm that the gradient exceeds


def checked(*transforms, **keywords):
    torch.manual_seed(0)
    return fmpt.check(fmpt.build_step(models.mse, *transforms, **keywords), models.mlp(), models.points(1, 12)[0])


def halve(inner, state, grads):
    return inner(state, grads.times(0.5))


@functools.wraps(fmpt.clip(1.0).adjust)
def halve_under_clips_name(inner, state, grads):
    return halve(inner, state, grads)


HALVING = {
    "negative depth": fmpt.Transform("mine", depth=-1, adjust=halve),
    "clip's depth": fmpt.Transform("mine", depth=fmpt.clip(1.0).depth, adjust=halve),
    "clip's name": fmpt.Transform("clip", settings={"max_norm": 1.0}, adjust=halve),
    "replaced": replace(fmpt.clip(1.0), adjust=halve),
    "wrapped": replace(fmpt.clip(1.0), adjust=halve_under_clips_name),
    "partial": replace(fmpt.clip(1.0), adjust=functools.partial(halve)),
    "added to another": replace(fmpt.accumulate(2), adjust=halve),
}


@pytest.mark.parametrize("kind", HALVING)
def test_check_fails_a_hook_that_halves_the_gradient(kind):
    report = checked(HALVING[kind])
    assert (report.ok, report.cause) == (False, "step")
    assert report.error == pytest.approx(0.5, abs=1e-4)


def test_check_passes_a_real_clip_however_it_arrives():
    clip = fmpt.clip(TIGHT)
    for transform in (clip, replace(clip, name="mine", depth=3), cloudpickle.loads(cloudpickle.dumps(clip))):
        report = checked(transform)
        assert report.ok and report.error < 1e-5


def test_check_allows_for_clip_and_not_for_the_hook_inside_it():
    assert checked(HALVING["negative depth"], clip=TIGHT).error == pytest.approx(0.5, abs=1e-4)


def test_check_blames_a_users_regroup_hook():
    def drop_one(inner, index, microbatches):
        return inner(index, microbatches[1:])

    assert checked(fmpt.Transform("mine", regroup=drop_one), accum=2).cause == "step"


def test_check_transform_takes_a_transform_that_is_called_clip():
    assert fmpt.check_transform(HALVING["clip's name"]).ok


def test_a_replay_chooses_its_precision_inside_a_users_transform_of_any_depth():
    dtypes = set()

    def layout(inner, index, policy):
        return inner(index, replace(policy, dtype=torch.float16))

    def loss_fn(model, batch):
        dtypes.add(model[0].weight.dtype)
        return models.mse(model, batch)

    step = fmpt.build_step(loss_fn, fmpt.Transform("mine", depth=10**6, layout=layout), amp="bf16")
    fmpt.diagnose(step, step.init(models.mlp()), models.points(1)[0])
    assert dtypes == {torch.float16, torch.bfloat16}


def test_every_replay_runs_the_context_and_schedule_hooks():
    inside, passes = [], set()

    def marking(name):
        @contextlib.contextmanager
        def scope():
            inside.append(name)
            yield
            inside.pop()

        def hook(inner, argument):
            with scope():
                return inner(argument)

        return hook

    def forward(inner, model, batch):
        passes.add((model[0].weight.dtype, *sorted(inside)))
        return inner(model, batch)

    mine = fmpt.Transform("mine", context=marking("context"), schedule=marking("schedule"), forward=forward)
    assert checked(mine, HALVING["replaced"], amp="bf16").cause == "step"  # so that it is replayed in fp32
    assert passes == {(dtype, "context", "schedule") for dtype in (torch.bfloat16, torch.float32)}

    passes.clear()
    step = fmpt.build_step(models.mse, mine, amp=fmpt.amp("fp16", init_scale=2**30))
    assert fmpt.diagnose(step, step.init(models.mlp()), models.points(1)[0]).cause == "scale"
    assert passes == {(dtype, "context", "schedule") for dtype in (torch.float16, torch.bfloat16)}

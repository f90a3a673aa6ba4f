"""The protocol is enough: built-in transforms can be written from public names, and each hook runs as it says."""

import contextlib
import dataclasses
import functools

import optree
import pytest
import torch
from torch import nn

import fmpt
from fmpt.step.passes import Schedule
from tests import models
from tests.laws.test_unusual_models import Stack
from tests.oracle import obeys_law, same_bits
from tests.ranks import on, world
from tests.traffic import counted

tree_map = functools.partial(optree.tree_map, namespace="fmpt")


def own_accumulation(n):
    def gradients(inner, state, batch, *args):
        pieces = [tree_map(lambda rows, at=at: rows.tensor_split(n)[at], batch) for at in range(n)]
        parts = [inner(state, piece, *args) for piece in pieces]
        weight = sum(part.weight for part in parts)

        def mean(*values):
            return sum(
                value * (part.weight / weight).to(value.device) for value, part in zip(values, parts, strict=True)
            )

        grads = parts[0].with_values(tree_map(mean, *(part.values for part in parts)))
        return dataclasses.replace(grads, weight=weight, loss=mean(*(part.loss for part in parts)))

    return fmpt.Transform("own_accumulation", settings={"n": n}, gradients=gradients)


def own_zero_1():
    return fmpt.Transform(
        "own_zero_1",
        layout=lambda inner, index, policy: inner(index, policy.shard("master")),
        reduce=lambda inner, bucket: inner(bucket.scattered()),
    )


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long), 3])
def test_accumulation_and_zero_1_from_public_names_obey_the_laws(ranks):
    def run():
        for amp in (None, "fp16"):
            obeys_law(Stack, models.mse, models.points(), own_accumulation(3), own_zero_1(), lr=0.02, clip=0.5, amp=amp)
        report = fmpt.check_transform(own_accumulation(2), own_zero_1())
        assert report.ok, report

    on(ranks, run)


def test_that_zero_1_holds_and_sends_what_the_built_in_one_does():
    def run():
        found = []
        for transform in (own_zero_1(), fmpt.zero_shard(1), fmpt.zero_shard(0)):
            torch.manual_seed(0)
            step = fmpt.build_step(models.mse, transform)
            state = step.init(Stack())
            with counted() as calls:
                state, _ = step(state, step.shard(models.points()[0]))
            found.append((fmpt.memory(state).total, calls, fmpt.state_dict(state)))
        own, built_in, none = found
        assert own[:2] == built_in[:2] and same_bits(own[2], built_in[2]) and own[0] < 0.7 * none[0]

    on(3, run)


@pytest.mark.any_device
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("half", ["layout", "reduce"])
@pytest.mark.sweep(every=2)
def test_either_half_of_it_alone_is_still_right(half, ranks):
    def run():
        transform = fmpt.Transform("half", **{half: getattr(own_zero_1(), half)})
        for settings in ({"amp": "bf16"}, {"accum": 2}):
            obeys_law(Stack, models.mse, models.points(2), transform, lr=0.02, **settings)

    on(ranks, run)


@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (2, {}), (3, {"zero": 3, "accum": 2})], ids=str)
def test_a_reduce_hook_sees_every_weight_and_may_change_what_is_sent(ranks, settings):
    def run():
        seen = set()

        def reduce(inner, bucket):
            seen.update(bucket.names)
            return inner(bucket.with_values(bucket.values * 2))

        plain, doubling = (
            fmpt.build_step(models.mse, *more, **settings) for more in ([], [fmpt.Transform("double", reduce=reduce)])
        )
        state, batch = plain.init(Stack()), models.points()[0]
        want = tree_map(lambda grad: grad * 2, plain.gradients(state, batch).values)
        assert same_bits(doubling.gradients(state, batch).values, want) and seen == set(state.master)

    on(ranks, run)


class Squashed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x).tanh()


def squash(model):
    model.blocks[1] = Squashed(model.blocks[1])
    return model


@pytest.mark.parametrize("settings", [{}, {"zero": 3, "remat": True}, {"tp": 2}], ids=str)
def test_a_prepare_hook_may_swap_layers_once_and_apply_sees_them(settings):
    def run():
        prepared, (batch,) = [], models.points(1)

        def prepare(inner, model, layout):
            prepared.append(layout.mesh.ranks)
            return inner(squash(model), layout)

        def whole_loss(model, batch):
            with_it = squash(Stack())
            weights = {name.replace("blocks.1.", "blocks.1.layer."): w for name, w in model.named_parameters()}
            return models.mse(functools.partial(torch.func.functional_call, with_it, weights), batch)

        transform = fmpt.Transform("squash", prepare=prepare)
        step, state = obeys_law(
            Stack, models.mse, models.points(), transform, lr=0.02, whole_loss=whole_loss, **settings
        )
        torch.testing.assert_close(fmpt.apply(state, models.mse, batch), step.evaluate(state, batch).loss)
        assert prepared == [world()]

    on(2, run)


@pytest.mark.parametrize("settings", [{}, {"zero": 3}, {"tp": 2, "amp": "bf16"}], ids=str)
def test_the_block_hook_always_runs(settings):
    def run():
        seen = []
        spy = fmpt.Transform("spy", block=lambda inner, block, *rest: (seen.append(block.name), inner(block, *rest))[1])
        step = fmpt.build_step(models.mse, spy, **settings)
        state, _ = step(step.init(Stack(count=2)), models.points()[0])
        seen.clear()  # of the first call's trial runs
        step(state, models.points()[0])
        assert seen == ["blocks.0", "blocks.1"]

    on(2, run)


def noting_its_scope(seen):
    def context(inner, context):
        seen.append("enter")
        inner(context)
        seen.append("leave")

    return fmpt.Transform("noting", context=context)


@pytest.mark.any_device
@pytest.mark.parametrize("amp", [None, "bf16"])
def test_a_context_hook_is_around_both_passes_and_apply_has_it_too(amp):
    def loss_fn(model, batch, *teachers):
        loss = models.mse(model, batch)
        seen.append(("forward", torch.is_autocast_enabled(loss.device.type)))
        if loss.requires_grad:
            loss.register_hook(lambda grad: seen.append(("backward", torch.is_autocast_enabled(grad.device.type))))
        return loss

    def calls(function, *args):
        function(*args)  # with trial runs
        seen.clear()
        function(*args)
        return seen

    seen, (batch,) = [], models.points(1)
    forward, backward = ("forward", amp is not None), ("backward", False)
    step = fmpt.build_step(loss_fn, noting_its_scope(seen), amp=amp, accum=2)
    state = step.init(models.mlp())
    assert calls(step, state, batch) == ["enter", forward, backward, forward, backward, "leave"]
    assert calls(step.evaluate, state, batch, state) == ["enter", forward, forward, "leave"]
    assert calls(fmpt.apply, state, loss_fn, batch) == ["enter", forward, "leave"]


@pytest.mark.parametrize("times", [0, 2])
def test_a_context_hook_that_does_not_run_the_passes_once_is_refused(times):
    miscounting = fmpt.Transform("miscounting", context=lambda inner, context: [inner(context) for _ in range(times)])
    step, (batch,) = fmpt.build_step(models.mse, miscounting), models.points(1)
    state = step.init(models.mlp())
    for call in (step, step.evaluate, lambda state, batch: fmpt.apply(state, models.mse, batch)):
        with pytest.raises(fmpt.ConfigError, match="once"):
            call(state, batch)


def test_a_context_hook_that_swallows_an_error_cannot_pass_off_half_a_gradient():
    def context(inner, context):
        with contextlib.suppress(ZeroDivisionError):
            inner(context)

    def loss_fn(model, batch):
        return models.mse(model, batch) * (1 / next(divisors, 1))

    divisors, (batch,) = iter([]), models.points(1)
    step = fmpt.build_step(loss_fn, fmpt.Transform("swallowing", context=context), accum=2)
    state, _ = step(step.init(models.mlp()), batch)
    divisors = iter([1, 0])
    with pytest.raises(fmpt.ConfigError, match="let its errors pass"):
        step(state, batch)


@pytest.mark.parametrize(
    "hook", [lambda inner, job: None, lambda inner, job: [inner(job), inner(job)][1]], ids=["never", "twice"]
)
def test_a_schedule_hook_that_does_not_run_backward_once_is_refused(hook):
    step = fmpt.build_step(models.mse, fmpt.Transform("miscounting", schedule=hook))
    with pytest.raises(fmpt.ConfigError, match="only once"):
        step(step.init(models.mlp()), models.points()[0])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_schedule_hook_may_order_the_passes_its_own_way(ranks):
    class AllForwardsFirst(Schedule):
        def run(self, passes):
            losses = []
            for microbatch in passes.plan.microbatches:
                loss, aux = passes.forward(microbatch)
                passes.count(microbatch, loss, aux)
                losses.append((microbatch, loss, passes.call.seed))
            for microbatch, loss, seed in losses:
                passes.backward(microbatch, {loss: seed})

    def run():
        def loss_fn(model, batch):
            loss = models.mse(model, batch)
            order.append("forward")
            loss.register_hook(lambda grad: order.append("backward"))
            return loss

        order, model, (batch,) = [], Stack(), models.points(1)
        gpipe = fmpt.Transform("gpipe", schedule=lambda inner, job: inner(job._replace(schedule=AllForwardsFirst())))
        own, plain = (fmpt.build_step(loss_fn, *more, accum=2, zero=3) for more in ([gpipe], []))
        got = own(own.init(model), own.shard(batch))[0]
        assert order[-4:] == ["forward", "forward", "backward", "backward"]  # after the trial runs
        assert same_bits(got.master, plain(plain.init(model), plain.shard(batch))[0].master)

    on(ranks, run)

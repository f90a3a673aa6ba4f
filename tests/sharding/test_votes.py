"""Votes are few and short, and the law holds on more ranks than one machine has."""

import dataclasses
import functools
import math
from unittest import mock

import pytest
import torch

import fmpt
from fmpt.sharding.comm.connections import Connections
from fmpt.sharding.comm.mesh import join
from tests import models
from tests.laws.test_experiments import contrastive
from tests.laws.test_unusual_models import Experts, Reentrant, ReversedAndRepeated, Stack, after_no_grad
from tests.oracle import obeys_law, same_bits
from tests.programs import thinned
from tests.ranks import on, rank, world
from tests.traffic import counted

MANY = 12


def test_a_vote_among_any_number_of_ranks_takes_logarithmically_many_rounds():
    def run():
        for size in range(rank() + 1, MANY + 1):
            group = dataclasses.replace(join().world, size=size, tag=100 + 10 * size)
            with mock.patch.object(Connections, "start", autospec=True, side_effect=Connections.start) as start:
                result = group.all_reduce_host(half=rank() + 0.5, square=(rank() - 3) ** 2)
            squares = [(other - 3) ** 2 for other in range(size)]
            want = [[0.5, min(squares)], [size - 0.5, max(squares)], [size**2 / 2, sum(squares)]]
            assert [[of("half"), of("square")] for of in (result.min, result.max, result.sum)] == want
            assert start.call_count <= math.log2(size) + 2

    on(MANY, run)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param([{"zero": zero, "accum": 1 + 4 * (zero % 2)} for zero in range(4)], marks=pytest.mark.long),
        [{"zero": zero, "accum": 5 - 4 * (zero % 2), "amp": "fp16"} for zero in range(4)],
        [{"tp": 4, "tp_mode": "2d", "zero": 3}, {"tp": 12, "amp": "bf16"}],
    ],
    ids=["fp32", "fp16", "tp"],
)
@pytest.mark.sweep(every=3)
def test_the_law_on_twelve_ranks(settings):
    def run():
        for each in settings:  # 29 rows give the ranks different numbers of microbatches
            obeys_law(Stack, models.mse, models.points(2, rows=29), lr=0.02, clip=1.0, **each)

    on(MANY, run)


def test_twelve_ranks_on_different_paths_a_checkpoint_and_an_error(tmp_path):
    def run():
        step, state = obeys_law(Experts, models.mse, models.points(2, rows=29), lr=0.02, zero=3, accum=2)
        with pytest.raises((ZeroDivisionError, fmpt.RankError), match="by zero"):
            fmpt.build_step(lambda *args: models.mse(*args) + 1 // (rank() - 10), zero=3, accum=2).evaluate(
                state, models.points()[0]
            )
        assert same_bits(fmpt.load(fmpt.save(state, tmp_path), like=step.init(Experts())), state)

    on(MANY, run)


def host_messages(step, state, *args):
    """Of a second step, which follows the order that the first recorded. That must change no bit."""
    batch = step.shard(models.points(1, rows=5 * world())[0])
    first, _ = step(state, batch, *args)
    with counted() as calls:
        second, _ = step(state, batch, *args)
    assert same_bits(first, second)
    return sum(name in ("all_reduce_host", "announce") for name, _ in calls)


@pytest.mark.parametrize(
    "settings",
    [
        {"zero": 1, "accum": 5, "clip": 1.0, "donate": False},
        {"zero": 2, "accum": 5, "amp": "bf16"},
        {"zero": 3, "accum": 5, "remat": True, "offload": True},
        {"zero": 3, "accum": 2, "tp": 2},
        {"accum": 2, "tp": 4, "tp_mode": "2d"},
    ],
    ids=str,
)
@pytest.mark.sweep(every=2)
def test_ranks_on_one_path_vote_three_times_whatever_that_path_is(settings):
    def run():
        paths = [(ReversedAndRepeated, models.mse), (Reentrant, models.mse), (Stack, after_no_grad)]
        for make, loss_fn in thinned(paths, 3, len(settings)):
            step = fmpt.build_step(loss_fn, **settings)
            assert host_messages(step, step.init(make())) == 3, make

        step = fmpt.build_step(
            lambda model, batch, teacher: (model(batch["x"]) - teacher(batch["x"])).mean(), **settings
        )
        assert host_messages(step, step.init(Stack()), step.init(Stack().requires_grad_(False))) == 3

    on(4, run)


def test_each_fmpt_gather_adds_a_vote_each_way():
    def run():
        step = fmpt.build_step(contrastive, zero=3)
        assert host_messages(step, step.init(Stack())) == 3 + 2 * 2

    on(3, run)


@pytest.mark.parametrize(
    "settings", [{"zero": 3, "accum": 2}, {"tp": 2, "zero": 3}, {"tp": 4, "tp_mode": "2d"}], ids=str
)
@pytest.mark.sweep(every=2)
def test_a_path_that_changes_after_it_was_recorded(settings):
    def loss_fn(model, batch):
        orders = [(3, 2, 1, 0), (0, 3), (3, 2, 1, 0, 1, 2)]
        hidden = model.first(batch["x"])
        for at in orders[int(batch["path"][0])]:
            hidden = hidden + model.blocks[at](hidden).tanh()
        return (model.last(hidden) - batch["y"]).square().mean()

    def run():
        for paths in ([0, 0, 1, 0], [0, 2, 2], [2, 0, 0]):
            batches = models.points(len(paths), rows=16)
            batches = [{**batch, "path": torch.full((16,), path)} for batch, path in zip(batches, paths, strict=True)]
            obeys_law(Stack, loss_fn, batches, lr=0.02, **settings)

    on(4, run)


@pytest.mark.parametrize("passes", [(1, 2), (2, 1), (2, 3)])
@pytest.mark.parametrize("zero", [0, 3])
@pytest.mark.sweep(every=5)
def test_a_grid_that_parts_ways_after_recording_is_told_so(zero, passes):
    def loss_fn(model, batch, usual, odd):
        return sum(models.mse(model, batch) for _ in range(odd if rank() == 1 else usual))

    def run():
        step, (usual, odd) = fmpt.build_step(loss_fn, tp=2, zero=zero), passes
        train = functools.partial(step, step.init(Stack()), step.shard(models.points()[0]))
        want, _ = train(usual, usual)
        with pytest.raises(fmpt.RankError, match="different paths"):
            train(usual, odd)
        assert same_bits(train(usual, usual)[0], want)

    on(4, run)


def test_a_rank_that_builds_its_step_anew_has_recorded_nothing_and_hangs_nobody():
    def run():
        build = functools.partial(fmpt.build_step, models.mse, zero=3)
        step, batch = build(), models.points()[0]
        state = step.init(ReversedAndRepeated())
        want, _ = step(state, batch)
        assert same_bits((build() if rank() else step)(state, batch)[0], want)

    on(2, run)

"""Ctrl-C at any time leaves every rank with the same usable state."""

import os
import random
import signal
import threading
import time

import pytest
import torch

import fmpt
from fmpt.runtime import interrupts
from tests import models
from tests.oracle import same_bits
from tests.programs import LIMIT, LONG
from tests.ranks import on, own_ranks, rank, world

(BATCH,) = models.points(1)


def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def start(*transforms, loss=models.mse, **settings):
    torch.manual_seed(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts without it
    step = fmpt.build_step(loss, *transforms, **settings)
    return step, step.init(models.mlp())


def after(calls, **settings):
    step, state = start(**settings)
    for _ in range(calls):
        state, _ = step(state, step.shard(BATCH))
    return state


@pytest.fixture(autouse=True)
def patient_ranks():
    """However busy the machine, a signal that is on its way is waited for."""
    on(2, lambda: setattr(interrupts, "SPREAD", 5))
    yield
    on(2, lambda: setattr(interrupts, "SPREAD", 1.0))


@pytest.mark.parametrize("hook", ["forward", "adjust", "write", "finish"])
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_in_each_hook(hook, donate, ranks):
    def interrupted(inner, *args):
        ctrl_c()
        return inner(*args)

    def run():
        step, state = start(fmpt.Transform("interrupted", **{hook: interrupted}), zero=2, donate=donate)
        with pytest.raises(KeyboardInterrupt):
            step(state, step.shard(BATCH))
        has_stepped = donate and (ranks > 1 or hook != "forward")
        assert same_bits(state, after(int(has_stepped), zero=2))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    on(ranks, run)


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_at_random_times(donate, ranks, tmp_path):
    def run():
        delays = random.Random(rank())
        step, state = start(zero=3, donate=donate)
        for _ in range(50 if LONG else 4):
            timer = threading.Timer(0.01 + delays.random() / 100, ctrl_c)
            try:
                timer.start()
                while True:
                    state, _ = step(state, step.shard(BATCH))
            except KeyboardInterrupt:
                state = fmpt.recover(state)
                fmpt.save(state, tmp_path)
        assert same_bits(fmpt.load(tmp_path, state), after(int(state.calls), zero=3))

    on(ranks, run)


def test_a_rank_that_was_between_two_steps_is_joined_in_its_save(tmp_path):
    def run():
        step, state = start(zero=2, donate=True)
        with pytest.raises(KeyboardInterrupt):
            if rank() == 0:
                ctrl_c()
                time.sleep(LIMIT)
            threading.Timer(0.1, ctrl_c).start()
            step(state, step.shard(BATCH))
        assert fmpt.load(fmpt.save(state, tmp_path), state).calls == 0

    on(2, run)


def test_an_interrupt_that_one_rank_raises_is_raised_by_all():
    def loss(model, batch):
        if rank() == 1 and len(batch["x"]) == 5:
            raise KeyboardInterrupt
        return models.mse(model, batch)

    def run():
        step, state = start(loss=loss, zero=3, donate=True)
        with pytest.raises(KeyboardInterrupt):
            step(state, step.shard(BATCH))
        assert step(state, BATCH)[0].step == 1

    on(2, run)


def test_a_second_interrupt_stops_at_once_and_hangs_nobody():
    def loss(model, batch):
        while rank() == 1:
            ctrl_c()
            time.sleep(0.2)
        return models.mse(model, batch)

    def run():
        step, state = start(loss=loss)
        with pytest.raises(KeyboardInterrupt if rank() else fmpt.RankError):
            step(state, BATCH)

    with own_ranks(2) as ranks:
        ranks.run(run)


def test_the_programs_own_handler_is_left_to_it():
    def loss(model, batch):
        ctrl_c()
        return models.mse(model, batch)

    (step, state), seen = start(loss=loss), []
    signal.signal(signal.SIGINT, lambda *args: seen.append(1))
    try:
        assert step(state, BATCH)[0].step == 1 and seen
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_fit_saves_and_gives_up_its_state(donate, ranks, tmp_path):
    def run():
        step, state = start(zero=2, donate=donate)
        options = {"shard": True, "progress": False, "callbacks": [lambda run: (run.calls == 3 and ctrl_c()) or None]}
        with pytest.raises(KeyboardInterrupt):
            fmpt.fit(step, state, [BATCH] * 9, checkpoint=tmp_path, **options)
        want = after(3, zero=2)
        assert same_bits(fmpt.recover(state), want) and same_bits(fmpt.load(tmp_path, want), want)
        assert state.calls == (3 if donate else 0)

    on(ranks, run)


def test_recover_follows_donations_and_keeps_no_chain():
    step, first = start(donate=True)
    state = first
    for _ in range(3):
        state, _ = step(state, BATCH)
    assert same_bits(fmpt.recover(first), after(3)) and fmpt.recover(state).calls == 3
    step(state.replace(lr_factor=0.5), BATCH)
    with pytest.raises(fmpt.StateError, match="not known"):
        fmpt.recover(first)


def test_states_of_different_calls_are_not_saved_as_one(tmp_path):
    def run():
        states = after(0), after(1)
        with pytest.raises(fmpt.ConfigError, match="a state after 0 calls where rank 1 has a state after 1 calls"):
            fmpt.save(states[rank()], tmp_path)
        assert world() == 2 and not os.listdir(tmp_path)

    on(2, run)

"""Ranks are killed at random moments of saving: 6 times, or 100 in the long profile."""

import concurrent.futures
import contextlib
import itertools
import random
import time

import pytest
import torch

import fmpt
from tests.programs import LIMIT, LONG
from tests.ranks import own_ranks

KILLS = 100 if LONG else 6


def numbered(number, zero):
    state = fmpt.build_step(len, zero=zero).init({name: torch.full((300, 300), float(number)) for name in "abcd"})
    return state.replace(calls=number, opt_state={**state.opt_state, "exp_avg": state.master})


def keep_saving(folder, first, keep):
    states = [numbered(first, 2), numbered(first + 1, 2)]
    with contextlib.suppress(fmpt.RankError):
        for at in itertools.count():
            fmpt.save(states[at % 2], folder, meta=first + at % 2, keep=keep)


def wait_for_a_save(folder, number):
    deadline = time.monotonic() + LIMIT
    while time.monotonic() < deadline:
        with contextlib.suppress(fmpt.CheckpointError):  # the folder is being replaced as it is read
            if fmpt.read_meta(folder) >= number:
                return
        time.sleep(0.01)
    pytest.fail("nothing was saved")


@pytest.mark.parametrize("keep", [None, 1])
def test_the_old_or_the_new_checkpoint_loads_whole(keep, tmp_path):
    chance, like = random.Random(0), numbered(0, 0)
    fmpt.save(like, tmp_path, meta=0, keep=keep)
    for turn in range(1, KILLS // 2 + 1):
        with own_ranks(2) as ranks:
            ranks.send(keep_saving, tmp_path, 2 * turn, keep)
            wait_for_a_save(tmp_path, 2 * turn)
            time.sleep(chance.uniform(0, 0.1))
            victims = chance.choice([[0], [1], [0, 1]])
            for victim in victims:
                ranks.workers[victim][0].kill()
            assert all(pipe.poll(LIMIT) for _, pipe in ranks.workers), "a survivor hangs"
        state, number = fmpt.load(tmp_path, like), fmpt.read_meta(tmp_path)
        assert number in (2 * turn, 2 * turn + 1) and state.calls == number
        assert all(
            part.eq(number).all() for flat in (state.master, state.opt_state["exp_avg"]) for part in flat.values()
        )
    fmpt.save(like, tmp_path, keep=keep)
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == 2  # what the kills left behind is gone


@pytest.mark.parametrize("keep", [None, 1])
def test_two_jobs_that_save_to_one_folder_take_turns(keep, tmp_path):
    def job(number):
        state = numbered(number, 0)
        for _ in range(100 if LONG else 20):
            fmpt.save(state, tmp_path, keep=keep)
            loaded = fmpt.load(tmp_path, state)
            assert all(part.eq(loaded.calls).all() for part in loaded.master.values())

    with concurrent.futures.ThreadPoolExecutor(2) as jobs:  # the lock belongs to an open file, not to a process
        list(jobs.map(job, [1, 2]))

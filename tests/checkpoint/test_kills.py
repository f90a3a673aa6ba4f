"""Ranks are killed at random moments of saving. FMPT_KILLS sets how many times."""

import contextlib
import os
import random
import time

import pytest
import torch

import fmpt
from tests.ranks import Ranks

KILLS = int(os.environ.get("FMPT_KILLS", 6))


def numbered(number, zero):
    state = fmpt.build_step(len, zero=zero).init({name: torch.full((300, 300), float(number)) for name in "abcd"})
    return state.replace(calls=number, opt_state={**state.opt_state, "exp_avg": state.master})


def keep_saving(folder, first, keep):
    states = [numbered(first, 2), numbered(first + 1, 2)]
    with contextlib.suppress(fmpt.RankError):
        for at in range(2000):
            fmpt.save(states[at % 2], folder, meta=first + at % 2, keep=keep)


@pytest.mark.timeout(60 + 5 * KILLS)
@pytest.mark.parametrize("keep", [None, 1])
def test_the_old_or_the_new_checkpoint_loads_whole(keep, tmp_path):
    chance, like = random.Random(0), numbered(0, 0)
    fmpt.save(like, tmp_path, meta=0, keep=keep)
    seen = [0]
    for turn in range(1, KILLS // 2 + 1):
        ranks = Ranks(2)
        try:
            ranks.run(lambda: numbered(0, 2) and None)
            ranks.send(keep_saving, tmp_path, 2 * turn, keep)
            time.sleep(chance.uniform(0.03, 0.3))
            victims = chance.choice([[0], [1], [0, 1]])
            for victim in victims:
                ranks.workers[victim][0].kill()
            assert all(pipe.poll(10) for _, pipe in ranks.workers), "a survivor hangs"
        finally:
            ranks.stop()
        state, number = fmpt.load(tmp_path, like), fmpt.read_meta(tmp_path)
        assert number in (seen[-1], 2 * turn, 2 * turn + 1) and state.calls == number
        assert all(
            part.eq(number).all() for flat in (state.master, state.opt_state["exp_avg"]) for part in flat.values()
        )
        seen.append(number)
    assert len(set(seen)) > 1
    fmpt.save(like, tmp_path, keep=keep)
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == 2  # what the kills left behind is gone

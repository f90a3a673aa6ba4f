"""Times two programs that each own their loop and their processes, by letting them run a few steps in turn."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch.distributed as dist

import fmpt


class Clock:
    """One rank's. After each turn it waits while the same rank of the other program has one."""

    def __init__(self, inbox, outbox, steps_a_turn):
        self.inbox, self.outbox, self.steps_a_turn = inbox, outbox, steps_a_turn
        self.seconds, self.start = [], time.perf_counter()

    def step_has_ended(self, *unused):
        self.seconds.append(time.perf_counter() - self.start)
        if len(self.seconds) % self.steps_a_turn == 0:
            self.outbox.write(b".")
            self.inbox.read(1)  # which also returns once the other program has ended
        self.start = time.perf_counter()


def in_turns(programs, ranks, steps_a_turn):
    """For each of two `program(clock)`, its mean seconds a step in each turn.

    The first turn is left out. So is the first step of every turn, which brings the program back into the caches.
    """
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as threads:
        for rank in range(ranks):
            os.mkfifo(Path(folder, f"{rank}-0"))
            os.mkfifo(Path(folder, f"{rank}-1"))
        runs = [
            threads.submit(fmpt.launch, _timed, ranks, (program, folder, side, steps_a_turn))
            for side, program in enumerate(programs)
        ]
        return [np.reshape(run.result(), (-1, steps_a_turn))[1:, 1:].mean(1).tolist() for run in runs]


def _timed(program, folder, side, steps_a_turn):
    """Opening a named pipe waits for its other end, so both sides open the two in one order."""
    first, second = (Path(folder, f"{dist.get_rank()}-{reader}") for reader in (0, 1))
    if side == 0:
        with first.open("rb", 0) as inbox, second.open("wb", 0) as outbox:
            program(clock := Clock(inbox, outbox, steps_a_turn))
    else:
        with first.open("wb", 0) as outbox, second.open("rb", 0) as inbox:
            inbox.read(1)
            program(clock := Clock(inbox, outbox, steps_a_turn))
    return clock.seconds

"""Live groups of ranks that many tests share, because starting a rank takes seconds."""

import atexit
import contextlib
import gc
import multiprocessing
import os
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait

import cloudpickle
import torch
import torch.distributed as dist

from fmpt.sharding.comm.connections import start_group
from fmpt.sharding.layout import bucketing
from tests import cuda
from tests.programs import LIMIT

CONTEXT = multiprocessing.get_context("forkserver")
# Ranks would each import these too. A library may start CUDA as it is imported, and a fork could then not use it.
_LIBRARIES = [] if cuda.WANTED and not cuda.SIMULATED else ["peft.tuners.lora.bnb", "transformers.trainer", "lightning"]
CONTEXT.set_forkserver_preload([*_LIBRARIES, "tests.preload"])


def set_survivors_aside():
    """Collect garbage, and spare later collections all that is left.

    One that visits torch and transformers takes longer than most tests, and the Trainer and each retry make one.
    """
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings report their objects as leaked


def _serve(rank, size, store, pipe):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    cuda.prepare_rank(size)
    start_group(dist.FileStore(store, size), rank, size, rank)
    while True:
        try:
            function, args, kwargs, bucketing.SMALLEST = cloudpickle.loads(pipe.recv_bytes())
            pipe.send_bytes(cloudpickle.dumps((True, function(*args, **kwargs))))
        except EOFError:
            os._exit(0)
        except BaseException:
            pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc(limit=-6))))
        set_survivors_aside()


class Ranks:
    def __init__(self, size):
        self.size, self.workers = size, []

    def start(self):
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(
                target=_serve, args=(rank, self.size, f"{self.folder.name}/store", theirs), daemon=True
            )
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []

    def send(self, function, *args, **kwargs):
        if not self.workers:
            self.start()
        for _, pipe in self.workers:
            pipe.send_bytes(cloudpickle.dumps((function, args, kwargs, bucketing.SMALLEST)))

    def answer(self, rank):
        """One rank's result of what was sent."""
        pipe = self.workers[rank][1]
        assert pipe.poll(LIMIT), f"rank {rank} of {self.size} hangs"
        passed, result = cloudpickle.loads(pipe.recv_bytes())
        assert passed, f"rank {rank} of {self.size}:\n{result}"
        return result

    def run(self, function, *args, **kwargs):
        """Every rank's result. A rank that raises or hangs fails the test, and the group is replaced."""
        self.send(function, *args, **kwargs)
        waiting, results = {pipe: rank for rank, (_, pipe) in enumerate(self.workers)}, {}
        try:
            while waiting:
                ready = wait(list(waiting), LIMIT)
                assert ready, f"ranks {list(waiting.values())} hang"
                for rank in map(waiting.pop, ready):
                    results[rank] = self.answer(rank)
        except BaseException:
            self.stop()
            raise
        return [results[rank] for rank in range(self.size)]


_groups = {}


def on(size, function, *args, **kwargs):
    """Run `function` on `size` ranks, and give each one's result. One rank is this process."""
    if size == 1:
        return [function(*args, **kwargs)]
    return _groups.setdefault(size, Ranks(size)).run(function, *args, **kwargs)


@contextlib.contextmanager
def own_ranks(size):
    """For tests that break their process groups."""
    ranks = Ranks(size)
    try:
        yield ranks
    finally:
        ranks.stop()


def stop_all():
    for group in _groups.values():
        group.stop()


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1

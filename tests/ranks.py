"""Live groups of ranks that many tests share, because starting a rank takes seconds."""

import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait

import cloudpickle
import torch
import torch.distributed as dist

from fmpt.sharding.mesh import start_group

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preload"])
LIMIT = 120


def _serve(rank, size, store, pipe):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    start_group(dist.FileStore(store, size), rank, size, rank)
    while True:
        try:
            function, args, kwargs = cloudpickle.loads(pipe.recv_bytes())
            pipe.send_bytes(cloudpickle.dumps((True, function(*args, **kwargs))))
        except EOFError:
            os._exit(0)
        except BaseException:
            pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc(limit=-6))))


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
            pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))

    def run(self, function, *args, **kwargs):
        """Every rank's result. A rank that raises or hangs fails the test, and the group is replaced."""
        self.send(function, *args, **kwargs)
        pipes, results, deadline = [pipe for _, pipe in self.workers], {}, time.monotonic() + LIMIT
        try:
            while len(results) < self.size:
                ready = wait([pipe for pipe in pipes if pipe not in results], deadline - time.monotonic())
                assert ready, f"ranks {[at for at, pipe in enumerate(pipes) if pipe not in results]} hang"
                for pipe in ready:
                    passed, results[pipe] = cloudpickle.loads(pipe.recv_bytes())
                    assert passed, f"rank {pipes.index(pipe)} of {self.size}:\n{results[pipe]}"
        except BaseException:
            self.stop()
            raise
        return [results[pipe] for pipe in pipes]


_groups = {}


def on(size, function, *args, **kwargs):
    """Run `function` on `size` ranks, and give each one's result. One rank is this process."""
    if size == 1:
        return [function(*args, **kwargs)]
    return _groups.setdefault(size, Ranks(size)).run(function, *args, **kwargs)


def stop_all():
    for group in _groups.values():
        group.stop()


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1

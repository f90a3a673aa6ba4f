"""Recycles large host buffers, because touching fresh pages costs several times more than the work done on them."""

import contextlib
import itertools
import mmap
import weakref
from collections import defaultdict

import torch
from torch import Tensor

_SMALL = 1 << 16  # bytes; below this, malloc recycles well enough
KEPT = 1 << 25
# Buffers that all start on a page compete for the same cache sets, which slows a kernel that walks five at once.
_STAGGERS = itertools.cycle([64 * (13 * turn % 61) for turn in range(61)])


class Pool:
    """Hands out uninitialised flat tensors, and takes each back when its last view dies.

    Only host memory is pooled: torch already caches device memory.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[memoryview]] = defaultdict(list)

    def empty(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        nbytes = size * dtype.itemsize
        if nbytes < _SMALL or device.type != "cpu":
            return torch.empty(size, dtype=dtype, device=device)
        free = self._free[nbytes]
        memory = free.pop() if free else _map(nbytes)
        lease = memoryview(memory)
        weakref.finalize(lease, _give_back, weakref.ref(self), memory).atexit = False
        return torch.frombuffer(lease, dtype=dtype)

    def brief(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Like `empty`, for a buffer in flight. A huge one is not kept, or it would add to every later peak."""
        huge = device.type == "cpu" and size * dtype.itemsize > KEPT
        return zeros(size, dtype, device) if huge else self.empty(size, dtype, device)


def zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Flat zeros. Large ones on the host are fresh huge pages, which the system zeroes when they are first touched."""
    if size * dtype.itemsize < _SMALL or device.type != "cpu":
        return torch.zeros(size, dtype=dtype, device=device)
    return torch.frombuffer(_map(size * dtype.itemsize), dtype=dtype)


def _map(nbytes: int) -> memoryview:
    start = next(_STAGGERS)
    memory = mmap.mmap(-1, start + nbytes, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages on request
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[start:]


def _give_back(owner: "weakref.ref[Pool]", memory: memoryview) -> None:
    pool = owner()
    if pool is not None:
        pool._free[len(memory)].append(memory)

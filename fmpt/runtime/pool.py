"""Recycles large host buffers, because touching fresh pages costs several times more than the work done on them."""

import contextvars
import ctypes
import functools
import itertools
import math
import mmap
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fmpt._compat import storage_users

_SMALL = 1 << 16  # bytes; below this, malloc recycles well enough
KEPT = 1 << 25  # bytes; above this, `brief` does not pool a buffer
_PAGE = 4096
_AGES = 3  # a step that does not donate writes where the state of two steps ago was
# Buffers that all start on a page compete for the same cache sets, which slows a kernel that walks five at once.
_STAGGERS = itertools.cycle([64 * (13 * number % 61) for number in range(61)])
_Memory = tuple[torch.UntypedStorage, int]  # and where in it to start


class Pool:
    """Hands out uninitialised flat tensors, and uses each again once its last view has died.

    Only host memory is pooled: torch already caches device memory.
    """

    def __init__(self) -> None:
        # By size, the buffers that were last taken in this step, in the one before, and in the one before that.
        self._by_age: deque[defaultdict[int, deque[_Memory]]] = deque([defaultdict(deque)], maxlen=_AGES)
        self._lock = threading.Lock()

    def empty(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Give an uninitialised flat tensor of `size` elements."""
        nbytes = size * dtype.itemsize
        if nbytes < _SMALL or device.type != "cpu":
            return torch.empty(size, dtype=dtype, device=device)
        with self._lock:
            storage, start = self._unused(nbytes) or _allocate(nbytes)
            self._by_age[0][nbytes].append((storage, start))
            return _tensor(storage, start, size, dtype)

    def brief(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Give a buffer as `empty` does, for data in flight.

        A huge one is not kept, or it would add to every later peak.
        """
        if device.type == "cpu" and size * dtype.itemsize > KEPT:
            return _unpooled(size, dtype)
        return self.empty(size, dtype, device)

    def end_step(self) -> None:
        """Let go of what recent steps have not taken. A state that still holds such a buffer keeps it."""
        with self._lock:
            self._by_age.appendleft(defaultdict(deque))

    def release(self) -> None:
        """Let go of all buffers, since memory is short. Those that are in use last as long as their views."""
        with self._lock:
            self._by_age = deque([defaultdict(deque)], maxlen=_AGES)

    def _unused(self, nbytes: int) -> _Memory | None:
        """Take out a buffer that has no views: the youngest first, so that those which are not needed grow old."""
        for by_size in self._by_age:
            buffers = by_size[nbytes]
            for at, (storage, start) in enumerate(buffers):
                if storage_users(storage) == 1:
                    del buffers[at]
                    return storage, start
        return None


of_this_call: contextvars.ContextVar[Pool] = contextvars.ContextVar("fmpt_pool")


def recycled(shape: Sequence[int], like: Tensor) -> Tensor:
    """Give an uninitialised tensor from the running call's pool.

    It seems to own its storage, so autograd adds in place.
    """
    size = math.prod(shape)
    pool = of_this_call.get(None)
    if pool is None or type(like) is not Tensor or not like.is_cpu or size * like.itemsize < _SMALL:
        return like.new_empty(shape)
    memory = pool.empty(size * like.itemsize, torch.uint8, like.device).numpy()
    return torch.frombuffer(memory, dtype=like.dtype).resize_(shape)


def zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Make flat zeros, which on the host are placed as a pool's buffers are."""
    if size * dtype.itemsize < _SMALL or device.type != "cpu":
        return torch.zeros(size, dtype=dtype, device=device)
    return _unpooled(size, dtype).zero_()


def _unpooled(size: int, dtype: torch.dtype) -> Tensor:
    storage, start = _allocate(size * dtype.itemsize)
    return _tensor(storage, start, size, dtype)


def _allocate(nbytes: int) -> _Memory:
    """Allocate host memory. It is torch's own, since no other can be copied on write."""
    storage = torch.empty(nbytes + _PAGE, dtype=torch.uint8, device="cpu").untyped_storage()
    if sys.platform == "linux":  # only it has huge pages on request
        ahead = storage.data_ptr() % mmap.PAGESIZE
        _madvise()(storage.data_ptr() - ahead, ahead + storage.nbytes(), mmap.MADV_HUGEPAGE)
    return storage, (next(_STAGGERS) - storage.data_ptr()) % _PAGE


def _tensor(storage: torch.UntypedStorage, start: int, size: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, start // dtype.itemsize, (size,), (1,))


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))

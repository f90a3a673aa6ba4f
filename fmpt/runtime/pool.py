"""Recycles large host buffers, because touching fresh pages costs several times more than the work done on them."""

import ctypes
import functools
import itertools
import mmap
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable

import torch
from torch import Tensor

from fmpt._compat import storage_users

_SMALL = 1 << 16  # bytes; below this, malloc recycles well enough
KEPT = 1 << 25
_PAGE = 4096
# Buffers that all start on a page compete for the same cache sets, which slows a kernel that walks five at once.
_STAGGERS = itertools.cycle([64 * (13 * turn % 61) for turn in range(61)])


class Pool:
    """Hands out uninitialised flat tensors, and uses each again once its last view has died.

    Only host memory is pooled: torch already caches device memory.
    """

    def __init__(self) -> None:
        self._buffers: defaultdict[int, deque[tuple[torch.UntypedStorage, int]]] = defaultdict(deque)
        self._lock = threading.Lock()

    def empty(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        nbytes = size * dtype.itemsize
        if nbytes < _SMALL or device.type != "cpu":
            return torch.empty(size, dtype=dtype, device=device)
        with self._lock:
            buffers = self._buffers[nbytes]
            for _ in range(len(buffers)):
                buffers.rotate(-1)  # buffers come back in about the order in which they were taken
                if storage_users(buffers[-1][0]) == 1:
                    return _tensor(*buffers[-1], size, dtype)
            buffers.append(_allocate(nbytes))
            return _tensor(*buffers[-1], size, dtype)

    def brief(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Like `empty`, for a buffer in flight. A huge one is not kept, or it would add to every later peak."""
        if device.type == "cpu" and size * dtype.itemsize > KEPT:
            return _tensor(*_allocate(size * dtype.itemsize), size, dtype)
        return self.empty(size, dtype, device)


def zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Flat zeros, which on the host are placed as a pool's buffers are."""
    if size * dtype.itemsize < _SMALL or device.type != "cpu":
        return torch.zeros(size, dtype=dtype, device=device)
    return _tensor(*_allocate(size * dtype.itemsize), size, dtype).zero_()


def _allocate(nbytes: int) -> tuple[torch.UntypedStorage, int]:
    """Memory, and where in it to start. It is torch's own, since no other can be copied on write."""
    storage = torch.empty(nbytes + _PAGE, dtype=torch.uint8, device="cpu").untyped_storage()
    if sys.platform == "linux":  # only it has huge pages on request
        ahead = storage.data_ptr() % mmap.PAGESIZE
        _madvise()(storage.data_ptr() - ahead, ahead + storage.nbytes(), mmap.MADV_HUGEPAGE)
    return storage, (next(_STAGGERS) - storage.data_ptr()) % _PAGE


def _tensor(storage: torch.UntypedStorage, start: int, size: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, start // dtype.itemsize, (size,), (1,))


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )

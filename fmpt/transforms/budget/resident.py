"""Holds a process on the CPU to a budget. The system would not refuse it memory, but swap or kill it.

A limit on its address space would fail any thread's next `malloc`, which many libraries answer with `abort`. So a
`Guard` looks at each operator before it runs, and raises as a GPU's allocator would.
"""

import ctypes
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor

from fmpt._compat import QuietDispatchMode
from fmpt.report import size_text
from fmpt.runtime.pool import Pool
from fmpt.transforms.budget.allocations import estimator_of

RESERVE = 16 << 20  # bytes, for kernels' scratch space, Python's objects, and code that is paged in
_NEVER_REFUSED = 1 << 14  # bytes. The tensors of votes are smaller, and a vote must not fail.

_process = functools.cache(psutil.Process)  # making one takes twice as long as asking it
trims = 0  # how often free pages have been given back to the system


def held() -> int:
    """Give the resident bytes of this process."""
    return _process(os.getpid()).memory_info().rss


def make_room(limit: int, nbytes: int, pool: Pool | None = None) -> int:
    """Give back to the system what is free, as far as `nbytes` more need that. Gives what would be left over."""
    global trims
    room = limit - RESERVE - nbytes
    spare = room - held()
    if spare < 0:
        trims += 1
        _trim()(0)
        spare = room - held()
    if spare < 0 and pool is not None:
        pool.release()
        _trim()(0)
        spare = room - held()
    return spare


@functools.cache
def _trim() -> Callable[[int], object]:
    """Only glibc keeps freed pages until it is asked for them."""
    try:
        return ctypes.CDLL(None).malloc_trim
    except (AttributeError, OSError, TypeError):
        return abs


class Guard(QuietDispatchMode):
    """Refuses an operator whose results would take the process over its `limit`."""

    def __init__(self, limit: int, pool: Pool) -> None:
        super().__init__()
        self._limit = limit
        self._pool = pool
        self._credit = 0.0  # bytes that may be allocated before the next look at the process

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if types and any(kind is not Tensor for kind in types):
            return NotImplemented  # the subclass comes first, and its own operators come here
        kwargs = kwargs or {}
        estimate = estimator_of(op)
        if estimate is not None:
            nbytes = estimate(args, kwargs)
            self._credit -= nbytes
            if self._credit < 0 and nbytes > _NEVER_REFUSED:
                self._require(math.ceil(nbytes))
        return op(*args, **kwargs)

    def _require(self, nbytes: int) -> None:
        spare = make_room(self._limit, nbytes, self._pool)
        if spare < 0:
            raise torch.OutOfMemoryError(
                f"The process holds {size_text(held())}, and {size_text(nbytes)} more would leave less than "
                f"{size_text(RESERVE)} of its budget of {size_text(self._limit)}."
            )
        self._credit = spare / 2  # the other half is for what the estimates miss

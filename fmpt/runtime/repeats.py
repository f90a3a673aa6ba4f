"""Loops whose turns all cost the same. `fmpt.plan` traces two turns of such a loop, however long a row is."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import TypeVar

from fmpt._compat import is_faking

T = TypeVar("T")
times: contextvars.ContextVar[float] = contextvars.ContextVar("fmpt_repeats", default=1)  # that the running code counts


def alike(turns: Sequence[T]) -> Iterator[T]:
    """Yield each of `turns`. On fake tensors the first stands for all but the last."""
    if len(turns) <= 2 or not is_faking():
        yield from turns
        return
    with counted(len(turns) - 1):
        yield turns[0]
    yield turns[-1]


@contextlib.contextmanager
def counted(count: float) -> Iterator[None]:
    """Give a scope whose arithmetic and messages a trace counts so many times."""
    before = times.get()
    times.set(before * count)
    try:
        yield
    finally:
        times.set(before)

"""A hook around the recomputations of `torch.utils.checkpoint`, whoever has asked for them."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from fmpt._compat import wrapping_recomputations
from fmpt.runtime.scopes import ProcessWide, holding

Recompute = Callable[..., Any]
Wrap = Callable[[Recompute], Recompute]

_wraps: contextvars.ContextVar[tuple[Wrap, ...]] = contextvars.ContextVar("fmpt_recomputations", default=())


class AroundRecomputations:
    """A scope in which each checkpoint of this thread recomputes with what `wrap` gives before its first run."""

    def __init__(self, wrap: Wrap) -> None:
        self._wrap = wrap

    def __enter__(self) -> None:
        _patch.__enter__()
        _wraps.set((*_wraps.get(), self._wrap))

    def __exit__(self, *error: object) -> None:
        _wraps.set(_wraps.get()[:-1])
        _patch.__exit__()


@contextlib.contextmanager
def only_around_recomputations(wrap: Wrap) -> Iterator[None]:
    """Open such a scope, in which those outside it do not count."""
    with _patch, holding(_wraps, (wrap,)):
        yield


def _wrapped(recompute: Recompute) -> Recompute:
    for wrap in dict.fromkeys(_wraps.get()):
        recompute = wrap(recompute)
    return recompute


_patch = ProcessWide(lambda: wrapping_recomputations(_wrapped))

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
    """A scope in which each checkpoint of this thread recomputes with what `wrap` gives before its first run.

    The wraps of later scopes lie around those of earlier ones, unless a scope `is_innermost`.
    """

    def __init__(self, wrap: Wrap, is_innermost: bool = False) -> None:
        self._wrap = wrap
        self._is_innermost = is_innermost

    def __enter__(self) -> None:
        _patch.__enter__()
        wraps = _wraps.get()
        _wraps.set((self._wrap, *wraps) if self._is_innermost else (*wraps, self._wrap))

    def __exit__(self, *error: object) -> None:
        wraps = _wraps.get()
        _wraps.set(wraps[1:] if self._is_innermost else wraps[:-1])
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

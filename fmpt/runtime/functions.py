"""Autograd Functions: a hook around those of other libraries, which torch lacks, and a rule for our own."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from fmpt._compat import function_of, wrapping_function_apply
from fmpt.runtime.scopes import ProcessWide

Kind = TypeVar("Kind", bound=type)
Wrapper = Callable[..., Any]  # takes the Function's `apply`, and then its arguments

_wrappers: contextvars.ContextVar[tuple[Wrapper, ...]] = contextvars.ContextVar("fmpt_functions", default=())


@contextlib.contextmanager
def around_functions(wrapper: Wrapper) -> Iterator[None]:
    """In this thread, send each `Function.apply` through `wrapper`, and then through those of the scopes outside."""
    token = _wrappers.set((*_wrappers.get(), wrapper))
    try:
        with _wrapped_apply:
            yield
    finally:
        _wrappers.reset(token)


def _apply(function: type, apply: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    if not function.__module__.startswith("fmpt."):  # ours know what to do with our weights
        for wrapper in _wrappers.get():
            apply = functools.partial(wrapper, apply)
    return apply(*args, **kwargs)


_wrapped_apply = ProcessWide(lambda: wrapping_function_apply(_apply))


def is_of_a_library(node: Any) -> bool:
    """Tell whether a node of the autograd graph is that of a Function which is not ours."""
    function = function_of(node)
    return function is not None and not function.__module__.startswith("fmpt.")


def keeps_none(function: Kind) -> Kind:
    """Make one of our own Functions, of one output, pass a missing gradient on as None.

    Otherwise torch would make up zeros, and the weights would decay.
    """
    kind: Any = function
    forward = kind.forward
    backward = kind.backward

    def forward_that_asks_for_none(ctx: Any, *args: Any) -> Any:
        ctx.set_materialize_grads(False)
        return forward(ctx, *args)

    def backward_unless_none(ctx: Any, grad: Any) -> Any:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        return backward(ctx, grad)

    kind.forward = staticmethod(forward_that_asks_for_none)
    kind.backward = staticmethod(backward_unless_none)
    return function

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

# Each has a wrapper for other libraries' Functions, and perhaps one for ours.
_scopes: contextvars.ContextVar[tuple[tuple[Wrapper, Wrapper | None], ...]] = contextvars.ContextVar(
    "fmpt_functions", default=()
)


@contextlib.contextmanager
def around_functions(wrapper: Wrapper, ours: Wrapper | None = None) -> Iterator[None]:
    """In this thread, send each `Function.apply` through `wrapper`, and then through those of the scopes outside.

    fmpt's own Functions know what to do with its weights, and go through `ours` instead.
    """
    token = _scopes.set((*_scopes.get(), (wrapper, ours)))
    try:
        with _wrapped_apply:
            yield
    finally:
        _scopes.reset(token)


def _apply(function: type, apply: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    is_ours = _is_ours(function)
    for for_libraries, for_ours in _scopes.get():
        wrapper = for_ours if is_ours else for_libraries
        if wrapper:
            apply = functools.partial(wrapper, apply)
    return apply(*args, **kwargs)


_wrapped_apply = ProcessWide(lambda: wrapping_function_apply(_apply))


def function_behind(apply: Any) -> type:
    """Give the Function whose `apply` a wrapper was given."""
    while isinstance(apply, functools.partial):
        apply = apply.args[0]
    return apply.__self__


def is_of_a_library(node: Any) -> bool:
    """Tell whether a node of the autograd graph is that of a Function which is not ours."""
    function = function_of(node)
    return function is not None and not _is_ours(function)


def _is_ours(function: type) -> bool:
    return function.__module__.startswith("fmpt.")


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

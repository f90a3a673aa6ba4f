"""Gives lazy weights true addresses for a library's own kernels, which read memory without asking torch.

A kernel with a gradient is wrapped in an autograd Function. So a weight that is passed to one is held for the length of
its forward, and again for its backward.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from fmpt.runtime.functions import around_functions
from fmpt.runtime.lazy.tensor import LazyTensor, holds


@contextlib.contextmanager
def true_addresses() -> Iterator[None]:
    """Let kernels take the addresses of lazy weights, for the length of a call."""
    with around_functions(_apply), _holding([]):
        yield


@contextlib.contextmanager
def _holding(weights: list[LazyTensor]) -> Iterator[None]:
    with contextlib.ExitStack() as scope:
        token = holds.set((*holds.get(), scope))
        scope.callback(holds.reset, token)
        for weight in weights:
            weight.hold(scope)
        yield


def _apply(apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    weights = []
    for arg in (*args, *kwargs.values()):
        for item in _items(arg):
            if isinstance(item, LazyTensor):
                weights.append(item)
    if not weights:
        return apply(*args, **kwargs)
    with _holding(weights):
        result = apply(*args, **kwargs)
    outputs = result if isinstance(result, tuple) else [result]
    for output in outputs:
        if isinstance(output, Tensor) and output.grad_fn is not None:
            _hold_in_backward(output.grad_fn, weights)
            break
    return result


def _items(arg: Any) -> Any:
    if isinstance(arg, dict):
        return arg.values()
    if isinstance(arg, list | tuple):
        return arg
    return [arg]


def _hold_in_backward(node: Any, weights: list[LazyTensor]) -> None:
    scope = contextlib.ExitStack()

    def before(grads: tuple) -> None:
        if outer := holds.get():
            scope.enter_context(_holding(weights))
            outer[-1].callback(scope.close)  # in case this backward raises

    node.register_prehook(before)
    node.register_hook(lambda *grads: scope.close())

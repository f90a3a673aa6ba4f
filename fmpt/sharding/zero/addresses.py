"""Gives lazy weights true addresses for a library's own kernels, which read memory without asking torch.

A kernel with a gradient is wrapped in an autograd Function. So a weight that is passed to one is held for the length of
its forward, and again for its backward. torch has no hook for that, so `Function.apply` is wrapped during a call.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import optree
from torch import Tensor

from fmpt._compat import wrapping_function_apply
from fmpt.runtime.process_wide import ProcessWide
from fmpt.sharding.zero.lazy import Lazy, holds


@contextlib.contextmanager
def true_addresses() -> Iterator[None]:
    """The scope of a call. A weight whose `data_ptr()` is asked for outside any Function is held to the end of it."""
    with _wrapped_functions, _holding([]):
        yield


@contextlib.contextmanager
def _holding(weights: list[Lazy]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(holds.reset, holds.set(stack))
        for weight in weights:
            weight.hold()
        yield


def _apply(function: type, plain: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    if holds.get(None) is None or function.__module__.startswith("fmpt."):  # ours know what to do with a lazy weight
        return plain(*args, **kwargs)
    weights = [leaf for leaf in optree.tree_leaves((args, kwargs)) if isinstance(leaf, Lazy)]
    if not weights:
        return plain(*args, **kwargs)
    with _holding(weights):
        result = plain(*args, **kwargs)
    for output in result if isinstance(result, tuple) else [result]:
        if isinstance(output, Tensor) and output.grad_fn is not None:
            _hold_in_backward(output.grad_fn, weights)
            break
    return result


def _hold_in_backward(node: Any, weights: list[Lazy]) -> None:
    scope = contextlib.ExitStack()

    def before(grads: tuple) -> None:
        if (outer := holds.get(None)) is not None:
            scope.enter_context(_holding(weights))
            outer.callback(scope.close)  # in case this backward raises

    node.register_prehook(before)
    node.register_hook(lambda *grads: scope.close())


_wrapped_functions = ProcessWide(lambda: wrapping_function_apply(_apply))

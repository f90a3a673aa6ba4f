"""Estimates, from its arguments' shapes, the bytes that an operator on the CPU will allocate.

The meta device would tell exactly, but its kernels are slow, and import the compiler with a hundred megabytes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import schema_of

Estimator = Callable[[tuple, dict], float]


@functools.cache
def estimator_of(op: Any) -> Estimator | None:
    """Give the function of an operator's `args` and `kwargs`, or None if it makes no tensor."""
    schema = schema_of(op)
    if schema is None or op.is_view or schema.is_mutable:
        return None
    results = sum("Tensor" in str(each.type) for each in schema.returns)
    name = schema.name.removeprefix("aten::")
    if not results or name in _VIEWS:
        return None
    if name in _BY_NAME:
        return _BY_NAME[name]
    if torch.Tag.pointwise in op.tags:
        return _broadcast
    for at, argument in enumerate(schema.arguments):
        if argument.name in ("size", "input_sizes") and not argument.kwarg_only:
            return functools.partial(_of_a_size, at)
    return functools.partial(_like_its_inputs, results)


def _tensors(args: tuple) -> list[Tensor]:
    found = []
    for arg in args:
        if isinstance(arg, Tensor):
            found.append(arg)
        elif isinstance(arg, list | tuple):
            found += _tensors(tuple(arg))
    return found


def _itemsize(args: tuple, kwargs: dict) -> int:
    if kwargs.get("dtype") is not None:
        return kwargs["dtype"].itemsize
    return max((arg.itemsize for arg in args if isinstance(arg, Tensor)), default=4)


def _like_its_inputs(results: int, args: tuple, kwargs: dict) -> float:
    """Take each result to be as large as one of the largest inputs."""
    sizes = sorted((tensor.numel() for tensor in _tensors(args)), reverse=True)
    return sum(sizes[:results]) * _itemsize(args, kwargs)


def _broadcast(args: tuple, kwargs: dict) -> float:
    shapes = {arg.shape for arg in args if isinstance(arg, Tensor)}
    lengths: dict[int, int] = {}
    for shape in shapes:
        for dimension, length in enumerate(reversed(shape)):
            lengths[dimension] = max(length, lengths.get(dimension, 0))
    return math.prod(lengths.values()) * _itemsize(args, kwargs)


def _of_a_size(at: int, args: tuple, kwargs: dict) -> float:
    if kwargs.get("device") is not None and kwargs["device"].type != "cpu":
        return 0
    size = args[at] if at < len(args) else ()
    return math.prod(size if isinstance(size, list | tuple) else [size]) * _itemsize(args, kwargs)


def _product(args: tuple, kwargs: dict) -> float:
    first, second = _tensors(args)[-2:]
    return math.prod(first.shape[:-1]) * second.shape[-1] * first.itemsize


def _picked(values: Tensor, dimension: int, indices: Tensor) -> float:
    """Count the bytes of so many slices of `values`."""
    slices = values.shape[dimension] if values.ndim else 1
    return values.numel() / max(slices, 1) * indices.numel() * values.itemsize


def _indexed(args: tuple, kwargs: dict) -> float:
    values, indices = args
    given = [(at, index) for at, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype == torch.bool:
        return _like_its_inputs(1, args, kwargs)
    return _picked(values, *given[0])


def _convolution(args: tuple, kwargs: dict) -> float:
    """oneDNN also makes a copy of the input and of the output in its own order."""
    images, weight, _, stride, _, _, is_transposed, _, groups = args
    growth = weight.shape[0] / math.prod(stride)
    if is_transposed:
        growth = weight.shape[1] * groups * math.prod(stride)
    return images.nbytes * (1 + 2 * growth / images.shape[1])


_VIEWS = {"_unsafe_view", "_lazy_clone", "lift_fresh"}
_BY_NAME: dict[str, Estimator] = {
    **dict.fromkeys(["mm", "addmm", "bmm", "baddbmm"], _product),
    **dict.fromkeys(["cat", "stack"], lambda args, kwargs: sum(each.numel() * each.itemsize for each in args[0])),
    "embedding": lambda args, kwargs: _picked(args[0], 0, args[1]),
    "embedding_dense_backward": lambda args, kwargs: args[2] * args[0].shape[-1] * args[0].itemsize,
    "index_select": lambda args, kwargs: _picked(*args),
    "index": _indexed,
    "repeat": lambda args, kwargs: args[0].numel() * args[0].itemsize * math.prod(args[1]),
    "convolution": _convolution,
    "convolution_backward": lambda args, kwargs: 2 * _like_its_inputs(3, args, kwargs),
}

"""Reads torch's products as what they are for experts: rows that are sorted by expert, times each one's matrix.

Each function takes the arguments of one of torch's, and gives None for a call that it cannot read so.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fmpt._compat import GROUPED_PRODUCTS
from fmpt.runtime.lazy.tensor import is_used_in_parts
from fmpt.runtime.metadata import name_of


def linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    """Do what `F.linear` does."""
    if not is_used_in_parts(weight) or weight.ndim != 2:
        return None
    return _plus(_matmul(input, weight.T), bias)


def _plus(product: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if product is None or bias is None:
        return product
    return product + bias.to(product.dtype)


def _with_a_bias(bias: Any = None, *operands: Any, **options: Any) -> Tensor | None:
    """Do what `addmm` and `baddbmm` do."""
    return _plus(_matmul(*operands, **options), bias)


def _matmul(x: Any = None, matrices: Any = None, *others: Any, **options: Any) -> Tensor | None:
    """Multiply by one expert's matrix, or batch by batch by each expert's."""
    if others or options or not _are_operands(x, matrices):
        return None
    dtype = x.dtype
    if torch.is_autocast_enabled(x.device.type) and torch.float64 not in (dtype, matrices.dtype):
        dtype = torch.get_autocast_dtype(x.device.type)
    elif dtype != matrices.dtype:
        return None
    counts = [math.prod(x.shape[:-1])]
    if matrices.ndim == 3:
        if x.ndim not in (2, 3) or x.shape[:-2] not in [(), (1,), (len(matrices),)]:
            return None
        x = x.expand(len(matrices), -1, -1)
        counts = [x.shape[1]] * len(x)
    result = matrices.times(x.reshape(sum(counts), x.shape[-1]).to(dtype), counts)
    return None if result is None else result.view(*x.shape[:-1], result.shape[1])


def _einsum(equation: Any = None, *operands: Any) -> Tensor | None:
    """Take two operands, of which the weight has one index that is summed over and one that only it has."""
    if len(operands) != 2 or not isinstance(equation, str) or "->" not in equation or "." in equation:
        return None
    given, _, result = equation.replace(" ", "").partition("->")
    pairs = list(zip(given.split(","), operands, strict=False))
    if len(pairs) != 2 or any(not len(labels) == len(set(labels)) == each.ndim for labels, each in pairs):
        return None
    (of_x, x), (of_weight, weight) = sorted(pairs, key=lambda pair: is_used_in_parts(pair[1]))
    summed = [label for label in of_weight if label not in result]
    own = [label for label in of_weight if label in result and label not in of_x]
    if len(summed) != 1 or summed[0] not in of_x or not own or not set(of_x) <= {*result, *summed}:
        return None
    batch = [label for label in of_weight if label not in (*summed, own[-1])]
    rows = [label for label in of_x if label not in of_weight]
    shared = [label for label in batch if label in of_x]
    if sorted(result) != sorted([*batch, *rows, own[-1]]):
        return None
    x = _in_order(x, of_x, [*shared, *rows, *summed])
    lengths = x.shape[len(shared) : -1]
    x = x.reshape(*x.shape[: len(shared)], math.prod(lengths), x.shape[-1])
    product = _matmul(x, _in_order(weight, of_weight, [*batch, *summed, own[-1]]))
    if product is None:
        return None
    product = product.view(*product.shape[:-2], *lengths, product.shape[-1])
    product = _in_order(product, [*batch, *rows, own[-1]], result)
    blanks = [torch.empty_strided(each.shape, each.stride(), device="meta") for each in operands]
    strides = torch.einsum(equation, *blanks).stride()  # a later `view` may need torch's own
    if strides == product.stride():
        return product
    return product.new_empty_strided(product.shape, strides).copy_(product)


def _in_order(tensor: Tensor, labels: Sequence[str], wanted: Sequence[str]) -> Tensor:
    return tensor.permute([labels.index(label) for label in wanted])


def _grouped(x: Any = None, matrices: Any = None, offs: Tensor | None = None, *others: Any, **options: Any) -> Any:
    """Do what `grouped_mm` does with rows that are sorted by expert. Those after the last group give zeros."""
    if offs is None or any(each is not None for each in (*others, *options.values())) or not _are_operands(x, matrices):
        return None
    if (x.ndim, matrices.ndim) != (2, 3) or offs.shape != matrices.shape[:1] or x.dtype != matrices.dtype:
        return None
    counts = offs.diff(prepend=offs.new_zeros(1)).tolist()
    if min(counts) < 0 or sum(counts) > len(x):
        return None
    result = matrices.times(x[: sum(counts)], counts)
    if result is None or len(result) == len(x):
        return result
    return F.pad(result, (0, 0, 0, len(x) - len(result)))


def _are_operands(x: Any, matrices: Any) -> bool:
    if not is_used_in_parts(matrices) or type(x) not in (Tensor, torch.nn.Parameter):
        return False
    if x.layout != torch.strided or x.is_nested or not x.is_floating_point() or x.device != matrices.device:
        return False
    return x.ndim > 0 and matrices.ndim in (2, 3) and x.shape[-1] == matrices.shape[-2]


def _of_dimensions(ndim: int, product: Callable[..., Tensor | None], first: int = 0) -> Callable[..., Tensor | None]:
    """`mm` and `bmm` broadcast nothing, so other shapes are left to torch's own error."""

    def checked(*args: Any, **options: Any) -> Tensor | None:
        shapes = [getattr(each, "shape", ()) for each in args[first:]]
        if any(len(shape) != ndim or shape[:-2] != shapes[0][:-2] for shape in shapes):
            return None
        return product(*args, **options)

    return checked


_BY_NAME: dict[str, Callable[..., Tensor | None]] = {
    **dict.fromkeys(["matmul", "__matmul__"], _matmul),
    "mm": _of_dimensions(2, _matmul),
    "bmm": _of_dimensions(3, _matmul),
    "addmm": _of_dimensions(2, _with_a_bias, first=1),
    "baddbmm": _of_dimensions(3, _with_a_bias, first=1),
    "linear": linear,
    "einsum": _einsum,
}


def reader_of(function: Any) -> Callable[..., Tensor | None] | None:
    """Give what stands for one of torch's functions, if it is a product."""
    if function in GROUPED_PRODUCTS:
        return _grouped
    return _BY_NAME.get(name_of(function))

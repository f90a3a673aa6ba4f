"""What each operator does to a `Formula`. A rule gives a new formula, or several.

It gives None for a use that no formula can express.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fmpt.transforms.fuse.formula import Formula

Rule = Callable[..., Any]
_VIEWS = "transpose permute movedim swapaxes t narrow select chunk split unbind squeeze unsqueeze"


# Moving rows


def _with_rows(formula: Formula, rows: Tensor, axis: int) -> Formula:
    return replace(formula, rows=rows, axis=axis % rows.ndim, moved=True)


def _reshaped(formula: Formula, *sizes: Any) -> Formula | None:
    shape = list(sizes)
    if len(sizes) == 1 and isinstance(sizes[0], Sequence):
        shape = list(sizes[0])
    if formula.axis != formula.rows.ndim - 1 or not shape or not all(isinstance(size, int) for size in shape):
        return None
    takes_the_rest = shape[-1] == -1 and math.prod(shape[:-1]) == formula.rows.numel() > 0
    if shape[-1] != formula.classes and not takes_the_rest:
        return None
    return replace(formula, rows=formula.rows.reshape(*shape[:-1], 1), axis=len(shape) - 1)


def _flattened(formula: Formula, start_dim: int = 0, end_dim: int = -1) -> Formula | None:
    if is_class_axis(formula, end_dim):
        return None
    return _reshaped(formula, *formula.rows.flatten(start_dim, end_dim).shape[:-1], formula.classes)


def _viewing(name: str) -> Rule:
    """The view is taken of the rows' numbers, repeated with a stride of 0. That shows where the classes have gone."""

    def found(formula: Formula, view: Tensor) -> Formula | None:
        axes = [axis for axis in range(view.ndim) if view.stride(axis) == 0 and view.shape[axis] == formula.classes]
        if len(axes) != 1:
            return None
        return _with_rows(formula, view.narrow(axes[0], 0, 1).contiguous(), axes[0])

    def rule(formula: Formula, *args: Any, **kwargs: Any) -> Any:
        views = getattr(formula.rows.expand(formula.shape), name)(*args, **kwargs)
        if isinstance(views, Tensor):
            return found(formula, views)
        parts = tuple(found(formula, view) for view in views)
        return None if None in parts else parts

    return rule


def _indexed(formula: Formula, key: Any) -> Formula | None:
    parts = key if isinstance(key, tuple) else (key,)
    if formula.axis != formula.rows.ndim - 1 or not parts:
        return None
    reaches_the_classes = sum(map(_dimensions_taken, parts)) >= formula.rows.ndim
    if any(part is Ellipsis for part in parts[:-1]):
        reaches_the_classes = True
    takes_all = isinstance(parts[-1], slice) and parts[-1] in (slice(None), slice(formula.classes))
    if reaches_the_classes and not takes_all:
        return None
    return _with_rows(formula, formula.rows[key], -1)


def _selected(formula: Formula, dim: int, index: Tensor) -> Formula | None:
    if is_class_axis(formula, dim):
        return None
    return _with_rows(formula, formula.rows.index_select(dim, index), formula.axis)


def _dimensions_taken(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    if isinstance(part, int | slice):
        return 1
    index = torch.as_tensor(part)
    return index.ndim if index.dtype in (torch.bool, torch.uint8) else 1


# Changing values


def _same(formula: Formula) -> Formula:
    return replace(formula)


def _cast(formula: Formula, dtype: torch.dtype) -> Formula | None:
    """Only a cast that loses nothing."""
    if dtype == formula.dtype:
        return formula
    if dtype not in (torch.float32, formula.inputs[0].dtype):
        return None
    return replace(formula, dtype=dtype)


def _to(formula: Formula, *args: Any, **kwargs: Any) -> Formula | None:
    if any(isinstance(arg, Formula) for arg in args) or kwargs.get("copy"):
        return None
    moved = formula.rows.new_empty(0, dtype=formula.dtype).to(*args, **kwargs)
    if moved.device != formula.rows.device:
        return None
    return _cast(formula, moved.dtype)


def _takes_more(formula: Formula) -> bool:
    """Tell whether a tensor can join the operands, which either all get a gradient or all get none."""
    return formula.is_linear and formula.learns == torch.is_grad_enabled()


def _times(formula: Any, factor: Any) -> Formula | None:
    if not isinstance(formula, Formula):
        formula, factor = factor, formula
    if isinstance(factor, Tensor) and factor.numel() == 1 and factor.ndim <= formula.rows.ndim and _takes_more(formula):
        dtype = torch.result_type(torch.empty(1, dtype=formula.dtype, device="meta"), factor)
        return _cast(formula.computing_in(dtype).with_scale_in_operands(factor.reshape(())), dtype)
    if not isinstance(factor, int | float) or not math.isfinite(factor) or not factor or formula.normalised:
        return None
    if formula.cap is None:
        return replace(formula, scale=formula.scale * factor)
    return replace(formula, cap=formula.cap * factor)


def _divided(formula: Any, divisor: Any) -> Formula | None:
    is_number = isinstance(divisor, int | float) and divisor != 0
    if isinstance(formula, Formula) and (is_number or (isinstance(divisor, Tensor) and divisor.numel() == 1)):
        return _times(formula, 1 / divisor)
    return None


def _negated(formula: Formula) -> Formula | None:
    if formula.normalised:
        return replace(formula, negated=not formula.negated)
    return _times(formula, -1)


def _tanh(formula: Formula) -> Formula | None:
    if not formula.is_linear:
        return None
    return replace(formula, cap=1.0)


def _plus(formula: Any, other: Any) -> Formula | None:
    if not isinstance(formula, Formula):
        formula, other = other, formula
    if not _takes_more(formula) or formula.axis != formula.rows.ndim - 1:
        return None
    if isinstance(other, Formula):
        return _sum_of_terms(formula, other)
    is_by_class = isinstance(other, Tensor) and other.shape[-1:] == (other.numel(),) == (formula.classes,)
    if not is_by_class or other.ndim > formula.rows.ndim:
        return None
    dtype = torch.promote_types(formula.dtype, other.dtype)
    return _cast(_with_bias(formula.computing_in(dtype).with_scale_in_operands(), other), dtype)


def _sum_of_terms(first: Formula, second: Formula) -> Formula | None:
    """Add a head and its adapter."""
    alike = (first.shape, first.learns, first.inputs[0].dtype) == (second.shape, second.learns, second.inputs[0].dtype)
    if not alike or not second.is_linear or first.moved or second.moved:
        return None
    dtype = torch.promote_types(first.dtype, second.dtype)
    if dtype != first.inputs[0].dtype or first.factors is not None or second.factors is not None:
        first = first.widened()
        second = second.widened()
    first = first.with_scale_in_operands()
    second = second.with_scale_in_operands()
    both = replace(first, inputs=first.inputs + second.inputs, weights=first.weights + second.weights)
    if first.factors is not None and second.factors is not None:
        both = replace(both, factors=torch.cat([first.factors, second.factors]))
    return _cast(_with_bias(both, second.bias), dtype)


def _with_bias(formula: Formula, bias: Tensor | None) -> Formula:
    if bias is None:
        return formula
    before = 0 if formula.bias is None else formula.bias
    return replace(formula, bias=bias.reshape(-1) + before)


def _log_softmax(formula: Formula, dim: int | None = None, dtype: Any = None, _stacklevel: int = 3) -> Formula | None:
    if not is_class_axis(formula, dim) or formula.negated:
        return None
    return _cast(replace(formula, normalised=True), dtype or dtype_of_a_loss(formula))


def is_class_axis(logits: Any, dim: object) -> bool:
    """Tell whether `dim` names the axis of the classes, and no other."""
    if isinstance(dim, tuple | list) and len(dim) == 1:
        dim = dim[0]
    return type(dim) is int and dim in (logits.axis, logits.axis - logits.rows.ndim)


def dtype_of_a_loss(formula: Formula) -> torch.dtype:
    """Give the dtype of what autocast would compute from these logits in fp32."""
    if torch.is_autocast_enabled(formula.rows.device.type):
        return torch.float32
    return formula.dtype


# By name. These serve an `Expression` too, since they touch only the rows.
MOVES: dict[str, Rule] = {
    **dict.fromkeys(["view", "reshape"], _reshaped),
    "flatten": _flattened,
    **{name: _viewing(name) for name in _VIEWS.split()},
    "__getitem__": _indexed,
    "index_select": _selected,
    "contiguous": _same,
}
# The operators whose result may be the same memory, or the very same tensor.
ALIASING: dict[str, Rule] = {
    **MOVES,
    "to": _to,
    "type_as": _to,
    "float": lambda formula: _cast(formula, torch.float32),
    "detach": lambda formula: replace(formula, learns=False),
}
COMPUTING: dict[str, Rule] = {
    "mul": _times,
    "__rmul__": _times,
    "div": _divided,
    "true_divide": _divided,
    "add": _plus,
    "__radd__": _plus,
    "clone": _same,
    "tanh": _tanh,
    "neg": _negated,
    "log_softmax": _log_softmax,
}
IN_PLACE: dict[str, Rule] = {"mul_": _times, "div_": _divided, "tanh_": _tanh}

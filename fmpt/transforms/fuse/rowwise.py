"""Which operators work row by row, and so can join an `Expression` or reduce one over the classes.

Each function gives None for any other use.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fmpt.transforms.fuse.expression import Expression, Operand, RowByRow
from fmpt.transforms.fuse.formula import Formula
from fmpt.transforms.fuse.operators import is_class_axis
from fmpt.transforms.fuse.origin import autocast_dtype
from fmpt.transforms.fuse.positions import POINTWISE, Reduction, Result
from fmpt.transforms.fuse.scores import require_classes
from fmpt.transforms.fuse.sweeps import swept

Logits = Formula | Expression
_SOFTMAXES = {"softmax", "log_softmax"}
# By name: the place of `dim` among the arguments.
_REDUCTIONS = {
    **dict.fromkeys(["sum", "nansum", "mean", "logsumexp", "max", "min", "amax", "amin", "argmax", "argmin"], 1),
    **dict.fromkeys(["var", "std", "any", "all", "count_nonzero", "gather"], 1),
    **dict.fromkeys(["topk", "take_along_dim"], 2),
}
_SUMS = {"sum", "nansum", "mean", "var", "std"}
NAMES = {*POINTWISE, *_SOFTMAXES, *_REDUCTIONS, "stack", "kl_div", "cross_entropy"}


@dataclass(frozen=True, eq=False)
class Stack:
    """Logits stacked along a new first axis, as for the mixture in a Jensen-Shannon divergence."""

    parts: tuple[Logits, ...]

    @property
    def shape(self) -> torch.Size:
        """The shape that its values would have."""
        return torch.Size([len(self.parts), *self.parts[0].shape])

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of all its parts."""
        return self.parts[0].dtype

    @property
    def needs_gradient(self) -> bool:
        """Whether a gradient would flow from it to any tensor."""
        return any(part.needs_gradient for part in self.parts)


@dataclass(frozen=True)
class Total:
    """A reduction over all values: the rows' sums, which are then added and divided."""

    sums: Result
    divisor: int
    dtype: torch.dtype


def recorded(name: str, function: Any, args: list, kwargs: dict, always: bool) -> Any:
    """Give an expression, a stack, a total, or the results of a reduction.

    Unless `always`, a gradient through a plain sum is left to whole logits, for which it costs a product less.
    """
    if name == "stack":
        return _stacked(*args, **kwargs)
    if args and isinstance(args[0], Stack):
        return _over_a_stack(name, function, args, kwargs)
    logits = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Logits)]
    if not logits or any(each.axis != each.rows.ndim - 1 or each.shape != logits[0].shape for each in logits):
        return None
    if name in POINTWISE:
        return _pointwise(name, function, args, kwargs)
    if name == "kl_div":
        return _divergence(function, args, kwargs)
    if name == "cross_entropy":
        return _soft_cross_entropy(*args, **kwargs)
    if not args or logits[0] is not args[0] or len(logits) > 1:
        return None
    if name in _SOFTMAXES:
        return _softmax(function, args, kwargs)
    if name in _SUMS and not always and not _is_worth_a_sweep(args[0]):
        return None
    if name in ("sum", "mean") and len(args) == 1 and not kwargs:
        return _total(args[0], 1 if name == "sum" else math.prod(args[0].shape))
    if name in _REDUCTIONS:
        return _reduced(name, function, args, kwargs)
    return None


def _is_worth_a_sweep(logits: Logits) -> bool:
    return _has_a_softmax(logits) or not logits.needs_gradient or not torch.is_grad_enabled()


def _has_a_softmax(arg: Any) -> bool:
    if isinstance(arg, Formula):
        return arg.normalised
    return isinstance(arg, Expression) and arg.has_a_softmax


def applied(function: Callable[..., Any], args: list) -> tuple[Expression, Any]:
    """Make the expression for a function of matrices. Also gives the function's result for no rows."""
    like = next(arg for arg in args if isinstance(arg, Logits))
    blank = function(*map(_without_rows, args))
    dtype = blank.dtype if isinstance(blank, Tensor) else like.dtype
    device = like.rows.device
    rows = torch.arange(like.rows.numel(), device=device).view(like.rows.shape)
    modes = torch.is_grad_enabled(), autocast_dtype(device)
    has_a_softmax = any(map(_has_a_softmax, args))
    return Expression(function, tuple(args), rows, like.axis, like.classes, dtype, *modes, has_a_softmax), blank


def _without_rows(arg: Any) -> Any:
    if isinstance(arg, Logits):
        blank = arg.rows.new_empty(0, arg.classes, dtype=arg.dtype)
        return blank.requires_grad_(blank.is_floating_point() and arg.needs_gradient)
    if isinstance(arg, Operand):
        return arg.values if arg.rows is None else arg.values[:0]
    return arg


def _by_position(function: Any, args: list, kwargs: dict) -> tuple[Callable[..., Any], list]:
    """Give a function that takes the keywords' values as further arguments, and all those arguments."""
    count = len(args)
    keys = tuple(kwargs)

    def call(*given: Any) -> Any:
        return function(*given[:count], **dict(zip(keys, given[count:], strict=True)))

    return call, [*args, *kwargs.values()]


def _operand(tensor: Tensor, like: Logits) -> Operand | None:
    """Take a tensor that is the same for all rows, or for all classes."""
    if tensor.ndim > like.rows.ndim or (tensor.ndim and tensor.device != like.rows.device):
        return None
    if not tensor.ndim:
        return Operand(tensor, None)
    if tensor.numel() == tensor.shape[-1] and tensor.numel() in (1, like.classes):
        return Operand(tensor.reshape(-1), None)
    fits = all(own in (1, size) for own, size in zip(tensor.shape[::-1], like.rows.shape[::-1], strict=False))
    if not fits:
        return None
    rows = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape).expand(like.rows.shape)
    return Operand(tensor.reshape(-1, 1), rows)


def _pointwise(name: str, function: Any, args: list, kwargs: dict) -> Any:
    """Give an expression, or the logits themselves for a cast that changes nothing."""
    call, given = _by_position(function, args, kwargs)
    like = next(arg for arg in given if isinstance(arg, Logits))
    for at, arg in enumerate(given):
        if isinstance(arg, Stack | list | tuple):
            return None
        if isinstance(arg, Tensor):
            given[at] = _operand(arg, like)
            if given[at] is None:
                return None
    expression, blank = applied(call, given)
    if not isinstance(blank, Tensor) or blank.shape != (0, like.classes) or blank.device != like.rows.device:
        return None
    if name in ("to", "float", "type_as") and given[0] is like and blank.dtype == like.dtype and not kwargs.get("copy"):
        return given[0]
    learns = expression.learns and name != "detach"
    return replace(expression, learns=learns, has_a_softmax=expression.has_a_softmax or name == "exp")


def _along_the_classes(args: list, kwargs: dict, place: int, default: int | None = None) -> tuple[list, dict] | None:
    """Rewrite a call's `dim` for a matrix, if it names the classes."""
    if len(args) > place:
        dim = args[place]
        args = [*args[:place], -1, *args[place + 1 :]]
    else:
        dim = kwargs.get("dim", kwargs.get("axis", default))
        kwargs = {key: value for key, value in kwargs.items() if key != "axis"} | {"dim": -1}
    if not is_class_axis(args[0], dim):
        return None
    return args, kwargs


def _softmax(function: Any, args: list, kwargs: dict) -> Expression | None:
    rewritten = _along_the_classes(args, kwargs, 1)
    if rewritten is None:
        return None
    expression, _ = applied(*_by_position(function, *rewritten))
    return replace(expression, has_a_softmax=True)


def _reduced(name: str, function: Any, args: list, kwargs: dict) -> Any:
    logits = args[0]
    rewritten = _along_the_classes(args, kwargs, _REDUCTIONS[name], -1 if name == "topk" else None)
    if rewritten is None:
        return None
    call, given = _by_position(function, *rewritten)
    for at, arg in enumerate(given):
        if not isinstance(arg, Tensor):
            continue
        if name not in ("gather", "take_along_dim") or arg.shape[:-1] != logits.shape[:-1] or not arg.numel():
            return None
        if name == "gather":
            require_classes(arg, logits.classes)
        rows = torch.arange(logits.rows.numel(), device=arg.device)
        given[at] = Operand(arg.reshape(-1, arg.shape[-1]), rows)
    return results(call, given)


def results(function: Callable[..., Any], args: list) -> Any:
    """Give a result for each tensor that a reduction of matrices gives, in the kind of tuple that it gives them in."""
    expression, blank = applied(function, args)
    blanks = _listed(blank)
    expression = replace(expression, function=functools.partial(_as_matrices, function))
    learns = any(each.requires_grad for each in blanks)

    def compute(places: Tensor | None) -> list[Tensor]:
        return swept([RowByRow(expression, len(blanks), places)])

    reduction = Reduction(compute, expression.rows.numel(), learns)
    found = []
    for at, each in enumerate(blanks):
        shape = expression.shape[:-1] + each.shape[1:]
        found.append(Result(shape, each.dtype, each.requires_grad, reduction, at))
    return found[0] if isinstance(blank, Tensor) else type(blank)(found)


def _listed(outputs: Any) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def _as_matrices(function: Callable[..., Any], *args: Any) -> list[Tensor]:
    return [output if output.ndim == 2 else output[:, None] for output in _listed(function(*args))]


def _total(logits: Logits, divisor: int) -> Total | None:
    """The rows are summed in fp32, as torch sums 16-bit values."""
    if not logits.dtype.is_floating_point:
        return None
    wide = torch.promote_types(logits.dtype, torch.float32)
    sums = results(lambda values: values.sum(-1, dtype=wide), [logits])
    return Total(sums, divisor, _without_rows(logits).sum().dtype)


def _divergence(function: Any, args: list, kwargs: dict) -> Expression | Total | None:
    """For "mean", torch has a warning of its own."""
    reduction = kwargs.get("reduction")
    is_modern = kwargs.get("size_average") is None and kwargs.get("reduce") is None
    if len(args) != 2 or not is_modern or reduction not in ("none", "sum", "batchmean"):
        return None
    terms = _pointwise("kl_div", function, args, kwargs | {"reduction": "none"})
    if terms is None:
        return None
    terms = replace(terms, has_a_softmax=True)
    if reduction == "none":
        return terms
    return _total(terms, terms.shape[0] if reduction == "batchmean" else 1)


def _soft_cross_entropy(input: Any, target: Any, reduction: str = "mean", **options: Any) -> Result | Total | None:
    """Take the cross-entropy against another head's probabilities."""
    if not isinstance(input, Logits) or not isinstance(target, Logits) or len(input.shape) != 2:
        return None
    if any(options.get(key) is not None for key in ("weight", "size_average", "reduce")):
        return None
    each_row = functools.partial(torch.nn.functional.cross_entropy, reduction="none", **options)
    losses = results(each_row, [input, target])
    if reduction == "none":
        return losses
    if reduction not in ("mean", "sum"):
        return None
    return Total(losses, input.shape[0] if reduction == "mean" else 1, losses.dtype)


def _stacked(tensors: Any, dim: int = 0) -> Stack | None:
    first = tensors[0]
    for part in tensors:
        if not isinstance(part, Logits) or part.axis != part.rows.ndim - 1:
            return None
        if (part.shape, part.dtype) != (first.shape, first.dtype):
            return None
    return Stack(tuple(tensors)) if dim == 0 else None


def _over_a_stack(name: str, function: Any, args: list, kwargs: dict) -> Expression | None:
    stack, *dims = *args, *kwargs.values()
    if name not in ("logsumexp", "sum", "mean", "amax") or kwargs.keys() - {"dim"} or len(dims) != 1:
        return None
    if type(dims[0]) is not int or dims[0] != 0:
        return None
    if name == "logsumexp" and len(stack.parts) == 2:  # the same in one pass, without the stack
        return applied(torch.logaddexp, list(stack.parts))[0]
    return applied(lambda *parts: function(torch.stack(parts), 0), list(stack.parts))[0]

"""`StateView`: a tensor without memory, whose operators work on a value that a state holds.

Elementwise changes run on this rank's part, and norms add up the parts' own. Any other operator runs on the whole
value, which is all-gathered if need be, and this rank keeps its part of what was written. All this happens below
autograd, as for any lazy tensor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import FOREACH_NORM, allow_foreach, before_sharing_memory, is_composite, pytree
from fmpt.attached.views.part import Part
from fmpt.attached.views.value import WAY_ROUND, Spread, Value, norms_by_parts
from fmpt.errors import ModelError
from fmpt.runtime.lazy.source import Source
from fmpt.runtime.lazy.tensor import LazyTensor, written_tensors

_OVERWRITES = {"copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_"}
_OWN_METHODS = {"cpu", "numpy", "tolist", "__repr__", "__format__"}
_UNTAGGED_ELEMENTWISE = _OVERWRITES | {"masked_fill_", "abs_"}


class StateView(LazyTensor):
    """A weight, gradient or moment of an attached model, or a view of one, with the geometry of the tensor `like`."""

    _value: Value

    @classmethod
    def of(cls, value: Value, like: Tensor | None = None) -> "StateView":
        """Make a view of `value`, by default of all of it."""
        _register()
        if like is None:
            like = torch.empty(value.shape, dtype=value.dtype, device="meta")
        source = Source(lambda: value.latest().read(), value.label)
        view: Any = cls(like, value.device, source, True)
        view._value = value
        return view

    @property
    def value(self) -> Value:
        """What this is a view of."""
        return self._value.latest()

    @property
    def covers_the_value(self) -> bool:
        """Whether it has all elements, in their order, though perhaps in another shape."""
        like = self.like
        return like.dtype == self._value.dtype and like.numel() == self._value.shape.numel() and like.is_contiguous()

    def view_as_described(self, like: Tensor) -> "StateView":
        """Make another view of the same value, with the geometry of the meta tensor `like`."""
        return StateView.of(self._value, like)

    def within(self, full: Tensor) -> Tensor:
        """Give this view's elements of the whole value `full`."""
        if self.like.dtype != full.dtype:
            full = full.view(-1).view(self.like.dtype)
        return super().within(full)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "_has_compatible_shallow_copy_type":  # as `Module.to` asks
            return True
        if name in _OWN_METHODS and isinstance(args[0], StateView):  # a parameter passes on the method of `Tensor`
            return getattr(args[0], name)(*args[1:], **kwargs or {})
        if name in ("untyped_storage", "storage"):  # what saves a model asks for these first
            _require_whole(args[0].value)
        return super().__torch_function__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if is_composite(op):  # only inference mode lets one come so far
            return op.decompose(*args, **kwargs)
        name = _name(op)
        first = args[0]
        if isinstance(first, StateView):
            if torch.Tag.inplace_view in op.tags:
                raise ModelError(f"{name} would change the memory of {first.value.label}. Use copy_, or a clone.")
            if op.is_view:
                return _view(op, first, args[1:], kwargs)
            if name.endswith("_like") or name.startswith("new_"):
                blank = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device=first.device)
                return op(blank, *args[1:], **kwargs)
            if op is torch.ops.aten.linalg_vector_norm.default:
                return _vector_norm(*args, **kwargs)
        if op is FOREACH_NORM:
            return _norms(*args, **kwargs)
        if _is_foreach(op, args) and len(args[0]) > 1:
            return _one_at_a_time(op, args, kwargs)
        if op.namespace == "c10d":
            return _collective(op, args, kwargs)
        targets = written_tensors(op, args, kwargs)
        if not any(isinstance(target, StateView) for target in targets):
            return _call(op, args, kwargs, StateView.values)
        if len(targets) == 1 and _is_elementwise(op, args):
            part = _part_to_change(targets[0])
            if part is not None:
                return _change_by_parts(op, args, kwargs, targets[0], part)
        return _change_whole(op, args, kwargs, _views_in(targets), op)

    def cpu(self, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
        """Give the values in host memory. Those that had to be all-gathered are a copy, which one rank can use."""
        value = self.value
        if isinstance(value, Spread) and value.at_hand() is None:
            return self.to("cpu", memory_format=memory_format, copy=True)
        return self.to("cpu", memory_format=memory_format)

    @property
    def data(self) -> Tensor:
        """A detached view of the same elements."""
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """Copy `values`, which must be of the same shape and dtype, into the elements."""
        require_same_form(self.value.label, self, values)
        with torch.no_grad():
            self.copy_(values)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.values())

    def __format__(self, specification: str) -> str:
        return format(self.values(), specification)


def require_same_form(label: str, old: Tensor, new: object) -> None:
    """Refuse new `.data` that cannot take the place of the old in a state."""
    if isinstance(new, Tensor) and (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device):
        return
    raise ModelError(
        f"The .data of {label} must stay a {old.dtype} tensor of shape {list(old.shape)} on {old.device} while fmpt "
        "holds its values. Resize, cast or move the model before training begins, or after it has ended."
    )


def _require_whole(value: Value) -> None:
    if isinstance(value, Spread) and not value.holder.is_in_a_call and value.at_hand() is None:
        raise ModelError(
            f"The memory of {value.label} was asked for, and each rank holds only a part. Take a clone: {WAY_ROUND}."
        )


@functools.cache
def _register() -> None:
    allow_foreach(StateView)
    before_sharing_memory(_give_memory)


def _give_memory(target: Tensor, source: Tensor) -> None:
    """`target.data = source` takes the memory of `source` without running an operator."""
    if not isinstance(source, StateView):
        return
    with torch.no_grad():
        memory = source.value.read().clone()
    source.point_at(memory)
    if source.covers_the_value:
        source.value.lend(target, memory)


def _name(op: Any) -> str:
    return op.overloadpacket.__name__


def _views_in(tree: Any) -> list[StateView]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, StateView)]


def _call(function: Any, args: tuple, kwargs: dict, read: Callable[[StateView], Tensor]) -> Any:
    args, kwargs = pytree.tree_map_only(StateView, read, (args, kwargs))
    return function(*args, **kwargs)


def _view(op: Any, base: StateView, args: tuple, kwargs: dict) -> Any:
    like = op(base.like, *args, **kwargs)
    if isinstance(like, list | tuple):
        return list(map(base.view_as_described, like))
    if like.is_neg() or like.is_conj():  # which sizes and strides do not tell
        return op(base.values(), *args, **kwargs)
    return base.view_as_described(like)


# Norms


def _vector_norm(
    view: StateView, order: float = 2, dim: Sequence[int] | None = None, keepdim: bool = False, **options: Any
) -> Tensor:
    if dim and len(dim) < view.ndim:
        return torch.linalg.vector_norm(view.values(), order, dim, keepdim, **options)
    (norm,) = _norms([view], order, **options)
    if keepdim:
        return norm.view([1] * view.ndim)
    return norm


def _norms(tensors: Sequence[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    norms: dict[int, Tensor] = {}
    spread: dict[int, Spread] = {}
    for at, tensor in enumerate(tensors):
        if isinstance(tensor, StateView):
            value = tensor.value
            if isinstance(value, Spread) and tensor.covers_the_value and not value.dtype.is_complex:
                alone = value.alone()
                if alone is None:
                    spread[at] = value
                    continue
                tensor = alone.to(value.device, value.dtype)
            else:
                tensor = tensor.values()
        norms[at] = torch.linalg.vector_norm(tensor, order, dtype=dtype)
    if spread:
        totals = norms_by_parts(list(spread.values()), order)
        for at, total in zip(spread, totals, strict=True):
            norms[at] = total.to(dtype or tensors[at].dtype, copy=True)
    return [norms[at] for at in range(len(tensors))]


# Lists of tensors


def _is_foreach(op: Any, args: tuple) -> bool:
    """Tell whether each tensor of the first list is treated by itself. One overload has its scalars in a vector."""
    has_a_vector = any(isinstance(arg, Tensor) and arg.numel() > 1 for arg in args)
    return _name(op).startswith("_foreach_") and not has_a_vector


def _one_at_a_time(op: Any, args: tuple, kwargs: dict) -> list[Tensor] | None:
    results: list[Tensor] = []
    for at in range(len(args[0])):
        own = [arg[at : at + 1] if isinstance(arg, list) else arg for arg in args]
        results += op(*own, **kwargs) or []
    return results or None


# Changes


def _is_elementwise(op: Any, args: tuple) -> bool:
    if torch.Tag.nondeterministic_seeded in op.tags:
        return False
    return torch.Tag.pointwise in op.tags or _name(op) in _UNTAGGED_ELEMENTWISE or _is_foreach(op, args)


def _part_to_change(view: StateView) -> Part | None:
    value = view.value
    if isinstance(value, Spread) and view.covers_the_value:
        return value.part_to_change()
    return None


def _change_by_parts(op: Any, args: tuple, kwargs: dict, target: Any, part: Part) -> Any:
    """Run an elementwise operator on this rank's part of `target`, and on the same elements of its operands."""
    value = target.value
    own = part.read()
    wholes: list[Tensor] = []  # the operands that each rank has made for itself

    def same_elements(operand: Tensor) -> Tensor:
        if isinstance(operand, StateView):
            other = operand.value
            if operand.covers_the_value and operand.shape == target.shape and isinstance(other, Spread):
                if other is value:
                    return own
                theirs = other.exact_part()
                if theirs is not None and theirs.placement == part.placement:
                    return placed(theirs.read(), operand)
            operand = operand.within(other.whole())
        else:
            wholes.append(operand)
        if operand.ndim:
            return placed(part.cut(operand.expand(target.shape).reshape(value.shape)), operand)
        if operand.is_cpu:
            return operand
        return operand.to(own.device)

    def placed(elements: Tensor, operand: Tensor) -> Tensor:
        dtype = own.dtype if operand.dtype == value.dtype else operand.dtype  # a master is wider than its parameter
        return elements.to(own.device, dtype)

    leaves, structure = pytree.tree_flatten((args, kwargs))
    local = [same_elements(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    local_args, local_kwargs = pytree.tree_unflatten(local, structure)
    value.before_a_write()
    result = op(*local_args, **local_kwargs)
    value.write_part(own)
    value.note_change(f"{op} {list(map(_described, leaves))}", wholes)
    return None if result is None else target


def _described(argument: Any) -> str:
    if isinstance(argument, StateView):
        return argument.value.label
    if isinstance(argument, Tensor):
        return "a tensor"
    if isinstance(argument, float):
        return f"{argument:.6g}"
    return repr(argument)


def _change_whole(op: Any, args: tuple, kwargs: dict, targets: Sequence[StateView], run: Callable[..., Any]) -> Any:
    """Run an operator on copies of the whole values of `targets`, which then take their place."""
    views = _views_in((args, kwargs))
    copies: dict[Value, Tensor] = {}
    for target in targets:
        value = target.value
        is_read = sum(view.value is value for view in views) > 1
        if _name(op) in _OVERWRITES and target.covers_the_value and not is_read:
            copies[value] = torch.empty(value.shape, dtype=value.dtype, device=value.device)
        elif value not in copies:
            copies[value] = value.whole().clone()

    def read(view: StateView) -> Tensor:
        if view.value in copies:
            return view.within(copies[view.value])
        return view.within(view.value.whole())

    result = _call(run, args, kwargs, read)
    for value, copy in copies.items():
        if torch.Tag.nondeterministic_seeded in op.tags:
            value.write_drawn(copy)
        else:
            value.write(copy)
    return result


def _collective(op: Any, args: tuple, kwargs: dict) -> Any:
    """Run an operator of `torch.distributed`. Those write to their first argument, and do not say so."""

    def run_to_the_end(*args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        work = result[-1] if isinstance(result, tuple) else result
        torch.distributed.Work.unbox(work).wait()
        return result

    targets = [] if _name(op) == "send" else _views_in(args[0])
    return _change_whole(op, args, kwargs, targets, run_to_the_end)

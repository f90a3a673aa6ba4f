"""A weight that holds no memory, and fetches its values whenever an operator reads it.

It works below autograd. So autograd saves the empty tensor, backward fetches again, and it makes no difference who
reads the weight: its own module, a parent, a plain list, or a recomputation. No module hook is involved.
"""

import contextlib
import contextvars
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import (
    as_plain_tensors,
    forbid_address,
    is_composite,
    is_pure_view,
    make_wrapper_subclass,
    mark_as_parameter,
    set_memory,
    written_arguments,
)
from fmpt.errors import ModelError
from fmpt.runtime.lazy.linear import linear
from fmpt.runtime.lazy.source import Source, changed_in_place

# The scopes for which a weight can be held, so that it has an address: the call, and then each autograd Function.
holds: contextvars.ContextVar[tuple[contextlib.ExitStack, ...]] = contextvars.ContextVar("fmpt_holds", default=())
_PRODUCTS = {torch.nn.functional.linear, torch.addmm}


class LazyTensor(Tensor):
    """A view, with the geometry of the meta tensor `like`, of the contiguous weight that `source` gives."""

    like: Tensor
    source: Source
    is_view: bool  # and not the whole weight as it is
    is_used_in_parts = False  # a subclass multiplies by it without fetching all of it, and has a method `linear`
    is_fetched_alone = False  # this is a view, and its source can give just the elements that it spans

    @staticmethod
    def __new__(cls: Any, like: Tensor, device: torch.device, source: Source, is_view: bool = False) -> "LazyTensor":
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # a view of an ordinary tensor must be one too
                return cls(like, device, source, is_view)
        self = _without_memory(cls, like, device)
        self.like = like
        self.source = source
        self.is_view = is_view
        if source.held is not None:
            source.give_an_address(self)
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def as_parameter(self, requires_grad: bool) -> "LazyTensor":
        """Make this very tensor a parameter."""
        mark_as_parameter(self)
        if requires_grad:
            with as_plain_tensors():
                self.requires_grad = True
        return self

    def values(self) -> Tensor:
        """Fetch this view's values, as a plain tensor."""
        if self.is_fetched_alone and self.source.held is None:
            return self._alone()
        return self.within(self.source.whole())

    def values_for_a_kernel(self) -> Tensor:
        """Fetch this view's values for a reader that keeps no view of them, and may ask for their address."""
        if self.is_fetched_alone and self.source.held is None:
            return self._alone()
        return self.within(self.source.for_a_kernel())

    def _alone(self) -> Tensor:
        like = self.like
        start = int(like.storage_offset())
        flat = self.source.fetch(slice(start, start + extent(like.shape, like.stride())))
        return flat.as_strided(like.shape, like.stride())

    def hold(self, scope: contextlib.ExitStack) -> None:
        """Keep the weight in memory until `scope` ends, and give this view its address."""
        self.source.hold_for(scope)
        self.source.give_an_address(self)

    def _hold_for_python(self) -> None:
        """Python may keep an address for backward, or as a key, so it lasts for the call. Triton keeps none."""
        scopes = holds.get()
        if scopes and _is_in_triton():
            self.hold(scopes[-1])
        elif scopes:
            self.hold(scopes[0])
        elif self.source.held is None:
            raise ModelError(
                f"{self.source.label} has an address only during a call, and in that call's thread. Give the kernel "
                "weight.clone()."
            )

    def point_at(self, full: Tensor | None) -> None:
        """Give this view memory within `full`, or take its memory away.

        Only C++ and `data_ptr()` see this memory. Operators still come through Python.
        """
        with as_plain_tensors():
            if full is None:
                set_memory(self, _without_memory(LazyTensor, self.like, self.device))
            else:
                set_memory(self, self.within(full))

    def view_as_described(self, like: Tensor) -> "LazyTensor":
        """Make another view of the same weight, with the geometry of the meta tensor `like`."""
        return LazyTensor(like, self.device, self.source, True)

    def within(self, full: Tensor) -> Tensor:
        """Give this view's elements of the whole weight `full`."""
        if not self.is_view:
            return full
        like = self.like
        return full.as_strided(like.shape, like.stride(), full.storage_offset() + like.storage_offset())

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if len(types) > 1:
            others = _other_subclasses(types)
            if others:  # as if this class had no such method
                return others[0].__torch_function__(function, others, args, kwargs)
        with as_plain_tensors():
            if function in _PRODUCTS and not torch.is_grad_enabled():  # as in generation, where Python's time counts
                return function(*[fetched(arg, LazyTensor.values_for_a_kernel) for arg in args], **kwargs)
            if function is torch.nn.functional.linear and len(args) > 1 and type(args[1]) is LazyTensor:
                product = linear(*args, **kwargs)
                if product is not None:
                    return product
            elif function is Tensor.data_ptr or function is Tensor.untyped_storage:
                tensor = args[0]
                if function is Tensor.data_ptr or tensor.source.held is not None:
                    tensor._hold_for_python()
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0]
        if isinstance(first, LazyTensor) and is_pure_view(op):
            like = op(first.like, *args[1:], **kwargs)
            if isinstance(like, list | tuple):
                return list(map(first.view_as_described, like))
            if _is_geometry_alone(like, first.like):
                return first.view_as_described(like)
        if is_used_in_parts(first) and op.is_view and is_composite(op):  # these come here only in inference mode
            return op.decompose(*args, **kwargs)
        if not written_arguments(op):
            if op.is_view:
                return _on_values(op, args, kwargs, LazyTensor.values)
            return _on_values(op, args, kwargs, LazyTensor.values_for_a_kernel)
        for tensor in written_tensors(op, args, kwargs):
            if isinstance(tensor, LazyTensor):
                tensor.source.before_a_write()
        return _on_values(op, args, kwargs, LazyTensor.values)

    def __deepcopy__(self, memo: dict) -> Tensor:
        values = self.values().detach().clone()
        if isinstance(self, nn.Parameter):
            return nn.Parameter(values, self.requires_grad)
        return values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def tolist(self) -> Any:
        """Give the values as nested lists."""
        return self.values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Give the values as an array that cannot be written."""
        array = self.values().numpy(force=force)
        array.setflags(write=False)
        return array

    @property
    def data(self) -> Tensor:
        """A detached view of the weight."""
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """Give this tensor a new source over `values`, where its old source allows that."""
        if values is self:  # as `module.to` sets it, where it has nothing to convert
            return
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise changed_in_place(self.source.label)
        self.source = self.source.replaced(self, values.detach())
        self.like = torch.empty(self.shape, dtype=self.dtype, device="meta")
        self.is_view = False
        self.source.give_an_address(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({self.source.label}, shape={list(self.shape)}, dtype={self.dtype})"


def is_used_in_parts(weight: Any) -> Any:
    """Tell whether a weight is one that nothing should fetch whole, such as a stack of experts."""
    return isinstance(weight, LazyTensor) and weight.is_used_in_parts


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the elements from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _is_in_triton() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith("triton.") for module in modules)


def _other_subclasses(types: tuple) -> tuple:
    return tuple(kind for kind in types if kind is not Tensor and not issubclass(kind, LazyTensor))


def _without_memory(kind: Any, like: Tensor, device: torch.device) -> Any:
    tensor = make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    forbid_address(tensor)
    return tensor


def _on_values(op: Any, args: tuple, kwargs: dict, read: Callable[[LazyTensor], Tensor]) -> Any:
    read_args = [fetched(arg, read) for arg in args]
    read_kwargs = {key: fetched(value, read) for key, value in kwargs.items()}
    return op(*read_args, **read_kwargs)


def written_tensors(op: Any, args: tuple, kwargs: dict) -> list[Any]:
    """List the arguments that an operator changes."""
    tensors: list[Any] = []
    for at, name in written_arguments(op):
        written = args[at] if at < len(args) else kwargs.get(name)
        tensors += written if isinstance(written, list) else [written]
    return tensors


def _is_geometry_alone(view: Tensor, base: Tensor) -> bool:
    """A complex or a negated view reads the memory in another way, which sizes and strides do not tell."""
    return view.dtype == base.dtype and not view.is_neg() and not view.is_conj()


def fetched(value: Any, read: Callable[[LazyTensor], Tensor] = LazyTensor.values) -> Any:
    """Replace a lazy tensor, or each in a list, by its values. Anything else stays as it is."""
    if isinstance(value, LazyTensor):
        return read(value)
    if isinstance(value, list):
        return [fetched(item, read) for item in value]
    return value

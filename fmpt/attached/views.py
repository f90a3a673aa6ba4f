"""Tensors through which a script reads and writes values that a state holds."""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fmpt.attached.parameters import AttachedParameter
from fmpt.runtime.lazy.source import Source
from fmpt.runtime.lazy.tensor import LazyTensor
from fmpt.sharding.layout.flat import Flat

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder


def view_of(holder: "Holder", flat: Callable[[], Flat], name: str, what: str) -> Tensor:
    """Give one weight's value in `flat()`, with the whole shape. `what` names it in errors."""
    return flat()[name]


class Writable(LazyTensor):
    """A view of `parameter` between steps."""

    parameter: AttachedParameter

    def view_as_described(self, like: Tensor) -> "Writable":
        """Make another view of the same parameter, with the geometry of the meta tensor `like`."""
        return writable(self.parameter, like)

    def being_written(self) -> contextlib.AbstractContextManager:
        """Give the scope of a write, at whose end the new values go into the state."""
        return self.parameter.fmpt_holder.weights.editing(self.parameter)

    def untyped_storage(self) -> Any:
        """Give the storage, or raise if this rank has only a part. What saves a model asks for this first."""
        self.values()
        return super().untyped_storage()

    def __deepcopy__(self, memo: dict) -> Any:
        return memo.setdefault(id(self), self.values().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values().clone().__reduce_ex__(protocol)


def writable(parameter: AttachedParameter, like: Tensor | None = None) -> Writable:
    if like is None:
        like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    read = functools.partial(parameter.fmpt_holder.weights.values, parameter)
    view: Any = Writable(like, parameter.device, Source(read, parameter.fmpt_name), True)
    view.parameter = parameter
    return view

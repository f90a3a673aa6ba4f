"""A weight that holds no memory, and fetches its values whenever an operator reads it.

It works below autograd. So autograd saves the empty tensor, backward fetches again, and it makes no difference who
reads the weight: its own module, a parent, a plain list, or a recomputation. No module hook is involved.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import is_pure_view, make_wrapper_subclass, no_torch_function, written_arguments
from fmpt.errors import ModelError

Fetch = Callable[[], Tensor]


class Lazy(Tensor):
    """A view, with the geometry of the meta tensor `like`, of the contiguous weight that `fetch` returns."""

    like: Tensor
    fetch: Fetch
    label: str

    @staticmethod
    def __new__(cls: Any, like: Tensor, device: torch.device, fetch: Fetch, label: str) -> "Lazy":
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # a view of an ordinary tensor must be one too
                return cls(like, device, fetch, label)
        self = make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        self.like, self.fetch, self.label = like, fetch, label
        return self

    def __init__(self, *args: Any) -> None:
        super().__init__()

    def values(self) -> Tensor:
        weight, like = self.fetch(), self.like
        return weight.as_strided(like.shape, like.stride(), weight.storage_offset() + like.storage_offset())

    def view_as_described(self, like: Tensor) -> "Lazy":
        return Lazy(like, self.device, self.fetch, self.label)

    def being_written(self) -> contextlib.AbstractContextManager:
        """The scope in which an operator writes to what `fetch` returns."""
        raise changed_in_place(self.label)

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0]
        if isinstance(first, Lazy) and is_pure_view(op):
            like = op(first.like, *args[1:], **kwargs)
            if isinstance(like, list | tuple):
                return list(map(first.view_as_described, like))
            if _is_geometry_alone(like, first.like):
                return first.view_as_described(like)
        if not written_arguments(op):
            return _on_values(op, args, kwargs)
        with contextlib.ExitStack() as stack:
            for tensor in _written(op, args, kwargs):
                stack.enter_context(tensor.being_written())
            return _on_values(op, args, kwargs)

    def tolist(self) -> Any:
        return self.values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.values().numpy(force=force)
        array.setflags(write=False)
        return array

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        raise changed_in_place(self.label)

    def data_ptr(self) -> int:
        raise ModelError(
            f"The model asked for the address of {self.label}, which is sharded and has none. "
            "Give the custom kernel weight.clone(), or use zero=2 and leave this layer unsplit."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Lazy({self.label}, shape={list(self.shape)}, dtype={self.dtype})"


def _on_values(op: Any, args: tuple, kwargs: dict) -> Any:
    return op(*map(fetched, args), **{key: fetched(value) for key, value in kwargs.items()})


def _written(op: Any, args: tuple, kwargs: dict) -> Iterator[Lazy]:
    for at, name in written_arguments(op):
        written = args[at] if at < len(args) else kwargs.get(name)
        for tensor in written if isinstance(written, list) else [written]:
            if isinstance(tensor, Lazy):
                yield tensor


def _is_geometry_alone(view: Tensor, base: Tensor) -> bool:
    """A complex or a negated view reads the memory in another way, which sizes and strides do not tell."""
    return view.dtype == base.dtype and not view.is_neg() and not view.is_conj()


def fetched(value: Any) -> Any:
    if isinstance(value, Lazy):
        return value.values()
    return [fetched(item) for item in value] if isinstance(value, list) else value


def changed_in_place(name: str) -> ModelError:
    return ModelError(
        f"The model or loss_fn changed the weight {name} in place, which a pure step cannot allow. Compute a changed "
        "copy instead, make it a buffer, or change it between steps with state.replace(master=...)."
    )

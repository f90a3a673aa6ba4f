"""Ordinary tensors that in plain PyTorch would share a weight's memory: those of `state_dict()`, and of `.data =`.

They are copies. So what a script writes to one is taken into the weight, and they follow the weight while they live.
"""

import weakref

import torch
from torch import Tensor

from fmpt._compat import version


class _Alias:
    """The contiguous memory of one such tensor, for as long as anything else keeps it."""

    def __init__(self, memory: Tensor, writer: Tensor, is_rounded: bool = False, is_a_copy: bool = True) -> None:
        self._is_a_copy = is_a_copy  # else the state itself keeps the memory
        self._storage = weakref.ref(memory.untyped_storage())
        self._offset = memory.storage_offset()
        self._shape = memory.shape
        self._strides = memory.stride()
        self._dtype = memory.dtype
        self._writer = weakref.ref(writer)
        self._version = _version(writer)
        self.is_rounded = is_rounded

    @property
    def is_alive(self) -> bool:
        return self._storage() is not None and (self._is_a_copy or self._writer() is not None)

    def values(self) -> Tensor | None:
        storage = self._storage()
        if storage is None:
            return None
        blank = torch.empty(0, dtype=self._dtype, device=storage.device)
        return blank.set_(storage, self._offset, self._shape, self._strides)

    def was_written(self) -> bool:
        """Tell whether the tensor has been changed in place since the last look."""
        writer = self._writer()
        if writer is None or writer.untyped_storage() is not self._storage():
            return False
        seen = self._version
        self._version = _version(writer)
        return self._version != seen


class Aliases:
    """The aliases of a model's weights, by name."""

    def __init__(self) -> None:
        self._of: dict[str, list[_Alias]] = {}
        self._assigned: set[str] = set()  # on all ranks, which must then agree on when to forget them
        # What `state_dict()` gave since the state was last used. A script may write to it and let go at once.
        self.handed_out: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._of

    def add(self, name: str, memory: Tensor, writer: Tensor) -> None:
        """Have `memory`, of the weight's shape, stand for the weight `name`. `writer` is the script's tensor in it."""
        self._of[name] = [*self._living(name), _Alias(memory, writer)]
        self._assigned.add(name)

    def hand_out(self, name: str, tensor: Tensor, is_rounded: bool, is_a_copy: bool) -> None:
        """Have a tensor of `state_dict()` stand for the weight `name`."""
        self._of[name] = [*self._living(name), _Alias(tensor, tensor, is_rounded, is_a_copy)]
        self.handed_out[name] = tensor

    def let_go(self) -> None:
        """Keep no tensor alive, and forget those that `state_dict()` gave and the script has dropped."""
        self.handed_out = {}
        for name in self._of.keys() - self._assigned:
            if not self.has_any(name):
                del self._of[name]

    def names(self) -> list[str]:
        """Name the weights that have had aliases since they were last forgotten."""
        return list(self._of)

    def has_any(self, name: str) -> bool:
        """Tell whether a weight still has an alias. That depends on each rank's garbage collector."""
        return bool(self._living(name))

    def take_write(self, name: str) -> tuple[Tensor, bool] | None:
        """Give an alias that has been written to since the last look, and whether it held rounded values."""
        for alias in self._of.get(name, ()):
            if alias.was_written() and (values := alias.values()) is not None:
                return values, alias.is_rounded
        return None

    def follow(self, name: str, whole: Tensor, is_rounded: bool = False) -> None:
        """Give a weight's aliases its new values."""
        for alias in self._of.get(name, ()):
            values = alias.values()
            if values is not None:
                values.copy_(whole)
                alias.is_rounded = is_rounded

    def forget(self, name: str) -> None:
        """Let a weight's aliases keep the values that they have."""
        self._of.pop(name, None)
        self._assigned.discard(name)
        self.handed_out.pop(name, None)

    def _living(self, name: str) -> list[_Alias]:
        return [alias for alias in self._of.get(name, ()) if alias.is_alive]


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version(tensor)

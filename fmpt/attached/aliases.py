"""Ordinary tensors that in plain PyTorch would share a weight's memory, as those of `state_dict()` do.

They are copies. So what a script writes to one is taken into the weight, and they follow the weight while they live.
"""

import weakref

from torch import Tensor

from fmpt._compat import version


class Alias:
    """One such tensor. It stops being one when it is freed, or is given other memory."""

    def __init__(self, tensor: Tensor, memory: Tensor, is_rounded: bool) -> None:
        self._tensor = weakref.ref(tensor)
        self._storage = weakref.ref(memory.untyped_storage())
        self.version = version(tensor)
        self.is_rounded = is_rounded

    def tensor(self) -> Tensor | None:
        """Give the tensor, if it still stands for the weight."""
        tensor = self._tensor()
        if tensor is None or tensor.untyped_storage() is not self._storage():
            return None
        return tensor


class Aliases:
    """The aliases of a model's weights, by name."""

    def __init__(self) -> None:
        self._of: dict[str, list[Alias]] = {}
        # What `state_dict()` gave since the state was last used. A script may write to it and let go at once.
        self.handed_out: dict[str, Tensor] = {}

    def add(self, name: str, tensor: Tensor, memory: Tensor, is_rounded: bool = False) -> None:
        """Have `tensor`, which has or is about to get the storage of `memory`, stand for the weight `name`."""
        self._of.setdefault(name, []).append(Alias(tensor, memory, is_rounded))

    def names(self) -> list[str]:
        """Name the weights that may have aliases."""
        return list(self._of)

    def has_any(self, name: str) -> bool:
        """Tell whether a weight has an alias."""
        return bool(self._living(name))

    def take_write(self, name: str) -> tuple[Tensor, bool] | None:
        """Give an alias that has been written to since the last look, and whether it held rounded values."""
        for alias, tensor in self._living(name):
            if version(tensor) != alias.version:
                alias.version = version(tensor)
                return tensor.detach(), alias.is_rounded
        return None

    def follow(self, name: str, values: Tensor, is_rounded: bool = False) -> None:
        """Give a weight's aliases its new `values`."""
        for alias, tensor in self._living(name):
            tensor.data.copy_(values.view(tensor.shape))
            alias.is_rounded = is_rounded

    def forget(self, name: str) -> None:
        """Let a weight's aliases keep the values that they have."""
        self._of.pop(name, None)
        self.handed_out.pop(name, None)

    def _living(self, name: str) -> list[tuple[Alias, Tensor]]:
        living = []
        for alias in self._of.pop(name, ()):
            tensor = alias.tensor()
            if tensor is not None:
                living.append((alias, tensor))
                self._of.setdefault(name, []).append(alias)
        return living

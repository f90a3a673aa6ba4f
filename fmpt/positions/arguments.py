"""Which of a module's arguments run along the positions, as their shapes suggest. A trial checks the guess."""

from collections.abc import Callable, Hashable
from typing import Any

import optree
import torch
from torch import Tensor, nn

from fmpt.model.huggingface import caches

Cut = Callable[[Tensor, int], Tensor]  # takes a tensor, and the dimension that has its positions


class Arguments:
    """A module's arguments. The hidden states are the first floating tensor: (rows, positions, ...) or (tokens, width).

    Without hidden states, `length` is 0.
    """

    def __init__(self, args: tuple, kwargs: dict) -> None:
        self.leaves, self._structure = optree.tree_flatten((args, kwargs))
        self.hidden = next((at for at, leaf in enumerate(self.leaves) if _may_be_hidden(leaf)), -1)  # its place
        self.rows = 1
        self.length = 0
        self.dims: dict[int, int] = {}  # of the positions, by the place of each leaf that has them
        if self.hidden < 0:
            return
        states = self.leaves[self.hidden]
        if states.ndim == 2:
            self.length = len(states)
        else:
            self.rows, self.length = states.shape[:2]
        for at, leaf in enumerate(self.leaves):
            dim = self._dim_of(leaf, is_flat=states.ndim == 2)
            if dim is not None:
                self.dims[at] = dim

    @property
    def form(self) -> Hashable:
        """What a module's way through its code may depend on, apart from values and sizes."""
        kinds: list[tuple] = []
        for at, leaf in enumerate(self.leaves):
            if isinstance(leaf, Tensor):
                kinds.append((self.dims.get(at), leaf.ndim, leaf.dtype))
            else:
                is_a_layers_number = type(leaf) is int and self.caches
                kinds.append((None, type(leaf), leaf if is_a_layers_number else _switch(leaf)))
        return self._structure, tuple(kinds), self.rows > 1

    @property
    def device(self) -> torch.device:
        """The device of the hidden states."""
        return self.leaves[self.hidden].device

    @property
    def caches(self) -> list[int]:
        """The places of the key-value caches that are only appended to."""
        return [at for at, leaf in enumerate(self.leaves) if caches.takes_first_states(leaf)]

    def cut(self, cut: Cut) -> list[Any]:
        """Give the leaves, with `cut` applied to those that have positions. Leaves that were one tensor still are."""
        leaves = list(self.leaves)
        done: dict[int, Tensor] = {}
        for at, dim in self.dims.items():
            if id(self.leaves[at]) not in done:
                done[id(self.leaves[at])] = cut(self.leaves[at], dim)
            leaves[at] = done[id(self.leaves[at])]
        return leaves

    def unflatten(self, leaves: list[Any]) -> Any:
        """Give `args` and `kwargs` with these leaves."""
        return self._structure.unflatten(leaves)

    def _dim_of(self, leaf: Any, is_flat: bool) -> int | None:
        if not _is_dense(leaf) or self.length not in leaf.shape:
            return None
        if is_flat and len(leaf) == self.length:
            return 0
        if leaf.shape[:2] in ((self.rows, self.length), (1, self.length)):
            return 1
        dim = leaf.shape.index(self.length)
        is_over_keys = dim == leaf.ndim - 1 and leaf.ndim > 2  # as attention's masks and biases are
        if is_over_keys or leaf.shape.count(self.length) > 1:
            return None
        return dim


def settings_of(module: nn.Module) -> tuple:
    """Give the switches in a module, such as its modes, which of its numbers are 0, and which attributes are set."""
    values = (value for each in module.modules() for value in vars(each).values())
    return tuple(map(_switch, values))


def _switch(value: Any) -> bool:
    if type(value) in (bool, int, float):
        return bool(value)
    return value is None


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested


def _may_be_hidden(leaf: Any) -> bool:
    return _is_dense(leaf) and leaf.ndim >= 2 and leaf.is_floating_point()

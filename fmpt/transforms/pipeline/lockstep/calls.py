"""One call of a block, kept so that it can be made later and on some of its rows."""

import contextvars
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from fmpt._compat import function_modes, pytree, with_function_modes
from fmpt.model.blocks import Block
from fmpt.model.copying import VALUES
from fmpt.positions.verdicts import has_inner_hooks

_OFFSETS = "cu_"  # begins the names of arguments that say where in the whole batch each document lies


class KeptCall:
    """A block with its arguments, and with what was in force when it was called.

    The first tensor is taken for the hidden states, and any that is as long as that for one with the same rows.
    """

    def __init__(self, block: Block, leaves: list[Any], structure: Any, hidden: int) -> None:
        self.block = block
        self.leaves = leaves
        self.hidden = hidden  # its place among the leaves
        self.rows = len(leaves[hidden])
        self.has_rows = [isinstance(leaf, Tensor) and leaf.shape[:1] == (self.rows,) for leaf in leaves]
        self.takes_gradients = torch.is_grad_enabled()
        self.settings = self.present_settings()
        self._structure = structure
        self._device = leaves[hidden].device.type
        self._autocast = torch.get_autocast_dtype(self._device), torch.is_autocast_enabled(self._device)
        self._modes = function_modes()
        self._context = contextvars.copy_context()
        forms = tuple(map(_form, leaves, self.has_rows))
        self.kind: Hashable = block.module, repr(structure), forms, self.settings, self._autocast

    @classmethod
    def of(cls, block: Block, args: tuple, kwargs: dict) -> Self | None:
        """Keep a call, unless it has a single row, or hooks or arguments that must see all rows, as a cache must."""

        def may_be_filled(node: Any) -> bool:
            return node is not kwargs and not isinstance(node, tuple)

        leaves, structure = pytree.tree_flatten((args, kwargs), is_leaf=may_be_filled)
        places = [at for at, leaf in enumerate(leaves) if not isinstance(leaf, VALUES)]
        if not places or not all(_is_dense(leaves[at]) for at in places):
            return None
        hidden = leaves[places[0]]
        if hidden.ndim < 2 or len(hidden) < 2 or not hidden.is_floating_point() or not hidden.numel():
            return None
        if any(name.startswith(_OFFSETS) and value is not None for name, value in kwargs.items()):
            return None
        if has_inner_hooks(block.module):
            return None
        return cls(block, leaves, structure, places[0])

    def present_settings(self) -> tuple[bool, ...]:
        """Give the block's switches, such as its modes, and which of its numbers are 0."""
        values = (value for module in self.block.module.modules() for value in vars(module).values())
        return tuple(bool(value) for value in values if type(value) in (bool, int, float))

    def on_rows(self, rows: slice) -> list[Any]:
        """Give the leaves for some of the rows."""
        leaves = list(self.leaves)
        for at, leaf in enumerate(leaves):
            if self.has_rows[at] and leaf is not None:
                leaves[at] = leaf[rows]
        return leaves

    def run(self, leaves: Sequence[Any], hidden: Tensor, through: Callable[[Block, tuple, dict], Any]) -> Any:
        """Make the call on these leaves and hidden states, by `through(block, args, kwargs)`."""
        leaves = [*leaves[: self.hidden], hidden, *leaves[self.hidden + 1 :]]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return through(self.block, args, kwargs)

    def as_then(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Call `function` under the modes and the context variables that the block's call had."""
        return self._context.copy().run(self._under_the_modes, function, *args)

    def _under_the_modes(self, function: Callable[..., Any], /, *args: Any) -> Any:
        dtype, is_on = self._autocast
        with (
            with_function_modes(self._modes),
            torch.set_grad_enabled(self.takes_gradients),
            torch.autocast(self._device, dtype, is_on, cache_enabled=False),
        ):
            return function(*args)


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested


def _form(leaf: Any, has_rows: bool) -> Hashable:
    if isinstance(leaf, Tensor):
        return has_rows, leaf.ndim, leaf.dtype
    if isinstance(leaf, int | float):
        return bool(leaf)
    return leaf

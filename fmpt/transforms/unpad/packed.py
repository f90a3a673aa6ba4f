"""Runs a module on one packed row, in the place of the rows that it was given.

The module needs no change. Only attention and dropout must know of the rows, and a mode takes those over.
"""

import copy
import operator
from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import Any

import optree
import torch
import torch.nn.functional as F
from torch import Tensor

from fmpt._compat import never_compiled, version
from fmpt.model.huggingface import caches
from fmpt.positions.attention import OnWholeRows
from fmpt.transforms.unpad.attention import Unfit, attend_to_rows, by_row, by_token, is_packed_by_head
from fmpt.transforms.unpad.compiled import attend_by_ticket, ticket_for
from fmpt.transforms.unpad.tokens import Tokens

Unpack = Callable[[Tensor], Tensor]  # from tokens to positions, along dimension 0


class Along(Enum):
    """The leading dimensions by which a tensor runs along the positions."""

    ROWS = auto()  # (rows, width)
    FLAT = auto()  # (rows x width,)
    ONE_ROW = auto()  # (1, width), for all rows alike


def along(value: Any, rows: int, width: int) -> Along | None:
    """Tell from its shape how a value runs along the positions, if it does."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return None
    if value.shape[:2] == (rows, width):
        return Along.ROWS
    if value.shape[:2] == (1, width):
        return Along.ONE_ROW
    if value.ndim > 1 and len(value) == rows * width:
        return Along.FLAT
    return None


def by_position(value: Tensor, how: Along, rows: int) -> Tensor:
    """Give a tensor with all positions along dimension 0."""
    if how == Along.FLAT:
        return value
    return value.expand(rows, *value.shape[1:]).flatten(0, 1)


class Arguments:
    """A module's arguments. `foreign` tensors belong to another sequence, whatever their shapes."""

    def __init__(self, args: tuple, kwargs: dict, rows: int, width: int, foreign: Collection[Tensor]) -> None:
        self.leaves, self._structure = optree.tree_flatten((args, kwargs))
        self.args = args
        self.kwargs = kwargs
        self.rows = rows
        self.along: dict[int, Along] = {}  # by the place of a leaf
        for at, leaf in enumerate(self.leaves):
            how = along(leaf, rows, width)
            if how is not None and not any(leaf is other for other in foreign):
                self.along[at] = how
        self.hidden = next(filter(self._is_hidden, self.along), None)  # the place of the hidden states

    @property
    def form(self) -> tuple:
        """What a module's way through its code may depend on, apart from values and sizes."""
        kinds: list[tuple] = []
        for at, leaf in enumerate(self.leaves):
            if isinstance(leaf, Tensor):
                kinds.append((self.along.get(at), leaf.ndim, leaf.dtype))
            else:
                kinds.append((None, type(leaf), leaf is True))
        return self._structure, tuple(kinds), self.rows > 1

    def by_position(self, at: int) -> Tensor:
        """Give a leaf with all positions along dimension 0."""
        return by_position(self.leaves[at], self.along[at], self.rows)

    def changed(self, changes: dict[int, Any]) -> Any:
        """Give `args` and `kwargs`, with some leaves replaced."""
        leaves = [changes.get(at, leaf) for at, leaf in enumerate(self.leaves)]
        return self._structure.unflatten(leaves)

    def detached(self) -> "Arguments":
        """Give the same arguments, cut off from the graph."""
        other = copy.copy(self)
        other.leaves = list(self.leaves)
        for at, leaf in enumerate(self.leaves):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                other.leaves[at] = leaf.detach()
        return other

    def _is_hidden(self, at: int) -> bool:
        leaf = self.leaves[at]
        has_features = self.along[at] == Along.FLAT or (self.along[at] == Along.ROWS and leaf.ndim > 2)
        return has_features and leaf.is_floating_point()


class PackedRun:
    """One call of a module on the packed row. `hidden` has the tokens' hidden states, if those are not the rows'."""

    def __init__(self, arguments: Arguments, tokens: Tokens, hidden: Tensor | None = None) -> None:
        self._tokens = tokens
        self._arguments = arguments
        self._changes: dict[int, Any] = {}
        for at, how in arguments.along.items():
            if at == arguments.hidden and hidden is not None:
                packed = hidden
            else:
                packed = tokens.pack(arguments.by_position(at))
            self._changes[at] = packed if how == Along.FLAT else packed[None]
        self._inputs = list(self._changes.values())
        self._caches = []
        for at, leaf in enumerate(arguments.leaves):
            if caches.only_appends(leaf):
                self._changes[at] = caches.Postponed()
                self._caches.append((leaf, self._changes[at]))

    def run(self, forward: Callable[..., Any]) -> Any:
        """Give the module's packed output. It gets copies, so a change to an argument would be lost."""
        args, kwargs = self._arguments.changed(self._changes)
        before = optree.tree_leaves((args, kwargs))
        versions = list(map(version, self._inputs))
        output = forward(*args, **kwargs)
        after = optree.tree_leaves((args, kwargs))
        if len(after) != len(before) or not all(map(operator.is_, after, before)):
            raise Unfit
        if list(map(version, self._inputs)) != versions:
            raise Unfit
        for _, postponed in self._caches:
            if not all(is_packed_by_head(states, self._tokens) for states in postponed.states()):
                raise Unfit
        return output

    def unpacked(self, output: Any, unpack: Unpack) -> Any:
        """Give the output as the rows would have had it. An argument that the module hands on is the caller's again."""
        tokens = self._tokens
        known = {id(new): self._arguments.leaves[at] for at, new in self._changes.items()}

        def for_the_rows(leaf: Any) -> Any:
            if id(leaf) in known:
                return known[id(leaf)]
            how = along(leaf, 1, tokens.length)
            if how == Along.ROWS:
                known[id(leaf)] = unpack(leaf.squeeze(0)).unflatten(0, (tokens.rows, tokens.width))
            elif isinstance(leaf, Tensor) and leaf.shape[:1] == (tokens.length,):
                known[id(leaf)] = unpack(leaf).view(
                    -1, *leaf.shape[1:]
                )  # on which the caller's hooks are the only ones
            return known.get(id(leaf), leaf)

        return optree.tree_map(for_the_rows, output)

    def fill_caches(self, unpack: Unpack) -> None:
        """Give the caller's caches the rows' keys and values."""
        for cache, postponed in self._caches:
            postponed.carry_out(cache, lambda states: by_row(unpack(by_token(states)), self._tokens.rows))


class OnTokens(OnWholeRows):
    """Has attention keep to each token's own row, and dropout draw the numbers that the rows would have drawn."""

    def __init__(self, tokens: Tokens) -> None:
        super().__init__()
        self.tokens = tokens
        self._ticket = ticket_for(tokens)

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        if function is F.dropout and kwargs["training"] and kwargs["p"] and not torch.compiler.is_compiling():
            return _dropout(self.tokens, args[0], kwargs["p"], kwargs["inplace"])
        return function(*args, **kwargs)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if torch.compiler.is_compiling() and not dropout_p:
            return attend_by_ticket(self._ticket, [query, key, value], attn_mask, is_causal, scale, enable_gqa)
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return _attend_eagerly(self.tokens, query, key, value, attn_mask, dropout_p, is_causal, **options)


_attend_eagerly = never_compiled(attend_to_rows)


def _dropout(tokens: Tokens, x: Tensor, rate: float, inplace: bool) -> Tensor:
    if tokens.shares:
        raise Unfit
    how = along(x, 1, tokens.length)
    if how is None or rate == 1:
        return F.dropout(x, rate, inplace=inplace)
    features = by_position(x, how, 1).shape[1:]
    stays = tokens.pack(F.dropout(x.new_ones(tokens.kept.size, *features), rate)).view(x.shape) != 0
    if inplace:
        return x.mul_(stays).div_(1 - rate)
    return x * stays / (1 - rate)

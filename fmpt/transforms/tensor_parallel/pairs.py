"""Column and row layers between which activations stay split, as in Megatron: one all-reduce each way."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from fmpt._compat import own_parameters
from fmpt.runtime.scopes import wrap_forward
from fmpt.sharding.collectives.grid import Grid
from fmpt.sharding.collectives.split_weight import Matrix, part_of, rows_of
from fmpt.sharding.collectives.summa import ACROSS
from fmpt.sharding.comm.mesh import ROW, Mesh


def out_dim(layer: nn.Module) -> int:
    """The dimension of a layer's weight that indexes its outputs, or an embedding's words."""
    return 0 if isinstance(layer, nn.Linear | nn.Embedding) else 1


def is_in_a_pair(layer: nn.Module) -> bool:
    """Tell whether a pair has taken over this module's forward."""
    return "pair_forward" in vars(layer)


def has_only_a_pairs_forward(layer: nn.Module) -> bool:
    """Tell whether a pair has taken it over, and nothing has wrapped it since."""
    return layer.forward is vars(layer).get("pair_forward")


@dataclass(frozen=True)
class Pair:
    """Names are those of modules. All are children of `parent`."""

    parent: str
    columns: tuple[str, ...]
    row: str
    by_token: bool = False  # what lies between treats each token alone, so in 2D the tokens stay split too
    shared: tuple[str, ...] = ()  # modules between whose weights serve every head, such as a q norm
    attributes: tuple[tuple[str, int], ...] = ()  # of the parent, with their values for one rank's heads
    few_heads: tuple[tuple[str, int, int], ...] = ()  # key and value layers whose heads do not divide: name, own, query

    def install(self, modules: Mapping[str, nn.Module], mesh: Mesh) -> None:
        region, parent = _Region(self, modules[self.row], mesh), modules[self.parent]
        few = {name: counts for name, *counts in self.few_heads}
        vars(parent).update(self.attributes)
        _take_over(parent, region.parent)
        _take_over(modules[self.row], functools.partial(region.row, modules[self.row]))
        for name in self.columns:
            _take_over(modules[name], functools.partial(region.column, modules[name], few.get(name)))
        for name in self.shared:
            _take_over(modules[name], functools.partial(region.shared, modules[name]))


def _take_over(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    wrap_forward(module, wrapper)
    vars(module)["pair_forward"] = module.forward


class _Region:
    """The stretch of one forward pass from a pair's first column layer to its row layer."""

    def __init__(self, pair: Pair, row_layer: Any, mesh: Mesh) -> None:
        self.row_layer = row_layer
        self.tokens_split = pair.by_token and mesh.size(ROW) > 1
        self.entered: tuple[Tensor, Tensor] | None = None  # an input, whole and spread
        self.key: Tensor | None = None  # of random numbers, while this rank draws its own

    @property
    def grid(self) -> Grid:
        """That of the call in progress."""
        return part_of(self.row_layer, "weight").grid

    def parent(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        finally:
            if self.entered is not None:  # recomputation may stop halfway
                self._leave(self.entered[0])

    def column(self, layer: Any, few_heads: list[int] | None, forward: object, x: Tensor) -> Tensor:
        matrix = Matrix(part_of(layer, "weight"), out_dim(layer))
        if self.entered is None or self.entered[0] is not x:
            spread = matrix.spread(rows_of(x))  # once for Q, K and V, so their gradients are summed once
            self.entered = x, self._with_own_stream(spread) if layer.training else spread
        bias = part_of(layer, "bias")
        y = matrix.times(self.entered[1], None if bias is None else bias.local())
        if self.tokens_split:
            return y
        if matrix.in_blocks:
            y = self.grid.join(y, matrix.tokens(math.prod(x.shape[:-1])))
        if few_heads:
            y = self._one_for_each_query_head(y, matrix, *few_heads)
        return y.view(*x.shape[:-1], y.shape[1])

    def _one_for_each_query_head(self, y: Tensor, matrix: Matrix, heads: int, query_heads: int) -> Tensor:
        assert matrix.outputs is not None
        whole = self.grid.fan_out(self.grid.join(y, matrix.outputs._replace(dim=1)), ACROSS)
        share, at = query_heads // matrix.outputs.parts, self.grid.cell[ACROSS]
        wanted = torch.arange(at * share, (at + 1) * share, device=y.device) // (query_heads // heads)
        by_head = rearrange(whole, "token (head width) -> token head width", head=heads)
        return rearrange(by_head[:, wanted], "token head width -> token (head width)")

    def row(self, layer: Any, forward: object, x: Tensor) -> Tensor:
        matrix, lead = Matrix(part_of(layer, "weight"), out_dim(layer)), x.shape[:-1]
        x = rows_of(x)
        if self.tokens_split:
            assert self.entered is not None
            lead = self.entered[0].shape[:-1]
        elif matrix.in_blocks:
            x = self.grid.take(x, matrix.tokens(x.shape[0]))
        return matrix.collect(matrix.times(self._leave(x)), lead, layer.bias)

    def shared(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        slots = own_parameters(module)
        own = {key: weight for key, weight in slots.items() if weight is not None}
        slots.update({key: self.grid.fan_out(weight, ACROSS) for key, weight in own.items()})
        try:
            return forward(*args, **kwargs)
        finally:
            slots.update(own)

    def _with_own_stream(self, x: Tensor) -> Tensor:
        """Dropout must differ between the heads of different ranks, and be alike again afterwards."""
        if self.key is not None or not self.grid.reseeds:
            return x
        self.key = torch.randint(1 << 62, (), device="cpu")
        row, column = self.grid.cell
        return self.grid.reseed(x, self.key, [column, row * self.tokens_split])

    def _leave(self, x: Tensor) -> Tensor:
        key, self.key, self.entered = self.key, None, None
        return x if key is None else self.grid.reseed(x, key, [])

"""Column and row layers between which activations stay split, as in Megatron: one all-reduce each way."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from fmpt._compat import own_parameters
from fmpt.runtime import rng
from fmpt.runtime.scopes import wrap_forward
from fmpt.sharding.collectives.grid import Grid
from fmpt.sharding.collectives.split_weight import Matrix, part_of, rows_of
from fmpt.sharding.collectives.summa import ACROSS
from fmpt.sharding.comm.mesh import ROW, Mesh

Wrappers = list[tuple[nn.Module, Callable[..., Any]]]  # each with the module whose forward it is around


@dataclass(frozen=True)
class Pair:
    """Some column layers and the row layer that follows them, by name. All are children of `parent`."""

    parent: str
    columns: tuple[str, ...]
    row: str
    by_token: bool = False  # what lies between treats each token alone, so in 2D the tokens stay split too
    shared: tuple[str, ...] = ()  # modules between whose weights serve every head, such as a q norm
    attributes: tuple[tuple[str, int], ...] = ()  # of the parent, with their values for one rank's heads
    few_heads: tuple[tuple[str, int, int], ...] = ()  # key and value layers whose heads do not divide: name, own, query

    def install(self, modules: Mapping[str, nn.Module], mesh: Mesh) -> Wrappers:
        """Give the pair's modules the forwards that keep activations split."""
        region = _Region(self, modules[self.row], mesh)
        parent = modules[self.parent]
        few = {name: (heads, query_heads) for name, heads, query_heads in self.few_heads}
        vars(parent).update(self.attributes)
        wrappers: Wrappers = [(parent, region.parent)]
        wrappers.append((modules[self.row], functools.partial(region.row, modules[self.row])))
        for name in self.columns:
            wrappers.append((modules[name], functools.partial(region.column, modules[name], few.get(name))))
        for name in self.shared:
            wrappers.append((modules[name], functools.partial(region.shared, modules[name])))
        for module, wrapper in wrappers:
            _wrap_for_a_pair(module, wrapper)
        return wrappers


def keep_through_changes_of_mode(modules: Iterable[nn.Module], wrappers: Wrappers) -> None:
    """Put back the forwards that a module's own `train` replaces, as transformers' does when it chooses kernels."""
    for module in set(modules):
        if wrappers and type(module).train is not nn.Module.train:
            vars(module)["train"] = functools.partial(_train, module.train, wrappers)


def _train(train: Callable[..., Any], wrappers: Wrappers, /, *args: Any, **kwargs: Any) -> Any:
    before = [vars(module).get("forward") for module, _ in wrappers]
    result = train(*args, **kwargs)
    for (module, wrapper), forward in zip(wrappers, before, strict=True):
        if vars(module).get("forward") is not forward:
            _wrap_for_a_pair(module, wrapper)
    return result


def out_dim(layer: nn.Module) -> int:
    """Give the dimension of a layer's weight that indexes its outputs, or an embedding's words."""
    return 0 if isinstance(layer, nn.Linear | nn.Embedding) else 1


def is_in_a_pair(layer: nn.Module) -> bool:
    """Tell whether a pair has taken over this module's forward."""
    return "pair_forward" in vars(layer)


def has_only_a_pairs_forward(layer: nn.Module) -> bool:
    """Tell whether a pair has replaced this module's forward, and nothing has wrapped it since."""
    return layer.forward is vars(layer).get("pair_forward")


def _wrap_for_a_pair(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    wrap_forward(module, wrapper)
    vars(module)["pair_forward"] = module.forward


class _Region:
    """The stretch of one forward pass from a pair's first column layer to its row layer."""

    def __init__(self, pair: Pair, row_layer: Any, mesh: Mesh) -> None:
        self.row_layer = row_layer
        self.tokens_split = pair.by_token and mesh.size(ROW) > 1
        self.input: Tensor | None = None  # of the column layers
        self.spread: Tensor | None = None  # that input, as this rank multiplies it
        self.key: Tensor | None = None  # of random numbers, while this rank draws its own
        self.shared_states: Sequence[Tensor] = ()  # of the generators before that, if they are the script's own
        self.own_states: Sequence[Tensor] = ()  # as this rank's own stream began

    @property
    def grid(self) -> Grid:
        """The grid of the call in progress."""
        return part_of(self.row_layer, "weight").grid

    def parent(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the parent, and leave the region even if its row layer is never reached."""
        try:
            return forward(*args, **kwargs)
        finally:
            if self.input is not None:  # recomputation may stop halfway
                self._leave(self.input)

    def column(self, layer: Any, few_heads: tuple[int, int] | None, forward: object, x: Tensor) -> Tensor:
        """Run a column layer, and give this rank's share of its outputs."""
        matrix = Matrix(part_of(layer, "weight"), out_dim(layer))
        if self.input is None or self.input is not x:
            spread = matrix.spread(rows_of(x))  # once for Q, K and V, so their gradients are summed once
            if layer.training:
                spread = self._with_own_stream(spread)
            self.input = x
            self.spread = spread
        assert self.spread is not None
        bias = part_of(layer, "bias")
        if bias is not None:
            bias = bias.local()
        y = matrix.times(self.spread, bias)
        if self.tokens_split:
            return y
        if matrix.in_blocks:
            y = self.grid.join(y, matrix.tokens(math.prod(x.shape[:-1])))
        if few_heads:
            heads, query_heads = few_heads
            y = self._one_for_each_query_head(y, matrix, heads, query_heads)
        return y.view(*x.shape[:-1], y.shape[1])

    def _one_for_each_query_head(self, y: Tensor, matrix: Matrix, heads: int, query_heads: int) -> Tensor:
        assert matrix.outputs is not None
        all_heads = self.grid.fan_out(self.grid.join(y, matrix.outputs._replace(dim=1)), ACROSS)
        share = query_heads // matrix.outputs.parts
        at = self.grid.cell[ACROSS]
        wanted = torch.arange(at * share, (at + 1) * share, device=y.device) // (query_heads // heads)
        by_head = rearrange(all_heads, "token (head width) -> token head width", head=heads)
        return rearrange(by_head[:, wanted], "token head width -> token (head width)")

    def row(self, layer: Any, forward: object, x: Tensor) -> Tensor:
        """Run the row layer on this rank's share of its inputs, and give its full output."""
        matrix = Matrix(part_of(layer, "weight"), out_dim(layer))
        lead = x.shape[:-1]
        x = rows_of(x)
        if self.tokens_split:
            assert self.input is not None
            lead = self.input.shape[:-1]
        elif matrix.in_blocks:
            x = self.grid.take(x, matrix.tokens(x.shape[0]))
        return matrix.collect(matrix.times(self._leave(x)), lead, layer.bias)

    def shared(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a module that serves every head, so that its parameters' gradients are summed over the ranks."""
        parameters = own_parameters(module)
        own = {key: weight for key, weight in parameters.items() if weight is not None}
        parameters.update({key: self.grid.fan_out(weight, ACROSS) for key, weight in own.items()})
        try:
            return forward(*args, **kwargs)
        finally:
            parameters.update(own)

    def _with_own_stream(self, x: Tensor) -> Tensor:
        """Dropout must differ between the heads of different ranks, and be alike again afterwards."""
        if self.key is not None or not self.grid.reseeds:
            return x
        is_the_scripts = not torch.compiler.is_compiling() and not rng.are_borrowed()
        if is_the_scripts:
            self.shared_states = rng.torch_states(x.device)
        self.key = torch.randint(1 << 62, (), device="cpu")
        row, column = self.grid.cell
        if not self.tokens_split:  # all rows of the grid have the same tokens
            row = 0
        x = self.grid.reseed(x, self.key, [column, row])
        if is_the_scripts:
            self.own_states = rng.torch_states(x.device)
        return x

    def _leave(self, x: Tensor) -> Tensor:
        key = self.key
        self.key = None
        self.input = None
        self.spread = None
        if key is None:
            return x
        if not torch.compiler.is_compiling() and self._rewinds(x.device):
            return x
        return self.grid.reseed(x, key, [])

    def _rewinds(self, device: torch.device) -> bool:
        """Go back to the shared stream if nothing was drawn, so that the model samples as it does when it is whole."""
        began = self.own_states
        shared = self.shared_states
        self.own_states = self.shared_states = ()
        if not began or not all(map(torch.equal, began, rng.torch_states(device))):
            return False
        rng.set_torch_states(device, list(shared))
        return True

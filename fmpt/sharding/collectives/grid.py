"""The collectives of a tensor-parallel grid as differentiable functions. Each one's gradient is its transpose."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt.runtime import rng
from fmpt.runtime.functions import keeps_none
from fmpt.sharding.collectives import summa
from fmpt.sharding.comm.mesh import GRID, Mesh
from fmpt.sharding.comm.sequencer import Op, Sequencer
from fmpt.sharding.layout import split
from fmpt.sharding.layout.split import Cut

Map = Callable[[Tensor], Tensor]


@keeps_none
class LinearMap(torch.autograd.Function):
    """A linear map, given with its transpose, which makes it differentiable any number of times."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: Map, transpose: Map) -> Tensor:
        """Apply the map."""
        ctx.maps = apply, transpose
        return apply(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        """Apply its transpose."""
        apply, transpose = ctx.maps
        return LinearMap.apply(grad, transpose, apply), None, None


class Message(NamedTuple):
    """One collective along an axis, in enough detail for a rank that has no values to take part."""

    method: str  # of `Group`
    axis: str
    size: int
    dtype: torch.dtype
    root: tuple[int, ...]  # the method's further argument, if it has one


class DummyGridCollectives:
    """Joins the collectives of a grid that this rank's model has not asked for."""

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self.mesh = mesh
        self.device = device

    def issue_dummy(self, op: Op) -> None:
        """Join one collective with zeros."""
        message = op.message
        assert isinstance(message, Message)
        collective = getattr(self.mesh.group(message.axis), message.method)
        collective(torch.zeros(message.size, dtype=message.dtype, device=self.device), *message.root)

    start = issue_dummy

    def drop(self) -> None:
        """Do nothing: each of these collectives ends before the next begins, so none is in flight."""


class Grid:
    """The collectives of this rank's grid. A whole tensor is equal on all ranks of an axis, and so is its gradient."""

    reseeds = True  # whether pairs call `reseed`

    def __init__(self, mesh: Mesh, sequencer: Sequencer) -> None:
        self.mesh = mesh
        self.sequencer = sequencer
        self.shape = mesh.grid
        self.cell = mesh.cell

    def collective(self, method: str, axis: int, x: Tensor, *root: int) -> Any:
        """Call a method of the group along `axis`, at its place in the call's order and below autograd."""
        with self.sequencer.split(Message(method, GRID[axis], x.numel(), x.dtype, root)):
            return getattr(self.mesh.group(GRID[axis]), method)(x, *root)

    def total(self, values: Tensor) -> Tensor:
        """Add up over all ranks of the grid, below autograd."""
        for axis, size in enumerate(self.shape):
            if size > 1:
                values = self.collective("sum", axis, values)
        return values

    def fan_out(self, x: Tensor, axis: int) -> Tensor:
        """Hand a whole tensor to work that differs between ranks. Backward sums their gradients."""
        return LinearMap.apply(x, Tensor.detach, lambda grad: self.collective("sum", axis, grad))

    def sum(self, x: Tensor, axis: int) -> Tensor:
        """Add the ranks' partial results into a whole one."""
        return LinearMap.apply(x, lambda part: self.collective("sum", axis, part), Tensor.detach)

    def take(self, x: Tensor, cut: Cut) -> Tensor:
        """Give this rank's part of a whole tensor."""
        return LinearMap.apply(x, lambda whole: self._take(whole, cut), lambda part: self.joined(part, cut))

    def join(self, x: Tensor, cut: Cut) -> Tensor:
        """All-gather the whole tensor of which `x` is this rank's part."""
        return LinearMap.apply(x, lambda part: self.joined(part, cut), lambda whole: self._take(whole, cut))

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """Compute this rank's block of A B, from its blocks of A and B."""
        return summa.matmul(self, a, b)

    @staticmethod
    def reseed(x: Tensor, key: Tensor, cell: Sequence[int]) -> Tensor:
        """Give `x` back. What torch draws from here on is alike on the ranks that name the same `cell`."""
        rng.seed_torch(x.device, rng.derive(int(key), *cell))
        return x

    def _take(self, whole: Tensor, cut: Cut) -> Tensor:
        return split.take(whole, (cut,), self.mesh.cell)

    def joined(self, part: Tensor, cut: Cut) -> Tensor:
        """Do what `join` does, below autograd."""
        parts = self.collective("all_gather", cut.axis, part)
        shape = (*part.shape[: cut.dim], sum(cut.sections), *part.shape[cut.dim + 1 :])
        return split.assemble(shape, (cut,), lambda cell: parts[cell[cut.axis]])

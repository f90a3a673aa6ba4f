"""The collectives of a tensor-parallel grid as differentiable functions. Each one's gradient is its transpose."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmpt.errors import ModelError
from fmpt.sharding import split
from fmpt.sharding.agree import Lockstep
from fmpt.sharding.group import Group
from fmpt.sharding.mesh import Place, groups
from fmpt.sharding.split import Cut

Map = Callable[[Tensor], Tensor]


class LinearMap(torch.autograd.Function):
    """A linear map, given with its transpose, which makes it differentiable any number of times."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: Map, transpose: Map) -> Tensor:
        ctx.maps = transpose, apply
        return apply(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return LinearMap.apply(grad, *ctx.maps), None, None


class Grid:
    """A whole tensor is equal on all ranks of an axis, and so is its gradient."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.lockstep: Lockstep | None = None  # set for the length of a call

    def along(self, axis: int, what: str, x: Tensor) -> Group:
        """The group for one collective on `x`, once all ranks of the grid have come to it."""
        if self.lockstep is None:
            raise ModelError("A split layer was used after its call had ended. Use it inside loss_fn or fmpt.apply.")
        self.lockstep.announce((axis, what, tuple(x.shape)))
        return groups(self.place).axes[axis]

    def fan_out(self, x: Tensor, axis: int) -> Tensor:
        """Hand a whole tensor to work that differs between ranks. Backward sums their gradients."""
        return LinearMap.apply(x, Tensor.detach, lambda grad: self.along(axis, "sum", grad).sum(grad))

    def sum(self, x: Tensor, axis: int) -> Tensor:
        """Add the ranks' partial results into a whole one."""
        return LinearMap.apply(x, lambda part: self.along(axis, "sum", part).sum(part), Tensor.detach)

    def take(self, x: Tensor, cut: Cut) -> Tensor:
        """This rank's part of a whole tensor."""
        return LinearMap.apply(x, lambda whole: self._take(whole, cut), lambda part: self.joined(part, cut))

    def join(self, x: Tensor, cut: Cut) -> Tensor:
        """The whole tensor of which `x` is this rank's part."""
        return LinearMap.apply(x, lambda part: self.joined(part, cut), lambda whole: self._take(whole, cut))

    def _take(self, whole: Tensor, cut: Cut) -> Tensor:
        return split.take(whole, (cut,), self.place.cell)

    def joined(self, part: Tensor, cut: Cut) -> Tensor:
        """`join`, below autograd."""
        wait, pieces = self.along(cut.axis, "gather", part).exchange(part.contiguous().view(-1), part.new_empty)
        wait()
        shape = (*part.shape[: cut.dim], sum(cut.sections), *part.shape[cut.dim + 1 :])
        return split.assemble(shape, (cut,), lambda cell: pieces[cell[cut.axis]].view(part.shape))

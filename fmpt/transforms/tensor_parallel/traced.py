"""Split layers in a form that `torch.compile` can trace: plain tensors, and the grid's exchanges as custom operators.

An operator holds a whole exchange, whose result every rank uses. So the compiler cannot drop one on some ranks only.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fmpt.sharding.collectives import summa
from fmpt.sharding.collectives.grid import Grid
from fmpt.sharding.collectives.split_weight import Matrix, part_of, rows_of
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.layout.split import Cut
from fmpt.step.call import current
from fmpt.transforms.tensor_parallel.pairs import out_dim

_TRANSPOSES = {"fan_out": "sum", "sum": "fan_out", "take": "join", "join": "take"}


class TracedPart:
    """This rank's part of a split weight, which takes the place of a `SplitWeight` in a `Matrix`."""

    def __init__(self, leaf: Tensor, cuts: dict[int, Cut], mesh: Mesh, reseeds: bool) -> None:
        register_operators()
        self.leaf = leaf
        self.cuts = cuts
        self.grid = TracedGrid(mesh, reseeds)

    def local(self) -> Tensor:
        """Give this rank's values."""
        return self.leaf


def whole_in_and_out(layer: nn.Module, forward: object, x: Tensor) -> Tensor:
    """Take the place of `forward` in a split layer that is in no pair."""
    matrix: Any = Matrix(part_of(layer, "weight"), out_dim(layer))
    return matrix.collect(matrix.times(matrix.spread(rows_of(x))), x.shape[:-1], layer.bias)


class TracedGrid:
    """Has the methods of `Grid`, each as one custom operator."""

    def __init__(self, mesh: Mesh, reseeds: bool) -> None:
        self.shape = mesh.grid
        self.cell = mesh.cell
        self.reseeds = reseeds

    def fan_out(self, x: Tensor, axis: int) -> Tensor:
        """Give `x` as it is, and all-reduce its gradient along `axis`."""
        return torch.ops.fmpt.exchange(x, "fan_out", 0, axis, 1, [1])

    def sum(self, x: Tensor, axis: int) -> Tensor:
        """All-reduce `x` along `axis`."""
        return torch.ops.fmpt.exchange(x, "sum", 0, axis, 1, [1])

    def take(self, x: Tensor, cut: Cut) -> Tensor:
        """Give this rank's part of `x`."""
        return torch.ops.fmpt.exchange(x, "take", cut.dim, cut.axis, cut.parts, cut.sections)

    def join(self, x: Tensor, cut: Cut) -> Tensor:
        """All-gather the ranks' parts."""
        return torch.ops.fmpt.exchange(x, "join", cut.dim, cut.axis, cut.parts, cut.sections)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """Multiply two matrices that are split into blocks, by SUMMA."""
        return torch.ops.fmpt.summa(a, b, "ab")

    def reseed(self, x: Tensor, key: Tensor, cell: Sequence[int]) -> Tensor:
        """Give `x` back. What is drawn from here on is alike on the ranks that name the same `cell`."""
        return torch.ops.fmpt.reseed(x, key, cell)


def _grid() -> Grid:
    call = current.get()
    return Grid(call.layout.mesh, call.collectives.sequencer)


def _exchange(x: Tensor, kind: str, dim: int, axis: int, parts: int, sections: Sequence[int]) -> Tensor:
    if kind == "fan_out" or (kind == "sum" and not x.numel()):  # an operator may not return its argument
        return x.clone(memory_format=torch.contiguous_format)
    if kind == "sum":
        return _grid().sum(x, axis).contiguous()
    return getattr(_grid(), kind)(x, Cut(dim, axis, parts, tuple(sections)))


def _exchanged_shape(x: Tensor, kind: str, dim: int, axis: int, parts: int, sections: Sequence[int]) -> Tensor:
    shape = list(x.shape)
    if kind == "take":
        shape[dim] = sum((section + parts - 1) // parts for section in sections)
    elif kind == "join":
        shape[dim] = sum(sections)
    return x.new_empty(shape)


def _note_exchange(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, ctx.kind, ctx.dim, ctx.axis, ctx.parts, ctx.sections = inputs


def _exchange_back(ctx: Any, grad: Tensor) -> tuple:
    grad = torch.ops.fmpt.exchange(grad, _TRANSPOSES[ctx.kind], ctx.dim, ctx.axis, ctx.parts, ctx.sections)
    return grad, None, None, None, None, None


def _summa(a: Tensor, b: Tensor, kind: str) -> Tensor:
    return summa.PRODUCTS[kind](_grid(), a, b)


def _summa_shape(a: Tensor, b: Tensor, kind: str) -> Tensor:
    if kind == "a_tb":
        return a.new_empty(a.shape[1], b.shape[1])
    if kind == "ab_t":
        return a.new_empty(a.shape[0], b.shape[0])
    return a.new_empty(a.shape[0], b.shape[1])


def _note_summa(ctx: Any, inputs: tuple, output: Tensor) -> None:
    a, b, _ = inputs
    ctx.save_for_backward(a, b)


def _summa_back(ctx: Any, grad: Tensor) -> tuple:
    a, b = ctx.saved_tensors
    return torch.ops.fmpt.summa(grad, b, "ab_t"), torch.ops.fmpt.summa(a, grad, "a_tb"), None


def _reseed(x: Tensor, key: Tensor, cell: Sequence[int]) -> Tensor:
    return Grid.reseed(x, key, cell).clone()


@functools.cache
def register_operators() -> None:
    """Define the custom operators in torch, once."""
    for name, run, shape, note, back in [
        ("exchange", _exchange, _exchanged_shape, _note_exchange, _exchange_back),
        ("summa", _summa, _summa_shape, _note_summa, _summa_back),
    ]:
        operator = torch.library.custom_op(f"fmpt::{name}", run, mutates_args=())  # type: ignore[call-overload]
        operator.register_fake(shape)
        operator.register_autograd(back, setup_context=note)
    # As a random operator, it keeps its place among the draws of a graph.
    reseed = torch.library.custom_op("fmpt::reseed", _reseed, mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
    reseed.register_fake(lambda x, key, cell: torch.empty_like(x))
    reseed.register_autograd(lambda ctx, grad: (grad, None, None))

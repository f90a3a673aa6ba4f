"""How tensor or expert parallelism cuts one weight, as ranges of indices that every reader and writer shares."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]
Box = tuple[slice, ...]
Cell = tuple[int, ...]  # a rank's place along each axis that can cut a weight: its grid's two, and then EXPERTS
EXPERTS = 2
FIRST_CELL = 0, 0, 0


class Cut(NamedTuple):
    """Dimension `dim` is shared out over the `parts` ranks of an `axis`.

    Each of its `sections` (Q, K and V in a fused layer) is shared out by itself. One that does not divide is padded
    with zeros, so that all ranks hold the same shape.
    """

    dim: int
    axis: int
    parts: int
    sections: tuple[int, ...]

    @property
    def length(self) -> int:
        """The length of one rank's part of the dimension, with its padding."""
        return sum(-(-section // self.parts) for section in self.sections)

    def runs(self, part: int) -> Iterator[tuple[slice, slice]]:
        """Yield matching ranges of the whole dimension and of one rank's part."""
        whole = local = 0
        for section in self.sections:
            share = -(-section // self.parts)
            start = min(part * share, section)
            stop = min((part + 1) * share, section)
            yield slice(whole + start, whole + stop), slice(local, local + stop - start)
            whole += section
            local += share


Split = tuple[Cut, ...]


def local_shape(shape: Shape, split: Split) -> Shape:
    """Give the shape of one rank's part of a weight."""
    local = list(shape)
    for cut in split:
        local[cut.dim] = cut.length
    return tuple(local)


def boxes(shape: Shape, split: Split, cell: Cell) -> Iterator[tuple[Box, Box]]:
    """Yield matching boxes of the whole weight and of the part that `cell` of the grid holds."""
    runs = [[(slice(0, size), slice(0, size))] for size in shape]  # by dimension; one that is not cut is one run
    for cut in split:
        runs[cut.dim] = list(cut.runs(cell[cut.axis]))
    for choice in itertools.product(*runs):
        there = tuple(whole for whole, _ in choice)
        here = tuple(local for _, local in choice)
        yield there, here


def boxes_in_rows(shape: Shape, split: Split, cell: Cell, rows: slice) -> Iterator[tuple[Box, Box]]:
    """Yield matching boxes of the whole weight and of some `rows` of the part that `cell` holds."""
    for there, here in boxes(shape, split, cell):
        low = max(rows.start, here[0].start)
        high = min(rows.stop, here[0].stop)
        if low < high:
            shift = there[0].start - here[0].start
            yield (
                (slice(low + shift, high + shift), *there[1:]),
                (slice(low - rows.start, high - rows.start), *here[1:]),
            )


def owners(split: Split) -> list[Cell]:
    """List the cells that between them hold each element once."""
    parts = {cut.axis: cut.parts for cut in split}
    return list(itertools.product(*(range(parts.get(axis, 1)) for axis in range(len(FIRST_CELL)))))


def first_alike(split: Split, cell: Cell) -> Cell:
    """Give that one of the `owners` which holds what `cell` holds."""
    first = list(FIRST_CELL)
    for cut in split:
        first[cut.axis] = cell[cut.axis]
    return tuple(first)


def take(whole: Tensor, split: Split, cell: Cell) -> Tensor:
    """Give the part of `whole` that `cell` holds."""
    if not split:
        return whole
    part = whole.new_zeros(local_shape(whole.shape, split))
    for there, here in boxes(whole.shape, split, cell):
        part[here] = whole[there]
    return part


def assemble(shape: Shape, split: Split, part_of: Callable[[Cell], Tensor]) -> Tensor:
    """Put the whole weight together, from the part that each cell holds."""
    parts = {cell: part_of(cell) for cell in owners(split)}
    if not split:
        return parts[FIRST_CELL]
    whole = parts[FIRST_CELL].new_empty(shape)
    for cell, part in parts.items():
        for there, here in boxes(shape, split, cell):
            whole[there] = part[here]
    return whole


def read_span(
    target: Tensor, start: int, shape: Shape, split: Split, cell: Cell, read: Callable[[Box], Tensor]
) -> None:
    """Fill `target` with the flattened part of `cell` from element `start` on, reading only the rows it needs."""
    if not target.numel():
        return
    if not shape:
        target.copy_(read(()))
        return
    local = local_shape(shape, split)
    width = math.prod(local[1:])
    first = start // width
    last = -(-(start + len(target)) // width)
    rows = None
    if split:
        rows = torch.zeros((last - first, *local[1:]), dtype=target.dtype, device="cpu")
    for there, here in boxes_in_rows(shape, split, cell, slice(first, last)):
        if rows is None:
            rows = read(there)
        else:
            rows[here] = read(there)
    assert rows is not None
    target.copy_(rows.reshape(-1)[start - first * width :][: len(target)])

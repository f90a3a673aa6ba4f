"""How tensor parallelism cuts one weight, as ranges of indices that every reader and writer shares."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]
Box = tuple[slice, ...]


class Cut(NamedTuple):
    """Dimension `dim` is shared out over the `parts` ranks of the grid's `axis`.

    Each of its `sections` (Q, K and V in a fused layer) is shared out by itself. One that does not divide is padded
    with zeros, so that all ranks hold the same shape.
    """

    dim: int
    axis: int
    parts: int
    sections: tuple[int, ...]

    @property
    def length(self) -> int:
        return sum(-(-section // self.parts) for section in self.sections)

    def runs(self, part: int) -> Iterator[tuple[slice, slice]]:
        """Matching ranges of the whole dimension and of one rank's part."""
        whole = local = 0
        for section in self.sections:
            share = -(-section // self.parts)
            start, stop = min(part * share, section), min((part + 1) * share, section)
            yield slice(whole + start, whole + stop), slice(local, local + stop - start)
            whole, local = whole + section, local + share


Split = tuple[Cut, ...]


def local_shape(shape: Shape, split: Split) -> Shape:
    lengths = {cut.dim: cut.length for cut in split}
    return tuple(lengths.get(dim, size) for dim, size in enumerate(shape))


def boxes(shape: Shape, split: Split, cell: tuple[int, int]) -> Iterator[tuple[Box, Box]]:
    """Matching boxes of the whole weight and of the part that `cell` of the grid holds."""
    runs = {cut.dim: list(cut.runs(cell[cut.axis])) for cut in split}
    for choice in itertools.product(*(runs.get(dim, [(slice(0, size),) * 2]) for dim, size in enumerate(shape))):
        yield tuple(pair[0] for pair in choice), tuple(pair[1] for pair in choice)


def boxes_in_rows(shape: Shape, split: Split, cell: tuple[int, int], rows: slice) -> Iterator[tuple[Box, Box]]:
    """Matching boxes of the whole weight and of some `rows` of that part."""
    for there, here in boxes(shape, split, cell):
        low, high = max(rows.start, here[0].start), min(rows.stop, here[0].stop)
        if low < high:
            shift = there[0].start - here[0].start
            yield (
                (slice(low + shift, high + shift), *there[1:]),
                (slice(low - rows.start, high - rows.start), *here[1:]),
            )


def owners(split: Split) -> list[tuple[int, int]]:
    """The cells that between them hold each element once."""
    parts = {cut.axis: cut.parts for cut in split}
    return list(itertools.product(range(parts.get(0, 1)), range(parts.get(1, 1))))


def take(whole: Tensor, split: Split, cell: tuple[int, int]) -> Tensor:
    """The part of `whole` that `cell` holds."""
    if not split:
        return whole
    part = whole.new_zeros(local_shape(whole.shape, split))
    for there, here in boxes(whole.shape, split, cell):
        part[here] = whole[there]
    return part


def assemble(shape: Shape, split: Split, part_of: Callable[[tuple[int, int]], Tensor]) -> Tensor:
    """The whole weight, from the part that each cell holds."""
    parts = {cell: part_of(cell) for cell in owners(split)}
    if not split:
        return parts[0, 0]
    whole = parts[0, 0].new_empty(shape)
    for cell, part in parts.items():
        for there, here in boxes(shape, split, cell):
            whole[there] = part[here]
    return whole


def read_span(
    target: Tensor, start: int, shape: Shape, split: Split, cell: tuple[int, int], read: Callable[[Box], Tensor]
) -> None:
    """Fill `target` with the flattened part of `cell` from element `start` on, reading only the rows it needs."""
    if not shape or not target.numel():
        target.copy_(read(()) if target.numel() else target)
        return
    local = local_shape(shape, split)
    width = math.prod(local[1:])
    first, last = start // width, -(-(start + len(target)) // width)
    rows = torch.zeros((last - first, *local[1:]), dtype=target.dtype, device="cpu") if split else None
    for there, here in boxes_in_rows(shape, split, cell, slice(first, last)):
        if rows is None:
            rows = read(there)
        else:
            rows[here] = read(there)
    assert rows is not None
    target.copy_(rows.reshape(-1)[start - first * width :][: len(target)])

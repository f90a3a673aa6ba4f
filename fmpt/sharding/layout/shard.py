"""The piece of a weight that one rank has masters for, as rows, and how it lies in the whole weight."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.layout import split
from fmpt.sharding.layout.layout import Layout, ParamInfo


def span_of(layout: Layout, weight: ParamInfo, mesh: Mesh) -> slice:
    """Give the elements that the rank of `mesh` has masters for, in its grid cell's flattened part of the weight."""
    bucket = layout.buckets[weight.bucket]
    if "master" not in layout.sharded and layout.holds(bucket, mesh):
        return slice(0, weight.numel)
    start, stop = weight.overlap(layout.share(bucket, mesh))
    if start < stop:
        return slice(start - weight.offset, stop - weight.offset)
    return slice(0, 0)


class Piece:
    """This rank's shard of one weight, as whole rows.

    A shard starts and ends anywhere, so the first and the last row are filled up with padding.
    """

    def __init__(self, layout: Layout, weight: ParamInfo) -> None:
        self.layout = layout
        self.weight = weight
        span = span_of(layout, weight, layout.mesh)
        others = weight.local_shape[1:]
        width = max(math.prod(others), 1)
        self._first = span.start // width
        last = -(-span.stop // width)
        self.shape = (last - self._first, *others)
        self._own = slice(span.start - self._first * width, span.stop - self._first * width)

    def rows(self, values: Tensor) -> Tensor:
        """Make a new fp32 piece on the device, from this rank's flat values."""
        piece = torch.empty(self.shape, dtype=torch.float32, device=self.layout.device)
        self.flat(piece).copy_(values)
        return self._without_others(piece)

    def flat(self, piece: Tensor) -> Tensor:
        """Give a view of this rank's own values in `piece`."""
        return piece.view(-1)[self._own]

    def without_padding(self, piece: Tensor) -> Tensor:
        """Give `piece` with zeros where a weight that does not divide over its grid is padded."""
        if not self.weight.is_padded:
            return piece
        return piece.where(self.of(piece.new_ones((), dtype=torch.bool)), 0)

    def of(self, whole: Tensor) -> Tensor:
        """Cut this piece out of a tensor that broadcasts to the whole weight."""
        whole = whole.expand(self.weight.shape or (1,))
        if not self.weight.split:
            return whole[self._first : self._first + self.shape[0]]
        piece = whole.new_zeros(self.shape)
        for there, here in self._boxes():
            piece[here] = whole[there]
        return piece

    def partial_sum(self, piece: Tensor, dim: int | None) -> Tensor:
        """Give this rank's term of a sum over the whole weight. Of the ranks that hold the same values, one counts."""
        layout = self.layout
        shape = self.weight.shape or (1,)
        dims = list(range(len(shape)))
        if dim is not None:
            dims = [dims[dim]]
        summed_shape = list(shape)
        for at in dims:
            summed_shape[at] = 1
        total = piece.new_zeros(summed_shape, dtype=torch.float32)
        if layout.counts(layout.buckets[self.weight.bucket], "master"):
            if self._own != slice(0, piece.numel()):
                piece = self._without_others(piece.clone())
            for there, here in self._boxes():
                place = list(there)
                for at in dims:
                    place[at] = slice(None)
                total[tuple(place)].add_(piece[here].sum(tuple(dims), keepdim=True, dtype=torch.float32))
        return total.view(()) if dim is None else total

    def _without_others(self, piece: Tensor) -> Tensor:
        piece.view(-1)[: self._own.start].zero_()
        piece.view(-1)[self._own.stop :].zero_()
        return piece

    def _boxes(self) -> Iterator[tuple[split.Box, split.Box]]:
        rows = slice(self._first, self._first + self.shape[0])
        return split.boxes_in_rows(self.weight.shape or (1,), self.weight.split, self.layout.mesh.place, rows)

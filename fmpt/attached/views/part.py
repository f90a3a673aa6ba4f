"""What one rank holds of one weight's value, and how that lies in the whole."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fmpt.ops.stored import Stored, decoded, store
from fmpt.sharding.layout import split
from fmpt.sharding.layout.flat import Flat, by_cell
from fmpt.sharding.layout.layout import Bucket, Layout, ParamInfo


@dataclass(frozen=True, eq=False)
class Part:
    """The elements `span` of the flattened piece that this rank's grid cell has of `weight`."""

    layout: Layout
    kind: str
    weight: ParamInfo
    stored: Stored
    span: slice

    @classmethod
    def of(cls, flat: Flat, name: str) -> "Part":
        """Give this rank's part of the weight `name` in `flat`, over the same memory."""
        weight = flat.layout.named[name]
        stored, span = flat.held(weight)
        return cls(flat.layout, flat.kind, weight, stored, span)

    @property
    def is_whole(self) -> bool:
        """Whether every rank holds all of the value."""
        if self.layout.is_on_some_ranks(self._bucket):
            return False
        return not self.weight.split and self.kind not in self.layout.sharded

    @property
    def placement(self) -> Hashable:
        """What is equal for two values if each rank holds the same elements of both."""
        holders = self._bucket.stages, self._bucket.home
        return self.layout.mesh, self.weight.shape, self.weight.split, holders, self._lengths

    def read(self) -> Tensor:
        """Give the elements, flat. They are the stored memory, unless that is encoded."""
        return decoded(self.stored)[: self.span.stop - self.span.start]

    def write(self, values: Tensor) -> None:
        """Store the flat `values`, which may be what `read` gave."""
        if self.weight.is_padded:  # padding must stay zero, or it would count in norms
            values = values.masked_fill(self._padding(values.device), 0)
        store(self.stored, values)

    def copy(self) -> "Part":
        """Give the same elements in memory of their own."""
        return replace(self, stored=self.read().clone())

    def cut(self, whole: Tensor) -> Tensor:
        """Give this rank's elements of a tensor of the weight's shape, flat."""
        return split.take(whole, self.weight.split, self.layout.mesh.place).reshape(-1)[self.span]

    def all_gather(self) -> Tensor:
        """Put the whole value together, on the device. Collective."""
        mesh = self.layout.mesh_of(self._bucket)
        values = self.read().to(self.layout.device)
        if self.layout.is_on_some_ranks(self._bucket):
            if not self.layout.holds(self._bucket):
                shard = mesh.shard if self.kind in self.layout.sharded else 0
                values = values.new_empty(self._lengths[shard])
            self.layout.receive(self._bucket, values)
        if self.kind in self.layout.sharded:
            padded = torch.nn.functional.pad(values, (0, max(self._lengths) - len(values)))
            rows = self.layout.shards_of(self._bucket).all_gather(padded)
            values = torch.cat([row[:length] for row, length in zip(rows, self._lengths, strict=True)])
        if not self.weight.split:
            return values.view(self.weight.shape)
        cells = by_cell(mesh, self._bucket, values.view(self.weight.local_shape))
        return split.assemble(self.weight.shape, self.weight.split, cells.__getitem__)

    def partial_norm(self, order: float) -> Tensor:
        """Give this rank's term for `total_norms`. Of the ranks that hold the same elements, one counts."""
        layout = self.layout
        nothing = 0.0 if order >= 0 else math.inf
        values = self.read().float()
        if not layout.counts(self._bucket, self.kind) or not len(values):
            return torch.full((), nothing, dtype=torch.float32, device=layout.device)
        if self.weight.is_padded:
            values = values.masked_fill(self._padding(values.device), nothing)
        return torch.linalg.vector_norm(values, order).to(layout.device)

    @property
    def _bucket(self) -> Bucket:
        return self.layout.buckets[self.weight.bucket]

    @cached_property
    def _lengths(self) -> tuple[int, ...]:
        """How many elements each shard holds."""
        shards = self.layout.parts(self._bucket, self.kind)
        size = self._bucket.size // shards
        lengths = []
        for shard in range(shards):
            start, stop = self.weight.overlap(slice(shard * size, (shard + 1) * size))
            lengths.append(stop - start)
        return tuple(lengths)

    def _padding(self, device: torch.device) -> Tensor:
        return ~self.cut(torch.ones((), dtype=torch.bool, device=device).expand(self.weight.shape))


def total_norms(layout: Layout, terms: Tensor, order: float) -> Tensor:
    """Give the norms of whole values, from a vector of this rank's terms. Collective."""
    everyones = layout.mesh.world.all_gather(terms)
    if order == 0:
        return everyones.sum(0)
    return torch.linalg.vector_norm(everyones, order, dim=0)

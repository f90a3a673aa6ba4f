"""The layout: one static, comparable description of where every weight lives."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fmpt.ops.operands import ALIGN, TILE
from fmpt.sharding.comm.group import FEW
from fmpt.sharding.mesh import Groups, Place, groups
from fmpt.sharding.tensor.split import Shape, Split, local_shape

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Policy:
    """The choices that a layout is made from. The `layout` stage of a transform changes them."""

    place: Place
    device: torch.device
    dtype: torch.dtype = torch.float32
    loss_scale: float | None = 1.0  # None where it is dynamic
    zero: int = 0
    offload: bool = False
    units: tuple[str, ...] = ()  # the modules whose weights are gathered together at level 3
    splits: Mapping[str, Split] = field(default_factory=dict)  # by the name of the weight
    pairs: tuple[Any, ...] = ()  # the column and row layers between which activations stay split
    blocks: tuple[str, ...] = field(default=(), compare=False)  # the modules that the `block` stage runs


@dataclass(frozen=True)
class Weight:
    names: tuple[str, ...]  # several if it is tied
    shape: Shape  # of the whole weight
    split: Split
    index: int
    bucket: int
    offset: int

    @property
    def name(self) -> str:
        return self.names[0]

    @cached_property
    def local_shape(self) -> Shape:
        return local_shape(self.shape, self.split)

    @cached_property
    def numel(self) -> int:
        return math.prod(self.local_shape)

    def within(self, bucket: Tensor) -> Tensor:
        """This weight as a view of its whole bucket."""
        return bucket[self.offset : self.offset + self.numel].view(self.local_shape)


@dataclass(frozen=True)
class Bucket:
    """One flat buffer of weights that are alike. Each data rank's shard of it is an equal, aligned part."""

    index: int
    weights: tuple[Weight, ...]
    size: int
    dtype: torch.dtype
    trainable: bool
    axes: frozenset[int]  # the grid's axes that its weights are split over; along the others they are replicated
    unit: int  # buckets of one unit are gathered together. Unit 0 holds the vectors, and stays for a whole call.

    @cached_property
    def gaps(self) -> list[slice]:
        """The padding, which always holds zeros."""
        stops = [weight.offset for weight in self.weights[1:]] + [self.size]
        gaps = [slice(w.offset + w.numel, stop) for w, stop in zip(self.weights, stops, strict=True)]
        return [gap for gap in gaps if gap.start < gap.stop]


@dataclass(frozen=True)
class Layout:
    """Trainable buckets and weights come first, so that one index serves `params`, `master` and the moments."""

    policy: Policy
    buckets: tuple[Bucket, ...]
    visits: tuple[tuple[int, bool], ...]  # each unit as forward should meet it, and whether backward needs it there

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def place(self) -> Place:
        return self.policy.place

    @cached_property
    def device(self) -> torch.device:
        return self.policy.device

    @property
    def master_device(self) -> torch.device:
        return HOST if self.policy.offload else self.device

    @property
    def groups(self) -> Groups:
        return groups(self.place)

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(weight for bucket in self.buckets for weight in bucket.weights)

    @cached_property
    def trainable(self) -> tuple[Bucket, ...]:
        return tuple(bucket for bucket in self.buckets if bucket.trainable)

    @cached_property
    def trained(self) -> tuple[Weight, ...]:
        return tuple(weight for bucket in self.trainable for weight in bucket.weights)

    @cached_property
    def units(self) -> dict[int, list[Bucket]]:
        units: dict[int, list[Bucket]] = {}
        for bucket in self.buckets:
            units.setdefault(bucket.unit, []).append(bucket)
        return units

    @cached_property
    def overlap(self) -> int:
        """How many gathers, and how many reductions, may be in flight while the model computes.

        A few ranks on the CPU send with the cores that they compute with, so a second one would only cost memory.
        """
        return 1 if self.device.type == "cpu" and self.place.data_ranks <= FEW else 2

    @cached_property
    def named(self) -> dict[str, Weight]:
        return {name: weight for weight in self.weights for name in weight.names}

    @cached_property
    def sharded(self) -> frozenset[str]:
        """Which of "master", "grads" and "params" are shared out over the data ranks."""
        return frozenset(("master", "grads", "params")[: self.policy.zero] if self.place.data_ranks > 1 else ())

    @property
    def exchanges(self) -> bool:
        """Whether running the model at all needs other ranks."""
        return "params" in self.sharded or self.place.tp > 1

    def span(self, bucket: Bucket, kind: str) -> slice:
        """The part of a bucket that this rank holds of "master" or of "params"."""
        return self.share(bucket) if kind in self.sharded else slice(0, bucket.size)

    def share(self, bucket: Bucket) -> slice:
        """This data rank's equal part of a bucket."""
        size = bucket.size // self.place.data_ranks
        return slice(size * self.place.data_rank, size * (self.place.data_rank + 1))

    def owns(self, bucket: Bucket) -> bool:
        """Whether this rank's copy is the one that counts, among those that the grid replicates."""
        return all(axis in bucket.axes or at == 0 for axis, at in enumerate(self.place.cell))

    def master_is_view(self, bucket: Bucket) -> bool:
        return bucket.dtype == torch.float32 and not self.policy.offload

    @cached_property
    def tiles(self) -> tuple[Tensor, ...]:
        """For each trainable bucket, this rank's masters as rows of (start, length, weight)."""
        return tuple(self._tiles(bucket).to(self.master_device) for bucket in self.trainable)

    def _tiles(self, bucket: Bucket) -> Tensor:
        span = self.span(bucket, "master")
        edges = [weight.offset for weight in bucket.weights] + [bucket.size]
        edges = [min(max(edge, span.start), span.stop) - span.start for edge in edges]
        rows = []
        for weight, low, high in zip(bucket.weights, edges, edges[1:], strict=False):
            starts = torch.arange(low, high, TILE, device=HOST)
            rows.append(
                torch.stack([starts, (high - starts).clamp(max=TILE), torch.full_like(starts, weight.index)], 1)
            )
        return torch.cat(rows)

    @cached_property
    def settings(self) -> str:
        policy, (rows, columns) = self.policy, self.place.grid
        tp = f"{rows}x{columns}" if rows > 1 else columns
        scale = "" if policy.loss_scale in (None, 1) else f" at loss scale {policy.loss_scale:g}"
        choices = f"{dtype_name(policy.dtype)}{scale}, zero={policy.zero}, tp={tp}, offload={policy.offload}"
        return f"{choices}, {self.place.ranks} {self.device.type} rank(s)"

    @cached_property
    def text(self) -> str:
        """What must be equal on all ranks, a line a fact."""
        facts = [
            f"{'trainable' if bucket.trainable else 'frozen'} {' = '.join(w.names)} of shape {list(w.shape)}"
            for bucket in self.buckets
            for w in bucket.weights
        ]
        places = [f"{w.name} as {list(w.local_shape)} in bucket {w.bucket}" for w in self.weights]
        return "\n".join([self.settings, *facts, *places])


def aligned(size: int, ranks: int = 1) -> int:
    return -(-size // (ALIGN * ranks)) * ALIGN * ranks


def dtype_name(dtype: torch.dtype) -> str:
    short = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
    return short.get(dtype) or str(dtype).removeprefix("torch.")

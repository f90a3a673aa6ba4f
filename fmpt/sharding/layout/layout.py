"""The layout: one static, comparable description of where every weight lives."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt.errors import ConfigError, listing
from fmpt.ops.codecs import CORRECTIONS
from fmpt.ops.operands import ALIGN, TILE
from fmpt.ops.stored import BLOCK, BufferSpec, Rounding
from fmpt.sharding.comm.group import FEW, Group
from fmpt.sharding.comm.mesh import EXPERT, PIPE, REPLICA, SHARD, Mesh
from fmpt.sharding.layout.four_bits import FourBits
from fmpt.sharding.layout.split import EXPERTS, Shape, Split, local_shape

HOST = torch.device("cpu")
SHARDABLE = "master", "grads", "params"  # an optimizer's slots are laid out as the masters are
LARGEST = 1 << 22  # values. No bucket is larger, but for a lone weight, a block at level 3, or many ranks.
KEPT = 2  # all-gathered units in use. With two, a weight that blocks share is not all-gathered again for each.


@dataclass(frozen=True)
class Policy:
    """The choices that a layout is made from. The `layout` hook of a transform changes them."""

    mesh: Mesh
    device: torch.device
    dtype: torch.dtype = torch.float32
    fp32: frozenset[str] = frozenset()  # the names of weights that stay so whatever the dtype
    loss_scale: float | None = 1.0  # None where it is dynamic
    sharded: frozenset[str] = frozenset()  # those of SHARDABLE that are cut along the mesh's "shard" axis
    offload: bool = False
    master_bits: int | None = None  # if a master is a correction to its 16-bit compute weight: the bits of both
    moment_bits: int = 32
    quantized: Mapping[str, str] = field(default_factory=dict)  # the codes for weights that turn out to be frozen
    groups: Mapping[str, int] = field(default_factory=dict)  # weights of different groups share no bucket; 0 by default
    units: tuple[str, ...] = ()  # the modules whose weights are all-gathered together at level 3
    splits: Mapping[str, Split] = field(default_factory=dict)  # by the name of the weight
    pairs: tuple[Any, ...] = ()  # the column and row layers between which activations stay split
    experts: tuple[str, ...] | None = None  # the patterns by which a model's experts were found, if any were given
    spread: Mapping[str, str] = field(default_factory=dict)  # by name of an expert's weight: what it is used with
    homes: Mapping[str, int] = field(default_factory=dict)  # of those that are not cut: who along "expert" holds each
    dispatches_by_layer: bool = True  # whether a pass makes one dispatch for each unit of those weights
    stages: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # by name of a weight, if not all hold it
    staged: Mapping[str, int] = field(default_factory=dict)  # by name of a block, the stage that runs it
    lockstep: bool = False  # whether every stage runs the whole loss, and is told the results of the others' blocks
    blocks: tuple[str, ...] = field(default=(), compare=False)  # for the `block` hook, if not the repeated ones
    model_hooks: Any = field(default=None, compare=False)  # of the step that chose all this, for calls without one

    def shard(self, kind: str) -> "Policy":
        """Give this policy with `kind` cut along the "shard" axis, and with it the kinds that must be cut first."""
        if kind not in SHARDABLE:
            raise ConfigError(f"There is no {kind!r} to shard. Use {listing(map(repr, SHARDABLE))}.")
        level = SHARDABLE.index(kind) + 1
        return replace(self, sharded=self.sharded | set(SHARDABLE[:level]))

    def holders(self, names: Iterable[str]) -> tuple[int, ...]:
        """Give the stages that hold the weight of these names."""
        everywhere = range(self.mesh.stages)
        stages: set[int] = set()
        for name in names:
            stages.update(self.stages.get(name, everywhere))
        return tuple(sorted(stages))


class Visit(NamedTuple):
    """A place where forward should meet a unit."""

    unit: int
    is_read_in_backward: bool
    stage: int  # the first that comes there
    dispatches: int = 0  # the layers of experts from here to the next visit


@dataclass(frozen=True)
class ParamInfo:
    """One weight's place in a layout: its bucket, its offset there, and how it is cut."""

    names: tuple[str, ...]  # several if it is tied
    shape: Shape  # of the whole weight
    split: Split
    index: int
    bucket: int
    offset: int

    @property
    def name(self) -> str:
        """The first of its names."""
        return self.names[0]

    @cached_property
    def size(self) -> torch.Size:
        """The whole weight's shape, as torch gives one."""
        return torch.Size(self.shape)

    @cached_property
    def local_shape(self) -> Shape:
        """The shape of the part that one rank of a grid holds."""
        return local_shape(self.shape, self.split)

    @cached_property
    def grid_split(self) -> Split:
        """The cuts that tensor parallelism makes."""
        return tuple(cut for cut in self.split if cut.axis != EXPERTS)

    @cached_property
    def expert_split(self) -> Split:
        """The cut that expert parallelism makes, if there is one."""
        return tuple(cut for cut in self.split if cut.axis == EXPERTS)

    @cached_property
    def numel(self) -> int:
        """The number of values in that part."""
        return math.prod(self.local_shape)

    @cached_property
    def strides(self) -> Shape:
        """The strides of that part, which is contiguous."""
        return torch.empty(self.local_shape, device="meta").stride()

    @property
    def is_padded(self) -> bool:
        """Whether it does not divide over its grid, so that some parts end in zeros."""
        for cut in self.split:  # noqa: SIM110
            if any(section % cut.parts for section in cut.sections):
                return True
        return False

    def overlap(self, span: slice) -> tuple[int, int]:
        """Give where this weight starts and stops within a span of its bucket."""
        start = min(max(self.offset, span.start), span.stop)
        stop = min(max(self.offset + self.numel, start), span.stop)
        return start, stop

    def within(self, bucket: Tensor) -> Tensor:
        """Give this weight as a view of its whole bucket."""
        return bucket.as_strided(self.local_shape, self.strides, bucket.storage_offset() + self.offset)


@dataclass(frozen=True)
class Bucket:
    """One flat buffer of weights that are alike. Each shard of it is an equal, aligned part."""

    index: int
    weights: tuple[ParamInfo, ...]
    size: int
    dtype: torch.dtype
    trainable: bool
    axes: frozenset[int]  # the axes that its weights are split over; along the others they are replicated
    unit: int  # buckets of one unit are all-gathered together. Unit 0 holds the vectors, and stays for a whole call.
    codec: FourBits | None = None  # of frozen weights, which are expanded to `dtype` when they are read
    stages: tuple[int, ...] = (0,)  # those that hold it. On the others its buffers are empty.
    home: int | None = None  # likewise along the "expert" axis, if it has the weights of one expert

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The first name of each weight."""
        return tuple(weight.name for weight in self.weights)

    @cached_property
    def indices(self) -> range:
        """The weights' indices in the layout."""
        return range(self.weights[0].index, self.weights[-1].index + 1)

    @cached_property
    def is_spread(self) -> bool:
        """Whether it holds experts, to which other ranks send their tokens."""
        return EXPERTS in self.axes or self.home is not None

    @cached_property
    def blanks(self) -> tuple[Tensor, ...]:
        """Each weight's form as a parameter, on the meta device. That has all experts, wherever they are."""
        shapes = [local_shape(weight.shape, weight.grid_split) for weight in self.weights]
        return tuple(torch.empty(shape, dtype=self.dtype, device="meta") for shape in shapes)

    def blank_of(self, weight: ParamInfo) -> Tensor:
        """Give the one of `blanks` that is this weight's."""
        return self.blanks[weight.index - self.indices.start]

    @cached_property
    def is_small(self) -> bool:
        """Whether it has several matrices, whose gradients take little memory while they wait for each other."""
        is_plain = self.unit > 0 and not self.axes and not self.is_spread
        return is_plain and len(self.weights) > 1 and self.size <= LARGEST

    @cached_property
    def has_experts(self) -> bool:
        """Whether it holds a large stack of matrices. Those may be most of a model, too much to copy even once."""
        return any(len(weight.shape) == 3 and weight.numel >= LARGEST for weight in self.weights)

    def read(self, whole: Any, weight: ParamInfo, span: slice | None = None) -> Tensor:
        """Give one weight as the model computes with it, from all of this bucket's compute weights.

        With a `span`, give only those elements of it, flat.
        """
        if span is None and self.codec is None:
            return weight.within(whole)
        if span is None:
            return self.read(whole, weight, slice(0, weight.numel)).view(weight.local_shape)
        start = weight.offset + span.start
        stop = weight.offset + span.stop
        if self.codec is None:
            return whole[start:stop]
        first = start - start % BLOCK
        return self.codec.expand(whole[first:stop], self.dtype)[start - first : stop - first]

    def form(self, size: int, device: torch.device) -> BufferSpec:
        """Describe a buffer for `size` of its compute weights."""
        dtype = torch.float32 if self.codec else self.dtype
        return BufferSpec(size, dtype, device, self.codec)

    @cached_property
    def gaps(self) -> list[slice]:
        """The padding, which always holds zeros."""
        stops = [weight.offset for weight in self.weights[1:]] + [self.size]
        gaps = []
        for weight, stop in zip(self.weights, stops, strict=True):
            start = weight.offset + weight.numel
            if start < stop:
                gaps.append(slice(start, stop))
        return gaps


@dataclass(frozen=True)
class Layout:
    """A model's weights, packed into buckets by a policy.

    Trainable buckets and weights come first, so that one index serves `params`, `master` and an optimizer's slots.
    """

    policy: Policy
    buckets: tuple[Bucket, ...]
    visits: tuple[Visit, ...]

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def mesh(self) -> Mesh:
        """The mesh, as this rank sees it."""
        return self.policy.mesh

    @cached_property
    def device(self) -> torch.device:
        """The device on which the model computes."""
        return self.policy.device

    @property
    def master_device(self) -> torch.device:
        """The device that holds the masters and an optimizer's slots."""
        return HOST if self.policy.offload else self.device

    @cached_property
    def weights(self) -> tuple[ParamInfo, ...]:
        """All weights, by index."""
        return _weights_of(self.buckets)

    @cached_property
    def trainable(self) -> tuple[Bucket, ...]:
        """The trainable buckets of all stages."""
        return tuple(bucket for bucket in self.buckets if bucket.trainable)

    @property
    def placed_blocks(self) -> tuple[str, ...]:
        """The blocks that only some ranks run, so that what one of them makes must travel to the others."""
        return tuple(self.policy.staged)

    def on_this_stage(self, bucket: Bucket) -> bool:
        """Tell whether this rank's stage holds `bucket`."""
        return self.mesh.stage in bucket.stages

    def holds(self, bucket: Bucket, mesh: Mesh | None = None) -> bool:
        """Tell whether this rank holds `bucket` or a share of it, or the rank of another `mesh` does."""
        mesh = mesh or self.mesh
        return mesh.stage in bucket.stages and (bucket.home is None or bucket.home == mesh.place[EXPERTS])

    def is_on_some_stages(self, bucket: Bucket) -> bool:
        """Tell whether any stage lacks `bucket`."""
        return len(bucket.stages) < self.mesh.stages

    def is_on_some_ranks(self, bucket: Bucket) -> bool:
        """Tell whether any rank holds nothing of `bucket`."""
        return self.is_on_some_stages(bucket) or bucket.home is not None

    def mesh_of(self, bucket: Bucket, mesh: Mesh | None = None) -> Mesh:
        """Give the mesh whose shards and replicas are those of `bucket`, as this rank sees it or that of `mesh`."""
        mesh = mesh or self.mesh
        return mesh.of_experts if bucket.is_spread else mesh

    def shards_of(self, bucket: Bucket) -> Group:
        """Give the ranks among which ZeRO shares out `bucket`."""
        return self.mesh_of(bucket).group(SHARD)

    def receive(self, bucket: Bucket, values: Tensor) -> None:
        """Fill `values` with those of this rank's first counterpart that holds `bucket`. Collective."""
        if bucket.home is not None:
            self.mesh.of_experts.group(EXPERT).broadcast(values, bucket.home)
        if self.is_on_some_stages(bucket):
            self.mesh.group(PIPE).broadcast(values, bucket.stages[0])

    @cached_property
    def updated(self) -> tuple[Bucket, ...]:
        """The trainable buckets that this rank holds."""
        return tuple(filter(self.holds, self.trainable))

    @cached_property
    def differentiated(self) -> tuple[Bucket, ...]:
        """The trainable buckets that a backward on this rank may reach."""
        if self.policy.lockstep:
            return self.trainable
        return tuple(filter(self.on_this_stage, self.trainable))

    @cached_property
    def trained(self) -> tuple[ParamInfo, ...]:
        """The trainable weights, by index."""
        return _weights_of(self.trainable)

    @cached_property
    def trained_names(self) -> frozenset[str]:
        """The names of the trainable weights."""
        return frozenset(weight.name for weight in self.trained)

    @cached_property
    def units(self) -> dict[int, list[Bucket]]:
        """The buckets of each unit."""
        units: dict[int, list[Bucket]] = {}
        for bucket in self.buckets:
            units.setdefault(bucket.unit, []).append(bucket)
        return units

    @cached_property
    def passed_at(self) -> dict[int, set[int]]:
        """By unit, those that a pass has left behind when it comes there: the blocks on either side of a block.

        A block that shares a weight is not among them, nor one with which backward is about to start.
        """
        order = [visit.unit for visit in self.visits]
        blocks = tuple(f"{name}." for name in self.policy.units)
        plain = {unit for unit, count in Counter(order).items() if count == 1}
        plain &= {bucket.unit for bucket in self.buckets if bucket.names[0].startswith(blocks)}
        found: dict[int, set[int]] = {unit: set() for unit in plain}
        for first, second in itertools.pairwise(order):
            if first in plain and second in plain:
                found[first].add(second)
                if first not in order[-KEPT:]:
                    found[second].add(first)
        return found

    @cached_property
    def overlap(self) -> int:
        """How many all-gathers, and how many reductions, may be in flight while the model computes.

        A few ranks on the CPU send with the cores that they compute with, so a second one would only cost memory.
        """
        if self.device.type == "cpu" and self.mesh.shards <= FEW:
            return 1
        return 2

    @cached_property
    def named(self) -> dict[str, ParamInfo]:
        """The weights, by each of their names."""
        named = {}
        for weight in self.weights:
            for name in weight.names:
                named[name] = weight
        return named

    def bucket_of(self, name: str) -> Bucket:
        """Give the bucket that holds the weight `name`."""
        return self.buckets[self.named[name].bucket]

    @cached_property
    def by_name(self) -> tuple[ParamInfo, ...]:
        """All weights, in an order that does not depend on which are trained."""
        return tuple(sorted(self.weights, key=lambda weight: weight.name))

    @cached_property
    def shapes(self) -> tuple[tuple[str, Shape], ...]:
        """Each weight's name and whole shape, which are the same in all layouts of a model."""
        return tuple((weight.name, weight.shape) for weight in self.by_name)

    @cached_property
    def cuts(self) -> tuple[Any, ...]:
        """For each weight `by_name`, all that decides which of its compute values each rank holds."""
        found = []
        for weight in self.by_name:
            bucket = self.buckets[weight.bucket]
            edges = []
            if "params" in self.sharded:
                starts = range(0, bucket.size, bucket.size // self.mesh_of(bucket).shards)
                edges = [min(max(start - weight.offset, 0), weight.numel) for start in starts]
            found.append((weight.split, bucket.stages, bucket.home, edges))
        return tuple(found)

    @cached_property
    def small_buckets(self) -> tuple[Bucket, ...]:
        """The small buckets that this rank updates, in the model's order."""
        small = [bucket for bucket in self.updated if bucket.is_small]
        return tuple(sorted(small, key=lambda bucket: bucket.unit))

    @cached_property
    def sharded(self) -> frozenset[str]:
        """The kinds of values, among `SHARDABLE`, of which a rank holds only its share."""
        if self.mesh.shards == 1:
            return frozenset()
        return self.policy.sharded

    @cached_property
    def gathers_new_weights(self) -> bool:
        """Whether a rank holds compute weights whose masters are on other ranks."""
        return "master" in self.sharded and "params" not in self.sharded

    @cached_property
    def gathers(self) -> bool:
        """Whether a rank that runs the whole model needs compute weights from other ranks."""
        return "params" in self.sharded or self.mesh.stages > 1

    @property
    def lacks_weights(self) -> bool:
        """Whether other ranks hold some of the compute weights."""
        return self.gathers or self.mesh.tp > 1 or self.mesh.ep > 1

    @property
    def exchanges(self) -> bool:
        """Whether running the model at all needs other ranks."""
        return self.lacks_weights or self.mesh.cp > 1

    @cached_property
    def fetches(self) -> bool:
        """Whether some weights have no memory until they are read."""
        return self.lacks_weights or any(bucket.codec for bucket in self.buckets)

    @property
    def is_spread(self) -> bool:
        """Whether reading a whole master needs other ranks."""
        return bool(self.sharded) or self.lacks_weights

    def span(self, bucket: Bucket, kind: str) -> slice:
        """Give the part of a bucket that this rank holds of one `kind` of values."""
        if kind in self.sharded or not self.holds(bucket):
            return self.share(bucket)
        return slice(0, bucket.size)

    def parts(self, bucket: Bucket, kind: str) -> int:
        """Count the parts into which a bucket's values of `kind` are cut."""
        return self.mesh_of(bucket).shards if kind in self.sharded else 1

    def size(self, bucket: Bucket, kind: str) -> int:
        """Count the values in that `span`."""
        span = self.span(bucket, kind)
        return span.stop - span.start

    def share(self, bucket: Bucket, mesh: Mesh | None = None) -> slice:
        """Give this rank's equal part of a bucket, or that of the rank of another `mesh`."""
        if not self.holds(bucket, mesh):
            return slice(0, 0)
        mesh = self.mesh_of(bucket, mesh)
        size = bucket.size // mesh.shards
        return slice(size * mesh.shard, size * (mesh.shard + 1))

    def own_share(self, bucket: Bucket, values: Tensor) -> Tensor:
        """Give this rank's `share` of `values`, which are the whole bucket or that share already."""
        if self.mesh.shards > 1 and len(values) == bucket.size:
            return self.shards_of(bucket).piece(values)
        return values

    def is_primary_copy(self, bucket: Bucket) -> bool:
        """Tell whether this rank's copy is the one that counts, among those of stages, replicas and grid cells."""
        mesh = self.mesh_of(bucket)
        if mesh.ranks > mesh.shards and (mesh.stage != bucket.stages[0] or mesh.index(REPLICA)):
            return False
        if bucket.home is not None and not self.holds(bucket):
            return False
        if mesh.leads_grid:
            return True
        return all(axis in bucket.axes or at == 0 for axis, at in enumerate(mesh.cell))

    def counts(self, bucket: Bucket, kind: str) -> bool:
        """Tell whether what this rank holds of `kind` counts, in a sum that has each of the bucket's values once."""
        is_first_copy = kind in self.sharded or self.mesh_of(bucket).shard == 0
        return is_first_copy and self.is_primary_copy(bucket)

    def rounds_when_read(self, bucket: Bucket) -> bool:
        """Tell whether this bucket's 16-bit compute weights are held as their masters, and rounded when they are read.

        At level 3 a model reads only all-gathered copies, so a 16-bit shard would add memory and save nothing. It is
        still needed where the masters are on the host, or are corrections to it.
        """
        if self.parts(bucket, "params") == 1 or self.policy.offload or self.policy.master_bits:
            return False
        return bucket.trainable and bucket.dtype != torch.float32

    def master_is_view(self, bucket: Bucket) -> bool:
        """Tell whether this bucket's masters and its compute weights are the same memory."""
        if self.rounds_when_read(bucket):
            return True
        return bucket.dtype == torch.float32 and not self.policy.offload

    def forms(self, kind: str) -> list[BufferSpec]:
        """Describe how this rank holds each bucket of "params" or "master". A master that is a view needs no memory."""
        if kind == "params":
            return list(map(self._form_of_params, self.buckets))
        correction = CORRECTIONS.get(self.policy.master_bits or 0)
        forms = []
        for bucket in self.trainable:
            codec = None if bucket.dtype == torch.float32 else correction
            forms.append(BufferSpec(self.size(bucket, kind), torch.float32, self.master_device, codec))
        return forms

    def _form_of_params(self, bucket: Bucket) -> BufferSpec:
        form = bucket.form(self.size(bucket, "params"), self.device)
        if self.rounds_when_read(bucket):
            return form._replace(codec=Rounding(bucket.dtype))
        return form

    @cached_property
    def tiles(self) -> tuple[Tensor, ...]:
        """For each trainable bucket, this rank's masters as rows of (start, length, weight)."""
        return tuple(self._tiles(bucket).to(self.master_device) for bucket in self.trainable)

    def _tiles(self, bucket: Bucket) -> Tensor:
        span = self.span(bucket, "master")
        offsets = [weight.offset for weight in bucket.weights] + [bucket.size]
        edges = [min(max(offset, span.start), span.stop) - span.start for offset in offsets]
        rows = []
        for weight, (low, high) in zip(bucket.weights, itertools.pairwise(edges), strict=True):
            starts = torch.arange(low, high, TILE, device=HOST)
            lengths = (high - starts).clamp(max=TILE)
            rows.append(torch.stack([starts, lengths, torch.full_like(starts, weight.index)], 1))
        return torch.cat(rows)

    @cached_property
    def settings(self) -> str:
        """The policy's choices, in one line for a user."""
        policy = self.policy
        rows, columns = self.mesh.grid
        tp = f"{rows}x{columns}" if rows > 1 else columns
        scale = ""
        if policy.loss_scale not in (None, 1):
            scale = f" at loss scale {policy.loss_scale:g}"
        choices = f"{dtype_name(policy.dtype)}{scale}, zero={len(policy.sharded)}, tp={tp}, offload={policy.offload}"
        if self.mesh.stages > 1:
            choices += f", pp={self.mesh.stages}"
        if self.mesh.cp > 1:
            choices += f", cp={self.mesh.cp}"
        if self.mesh.ep > 1:
            choices += f", ep={self.mesh.ep}"
        if self.mesh.shards < self.mesh.summed_ranks:
            choices += f", within={self.mesh.shards}"
        if policy.master_bits:
            choices += f", compact({policy.master_bits}, {policy.moment_bits})"
        codecs = {bucket.codec.name for bucket in self.buckets if bucket.codec}
        for name in sorted(codecs):
            choices += f", {name}"
        return f"{choices}, {self.mesh.ranks} {self.device.type} rank(s)"

    @cached_property
    def text(self) -> str:
        """What must be equal on all ranks, a line a fact."""
        lines = [self.settings]
        for bucket in self.buckets:
            role = "trainable" if bucket.trainable else "frozen"
            for weight in bucket.weights:
                lines.append(f"{role} {' = '.join(weight.names)} of shape {list(weight.shape)}")
        for weight in self.weights:
            lines.append(f"{weight.name} as {list(weight.local_shape)} in bucket {weight.bucket}")
        return "\n".join(lines)


def _weights_of(buckets: Iterable[Bucket]) -> tuple[ParamInfo, ...]:
    weights: list[ParamInfo] = []
    for bucket in buckets:
        weights += bucket.weights
    return tuple(weights)


def aligned(size: int, ranks: int = 1) -> int:
    """Round `size` up, so that it divides into an aligned part for each of `ranks`."""
    return -(-size // (ALIGN * ranks)) * ALIGN * ranks


def dtype_name(dtype: torch.dtype) -> str:
    """Name a dtype for a user, as in "bf16"."""
    short = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
    return short.get(dtype) or str(dtype).removeprefix("torch.")

"""What one choice of keywords would cost a rank: bytes held, bytes sent and, on a known cluster, time.

docs/scale.md has the model of the traffic in words.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fmpt.experts.tasks import RUNS
from fmpt.optim import slots
from fmpt.runtime.pool import KEPT
from fmpt.sharding.collectives.expected import reduces_each_microbatch, travels_in_half
from fmpt.sharding.comm.group import FEW, NOTE
from fmpt.sharding.comm.mesh import EXPERT, REPLICA, Mesh
from fmpt.sharding.layout.layout import Bucket, Layout
from fmpt.tools.timeline import Part, Pass


class Slots:
    """What an optimizer keeps, and whether a moving average is kept beside that."""

    def __init__(self, by_weight: slots.SlotsByWeight, has_an_average: bool = False) -> None:
        self.by_weight = by_weight
        self.has_an_average = has_an_average
        self.on_every_rank = 0  # bytes
        for own in slots.unsharded_slots(by_weight).values():
            for slot in own.values():
                self.on_every_rank += math.prod(slot.shape or ()) * slot.dtype.itemsize


def held(layout: Layout, kept: Slots) -> tuple[int, int]:
    """Give the bytes that a rank holds on the device, and on the host.

    Gradient sums are whole below level 2, as with several microbatches.
    """
    params = sum(spec.nbytes for spec in layout.forms("params"))
    grads = sum(4 * layout.size(bucket, "grads") for bucket in layout.trainable)
    movable = kept.on_every_rank
    for spec, bucket in zip(layout.forms("master"), layout.trainable, strict=True):
        if not layout.master_is_view(bucket):
            movable += spec.nbytes
        if kept.has_an_average:
            movable += 4 * spec.size
    for specs in slots.forms(layout, kept.by_weight).values():
        movable += sum(spec.nbytes for spec in specs)
    if layout.policy.offload:
        return params + grads, movable
    return params + grads + movable, 0


class _Buffers(NamedTuple):
    """Scratch buffers of one size, and how many of them are in use at once."""

    nbytes: int
    copies: int


def in_flight(layout: Layout) -> int:
    """Give the bytes of a step's scratch buffers: a few for each size of bucket, and the largest of the huge lone ones.

    A huge buffer is freed after use, since `Pool.brief` does not keep it and a GPU's allocator uses its memory again.
    So those that have no twin in flight, such as an embedding's, share one place. That place is needed even if there
    is only one: the gatherer holds the whole bucket while the model reads it, and no other figure counts that.
    """
    buffers = _receive_buffers(layout) + _gradient_buffers(layout)
    buffers += _all_gather_buffers(layout) + _dequantize_buffers(layout)
    buffers += _dispatch_buffers(layout)
    lasting = 0
    largest_brief = 0
    for nbytes, copies in buffers:
        if nbytes > KEPT and copies == 1:
            largest_brief = max(largest_brief, nbytes)
        else:
            lasting += nbytes * copies
    return lasting + largest_brief


def _receive_buffers(layout: Layout) -> list[_Buffers]:
    """Where a rank adds the terms of a reduction itself, it receives its share from each of the others."""
    ranks = layout.mesh.shards
    adds_terms = travels_in_half(layout, microbatches=2) or layout.device.type == "cpu"
    if ranks > FEW or not adds_terms:
        return []
    sizes = _gradient_sizes(layout)
    return [_Buffers(nbytes // ranks, (ranks - 1) * min(count, layout.overlap)) for nbytes, count in sizes.items()]


def _gradient_buffers(layout: Layout) -> list[_Buffers]:
    """Sharded gradients are whole until they have been reduced. One of each size is taken to be autograd's own."""
    if "grads" not in layout.sharded:
        return []
    return [_Buffers(nbytes, min(count - 1, 1 + layout.overlap)) for nbytes, count in _gradient_sizes(layout).items()]


def _all_gather_buffers(layout: Layout) -> list[_Buffers]:
    """The bucket that is in use, and those that are prefetched."""
    if "params" not in layout.sharded:
        return []
    sizes = Counter(_parameter_bytes(layout, bucket) for bucket in _own_buckets(layout) if not bucket.is_spread)
    return [_Buffers(nbytes, min(count, 1 + layout.overlap)) for nbytes, count in sizes.items()]


def _dequantize_buffers(layout: Layout) -> list[_Buffers]:
    """Quantized weights are expanded one at a time. Of a layer's two stacks, a few experts are together."""
    sizes = []
    for bucket in _own_buckets(layout):
        for weight in bucket.weights if bucket.codec else ():
            share = 2 / RUNS if len(weight.shape) == 3 else 1
            sizes.append(round(share * weight.numel * bucket.dtype.itemsize))
    if not sizes:
        return []
    return [_Buffers(max(sizes), 1)]


def _dispatch_buffers(layout: Layout) -> list[_Buffers]:
    """Experts that ZeRO shards are whole for the length of one dispatch, and so is their gradient."""
    by_unit: Counter[int] = Counter()
    for bucket in _own_buckets(layout):
        if bucket.is_spread and layout.parts(bucket, "params") > 1:
            by_unit[bucket.unit] += _parameter_bytes(layout, bucket)
        if bucket.is_spread and bucket.trainable and layout.parts(bucket, "grads") > 1:
            by_unit[bucket.unit] += 4 * bucket.size
    return [_Buffers(nbytes, 1) for _, nbytes in by_unit.most_common(1)]


def _gradient_sizes(layout: Layout) -> Counter[int]:
    """Count the buckets by the bytes of their gradient as it is sent."""
    half = travels_in_half(layout, microbatches=2)
    buckets = [bucket for bucket in layout.updated if not bucket.is_spread]
    return Counter(bucket.size * _gradient_itemsize(bucket, half) for bucket in buckets)


def _gradient_itemsize(bucket: Bucket, half: bool) -> int:
    return bucket.dtype.itemsize if half and not bucket.is_spread else 4


def _parameter_bytes(layout: Layout, bucket: Bucket) -> int:
    return bucket.form(bucket.size, layout.device).nbytes


def _own_buckets(layout: Layout) -> list[Bucket]:
    return list(filter(layout.holds, layout.buckets))


class Traffic(NamedTuple):
    """The bytes that are sent in a step."""

    inside: float  # bytes from one rank to the others of its machine
    across: float  # from one whole machine to the others


class _Exchange(NamedTuple):
    """What each rank of a group sends in a step. Its `ranks` are `stride` apart."""

    nbytes: float
    ranks: int
    stride: int
    in_pairs: bool  # each sends to each. Otherwise all goes round a ring, which leaves a machine once.

    def crossing(self, per_machine: int) -> float:
        """Give the share of the bytes that leave their machine."""
        together = min(max(per_machine // self.stride, 1), self.ranks)
        if together == self.ranks:
            return 0
        if self.in_pairs:
            return (self.ranks - together) / (self.ranks - 1)
        return 1 / together


def _traffic(exchanges: Sequence[_Exchange], per_machine: int) -> Traffic:
    leaving = sum(each.nbytes * each.crossing(per_machine) for each in exchanges)
    return Traffic(sum(each.nbytes for each in exchanges) - leaving, leaving * per_machine)


def _for_activations(mesh: Mesh, cp: int, traced: Pass, part: Part) -> list[_Exchange]:
    """List what a rank sends for one microbatch: to the stages beside its own, its grid, its peers and its experts."""
    neighbours = sum(0 <= stage < mesh.stages for stage in (mesh.stage - 1, mesh.stage + 1))
    return [
        _Exchange(part.passed_on + NOTE * neighbours, mesh.stages, mesh.ranks // mesh.stages, in_pairs=False),
        _Exchange(traced.to_the_grid * part.share, mesh.tp, 1, in_pairs=False),
        _Exchange(traced.to_the_context * part.share, cp, mesh.tp, in_pairs=True),
        _Exchange(traced.to_the_experts * part.share * (mesh.ep - 1) / mesh.ep, mesh.ep, mesh.tp, in_pairs=True),
    ]


def _for_weights(layout: Layout, microbatches: int) -> list[_Exchange]:
    """List what a rank sends of weights and gradients in a step."""
    mesh = layout.mesh
    exchanges: list[_Exchange] = []
    for bucket in _own_buckets(layout):
        exchanges += _among_shards(layout, bucket, microbatches)
    for bucket in layout.updated:
        total = 4 * layout.size(bucket, "master")
        replicas = layout.mesh_of(bucket).size(REPLICA)
        exchanges.append(_all_reduce(total, replicas, mesh.summed_ranks // replicas * mesh.tp))
        exchanges.append(_all_reduce(total, len(bucket.stages), mesh.ranks // mesh.stages))
    return exchanges


def _among_shards(layout: Layout, bucket: Bucket, microbatches: int) -> Iterator[_Exchange]:
    mesh = layout.mesh_of(bucket)
    shards = mesh.shards
    stride = mesh.size(EXPERT) * mesh.tp
    is_direct = layout.device.type == "cpu" and shards <= FEW
    others = (shards - 1) / shards
    weights = _parameter_bytes(layout, bucket)
    if "params" in layout.sharded:
        yield _Exchange(others * weights * 2 * microbatches, shards, stride, is_direct)
    if not bucket.trainable:
        return
    width = _gradient_itemsize(bucket, travels_in_half(layout, microbatches))
    reductions = microbatches if reduces_each_microbatch(layout, microbatches) else 1
    yield _Exchange(others * bucket.size * width * reductions, shards, stride, is_direct or width < 4)
    if layout.gathers_new_weights:
        yield _Exchange(others * weights, shards, stride, is_direct)
    elif not layout.sharded:  # every rank needs the whole sum. Two swap whole gradients.
        returned_width = width if shards == 2 else 4
        yield _Exchange(others * bucket.size * returned_width, shards, stride, is_direct)


def _all_reduce(nbytes: int, ranks: int, stride: int) -> _Exchange:
    return _Exchange(2 * nbytes * (ranks - 1) / ranks, ranks, stride, in_pairs=False)


class Cluster(NamedTuple):
    """The machines, and how fast they compute and send."""

    per_machine: int  # ranks
    inside: float  # bytes a second from one rank to the others of its machine
    across: float  # from one whole machine to the others
    flops: float  # a second, of one rank


@dataclass(frozen=True)
class Setting:
    """One choice of keywords and its cost. The bytes that are held are those of the stage which holds most."""

    keywords: dict[str, Any]  # for `build_step`
    state: int  # weights, masters, slots and gradients on the device
    in_flight: int
    activations: int
    host: int  # what `offload` and `remat(offload=True)` move off the device
    across: float | None = None  # the most bytes that leave one machine in a step
    seconds: float | None = None  # of a step

    @property
    def total(self) -> int:
        """The peak bytes on a rank's device."""
        return self.state + self.in_flight + self.activations


class _Stage(NamedTuple):
    """What the first rank of a stage holds, whatever its activations are."""

    layout: Layout  # as that rank sees it, with only its own buckets
    state: int
    host: int
    in_flight: int


class Costs:
    """The costs of the settings that share one layout of the state. They differ in their passes, and in `cp`."""

    def __init__(self, layout: Layout, slots: Slots, cluster: Cluster | None) -> None:
        self._staged = layout.policy.staged
        self._cluster = cluster
        self._stages = [_Stage(each, *held(each, slots), in_flight(each)) for each in _at_each_stage(layout)]
        self._of_weights: dict[int, list[Traffic]] = {}  # of each stage, by the number of microbatches

    def estimate(self, keywords: dict[str, Any], traced: Pass) -> Setting:
        """Work out the cost of one choice of keywords, and on a cluster its time.

        Nothing is taken to overlap. Stages wait for the slowest, and for the first microbatch to come through.
        """
        microbatches = keywords.get("accum", 1)
        parts = traced.in_stages(self._staged)
        by_stage = []
        for at, (stage, part) in enumerate(zip(self._stages, parts, strict=True)):
            waiting = min(len(parts) - at, microbatches)  # for their backward
            activations = (part.kept + part.passed_on) * waiting + traced.peak - traced.end.kept
            host = stage.host + round(traced.host * part.share * waiting)
            by_stage.append(Setting(keywords, stage.state, stage.in_flight, activations, host))
        fullest = max(by_stage, key=lambda setting: setting.total)
        cluster = self._cluster
        if cluster is None:
            return fullest
        sent = list(self._sent(keywords.get("cp", 1), microbatches, traced, parts, cluster.per_machine))
        flops = traced.flops * (1 + (microbatches - 1) * max(part.share for part in parts))
        sending = max(each.inside / cluster.inside + each.across / cluster.across for each in sent)
        return replace(fullest, across=max(each.across for each in sent), seconds=flops / cluster.flops + sending)

    def _sent(self, cp: int, microbatches: int, traced: Pass, parts: list[Part], per_machine: int) -> Iterator[Traffic]:
        """Yield what each stage sends in a step."""
        if microbatches not in self._of_weights:
            exchanges = [_for_weights(stage.layout, microbatches) for stage in self._stages]
            self._of_weights[microbatches] = [_traffic(each, per_machine) for each in exchanges]
        for stage, part, weights in zip(self._stages, parts, self._of_weights[microbatches], strict=True):
            each = _traffic(_for_activations(stage.layout.mesh, cp, traced, part), per_machine)
            yield Traffic(weights.inside + microbatches * each.inside, weights.across + microbatches * each.across)


def _at_each_stage(layout: Layout) -> list[Layout]:
    """Give the layout as each stage's first rank sees it, with only its own buckets."""
    mesh = layout.mesh
    found = []
    for stage in range(mesh.stages):
        policy = replace(layout.policy, mesh=replace(mesh, rank=stage * mesh.ranks // mesh.stages))
        buckets = tuple(bucket for bucket in layout.buckets if stage in bucket.stages)
        found.append(Layout(policy, buckets, ()))
    return found

"""What one choice of keywords would cost a rank: bytes held, bytes sent and, on a known cluster, time.

docs/scale.md has the model of the traffic in words.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fmpt.optim import slots
from fmpt.runtime.pool import KEPT
from fmpt.sharding.collectives.expected import reduces_each_microbatch, travels_in_half
from fmpt.sharding.comm.group import FEW, NOTE
from fmpt.sharding.layout.layout import Bucket, Layout
from fmpt.tools.activations import Pass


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
    sizes = Counter(_parameter_bytes(layout, bucket) for bucket in _own_buckets(layout))
    return [_Buffers(nbytes, min(count, 1 + layout.overlap)) for nbytes, count in sizes.items()]


def _dequantize_buffers(layout: Layout) -> list[_Buffers]:
    """Quantized weights are expanded one at a time."""
    sizes = []
    for bucket in _own_buckets(layout):
        if bucket.codec:
            sizes += [weight.numel * bucket.dtype.itemsize for weight in bucket.weights]
    if not sizes:
        return []
    return [_Buffers(max(sizes), 1)]


def _gradient_sizes(layout: Layout) -> Counter[int]:
    """Count the buckets by the bytes of their gradient as it is sent."""
    half = travels_in_half(layout, microbatches=2)
    return Counter(bucket.size * _gradient_itemsize(bucket, half) for bucket in layout.updated)


def _gradient_itemsize(bucket: Bucket, half: bool) -> int:
    return bucket.dtype.itemsize if half else 4


def _parameter_bytes(layout: Layout, bucket: Bucket) -> int:
    return bucket.form(bucket.size, layout.device).nbytes


def _own_buckets(layout: Layout) -> list[Bucket]:
    return list(filter(layout.on_this_stage, layout.buckets))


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


def traffic(layout: Layout, microbatches: int, passed_on: int, per_machine: int) -> Traffic:
    """Give what this rank's stage sends in a step.

    For a microbatch it sends its neighbours `passed_on` bytes, both ways together.
    """
    mesh = layout.mesh
    neighbours = sum(0 <= stage < mesh.stages for stage in (mesh.stage - 1, mesh.stage + 1))
    messages = (passed_on + NOTE * neighbours) * microbatches
    exchanges = [_Exchange(messages, mesh.stages, mesh.ranks // mesh.stages, in_pairs=False)]
    for bucket in _own_buckets(layout):
        exchanges += _among_shards(layout, bucket, microbatches)
    for bucket in layout.updated:
        total = 4 * layout.size(bucket, "master")
        exchanges.append(_all_reduce(total, mesh.summed_ranks // mesh.shards, mesh.shards))
        exchanges.append(_all_reduce(total, len(bucket.stages), mesh.ranks // mesh.stages))
    leaving = sum(each.nbytes * each.crossing(per_machine) for each in exchanges)
    return Traffic(sum(each.nbytes for each in exchanges) - leaving, leaving * per_machine)


def _among_shards(layout: Layout, bucket: Bucket, microbatches: int) -> Iterator[_Exchange]:
    shards = layout.mesh.shards
    is_direct = layout.device.type == "cpu" and shards <= FEW
    others = (shards - 1) / shards
    weights = _parameter_bytes(layout, bucket)
    if "params" in layout.sharded:
        yield _Exchange(others * weights * 2 * microbatches, shards, 1, is_direct)
    if not bucket.trainable:
        return
    width = _gradient_itemsize(bucket, travels_in_half(layout, microbatches))
    reductions = microbatches if reduces_each_microbatch(layout, microbatches) else 1
    yield _Exchange(others * bucket.size * width * reductions, shards, 1, is_direct or width < 4)
    if layout.gathers_new_weights:
        yield _Exchange(others * weights, shards, 1, is_direct)
    elif not layout.sharded:  # every rank needs the whole sum. Two swap whole gradients.
        returned_width = width if shards == 2 else 4
        yield _Exchange(others * bucket.size * returned_width, shards, 1, is_direct)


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
    host: int  # what offload moves off the device
    across: float | None = None  # the most bytes that leave one machine in a step
    seconds: float | None = None  # of a step

    @property
    def total(self) -> int:
        """The peak bytes on a rank's device."""
        return self.state + self.in_flight + self.activations


def estimate(keywords: dict[str, Any], layout: Layout, slots: Slots, traced: Pass, cluster: Cluster | None) -> Setting:
    """Work out the cost of one choice of keywords, and with a `cluster` its time.

    Nothing is taken to overlap. Stages wait for the slowest, and for the first microbatch to come through.
    """
    stages = _at_each_stage(layout)
    microbatches = keywords.get("accum", 1)
    parts = traced.in_stages(layout.policy.staged)
    by_stage = []
    for at, (stage, part) in enumerate(zip(stages, parts, strict=True)):
        device, host = held(stage, slots)
        activations = part.kept * min(len(stages) - at, microbatches) + traced.peak - traced.end.kept
        by_stage.append(Setting(keywords, device, in_flight(stage), activations, host))
    fullest = max(by_stage, key=lambda setting: setting.total)
    if cluster is None:
        return fullest
    sent = [
        traffic(stage, microbatches, part.passed_on, cluster.per_machine)
        for stage, part in zip(stages, parts, strict=True)
    ]
    flops = (microbatches - 1) * max(part.flops for part in parts) + traced.flops
    sending = max(each.inside / cluster.inside + each.across / cluster.across for each in sent)
    return replace(fullest, across=max(each.across for each in sent), seconds=flops / cluster.flops + sending)


def _at_each_stage(layout: Layout) -> list[Layout]:
    """Give the layout as each stage's first rank sees it, with only its own buckets."""
    mesh = layout.mesh
    found = []
    for stage in range(mesh.stages):
        policy = replace(layout.policy, mesh=replace(mesh, rank=stage * mesh.ranks // mesh.stages))
        buckets = tuple(bucket for bucket in layout.buckets if stage in bucket.stages)
        found.append(Layout(policy, buckets, ()))
    return found

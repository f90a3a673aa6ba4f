"""What one choice of keywords would cost a rank: bytes held, bytes sent and, on a known cluster, time.

docs/scale.md has the model of the traffic in words.
"""

import itertools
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
    """What an optimizer keeps."""

    def __init__(self, by_weight: slots.SlotsByWeight) -> None:
        self.by_weight = by_weight
        whole = (slot for own in slots.unsharded_slots(by_weight).values() for slot in own.values())
        self.on_every_rank = sum(math.prod(slot.shape or ()) * slot.dtype.itemsize for slot in whole)


def held(layout: Layout, kept: Slots) -> tuple[int, int]:
    """On the device, and on the host. Gradient sums are whole below level 2, as with several microbatches."""
    params, shards = sum(form.nbytes for form in layout.forms("params")), layout.forms("master")
    grads = sum(4 * layout.size(bucket, "grads") for bucket in layout.trainable)
    forms = [form for form, bucket in zip(shards, layout.trainable, strict=True) if not layout.master_is_view(bucket)]
    movable = sum(form.nbytes for form in itertools.chain(forms, *slots.forms(layout, kept.by_weight).values()))
    movable += kept.on_every_rank
    return (params + grads, movable) if layout.policy.offload else (params + grads + movable, 0)


def in_flight(layout: Layout) -> int:
    """Scratch buffers. For each size of bucket a few are kept; of the huge ones, one is in use at a time."""
    ranks, eager, depth = layout.mesh.shards, "grads" in layout.sharded, layout.overlap
    half, own = travels_in_half(layout, microbatches=2), list(filter(layout.on_this_stage, layout.buckets))
    bins = Counter(b.size * (b.dtype.itemsize if half else 4) for b in layout.updated)
    gathered = Counter(b.form(b.size, layout.device).nbytes for b in own if "params" in layout.sharded)
    has_inboxes = ranks <= FEW and (half or layout.device.type == "cpu")
    buffers = [(size // ranks, (ranks - 1) * min(count, depth)) for size, count in bins.items() if has_inboxes]
    buffers += [(size, min(count - 1, 1 + depth)) for size, count in bins.items() if eager]
    buffers += [(size, min(count, 1 + depth)) for size, count in gathered.items()]
    expanded = [w.numel * b.dtype.itemsize for b in own if b.codec for w in b.weights]
    buffers += [(max(expanded), 1)] if expanded else []
    huge = [size * count for size, count in buffers if size > KEPT and count == 1]
    return sum(size * count for size, count in buffers) - sum(huge) + max(huge, default=0) * (len(huge) > 1)


class Traffic(NamedTuple):
    inside: float  # bytes from one rank to the others of its machine
    across: float  # from one whole machine to the others


class _Exchange(NamedTuple):
    """What each rank of a group sends in a step. Its `ranks` are `stride` apart."""

    nbytes: float
    ranks: int
    stride: int
    in_pairs: bool  # each sends to each. Otherwise all goes round a ring, which leaves a machine once.

    def crossing(self, per_machine: int) -> float:
        """The share of the bytes that leave their machine."""
        together = min(max(per_machine // self.stride, 1), self.ranks)
        if together == self.ranks:
            return 0
        return (self.ranks - together) / (self.ranks - 1) if self.in_pairs else 1 / together


def traffic(layout: Layout, microbatches: int, passed_on: int, per_machine: int) -> Traffic:
    """For this rank's stage, which sends its neighbours `passed_on` bytes for a microbatch, both ways together."""
    mesh = layout.mesh
    neighbours = (mesh.stage > 0) + (mesh.stage < mesh.stages - 1)
    messages = (passed_on + NOTE * neighbours) * microbatches
    exchanges = [_Exchange(messages, mesh.stages, mesh.ranks // mesh.stages, in_pairs=False)]
    for bucket in filter(layout.on_this_stage, layout.buckets):
        exchanges += _among_shards(layout, bucket, microbatches)
    for bucket in layout.updated:
        total = 4 * layout.size(bucket, "master")
        exchanges.append(_all_reduce(total, mesh.data_ranks // mesh.shards, mesh.shards))
        exchanges.append(_all_reduce(total, len(bucket.stages), mesh.ranks // mesh.stages))
    leaving = sum(each.nbytes * each.crossing(per_machine) for each in exchanges)
    return Traffic(sum(each.nbytes for each in exchanges) - leaving, leaving * per_machine)


def _among_shards(layout: Layout, bucket: Bucket, microbatches: int) -> Iterator[_Exchange]:
    shards, half = layout.mesh.shards, travels_in_half(layout, microbatches)
    is_direct = layout.device.type == "cpu" and shards <= FEW
    others, weights = (shards - 1) / shards, bucket.form(bucket.size, layout.device).nbytes
    if "params" in layout.sharded:
        yield _Exchange(others * weights * 2 * microbatches, shards, 1, is_direct)
    if not bucket.trainable:
        return
    width = bucket.dtype.itemsize if half else 4
    reductions = microbatches if reduces_each_microbatch(layout, microbatches) else 1
    yield _Exchange(others * bucket.size * width * reductions, shards, 1, is_direct or width < 4)
    if layout.gathers_new_weights:
        yield _Exchange(others * weights, shards, 1, is_direct)
    elif not layout.sharded:  # every rank needs the whole sum. Two swap whole gradients.
        yield _Exchange(others * bucket.size * (width if shards == 2 else 4), shards, 1, is_direct)


def _all_reduce(nbytes: int, ranks: int, stride: int) -> _Exchange:
    return _Exchange(2 * nbytes * (ranks - 1) / ranks, ranks, stride, in_pairs=False)


class Cluster(NamedTuple):
    per_machine: int  # ranks
    inside: float  # bytes a second from one rank to the others of its machine
    across: float  # from one whole machine to the others
    flops: float  # a second, of one rank


@dataclass(frozen=True)
class Setting:
    """The bytes that are held are those of the stage which holds most."""

    keywords: dict[str, Any]  # for `build_step`
    state: int  # weights, masters, moments and gradients on the device
    in_flight: int
    activations: int
    host: int  # what offload moves off the device
    across: float | None = None  # the most bytes that leave one machine in a step
    seconds: float | None = None  # of a step

    @property
    def total(self) -> int:
        return self.state + self.in_flight + self.activations


def estimate(keywords: dict[str, Any], layout: Layout, slots: Slots, traced: Pass, cluster: Cluster | None) -> Setting:
    """Nothing is taken to overlap. Stages wait for the slowest, and for the first microbatch to come through."""
    stages, microbatches = _at_each_stage(layout), keywords.get("accum", 1)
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
    """As its first rank sees it, with only its own buckets."""
    mesh, found = layout.mesh, []
    for stage in range(mesh.stages):
        policy = replace(layout.policy, mesh=replace(mesh, rank=stage * mesh.ranks // mesh.stages))
        found.append(Layout(policy, tuple(bucket for bucket in layout.buckets if stage in bucket.stages), ()))
    return found

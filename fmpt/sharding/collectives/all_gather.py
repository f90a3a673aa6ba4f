"""ZeRO-3: all-gathers a unit's weights when one is read, prefetches the next units, and lets go of earlier ones.

A model that is run again and again without gradients, as in generation, is held whole instead, if every rank has room.
"""

import contextlib
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fmpt.ops.stored import Stored, arrays_of, unrounded
from fmpt.runtime.pool import Pool
from fmpt.sharding.collectives import rereads
from fmpt.sharding.comm.group import ALONE, Wait
from fmpt.sharding.comm.mesh import PIPE
from fmpt.sharding.comm.order import DummyBuffer
from fmpt.sharding.comm.sequencer import Kind, Op, Sequencer
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import KEPT, Bucket, Layout, ParamInfo

Unit = dict[int, Stored]  # whole buckets, by index
_ALL_UNITS = (1 << 32) - 1  # the target of a request to hold a model whole


class _Arriving(NamedTuple):
    op: Op
    unit: Unit
    waits: list[Wait]

    def wait(self) -> Unit:
        """Wait until all of the unit has arrived, and give it."""
        for wait in self.waits:
            wait()
        return self.unit


class Gatherer:
    """All-gathers weights for every model of a call.

    Memory is freed by dropping references, so a tensor that is held stays valid. With `across_stages`, every stage
    gets every unit. Otherwise a stage gets only its own. A model that is run more than `passes` times in a row without
    gradients is held until a weight is read for a gradient, or the microbatch ends. One that is borrowed never is.
    """

    def __init__(
        self,
        models: Sequence[Flat],
        sequencer: Sequencer,
        pool: Pool,
        dummy_buffer: DummyBuffer,
        across_stages: bool,
        passes: int,
        kind: Kind = Kind.GATHER,
    ) -> None:
        self.kind = kind
        self.models = models
        self.sequencer = sequencer
        self.pool = pool
        self.dummy_buffer = dummy_buffer
        self.across_stages = across_stages
        self.depth = models[0].layout.overlap
        self._arriving: deque[_Arriving] = deque()
        self._kept: list[dict[int, Unit]] = [{} for _ in models]  # by unit, the least recently used first
        self._held: list[Unit] = [{} for _ in models]  # all of a model's buckets but the vectors, or none
        self._rereads = [rereads.Rereads(model.layout, passes) for model in models]
        self._has_reads_without_gradients = False
        self.was_asked_to_hold = False  # in this call. All ranks agree on this.

    def vectors(self, model: int) -> Unit:
        """All-gather unit 0, which the caller holds for the whole call."""
        return self._claim(Op(Kind.GATHER, model, 0))

    def fetch(self, model: int, weight: ParamInfo, span: slice | None = None) -> Tensor:
        """Give one weight of a model or a `span` of it, after all-gathering its unit unless that is still kept."""
        self.sequencer.require_open()
        bucket = self.models[model].layout.buckets[weight.bucket]
        if not rereads.is_for_a_gradient():
            self._has_reads_without_gradients = True
        elif self._has_reads_without_gradients:
            self._release()
        if not self._held[model] and bucket.unit not in self._kept[model]:
            self._hold_if_reread(model, bucket.unit)
        buckets = self._held[model] or self._unit(model, bucket.unit)
        return bucket.read(buckets[bucket.index], weight, span)

    def end_microbatch(self) -> None:
        """Let go of the kept units. Each microbatch then all-gathers the same ones, which is easy to predict."""
        for kept in self._kept:
            kept.clear()
        self._release()

    def start(self, op: Op) -> None:
        """Start to all-gather the buckets of one unit. For all units, first vote on whether there is room."""
        if op.target == _ALL_UNITS:
            self._hold(op)
            return
        if len(self._arriving) == self.depth:  # the oldest was for another rank, or a wrong guess
            self._arriving.popleft().wait()
        self._arriving.append(self._gather_into(op, self._blank(op, self.pool)))

    def issue_dummy(self, op: Op) -> None:
        """Join the all-gathers of one unit, and keep nothing."""
        if op.target == _ALL_UNITS:
            self.sequencer.world.all_reduce_host(lacks_room=True)
            return
        model = self.models[op.model]
        for bucket in self._buckets(op):
            arrays = bucket.form(bucket.size, model.layout.device).arrays
            for (length, dtype), own in zip(arrays, _own_arrays(model, bucket), strict=True):
                _fill(model.layout, bucket, self.dummy_buffer.take(length, dtype), own, self.across_stages)()

    def _unit(self, model: int, unit: int) -> Unit:
        kept = self._kept[model]
        if unit in kept:
            kept[unit] = kept.pop(unit)
            return kept[unit]
        if len(kept) == KEPT:
            del kept[next(iter(kept))]
        for passed in kept.keys() & self.models[model].layout.passed_at.get(unit, set()):
            del kept[passed]
        kept[unit] = self._claim(Op(self.kind, model, unit))
        return kept[unit]

    def _hold_if_reread(self, model: int, unit: int) -> None:
        if self.kind == Kind.GATHER and self._rereads[model].calls_for_holding(unit):
            self.sequencer.need(Op(Kind.GATHER, model, _ALL_UNITS))

    def _hold(self, op: Op) -> None:
        """All ranks hold the model or none does, whoever asked. So they need the same collectives from here on."""
        self.was_asked_to_hold = True
        self._has_reads_without_gradients = True
        self._rereads[op.model].decided()
        self._kept[op.model].clear()
        while self._arriving:
            self._arriving.popleft().wait()
        whole = self._held[op.model] or self._room_for(op)
        if not self.sequencer.world.anywhere(not whole):
            self._held[op.model] = self._gather_into(op, whole).wait()

    def _room_for(self, op: Op) -> Unit:
        """Allocate all buckets of `op`, or none."""
        layout = self.models[op.model].layout
        nbytes = sum(bucket.form(bucket.size, layout.device).nbytes for bucket in self._buckets(op))
        with contextlib.suppress(torch.OutOfMemoryError):
            if rereads.has_room(layout, nbytes):
                return self._blank(op, Pool())  # the step's own pool would keep the memory
        return {}

    def _release(self) -> None:
        self._has_reads_without_gradients = False
        self._held = [{} for _ in self.models]
        for counter in self._rereads:
            counter.forget()

    def _blank(self, op: Op, pool: Pool) -> Unit:
        device = self.models[op.model].layout.device
        return {bucket.index: bucket.form(bucket.size, device).make(pool.brief) for bucket in self._buckets(op)}

    def _gather_into(self, op: Op, unit: Unit) -> _Arriving:
        waits = []
        for bucket in self._buckets(op):
            waits += all_gather_into(unit[bucket.index], self.models[op.model], bucket, self.across_stages)
        return _Arriving(op, unit, waits)

    def _buckets(self, op: Op) -> list[Bucket]:
        layout = self.models[op.model].layout
        buckets = layout.units.get(op.target, [])
        if op.target == _ALL_UNITS:
            buckets = [bucket for bucket in layout.buckets if bucket.unit and not bucket.is_spread]
        if self.across_stages:
            return buckets
        return list(filter(layout.on_this_stage, buckets))

    def drop(self) -> None:
        """Wait for the all-gathers that are in flight, and let go of all units."""
        self.end_microbatch()
        while self._arriving:
            self._arriving.popleft().wait()

    def _claim(self, op: Op) -> Unit:
        """Wait for the unit of `op`, which is started now unless it was prefetched. Then prefetch the next."""
        if all(arriving.op != op for arriving in self._arriving):
            self.sequencer.need(op)
        while True:
            first = self._arriving.popleft()
            unit = first.wait()
            if first.op == op:
                break
        while len(self._arriving) < self.depth:
            upcoming = self.sequencer.upcoming(Kind.GATHER)
            if upcoming is None:
                break
            self.sequencer.start_early(upcoming)
        self.sequencer.used.append(op)
        return unit


def all_gather_into(whole: Stored, model: Flat, bucket: Bucket, across_stages: bool) -> list[Wait]:
    """Start to fill `whole` with all of a bucket's compute weights."""
    pairs = zip(arrays_of(whole), _own_arrays(model, bucket), strict=True)
    return [_fill(model.layout, bucket, array, own, across_stages) for array, own in pairs]


def _fill(layout: Layout, bucket: Bucket, whole: Tensor, own: Tensor, across_stages: bool) -> Wait:
    shards = layout.shards_of(bucket) if "params" in layout.sharded else ALONE
    crosses_stages = across_stages and layout.is_on_some_stages(bucket)
    if own.dtype == whole.dtype and not crosses_stages:
        return shards.all_gather_into(whole, own)
    if layout.on_this_stage(bucket):
        shards.piece(whole).copy_(own)  # which rounds masters, with no buffer between
    if crosses_stages:
        layout.mesh.group(PIPE).broadcast(shards.piece(whole), bucket.stages[0])
    return shards.all_gather_into(whole)


def _own_arrays(model: Flat, bucket: Bucket) -> tuple[Tensor, ...]:
    """Give what this rank adds to a bucket's all-gather: its compute weights, their codes, or their masters."""
    return arrays_of(unrounded(model.stored[bucket.index]))

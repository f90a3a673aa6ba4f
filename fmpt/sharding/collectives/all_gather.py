"""ZeRO-3: all-gathers a unit's weights when one is read, prefetches the next units, and lets go of earlier ones."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fmpt.ops.stored import Stored, arrays_of
from fmpt.runtime.pool import Pool
from fmpt.sharding.comm.group import ALONE, Wait
from fmpt.sharding.comm.mesh import PIPE, SHARD
from fmpt.sharding.comm.order import DummyBuffer
from fmpt.sharding.comm.sequencer import Kind, Op, Sequencer
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import KEPT, Bucket, Layout, ParamInfo

Unit = dict[int, Stored]  # whole buckets, by index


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
    gets every unit. Otherwise a stage gets only its own.
    """

    def __init__(
        self, models: Sequence[Flat], sequencer: Sequencer, pool: Pool, dummy_buffer: DummyBuffer, across_stages: bool
    ) -> None:
        self.models = models
        self.sequencer = sequencer
        self.pool = pool
        self.dummy_buffer = dummy_buffer
        self.across_stages = across_stages
        self.depth = models[0].layout.overlap
        self._arriving: deque[_Arriving] = deque()
        self._kept: list[dict[int, Unit]] = [{} for _ in models]  # by unit, the least recently used first

    def vectors(self, model: int) -> Unit:
        """All-gather unit 0, which the caller holds for the whole call."""
        return self._claim(Op(Kind.GATHER, model, 0))

    def fetch(self, model: int, weight: ParamInfo) -> Tensor:
        """Give one weight of a model, after all-gathering its unit unless that is still kept."""
        kept = self._kept[model]
        layout = self.models[model].layout
        bucket = layout.buckets[weight.bucket]
        unit = bucket.unit
        if unit in kept:
            kept[unit] = kept.pop(unit)
        else:
            if len(kept) == KEPT:
                del kept[next(iter(kept))]
            for passed in kept.keys() & layout.passed_at.get(unit, set()):
                del kept[passed]
            kept[unit] = self._claim(Op(Kind.GATHER, model, unit))
        return bucket.read(kept[unit][bucket.index], weight)

    def end_microbatch(self) -> None:
        """Let go of the kept units. Each microbatch then all-gathers the same ones, which is easy to predict."""
        for kept in self._kept:
            kept.clear()

    def start(self, op: Op) -> None:
        """Start to all-gather the buckets of one unit."""
        if len(self._arriving) == self.depth:  # the oldest was for another rank, or a wrong guess
            self._arriving.popleft().wait()
        model = self.models[op.model]
        waits = []
        buckets = self._buckets(op)
        device = model.layout.device
        unit = {bucket.index: bucket.form(bucket.size, device).make(self.pool.brief) for bucket in buckets}
        for bucket in buckets:
            for whole, own in zip(arrays_of(unit[bucket.index]), arrays_of(model.stored[bucket.index]), strict=True):
                waits.append(self._fill(model.layout, bucket, whole, own))
        self._arriving.append(_Arriving(op, unit, waits))

    def issue_dummy(self, op: Op) -> None:
        """Join the all-gathers of one unit, and keep nothing."""
        model = self.models[op.model]
        for bucket in self._buckets(op):
            arrays = bucket.form(bucket.size, model.layout.device).arrays
            for (length, dtype), own in zip(arrays, arrays_of(model.stored[bucket.index]), strict=True):
                self._fill(model.layout, bucket, self.dummy_buffer.take(length, dtype), own)()

    def _buckets(self, op: Op) -> list[Bucket]:
        layout = self.models[op.model].layout
        buckets = layout.units.get(op.target, [])
        if self.across_stages:
            return buckets
        return list(filter(layout.on_this_stage, buckets))

    def _fill(self, layout: Layout, bucket: Bucket, whole: Tensor, own: Tensor) -> Wait:
        shards = layout.mesh.group(SHARD) if "params" in layout.sharded else ALONE
        if not self.across_stages or len(bucket.stages) == layout.mesh.stages:
            return shards.all_gather_into(whole, own)
        if layout.on_this_stage(bucket):
            shards.piece(whole).copy_(own)
        layout.mesh.group(PIPE).broadcast(shards.piece(whole), bucket.stages[0])
        return shards.all_gather_into(whole)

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

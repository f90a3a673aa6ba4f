"""ZeRO-3: gathers a unit's weights when one is read, starts on the next units, and lets go of earlier ones."""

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
        for wait in self.waits:
            wait()
        return self.unit


class Gatherer:
    """Serves every model of a call. Memory is freed by dropping references, so a tensor that is held stays valid.

    If it `borrows`, every stage of a pipeline gets every unit. Otherwise a stage gets only its own.
    """

    def __init__(
        self, models: Sequence[Flat], sequencer: Sequencer, pool: Pool, dummy_buffer: DummyBuffer, borrows: bool
    ) -> None:
        self.models, self.sequencer, self.pool, self.dummy_buffer = models, sequencer, pool, dummy_buffer
        self.borrows, self.depth = borrows, models[0].layout.overlap
        self._arriving: deque[_Arriving] = deque()
        self._kept: list[dict[int, Unit]] = [{} for _ in models]  # by unit, the least recently used first

    def vectors(self, model: int) -> Unit:
        """Unit 0, which the caller holds for the whole call."""
        return self._claim(Op(Kind.GATHER, model, 0))

    def fetch(self, model: int, weight: ParamInfo) -> Tensor:
        kept, bucket = self._kept[model], self.models[model].layout.buckets[weight.bucket]
        unit = bucket.unit
        if unit in kept:
            kept[unit] = kept.pop(unit)
        else:
            if len(kept) == KEPT:
                del kept[next(iter(kept))]
            for passed in kept.keys() & self.models[model].layout.passed_at.get(unit, set()):
                del kept[passed]
            kept[unit] = self._claim(Op(Kind.GATHER, model, unit))
        return bucket.read(kept[unit][bucket.index], weight)

    def end_microbatch(self) -> None:
        """Each microbatch gathers the same units, which makes them easy to predict."""
        for kept in self._kept:
            kept.clear()

    def start(self, op: Op) -> None:
        if len(self._arriving) == self.depth:  # the oldest was for another rank, or a wrong guess
            self._arriving.popleft().wait()
        model, waits = self.models[op.model], []
        buckets, device = self._buckets(op), model.layout.device
        unit = {bucket.index: bucket.form(bucket.size, device).make(self.pool.brief) for bucket in buckets}
        for bucket in buckets:
            for whole, own in zip(arrays_of(unit[bucket.index]), arrays_of(model.stored[bucket.index]), strict=True):
                waits.append(self._fill(model.layout, bucket, whole, own))
        self._arriving.append(_Arriving(op, unit, waits))

    def issue_dummy(self, op: Op) -> None:
        model = self.models[op.model]
        for bucket in self._buckets(op):
            arrays = bucket.form(bucket.size, model.layout.device).arrays
            for array, own in zip(arrays, arrays_of(model.stored[bucket.index]), strict=True):
                self._fill(model.layout, bucket, self.dummy_buffer.take(*array), own)()

    def _buckets(self, op: Op) -> list[Bucket]:
        layout = self.models[op.model].layout
        return [bucket for bucket in layout.units.get(op.target, ()) if self.borrows or layout.on_this_stage(bucket)]

    def _fill(self, layout: Layout, bucket: Bucket, whole: Tensor, own: Tensor) -> Wait:
        shards = layout.mesh.group(SHARD) if "params" in layout.sharded else ALONE
        if not self.borrows or len(bucket.stages) == layout.mesh.stages:
            return shards.all_gather_into(whole, own)
        if layout.on_this_stage(bucket):
            shards.piece(whole).copy_(own)
        layout.mesh.group(PIPE).broadcast(shards.piece(whole), bucket.stages[0])
        return shards.all_gather_into(whole)

    def drop(self) -> None:
        self.end_microbatch()
        while self._arriving:
            self._arriving.popleft().wait()

    def _claim(self, op: Op) -> Unit:
        if all(arriving.op != op for arriving in self._arriving):
            self.sequencer.need(op)
        while True:
            first = self._arriving.popleft()
            unit = first.wait()
            if first.op == op:
                break
        while len(self._arriving) < self.depth and (upcoming := self.sequencer.upcoming(Kind.GATHER)):
            self.sequencer.start_early(upcoming)
        self.sequencer.used.append(op)
        return unit

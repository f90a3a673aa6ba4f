"""ZeRO-3: gathers a unit's weights when one is read, starts on the next units, and lets go of earlier ones."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fmpt.runtime.pool import Pool
from fmpt.sharding.comm.group import Wait
from fmpt.sharding.comm.sequencer import Kind, Op, Sequencer
from fmpt.sharding.comm.spare import Spare
from fmpt.sharding.flat import Flat
from fmpt.sharding.layout import Weight
from fmpt.sharding.mesh import DATA

Unit = dict[int, Tensor]  # whole buckets, by index
KEPT = 2  # units in use. With two, a weight that is shared between blocks is not gathered again for each.


class _Arriving(NamedTuple):
    op: Op
    unit: Unit
    waits: list[Wait]

    def wait(self) -> Unit:
        for wait in self.waits:
            wait()
        return self.unit


class Gatherer:
    """Serves every model of a call. Memory is freed by dropping references, so a tensor that is held stays valid."""

    def __init__(self, models: Sequence[Flat], sequencer: Sequencer, pool: Pool, spare: Spare) -> None:
        self.models, self.sequencer, self.pool, self.spare = models, sequencer, pool, spare
        self.group, self.depth = models[0].layout.mesh.group(DATA), models[0].layout.overlap
        self._arriving: deque[_Arriving] = deque()
        self._kept: list[dict[int, Unit]] = [{} for _ in models]  # by unit, the least recently used first

    def vectors(self, model: int) -> Unit:
        """Unit 0, which the caller holds for the whole call."""
        return self._claim(Op(Kind.GATHER, model, 0))

    def fetch(self, model: int, weight: Weight) -> Tensor:
        kept, unit = self._kept[model], self.models[model].layout.buckets[weight.bucket].unit
        if unit in kept:
            kept[unit] = kept.pop(unit)
        else:
            if len(kept) == KEPT:
                del kept[next(iter(kept))]
            kept[unit] = self._claim(Op(Kind.GATHER, model, unit))
        return weight.within(kept[unit][weight.bucket])

    def end_microbatch(self) -> None:
        """Each microbatch gathers the same units, which makes them easy to predict."""
        for kept in self._kept:
            kept.clear()

    def start(self, op: Op) -> None:
        if len(self._arriving) == self.depth:  # the oldest was for another rank, or a wrong guess
            self._arriving.popleft().wait()
        shards = self.models[op.model]
        buckets = shards.layout.units.get(op.target, ())
        unit = {bucket.index: self.pool.brief(bucket.size, bucket.dtype, shards.layout.device) for bucket in buckets}
        waits = [self.group.gather(whole, shards.buckets[index]) for index, whole in unit.items()]
        self._arriving.append(_Arriving(op, unit, waits))

    def stand_in(self, op: Op) -> None:
        shards = self.models[op.model]
        for bucket in shards.layout.units.get(op.target, ()):
            self.group.gather(self.spare.take(bucket.size, bucket.dtype), shards.buckets[bucket.index])()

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

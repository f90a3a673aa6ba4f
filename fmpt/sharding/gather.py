"""ZeRO-3: gathers a unit's weights when one is read, starts on the next unit, and lets go of earlier ones."""

from collections.abc import Sequence

from torch import Tensor

from fmpt.ops.pool import Pool
from fmpt.sharding.group import Wait
from fmpt.sharding.layout import Bucket, Layout, Weight
from fmpt.sharding.tape import GATHER, REDUCE, Op, Tape

Unit = dict[int, Tensor]  # whole buckets, by index
_KEPT = 2  # units in use. With two, a weight that is shared between blocks is not gathered again for each.


class Gatherer:
    """Memory is freed by dropping references, so a tensor that someone still holds stays valid."""

    def __init__(self, layout: Layout, shards: Sequence[Tensor], pool: Pool, tape: Tape, model: int) -> None:
        self.layout, self.shards, self.pool, self.tape, self.model = layout, shards, pool, tape, model
        self._members: dict[int, list[Bucket]] = {}
        for bucket in layout.buckets:
            self._members.setdefault(bucket.unit, []).append(bucket)
        self._arriving: dict[int, tuple[Unit, list[Wait]]] = {}
        self._kept: dict[int, Unit] = {}
        tape.players[GATHER, model] = self._start

    def vectors(self) -> Unit:
        """Unit 0. All ranks ask for it once, before the tape plays."""
        self._start(0)
        return self._finish(0)

    def fetch(self, weight: Weight) -> Tensor:
        unit = self.layout.buckets[weight.bucket].unit
        if unit in self._arriving or unit not in self._kept:
            if unit not in self._arriving:
                self.tape.need(Op(GATHER, self.model, unit))
            self._kept.pop(unit, None)
            while len(self._kept) >= _KEPT:
                del self._kept[next(iter(self._kept))]
            self._kept[unit] = self._finish(unit)
        else:
            self._kept[unit] = self._kept.pop(unit)
        if not self._arriving and (upcoming := next((op for op in self.tape.ahead if op.kind == GATHER), None)):
            self.tape.need(upcoming)
        return weight.within(self._kept[unit][weight.bucket])

    def settle(self) -> None:
        """Wait for, and drop, whatever was gathered for another rank or for a wrong guess."""
        for unit in list(self._arriving):
            self._finish(unit)

    def _start(self, unit: int) -> None:
        self.settle()
        members = self._members.get(unit, [])
        wholes = {bucket.index: self.pool.brief(bucket.size, bucket.dtype, self.layout.device) for bucket in members}
        group = self.layout.groups.data
        self._arriving[unit] = wholes, [group.gather(whole, self.shards[index]) for index, whole in wholes.items()]

    def _finish(self, unit: int) -> Unit:
        wholes, waits = self._arriving.pop(unit)
        for wait in waits:
            wait()
        return wholes


def forward_tape(layout: Layout) -> list[Op]:
    return [Op(GATHER, 0, unit) for unit, _ in layout.visits]


def backward_tape(layout: Layout) -> list[Op]:
    """Units in reverse. A reduction follows the gather that is prefetched while its own gradients are computed."""
    reductions: dict[int, list[Op]] = {}
    for bucket in reversed(layout.trainable):
        reductions.setdefault(bucket.unit, []).append(Op(REDUCE, 0, bucket.index))
    first_visit = {unit: at for at, (unit, _) in reversed(list(enumerate(layout.visits)))}
    tape: list[Op] = []
    due: list[Op] = []
    for at, (unit, read) in reversed(list(enumerate(layout.visits))):
        # The units that forward met last are still here.
        if read and "params" in layout.sharded and at < len(layout.visits) - _KEPT:
            tape += [Op(GATHER, 0, unit), *due]
            due = []
        due += reductions.get(unit, []) if first_visit[unit] == at else []
    return tape + due + reductions.get(0, [])

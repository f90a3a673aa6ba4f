"""The fast kind of update, and the plain `write` stage: one fused pass over masters, moments and compute weights."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fmpt.ops import kernels
from fmpt.ops.copies import to_device
from fmpt.ops.operands import Coefficients, Rule, Update
from fmpt.optim.fused import Fused
from fmpt.runtime.parts import Job, Part
from fmpt.runtime.stages import Stage
from fmpt.sharding import masters
from fmpt.sharding.layout import HOST, Layout


class FusedPart(Part):
    def __init__(self, layout: Layout, optimizer: Fused, names: Sequence[str], stage: Stage) -> None:
        super().__init__(layout, optimizer, names)
        self.rule, self.stage, self._moments = optimizer.rule, stage, list(optimizer.slots)  # type: ignore[arg-type]
        self._row_of = torch.tensor([self.settings.row_of.get(w.index, 0) for w in layout.trained], device=HOST)
        self._fixed = self._table(0) if self.settings.are_fixed else None

    def table(self, step: int) -> Tensor:
        """Each weight's settings, on the device."""
        return self._table(step) if self._fixed is None else self._fixed

    def write(self, job: Job, lr: Tensor, table: Tensor, live: Tensor, count: Tensor) -> Iterator[int]:
        layout, wholes, sums, shards = self.layout, job.new.params.stored, job.sums.stored, []
        old, new = ([each.master.stored, *[each.moments[key].stored for key in self._moments]] for each in job[:2])
        for bucket in self.held:
            at, rounded = bucket.index, None
            if not layout.master_is_view(bucket):
                rounded = masters.own_part(layout, bucket, wholes[at])
            before, after = (tuple([slot[at] for slot in slots]) for slots in (old, new))
            shards.append(Update(layout.tiles[at], sums[at], before, after, rounded))
        if not shards:
            return iter(())
        return self.stage(shards, self.rule, Coefficients(job.factor, lr, live, count, table))

    def _table(self, step: int) -> Tensor:
        rows = [self.optimizer.update(**row).row() for row in self.settings.rows(step)]
        table = torch.tensor(rows, dtype=torch.float64, device=HOST)[self._row_of]
        return to_device(table, self.layout.master_device)


def write(shards: Iterable[Update], rule: Rule, coefficients: Coefficients) -> Iterator[int]:
    for index, shard in enumerate(shards):
        kernels(shard.grad.device).update(shard, rule, coefficients)
        yield index

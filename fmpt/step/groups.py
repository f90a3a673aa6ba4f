"""What the two kinds of update share. A part is the buckets that one optimizer trains."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt.ops import kernels
from fmpt.ops.copies import to_device
from fmpt.ops.operands import Coefficients, Rule, Update
from fmpt.optim.fused import Fused
from fmpt.optim.protocol import Optimizer
from fmpt.optim.settings import Settings
from fmpt.runtime.scalars import as_number_on_cpu, as_tensor
from fmpt.sharding.layout import masters
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import HOST, Layout
from fmpt.state import State
from fmpt.step import health
from fmpt.step.transform import Write


class UpdateBuffers(NamedTuple):
    params: Flat
    master: Flat
    moments: dict[str, Flat]


class UpdateInputs(NamedTuple):
    """One update. If it donates, `new` is `old`."""

    old: UpdateBuffers
    new: UpdateBuffers
    sums: Flat
    factor: Tensor  # the gradient is sums * factor
    updates: Tensor  # for each weight, how many it has had
    unsharded_slots: dict[str, Any]  # by weight, the slots that are not sharded. An update replaces them here.
    key: Tensor


class ParamGroup:
    def __init__(self, layout: Layout, optimizer: Optimizer, names: Sequence[str]) -> None:
        self.layout, self.optimizer = layout, optimizer
        weights = [layout.named[name] for name in names]
        self.buckets = [layout.buckets[index] for index in sorted({weight.bucket for weight in weights})]
        self.held = list(filter(layout.on_this_stage, self.buckets))
        self.settings = Settings(optimizer, weights)

    def learning_rate(self, state: State) -> Tensor:
        rate = self.settings.rate(health.counters(state).step)
        return as_tensor(as_number_on_cpu(state.lr_factor) * rate, torch.float32, self.layout.device)


class FusedGroup(ParamGroup):
    def __init__(self, layout: Layout, optimizer: Fused, names: Sequence[str], hook: Write) -> None:
        super().__init__(layout, optimizer, names)
        self.rule, self.hook, self._moments = optimizer.rule, hook, list(optimizer.slots)  # type: ignore[arg-type]
        self._row_of = torch.tensor([self.settings.row_of.get(w.index, 0) for w in layout.trained], device=HOST)
        self._fixed = self._table(0) if self.settings.are_fixed else None

    def table(self, step: int) -> Tensor:
        """Each weight's settings, on the device."""
        return self._table(step) if self._fixed is None else self._fixed

    def write(self, inputs: UpdateInputs, lr: Tensor, table: Tensor, live: Tensor, count: Tensor) -> Iterator[int]:
        layout, unsharded_slots, sums, shards = self.layout, inputs.new.params.stored, inputs.sums.stored, []
        old, new = ([each.master.stored, *[each.moments[key].stored for key in self._moments]] for each in inputs[:2])
        for bucket in self.held:
            at, rounded = bucket.index, None
            if not layout.master_is_view(bucket):
                rounded = masters.own_part(layout, bucket, unsharded_slots[at])
            before, after = (tuple([slot[at] for slot in slots]) for slots in (old, new))
            shards.append(Update(layout.tiles[at], sums[at], before, after, rounded))
        if not shards:
            return iter(())
        return self.hook(shards, self.rule, Coefficients(inputs.factor, lr, live, count, table))

    def _table(self, step: int) -> Tensor:
        rows = [self.optimizer.update(**row).row() for row in self.settings.rows(step)]
        table = torch.tensor(rows, dtype=torch.float64, device=HOST)[self._row_of]
        return to_device(table, self.layout.master_device)


def write(shards: Iterable[Update], rule: Rule, coefficients: Coefficients) -> Iterator[int]:
    for index, shard in enumerate(shards):
        kernels(shard.grad.device).update(shard, rule, coefficients)
        yield index

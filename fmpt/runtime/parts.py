"""What the two kinds of update share. A part is the buckets that one optimizer trains."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt.optim.protocol import Optimizer
from fmpt.optim.settings import Settings
from fmpt.runtime import divergence
from fmpt.runtime.scalars import as_number_on_cpu, as_tensor
from fmpt.sharding.flat import Flat
from fmpt.sharding.layout import Layout
from fmpt.state import State


class Trained(NamedTuple):
    params: Flat
    master: Flat
    moments: dict[str, Flat]


class Job(NamedTuple):
    """One update. If it donates, `new` is `old`."""

    old: Trained
    new: Trained
    sums: Flat
    factor: Tensor  # the gradient is sums * factor
    updates: Tensor  # for each weight, how many it has had
    wholes: dict[str, Any]  # by weight, the slots that are not sharded. An update replaces them here.
    key: Tensor


class Part:
    def __init__(self, layout: Layout, optimizer: Optimizer, names: Sequence[str]) -> None:
        self.layout, self.optimizer = layout, optimizer
        weights = [layout.named[name] for name in names]
        self.buckets = [layout.buckets[index] for index in sorted({weight.bucket for weight in weights})]
        self.held = list(filter(layout.holds, self.buckets))
        self.settings = Settings(optimizer, weights)

    def learning_rate(self, state: State) -> Tensor:
        rate = self.settings.rate(divergence.counters(state).step)
        return as_tensor(as_number_on_cpu(state.lr_factor) * rate, torch.float32, self.layout.device)

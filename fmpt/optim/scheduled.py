"""An optimizer whose constant rates are put on a schedule, as a config's scheduler does to a script's optimizer."""

import dataclasses
import functools
from collections.abc import Callable

import torch

from fmpt.optim.parts import Partition, partition
from fmpt.optim.protocol import Optimizer, Setting, is_by_weight
from fmpt.optim.schedules import Rate


def scheduled(optimizer: Optimizer, scheduler: Callable[[float], Rate]) -> Optimizer:
    """Replace each constant rate of `optimizer` by `scheduler(rate)`. One that is a schedule already stays."""
    if isinstance(optimizer, Partition):
        parts = {pattern: scheduled(part, scheduler) for pattern, part in optimizer.parts.items()}
        return partition(parts, scheduled(optimizer.default, scheduler))
    once_each = functools.cache(scheduler)  # weights with the same schedule share its calls

    def replaced(rate: Setting) -> Rate:
        return rate if callable(rate) else once_each(float(rate))

    def by_weight(name: str, shape: torch.Size) -> Rate:
        return replaced(own(name, shape))

    own = optimizer.settings["lr"]
    lr = by_weight if is_by_weight("lr", own) else replaced(own)
    return dataclasses.replace(optimizer, settings={**optimizer.settings, "lr": lr})

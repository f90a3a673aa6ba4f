"""Checks a base against a checkpoint of format 1, which has a few sums for each frozen weight that it leaves out."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout import four_bits
from fmpt.state import State, frozen_of, layout_of

Sketch = dict[str, list[Any]]  # by weight: how it is held, its norm, and two projections
_TOLERANCE = 1e-6  # of the norm
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_GOLDEN_ANGLE = 2.399963229728653


def other_than_sketched(stored: Sketch, state: State) -> list[str]:
    """List the frozen weights that do not round to the ones that were sketched. Collective."""
    layout = layout_of(state)
    frozen = frozen_of(state)
    found = []
    for bucket in layout.buckets[len(layout.trainable) :]:
        wholes = list(frozen.full_tensors(bucket))
        with Vote(layout.mesh.world, "a look at the frozen weights"):
            for weight, whole in wholes:
                held, *numbers = stored[weight.name]
                if not any(_is_near(numbers, _numbers(each)) for each in _roundings(whole, held, layout.device)):
                    found.append(weight.name)
    return layout.mesh.world.union(found)


def _roundings(whole: Tensor, held: str, device: torch.device) -> Iterator[Tensor]:
    """A run of format 1 kept no exact values, so it may have rounded a weight to 16 bits on its way to `held`."""
    if not whole.is_floating_point():
        yield whole
        return
    for earlier in (torch.float32, torch.bfloat16, torch.float16):
        values = whole.to(earlier)
        if held in four_bits.KINDS:
            yield four_bits.FourBits(held).round_trip(values.to(device))
        else:
            yield values.to(_DTYPES[held])


def _numbers(whole: Tensor) -> list[float]:
    if whole.is_complex():
        whole = whole.abs()
    values = torch.atleast_1d(whole).float().nan_to_num(0, 0, 0)
    projections = [float(_projected(values.sum(dim, dtype=torch.float64))) for dim in (0, -1)]
    return [math.sqrt(values.square().sum(dtype=torch.float64)), *projections]


def _is_near(stored: list[float], present: list[float]) -> bool:
    allowed = _TOLERANCE * stored[0]
    return all(abs(before - after) <= allowed for before, after in zip(stored, present, strict=True))


def _projected(sums: Tensor) -> Tensor:
    places = torch.arange(sums.numel(), dtype=sums.dtype, device=sums.device)
    return (sums.view(-1) * torch.cos(places * _GOLDEN_ANGLE)).sum()

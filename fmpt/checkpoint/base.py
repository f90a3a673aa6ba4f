"""Sketches: a few sums for each weight, by which it is known again to within rounding, under any layout.

A checkpoint of format 1 has one for each frozen weight that it leaves out.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout import four_bits
from fmpt.sharding.layout.layout import Layout, ParamInfo, dtype_name
from fmpt.sharding.layout.shard import Piece
from fmpt.state import State, frozen_of, layout_of

Sketch = dict[str, list[Any]]  # by weight: how it is held, its norm, and two projections
_EXACT = 1e-6
_ROUNDING = {"fp16": 2e-3, "bf16": 1.5e-2, "nf4": 0.6, "fp4": 0.8}  # of the norm, with a wide margin
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_GOLDEN_ANGLE = 2.399963229728653


def sketch(state: State, weights: Iterable[ParamInfo] | None = None) -> Sketch:
    """Sketch some compute `weights`, or all that are frozen. Collective."""
    layout = layout_of(state)
    wanted = frozen_of(state).weights if weights is None else tuple(weights)
    if not wanted:
        return {}
    with Vote(layout.mesh.world, "a look at the frozen weights"):
        own = torch.stack([_own_terms(state, weight) for weight in wanted])
    totals = layout.mesh.world.sum(own).tolist()
    found = {}
    for weight, (squares, *projections) in zip(wanted, totals, strict=True):
        found[weight.name] = [_held_as(layout, weight), math.sqrt(squares), *projections]
    return found


def differing(stored: Sketch, present: Sketch) -> list[str]:
    """List the weights whose sketches differ by more than rounding explains."""
    found = []
    for name, (held, *numbers) in stored.items():
        now_held, *now = present[name]
        rounding = 0.0
        if held != now_held:
            rounding = _ROUNDING.get(held, 0) + _ROUNDING.get(now_held, 0)
        if not _is_near(numbers, now, rounding):
            found.append(name)
    return found


def _is_near(stored: list[float], present: list[float], rounding: float = 0) -> bool:
    allowed = (_EXACT + rounding) * stored[0]
    return all(abs(before - after) <= allowed for before, after in zip(stored, present, strict=True))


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


def _held_as(layout: Layout, weight: ParamInfo) -> str:
    bucket = layout.buckets[weight.bucket]
    return bucket.codec.name if bucket.codec else dtype_name(bucket.dtype)


def _own_terms(state: State, weight: ParamInfo) -> Tensor:
    piece = Piece(layout_of(state), weight, "params")
    values = state.params.read(weight)
    if values.is_complex():
        values = values.abs()
    rows = piece.rows(values).nan_to_num_(0, 0, 0)
    projections = [_projected(piece.partial_sum(rows, dim, torch.float64)) for dim in (0, -1)]
    return torch.stack([piece.partial_sum(rows.square_(), None, torch.float64), *projections])


def _projected(sums: Tensor) -> Tensor:
    places = torch.arange(sums.numel(), dtype=sums.dtype, device=sums.device)
    return (sums.view(-1) * torch.cos(places * _GOLDEN_ANGLE)).sum()

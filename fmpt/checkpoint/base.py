"""A few numbers for each frozen weight, by which a checkpoint that leaves those out knows them again.

They are sums, so they do not depend on the layout. They are compared to within the rounding of the weights.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout.layout import Layout, ParamInfo, dtype_name
from fmpt.sharding.layout.shard import Piece
from fmpt.state import State, layout_of

Sketch = dict[str, list[Any]]  # by weight: how it is held, its norm, and two projections
_EXACT = 1e-6
_ROUNDING = {"fp16": 2e-3, "bf16": 1.5e-2, "nf4": 0.6, "fp4": 0.8}  # of the norm, with a wide margin
_GOLDEN_ANGLE = 2.399963229728653


def sketch(state: State) -> Sketch:
    """Give the numbers by which each frozen weight is known. Collective."""
    layout = layout_of(state)
    frozen = layout.weights[len(layout.trained) :]
    if not frozen:
        return {}
    with Vote(layout.mesh.world, "a look at the frozen weights"):
        own = torch.stack([_own_terms(state, weight) for weight in frozen])
    totals = layout.mesh.world.sum(own).tolist()
    found = {}
    for weight, (squares, *projections) in zip(frozen, totals, strict=True):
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
        norm = numbers[0]
        allowed = (_EXACT + rounding) * norm
        if any(abs(before - after) > allowed for before, after in zip(numbers, now, strict=True)):
            found.append(name)
    return found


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

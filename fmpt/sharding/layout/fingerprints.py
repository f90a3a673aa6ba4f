"""A 64-bit number that tells one weight's values from any others, and is the same under every layout.

It is the sum, modulo 2**64, of each element's bits times an odd number for each of its coordinates. So ranks add up the
terms of their parts, and nothing is all-gathered. Checkpoints store it: docs/checkpoints.md has the definition.
"""

import functools
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fmpt.sharding.layout import split
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import Layout, ParamInfo
from fmpt.sharding.layout.split import Cell, Shape, Split

_MODULUS = 1 << 64
_AT_ONCE_ON_CPU = 1 << 17  # values, so that the scratch memory stays in the cache
_AT_ONCE_ON_GPU = 1 << 20


def of_whole(values: Tensor) -> int:
    """Give the fingerprint of a whole weight."""
    return _term(values.reshape(-1), 0, tuple(values.shape), (), split.FIRST_CELL)


def term_of(layout: Layout, weight: ParamInfo, part: Tensor) -> int:
    """Give this rank's term, from the flat `part` of `weight` that it has, or would have, masters for."""
    start, _ = weight.overlap(layout.span(layout.buckets[weight.bucket], "master"))
    return _term(part, start - weight.offset, weight.shape, weight.split, layout.mesh.place)


def own_part(held: Flat, weight: ParamInfo) -> Tensor:
    """Give that part of `weight`, from masters or compute weights."""
    return held.read(weight, held.layout.span(held.layout.buckets[weight.bucket], "master"))


def totals(layout: Layout, terms: Mapping[str, int]) -> dict[str, int]:
    """Add up the ranks' `terms`, which are by weight. Collective if the layout is spread."""
    if not layout.is_spread:
        return dict(terms)
    counted = {}
    for name, term in terms.items():
        if layout.counts(layout.bucket_of(name), "master"):
            counted[name] = term
    everyones = layout.mesh.world.all_gather_object(counted)
    return {name: sum(each.get(name, 0) for each in everyones) % _MODULUS for name in terms}


def _term(values: Tensor, start: int, shape: Shape, cuts: Split, cell: Cell) -> int:
    """`values` are those from `start` on, in the flattened part that `cell` holds."""
    if not len(values):
        return 0
    *leading, last = _local_factors(shape or (1,), cuts, cell)
    of_rows = torch.ones(1, dtype=torch.int64, device="cpu")
    for factors in leading:
        of_rows = torch.outer(of_rows, factors).view(-1)
    of_rows = of_rows.to(values.device)
    of_columns = last.to(values.device)

    width = len(of_columns)
    stop = start + len(values)
    at_once = _AT_ONCE_ON_CPU if values.is_cpu else _AT_ONCE_ON_GPU
    step = max(at_once // width, 1)
    end = math.ceil(stop / width)
    total = of_rows.new_zeros(())
    scratch = of_rows.new_empty((min(step, end - start // width), width))
    for first in range(start // width, end, step):
        rows = scratch[: end - first]
        low = max(first * width, start)
        high = min(first * width + rows.numel(), stop)
        if high - low < rows.numel():  # the part begins or ends inside a row
            rows.zero_()
        rows.view(-1)[low - first * width : high - first * width] = _bits(values[low - start : high - start])
        total += rows.mul_(of_columns).sum(1).mul_(of_rows[first : first + len(rows)]).sum()
    return int(total) % _MODULUS


def _bits(values: Tensor) -> Tensor:
    if values.is_complex():
        return values.to(torch.complex64).view(torch.int64)
    if values.is_floating_point():
        return values.to(torch.float32, copy=True).add_(0.0).view(torch.int32)  # which turns -0.0 into 0.0
    return values


def _local_factors(shape: Shape, cuts: Split, cell: Cell) -> list[Tensor]:
    """For each dimension, the factors of the coordinates that `cell` holds. Those of padding are zero."""
    factors = [_factors(dim, size) for dim, size in enumerate(shape)]
    for cut in cuts:
        factors[cut.dim] = split.take(factors[cut.dim], (cut._replace(dim=0),), cell)
    return factors


@functools.lru_cache(64)
def _factors(dim: int, size: int) -> Tensor:
    """Mix each coordinate as SplitMix64 does."""
    mixed = (np.arange(1, size + 1, dtype=np.uint64) + np.uint64(dim << 48)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed = (mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)
    return torch.from_numpy(mixed.view(np.int64))

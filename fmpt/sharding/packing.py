"""Packs a model's weights into the buckets of a layout."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fmpt.sharding.layout import Bucket, Layout, Policy, Weight, aligned
from fmpt.sharding.split import Shape, local_shape

# A bucket holds about this share of the model, within limits: small ones waste messages, and large ones memory.
SHARE, SMALLEST, LARGEST = 16, 1 << 16, 1 << 22
_VECTOR = 1 << 16


class Entry(NamedTuple):
    """One name of a weight. Tied names share `names`."""

    name: str
    names: tuple[str, ...]
    shape: Shape
    trainable: bool
    dtype: torch.dtype | None  # None means the compute dtype
    lookup: bool  # an embedding table, which backward does not read


def pack(entries: Sequence[Entry], policy: Policy) -> Layout:
    """Lay out `entries`, which are in the model's own order."""
    weights = [entry for entry in entries if entry.name == entry.names[0]]
    units = _units(weights, policy)
    kinds: dict[tuple, list[Entry]] = {}
    for entry in weights:
        axes = frozenset(cut.axis for cut in policy.splits.get(entry.name, ()))
        kinds.setdefault((entry.trainable, units[entry.name], entry.dtype or policy.dtype, axes), []).append(entry)

    buckets: list[Bucket] = []
    count = itertools.count()
    for (trainable, unit, dtype, axes), members in sorted(kinds.items(), key=lambda kind: (not kind[0][0], kind[0][1])):
        placed, offset = [], 0
        for entry in members:
            split = policy.splits.get(entry.name, ())
            placed.append(Weight(entry.names, entry.shape, split, next(count), len(buckets), offset))
            offset += aligned(placed[-1].numel)
        size = aligned(max(offset, 1), policy.place.data_ranks)
        buckets.append(Bucket(len(buckets), tuple(placed), size, dtype, trainable, axes, unit))

    met = [(units[entry.names[0]], entry.lookup) for entry in entries if units[entry.names[0]]]
    visits = [(unit, not all(lookup for _, lookup in run)) for unit, run in itertools.groupby(met, lambda at: at[0])]
    return Layout(policy, tuple(buckets), tuple(visits))


def _units(weights: Sequence[Entry], policy: Policy) -> dict[str, int]:
    """Number the units: one for each named module, and runs of about a bucket's size for the other weights."""
    sizes = {e.name: math.prod(local_shape(e.shape, policy.splits.get(e.name, ()))) for e in weights}
    total = sum(sizes.values())
    sends = policy.place.ranks > 1 or policy.offload  # if nothing travels, fewer buckets are simply faster
    if not sends and total <= SHARE * SMALLEST:
        return dict.fromkeys(sizes, 0)
    share = SHARE if policy.zero > 1 else SHARE // 4  # below level 2, small buckets save no memory
    limit = min(max(total // share, SMALLEST), LARGEST) if sends else LARGEST
    modules = set(policy.units)
    units, unit, filled, previous = {}, 0, 0, None
    for entry in weights:
        size = sizes[entry.name]
        if len(entry.shape) < 2 and size <= _VECTOR:
            units[entry.name] = 0
            continue
        parents = itertools.accumulate(entry.name.split("."), lambda path, part: f"{path}.{part}")
        module = next((path for path in parents if path in modules), "")
        if module != previous or (not module and filled + size > limit):
            unit, filled = unit + 1, 0
        units[entry.name], filled, previous = unit, filled + size, module
    return units

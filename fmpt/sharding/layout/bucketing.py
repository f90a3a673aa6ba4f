"""Packs a model's weights into the buckets of a layout."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fmpt.sharding.layout.four_bits import FourBits
from fmpt.sharding.layout.layout import LARGEST, Bucket, Layout, ParamInfo, Policy, Visit, aligned
from fmpt.sharding.layout.split import Shape, local_shape

# A bucket holds about this share of the model, within limits: small ones waste messages, and large ones memory.
SHARE, SMALLEST = 16, 1 << 16
PIECE = 1 << 18  # values of a bucket for each shard, below which latency costs more than bandwidth
_VECTOR, _ADAPTER, _ADAPTERS = 1 << 16, 1 << 20, 1 << 26  # the most values in one, and in all adapters


class ParamSpec(NamedTuple):
    """One name of a weight. Tied names share `names`."""

    name: str
    names: tuple[str, ...]
    shape: Shape
    trainable: bool
    dtype: torch.dtype | None  # None means the compute dtype
    lookup: bool  # an embedding table, which backward does not read
    quantized: str | None = None  # the 4-bit codes that it came in


class _Kind(NamedTuple):
    """What the weights of one bucket have in common."""

    frozen: bool
    group: int
    unit: int
    dtype: torch.dtype
    axes: frozenset[int]
    codec: FourBits | None
    stages: tuple[int, ...]


def pack(specs: Sequence[ParamSpec], policy: Policy) -> Layout:
    """Lay out `specs`, which are in the model's own order."""
    weights = [spec for spec in specs if spec.name == spec.names[0]]
    units = _units(weights, policy)
    kinds: dict[_Kind, list[ParamSpec]] = {}
    for spec in weights:
        axes = frozenset(cut.axis for cut in policy.splits.get(spec.name, ()))
        group, dtype = policy.groups.get(spec.name, 0), _dtype(spec, policy)
        codec, stages = _codec(spec, policy), policy.holders(spec.names)
        kind = _Kind(not spec.trainable, group, units[spec.name], dtype, axes, codec, stages)
        kinds.setdefault(kind, []).append(spec)

    buckets: list[Bucket] = []
    count = itertools.count()
    for kind in sorted(kinds, key=lambda kind: (kind.frozen, kind.group, kind.unit)):
        placed, offset = [], 0
        for spec in kinds[kind]:
            split = policy.splits.get(spec.name, ())
            placed.append(ParamInfo(spec.names, spec.shape, split, next(count), len(buckets), offset))
            offset += aligned(placed[-1].numel)
        size = aligned(max(offset, 1), policy.mesh.shards)
        form = size, kind.dtype, not kind.frozen, kind.axes, kind.unit, kind.codec, kind.stages
        buckets.append(Bucket(len(buckets), tuple(placed), *form))
    return Layout(policy, tuple(buckets), _visits(specs, units, policy))


def _dtype(spec: ParamSpec, policy: Policy) -> torch.dtype:
    if spec.dtype is not None:
        return spec.dtype
    return policy.dtype if policy.fp32.isdisjoint(spec.names) else torch.float32


def _codec(spec: ParamSpec, policy: Policy) -> FourBits | None:
    """A weight that is tied to one which must stay as it is stays too."""
    kind = spec.quantized
    if kind is None and policy.fp32.isdisjoint(spec.names) and all(name in policy.quantized for name in spec.names):
        kind = policy.quantized[spec.name]
    if kind is None or spec.trainable:
        return None
    return FourBits.under(kind, spec.shape, policy.splits.get(spec.name, ()))


def _visits(specs: Sequence[ParamSpec], units: dict[str, int], policy: Policy) -> tuple[Visit, ...]:
    """Each unit as the model's order meets it, tied ones again."""

    def unit_of(spec: ParamSpec) -> int:
        return units[spec.names[0]]

    visits = []
    for unit, run in itertools.groupby(filter(unit_of, specs), unit_of):
        met = list(run)
        stage = policy.holders(spec.name for spec in met)[0]
        visits.append(Visit(unit, not all(spec.lookup for spec in met), stage))
    return tuple(visits)


def _units(weights: Sequence[ParamSpec], policy: Policy) -> dict[str, int]:
    """Number the units: one for each named module, and runs of about a bucket's size for the other weights."""
    sizes = {e.name: math.prod(local_shape(e.shape, policy.splits.get(e.name, ()))) for e in weights}
    total = sum(sizes.values())
    sends = policy.mesh.ranks > 1 or policy.offload  # if nothing travels, fewer buckets are simply faster
    if not sends and total <= SHARE * SMALLEST:
        return dict.fromkeys(sizes, 0)
    share = total // (SHARE if "grads" in policy.sharded else SHARE // 4)  # else small buckets save no memory
    least = min(PIECE * policy.mesh.shards, share)  # so that messages stay large as ranks are added
    limit = max(min(share, LARGEST), SMALLEST, least) if sends else LARGEST

    matrices = [spec.name for spec in weights if len(spec.shape) > 1 or sizes[spec.name] > _VECTOR]
    adapters = _adapters(weights, sizes)
    matrices = [name for name in matrices if name not in adapters]
    units = dict.fromkeys(sizes, 0)
    holders = {spec.name: policy.holders(spec.names) for spec in weights}
    unit, filled, before = 0, 0, None
    for names, is_module in _inseparable(matrices, set(policy.units)):
        size = sum(sizes[name] for name in names)
        room, kind = least if is_module else limit, (is_module, holders[names[0]])
        if kind != before or filled + size > room:
            unit, filled = unit + 1, 0
        units |= dict.fromkeys(names, unit)
        filled, before = filled + size, kind
    return units


def _adapters(weights: Sequence[ParamSpec], sizes: dict[str, int]) -> set[str]:
    """Give the trainable weights if each is small, and all together are small beside the frozen ones.

    They join the vectors in unit 0. Sending, binding and updating each by itself would cost more than its products.
    """
    trained = {spec.name: sizes[spec.name] for spec in weights if spec.trainable}
    size, frozen = sum(trained.values()), sum(sizes.values()) - sum(trained.values())
    room = max(min(frozen // 2, LARGEST), min(frozen // 32, _ADAPTERS))
    if size > room or any(each > _ADAPTER for each in trained.values()):
        return set()
    return set(trained)


def _inseparable(names: Sequence[str], modules: set[str]) -> Iterator[tuple[list[str], bool]]:
    """The weights of each of `modules`, and each other weight alone. Also says which of the two it is."""

    def module_of(name: str) -> str:
        parents = itertools.accumulate(name.split("."), lambda path, part: f"{path}.{part}")
        return next((path for path in parents if path in modules), "")

    for module, members in itertools.groupby(names, module_of):
        if module:
            yield list(members), True
        else:
            yield from (([name], False) for name in members)

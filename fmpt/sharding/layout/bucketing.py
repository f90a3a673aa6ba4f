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
SHARE = 16
SMALLEST = 1 << 16
PIECE = 1 << 18  # values of a bucket for each shard, below which latency costs more than bandwidth
_VECTOR = 1 << 16  # the most values in a vector of unit 0
_ADAPTER = 1 << 20  # in one adapter
_ADAPTERS = 1 << 26  # and in all adapters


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
    home: int | None


def pack(specs: Sequence[ParamSpec], policy: Policy) -> Layout:
    """Lay out `specs`, which are in the model's own order."""
    weights = [spec for spec in specs if spec.name == spec.names[0]]
    units = _units([spec for spec in weights if spec.name not in policy.spread], policy)
    units |= _units_of_experts(weights, policy, first=max(units.values(), default=0) + 1)
    kinds: dict[_Kind, list[ParamSpec]] = {}
    for spec in weights:
        kind = _Kind(
            frozen=not spec.trainable,
            group=policy.groups.get(spec.name, 0),
            unit=units[spec.name],
            dtype=_dtype(spec, policy),
            axes=frozenset(cut.axis for cut in policy.splits.get(spec.name, ())),
            codec=_codec(spec, policy),
            stages=policy.holders(spec.names),
            home=policy.homes.get(spec.name),
        )
        kinds.setdefault(kind, []).append(spec)

    buckets: list[Bucket] = []
    count = itertools.count()
    for kind in sorted(kinds, key=lambda kind: (kind.frozen, kind.group, kind.unit)):
        placed = []
        offset = 0
        for spec in kinds[kind]:
            split = policy.splits.get(spec.name, ())
            placed.append(ParamInfo(spec.names, spec.shape, split, next(count), len(buckets), offset))
            offset += aligned(placed[-1].numel)
        mesh = policy.mesh.of_experts if placed[0].name in policy.spread else policy.mesh
        bucket = Bucket(
            index=len(buckets),
            weights=tuple(placed),
            size=aligned(max(offset, 1), mesh.shards),
            dtype=kind.dtype,
            trainable=not kind.frozen,
            axes=kind.axes,
            unit=kind.unit,
            codec=kind.codec,
            stages=kind.stages,
            home=kind.home,
        )
        buckets.append(bucket)
    return Layout(policy, tuple(buckets), _visits(specs, units, policy))


def _dtype(spec: ParamSpec, policy: Policy) -> torch.dtype:
    if spec.dtype is not None:
        return spec.dtype
    return policy.dtype if policy.fp32.isdisjoint(spec.names) else torch.float32


def _codec(spec: ParamSpec, policy: Policy) -> FourBits | None:
    """Choose a frozen weight's codec. A weight that is tied to one which must stay as it is stays too."""
    kind = spec.quantized
    is_asked_for = all(name in policy.quantized for name in spec.names)
    if kind is None and is_asked_for and policy.fp32.isdisjoint(spec.names):
        kind = policy.quantized[spec.name]
    if kind is None or spec.trainable:
        return None
    return FourBits.under(kind, spec.shape, policy.splits.get(spec.name, ()))


def _visits(specs: Sequence[ParamSpec], units: dict[str, int], policy: Policy) -> tuple[Visit, ...]:
    """List each unit as the model's order meets it, tied ones again. Experts count with the unit before them."""
    runs: list[tuple[int, list[ParamSpec], set[int]]] = []  # a unit, its weights, and the units of experts
    for spec in specs:
        unit = units[spec.names[0]]
        if spec.name in policy.spread and runs:
            runs[-1][2].add(unit)
        elif spec.name in policy.spread or not unit:
            continue
        elif runs and runs[-1][0] == unit:
            runs[-1][1].append(spec)
        else:
            runs.append((unit, [spec], set()))
    visits = []
    for unit, met, experts in runs:
        stage = policy.holders(spec.name for spec in met)[0]
        only_lookups = all(spec.lookup for spec in met)
        visits.append(Visit(unit, is_read_in_backward=not only_lookups, stage=stage, dispatches=len(experts)))
    return tuple(visits)


def _units_of_experts(weights: Sequence[ParamSpec], policy: Policy, first: int) -> dict[str, int]:
    """Number the units of spread weights from `first` on: one for those that are used together."""
    numbers: dict[str, int] = {}
    units = {}
    for spec in weights:
        if spec.name in policy.spread:
            units[spec.name] = numbers.setdefault(policy.spread[spec.name], first + len(numbers))
    return units


def _units(weights: Sequence[ParamSpec], policy: Policy) -> dict[str, int]:
    """Number the units: one for each named module, and runs of about a bucket's size for the other weights."""
    sizes = {}
    for spec in weights:
        sizes[spec.name] = math.prod(local_shape(spec.shape, policy.splits.get(spec.name, ())))
    total = sum(sizes.values())
    sends = policy.mesh.ranks > 1 or policy.offload  # if nothing travels, fewer buckets are simply faster
    if not sends and total <= SHARE * SMALLEST:
        return dict.fromkeys(sizes, 0)
    if "grads" in policy.sharded:
        share = total // SHARE
    else:  # small buckets save no memory
        share = total // (SHARE // 4)
    least = min(PIECE * policy.mesh.shards, share)  # so that messages stay large as ranks are added
    limit = LARGEST
    if sends:
        limit = max(min(share, LARGEST), SMALLEST, least)

    adapters = _adapters(weights, sizes)
    matrices = []
    for spec in weights:
        is_vector = len(spec.shape) <= 1 and sizes[spec.name] <= _VECTOR
        if not is_vector and spec.name not in adapters:
            matrices.append(spec.name)
    units = dict.fromkeys(sizes, 0)
    holders = {spec.name: policy.holders(spec.names) for spec in weights}
    unit = 0
    filled = 0
    before = None
    for names, is_module in _inseparable(matrices, set(policy.units)):
        size = sum(sizes[name] for name in names)
        room = least if is_module else limit
        kind = (is_module, holders[names[0]])
        if kind != before or filled + size > room:
            unit += 1
            filled = 0
        units |= dict.fromkeys(names, unit)
        filled += size
        before = kind
    return units


def _adapters(weights: Sequence[ParamSpec], sizes: dict[str, int]) -> set[str]:
    """Give the trainable weights if each is small, and all together are small beside the frozen ones.

    They join the vectors in unit 0. Sending, binding and updating each by itself would cost more than its products.
    """
    trained = {spec.name: sizes[spec.name] for spec in weights if spec.trainable}
    size = sum(trained.values())
    frozen = sum(sizes.values()) - size
    room = max(min(frozen // 2, LARGEST), min(frozen // 32, _ADAPTERS))
    if size > room or any(each > _ADAPTER for each in trained.values()):
        return set()
    return set(trained)


def _inseparable(names: Sequence[str], modules: set[str]) -> Iterator[tuple[list[str], bool]]:
    """Yield the weights of each of `modules`, and each other weight alone. Also says which of the two it is."""

    def module_of(name: str) -> str:
        parents = itertools.accumulate(name.split("."), lambda path, part: f"{path}.{part}")
        for path in parents:
            if path in modules:
                return path
        return ""

    for module, members in itertools.groupby(names, module_of):
        if module:
            yield list(members), True
        else:
            for name in members:
                yield [name], False

"""Which optimizer each weight has, and the `opt_state` that follows from their slots."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from fmpt.model.template import Template
from fmpt.ops.codecs import MOMENTS
from fmpt.ops.stored import NOTHING, BufferSpec, Codec, codec_of
from fmpt.optim.protocol import COUNT, WHOLE, Named, Optimizer, Slot, Slots
from fmpt.runtime.immutable import Frozen
from fmpt.sharding.layout import flat
from fmpt.sharding.layout.flat import is_flat
from fmpt.sharding.layout.layout import Layout

SlotsByWeight = Mapping[str, Slots]
_HOLDING: dict[Codec | None, str] = {codec: holds for holds, codec in MOMENTS.items()}


class Assignment(NamedTuple):
    """The optimizer and the slots of each trainable weight."""

    parts: list[tuple[Optimizer, list[str]]]  # each optimizer, and its weights
    slots: SlotsByWeight
    groups: dict[str, int]  # for a layout, in which a bucket has one optimizer and one set of sharded slots


def assign(optimizer: Optimizer, template: Template) -> Assignment:
    """Choose each trainable weight's optimizer, and find its slots."""
    weights = []
    for spec in template.specs:
        if spec.trainable and spec.name == spec.names[0]:
            weights.append(Named(spec.names, torch.Size(spec.shape)))
    if not weights:
        return Assignment(parts=[], slots={}, groups={})
    parts = []
    slots = {}
    groups = {}
    group_of_kind: dict[tuple, int] = {}
    for number, (part, own) in enumerate(optimizer.share_out(weights)):
        parts.append((part, [weight.names[0] for weight in own]))
        for weight in own:
            name = weight.names[0]
            slots[name] = part.slots_of(weight)
            kind = number, frozenset(_sharded(slots[name]).items())
            group = group_of_kind.setdefault(kind, len(group_of_kind))
            if group != 0:  # a weight that is not listed is in group 0
                groups[name] = group
    return Assignment(parts, slots, groups)


def forms(layout: Layout, slots: SlotsByWeight) -> dict[str, list[BufferSpec]]:
    """Describe the buckets of each slot that is laid out like the masters.

    The bucket of an optimizer that lacks the slot holds nothing.
    """
    by_bucket = [_sharded(slots[bucket.weights[0].name]) for bucket in layout.trainable]
    found: dict[str, list[BufferSpec]] = {}
    for key in dict.fromkeys(key for own in by_bucket for key in own):
        found[key] = []
        for bucket, own in zip(layout.trainable, by_bucket, strict=True):
            codec = _codec(layout, own[key]) if key in own else NOTHING
            found[key].append(BufferSpec(layout.size(bucket, "master"), torch.float32, layout.master_device, codec))
    return found


def unsharded_slots(slots: SlotsByWeight) -> dict[str, dict[str, Slot]]:
    """Give, by weight, the slots that have a shape of their own."""
    found = {}
    for name, own in slots.items():
        unsharded = {key: slot for key, slot in own.items() if slot.shape is not None}
        if unsharded:
            found[name] = unsharded
    return found


def first_opt_state(layout: Layout, slots: SlotsByWeight) -> Frozen:
    """Make the `opt_state` of a new state, which is all zeros."""
    opt_state: dict[str, Any] = {key: flat.zeros(layout, "master", each) for key, each in forms(layout, slots).items()}
    opt_state[COUNT] = torch.zeros(len(layout.trained), dtype=torch.int64, device=layout.device)

    def zeros(own: Slots) -> Frozen:
        device = layout.master_device
        return Frozen(
            {key: torch.zeros(slot.shape or (), dtype=slot.dtype, device=device) for key, slot in own.items()}
        )

    if unsharded := unsharded_slots(slots):
        opt_state[WHOLE] = Frozen({name: zeros(own) for name, own in unsharded.items()})
    return Frozen(opt_state)


def slots_in(layout: Layout, opt_state: Mapping[str, Any]) -> SlotsByWeight:
    """Give the slots that a state holds."""
    found: dict[str, dict[str, Slot]] = {weight.name: {} for weight in layout.trained}
    for key, values in opt_state.items():
        if not is_flat(values):
            continue
        for weight in layout.trained:
            codec = codec_of(values.stored[weight.bucket])
            if codec != NOTHING:
                found[weight.name][key] = Slot(_HOLDING.get(codec))
    for name, own in opt_state.get(WHOLE, {}).items():
        found[name] |= {key: Slot(shape=tuple(value.shape), dtype=value.dtype) for key, value in own.items()}
    return found


def lacking(held: Slots, wanted: Slots) -> list[str]:
    """List those of one weight's `wanted` slots that are not `held`."""
    return [key for key, slot in wanted.items() if key not in held or held[key].shape != slot.shape]


def _sharded(slots: Slots) -> dict[str, Slot]:
    return {key: slot for key, slot in slots.items() if slot.shape is None}


def _codec(layout: Layout, slot: Slot) -> Codec | None:
    if slot.holds is None or layout.policy.moment_bits == 32:
        return None
    return MOMENTS[slot.holds]

"""A state's contents by name, apart from any layout: what checkpoints store and `step.init(state)` carries over."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from fmpt.model.attributes import Edits, moved
from fmpt.model.template import Template
from fmpt.ops.stored import NOTHING, codec_of
from fmpt.optim.protocol import WHOLE
from fmpt.optim.slots import SlotsByWeight, first_opt_state, lacking, slots_in
from fmpt.runtime.immutable import Frozen
from fmpt.runtime.scaler import Scaler
from fmpt.sharding.layout import masters
from fmpt.sharding.layout.flat import Flat, is_flat
from fmpt.sharding.layout.layout import HOST, Layout
from fmpt.sharding.layout.originals import Keeper
from fmpt.state import AVERAGE, State, Static, edits_of, fields_of, frozen_of, layout_of, static_of, with_fields

COUNT = "opt_state/count"
MOVING_AVERAGE = f"extras/{AVERAGE}"


def _flatten(state: State) -> tuple[list[str], list[Any], Any]:
    paths, items, structure = optree.tree_flatten_with_path(state, is_leaf=is_flat, namespace="fmpt")
    return list(map(_name, paths)), items, structure


def _name(path: tuple) -> str:
    if path[0] == "scaler":
        return f"scaler/{Scaler._fields[path[1]]}"
    return "/".join(map(str, path))


def contents(state: State) -> dict[str, Any]:
    """List each `Flat` and each other tensor, under a path such as "opt_state/exp_avg"."""
    names, items, _ = _flatten(state)
    return dict(zip(names, items, strict=True))


def absent(state: State) -> list[str]:
    """List each weight that a moment holds nothing for, because its optimizer has no such slot."""
    found = []
    for path, item in contents(state).items():
        if isinstance(item, Flat):
            held = {weight.name for weight in item.held_weights()}
            found += [f"{path}/{name}" for name in item if name not in held]
    return found


def with_contents(state: State, changes: dict[str, Any], edits: Edits) -> State:
    """Give `state` with the `changes`, which go by path, and with other attributes of the model."""
    names, items, structure = _flatten(state)
    changed = structure.unflatten([changes.get(name, item) for name, item in zip(names, items, strict=True)])
    return State(dataclasses.replace(static_of(state), edits=edits), fields_of(changed))


def first_state(static: Static, master: Flat, params: Flat, buffers: dict[str, Tensor], slots: SlotsByWeight) -> State:
    """Make a state that has taken no step. Collective: it fills `params` from `master`."""
    layout = master.layout
    masters.publish(master, params)
    counter = torch.zeros((), dtype=torch.int64, device=layout.device)
    fields = {
        "master": master,
        "params": params,
        "opt_state": first_opt_state(layout, slots),
        "scaler": Scaler.start(1, layout.device),
        "buffers": Frozen(buffers),
        "step": counter,
        "calls": counter.clone(),
        "lr_factor": counter.new_ones((), dtype=torch.float32),
        "rng": counter.to(HOST, copy=True),
        "extras": Frozen(),
    }
    return State(static, fields)


def keeps_scaler(old_scale: float | None, new: Layout) -> bool:
    """Tell whether a loss scale is worth carrying over: it was found, and will be changed, by one kind of rule."""
    return old_scale == new.policy.loss_scale


def carry(
    old: State, template: Template, layout: Layout, slots: SlotsByWeight, init: Callable[[State], State]
) -> State:
    """Copy `old` into another layout, one bucket at a time. What `old` lacks starts afresh. Collective."""
    master, params = masters.blank(layout)
    keeper = Keeper(params)
    frozen = frozen_of(old)
    for bucket in layout_of(old).buckets:
        source = old.master if bucket.trainable else frozen
        for weight, whole in source.full_tensors(bucket):
            target = layout.named[weight.name]
            if layout.buckets[target.bucket].trainable:
                master.fill(target, whole.__getitem__)
            else:
                original = frozen.original(weight.name)
                keeper.put(target, whole.__getitem__, original.file if original else None)
    originals, _ = keeper.finish("step.init")
    static = dataclasses.replace(static_of(old), template=template, edits=(), originals=originals)
    buffers = {name: buffer.to(layout.device) for name, buffer in old.buffers.items()}
    new = init(first_state(static, master, params, buffers, slots))

    dropped = {"master", "params", "opt_state"}
    if not keeps_scaler(layout_of(old).policy.loss_scale, layout):
        dropped.add("scaler")
    before = contents(old)
    changes = {}
    for path, item in contents(new).items():
        if path not in before or path.partition("/")[0] in dropped:
            continue
        if isinstance(item, Flat):
            changes[path] = _copy(before[path], item.map_buckets(torch.clone), set(item))  # it may share memory
        else:
            changes[path] = before[path].to(item.device)
    new = with_fields(new, opt_state=_carried_opt_state(old, new, slots))
    return with_contents(new, changes, moved(edits_of(old), template, layout_of(old).device, layout.device))


def with_extras(state: State, extras: Mapping[str, Any]) -> State:
    """Give a first state the `extras` of an earlier one, where it has such. Collective if their layouts differ."""
    carried = dict(state.extras)
    for name in sorted(carried.keys() & extras.keys()):
        if is_flat(extras[name]) and extras[name].layout != layout_of(state):
            carried[name] = _copy(extras[name], carried[name].map_buckets(torch.clone), set(carried[name]))
        else:
            carried[name] = extras[name]
    return with_fields(state, extras=Frozen(carried))


def _carried_opt_state(old: State, new: State, slots: SlotsByWeight) -> Frozen:
    """A weight keeps all its slots and its count, or none: fresh moments under an old count get no bias correction."""
    held = slots_in(layout_of(old), old.opt_state)
    kept = {name for name in slots.keys() & held.keys() if not lacking(held[name], slots[name])}
    carried = dict(new.opt_state)
    for key, moment in carried.items():
        if is_flat(moment) and key in old.opt_state:
            _copy(old.opt_state[key], moment, kept)
    counts = dict.fromkeys(new.master, 0)
    for name, count in zip(old.master, old.opt_state["count"].tolist(), strict=True):
        if name in kept:
            counts[name] = count
    carried["count"] = carried["count"].new_tensor(list(counts.values()))
    if WHOLE in carried:
        unsharded = dict(carried[WHOLE])
        for name in kept & unsharded.keys():
            before = old.opt_state[WHOLE][name]
            unsharded[name] = Frozen({key: before[key].to(fresh) for key, fresh in unsharded[name].items()})
        carried[WHOLE] = Frozen(unsharded)
    return Frozen(carried)


def _copy(source: Flat, target: Flat, names: set[str]) -> Flat:
    for bucket in source.layout.buckets[: len(source.stored)]:
        if names.intersection(bucket.names) and codec_of(source.stored[bucket.index]) != NOTHING:
            for weight, whole in source.full_tensors(bucket):
                if weight.name in names:
                    target.fill(target.layout.named[weight.name], whole.__getitem__)
    return target

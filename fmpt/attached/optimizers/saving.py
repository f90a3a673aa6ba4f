"""What a front end's checkpoint holds beside an optimizer's `state_dict`, so that a run resumes to the same bits."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from fmpt.attached.optimizers.buckets import full_tensors, meet_if_spread
from fmpt.optim.protocol import COUNT
from fmpt.sharding.layout.layout import HOST
from fmpt.state import layout_of

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

OURS = "fmpt"  # a key beside "state" and "param_groups", which torch passes over
COUNTERS = "step", "calls", "rng"


def describe(holder: "Holder", places: Mapping[str, int], keep: bool) -> dict[str, Any]:
    """Give the counters, the loss scale, and the masters of 16-bit parameters. Collective if they are spread.

    `places` has each weight's place in the optimizer.
    """
    state = holder.state
    ours: dict[str, Any] = {name: getattr(state, name).item() for name in COUNTERS}
    ours["nested"] = True  # see `with_nested_state`
    ours["counts"] = {}
    for name, count in zip(state.master, state.opt_state[COUNT].tolist(), strict=True):
        if name in places:
            ours["counts"][places[name]] = count
    half = {name for name, each in holder.weights.parameters.items() if name in places and each.itemsize < 4}
    meet_if_spread(holder, "attached.optimizer_state_dict")
    ours["masters"] = {}
    for name, full in full_tensors(state.master, half):
        if keep:
            ours["masters"][places[name]] = full.to(HOST, copy=True)
    if layout_of(state).policy.loss_scale is None:
        ours["scaler"] = {key: value.item() for key, value in state.scaler._asdict().items()}
    return ours


def restore(holder: "Holder", places: Mapping[str, int], ours: Mapping[str, Any], counted: Mapping[str, Any]) -> None:
    """Put back what `describe` gave. Only the weights `counted` get their counts, which their state may not show."""
    state = holder.state
    changes = {name: ours[name] for name in COUNTERS if name in ours}
    if "scaler" in ours and layout_of(state).policy.loss_scale is None:
        changes["scaler"] = ours["scaler"]
    counts = state.opt_state[COUNT].tolist()
    masters = {}
    for weight in layout_of(state).trained:
        place = places.get(weight.name)
        if weight.name in counted and counts[weight.index]:
            counts[weight.index] = ours.get("counts", {}).get(place, counts[weight.index])
        if place in ours.get("masters", {}):
            masters[weight.name] = ours["masters"][place]
    state.opt_state[COUNT].copy_(torch.tensor(counts, device=HOST))
    if masters:
        changes["master"] = state.master.map_buckets(torch.clone)
        for name, full in masters.items():
            changes["master"].fill(layout_of(state).named[name], full.__getitem__)
    holder.state = state.replace(**changes)


def with_nested_state(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Undo the flat keys of stored checkpoints: "a.0" for a nested value, and "own.k" for one of a group."""
    groups = [dict(group) for group in saved["param_groups"]]
    group_of = {place: group for group in groups for place in group["params"]}
    state = {}
    for place, entry in saved["state"].items():
        state[place] = entry
        if not isinstance(entry, dict) or not any("." in str(key) for key in entry) or place not in group_of:
            continue
        tree: dict[str, Any] = {}
        for key, value in entry.items():
            *parents, last = key.removeprefix("own.").split(".")
            if key.startswith("own.") and last in group_of[place]:
                group_of[place][last] = value.item() if value.ndim == 0 else value
                continue
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = value
        state[place] = _with_lists(tree)
    return {**saved, "state": state, "param_groups": groups}


def _with_lists(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    if tree and all(map(str.isdigit, tree)):
        return [_with_lists(tree[key]) for key in sorted(tree, key=int)]
    return {key: _with_lists(value) for key, value in tree.items()}

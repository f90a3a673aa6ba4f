"""A state's contents by name, apart from any layout: what checkpoints store and `step.init(state)` carries over."""

from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from fmpt.model.attributes import Edits, moved
from fmpt.model.template import Template
from fmpt.precision.scaler import Scaler
from fmpt.runtime.frozen import Frozen
from fmpt.sharding import flat
from fmpt.sharding.flat import Flat, is_flat
from fmpt.sharding.layout import HOST, Layout
from fmpt.state import State, Static, edits_of, fields_of, layout_of, template_of

COUNT = "opt_state/count"


def _flatten(state: State) -> tuple[list[str], list[Any], Any]:
    paths, items, structure = optree.tree_flatten_with_path(state, is_leaf=is_flat, namespace="fmpt")
    return list(map(_name, paths)), items, structure


def _name(path: tuple) -> str:
    if path[0] == "scaler":
        return f"scaler/{Scaler._fields[path[1]]}"
    return "/".join(map(str, path))


def contents(state: State) -> dict[str, Any]:
    """Each `Flat` and each other tensor, under a path such as "opt_state/exp_avg"."""
    names, items, _ = _flatten(state)
    return dict(zip(names, items, strict=True))


def with_contents(state: State, changes: dict[str, Any], edits: Edits) -> State:
    names, items, structure = _flatten(state)
    changed = structure.unflatten([changes.get(name, item) for name, item in zip(names, items, strict=True)])
    return State(Static(template_of(state), edits), fields_of(changed))


def first_state(
    template: Template, master: Flat, params: Flat, buffers: dict[str, Tensor], moments: Sequence[str]
) -> State:
    """A state that has taken no step. Collective: it fills `params` from `master`."""
    layout = master.layout
    flat.publish(master, params)
    counter = torch.zeros((), dtype=torch.int64, device=layout.device)
    opt_state = {name: flat.zeros(layout, "master") for name in moments}
    fields = {
        "master": master,
        "params": params,
        "opt_state": Frozen(opt_state, count=counter.new_zeros(len(master))),
        "scaler": Scaler.start(1, layout.device),
        "buffers": Frozen(buffers),
        "step": counter,
        "calls": counter.clone(),
        "lr_factor": counter.new_ones((), dtype=torch.float32),
        "rng": counter.to(HOST, copy=True),
        "extras": Frozen(),
    }
    return State(Static(template), fields)


def keeps_scaler(old_scale: float | None, new: Layout) -> bool:
    """A loss scale is worth carrying over only where it was found, and will be changed, by the same kind of rule."""
    return old_scale == new.policy.loss_scale


def carry(
    old: State, template: Template, layout: Layout, moments: Sequence[str], init: Callable[[State], State]
) -> State:
    """`old` under another layout, one bucket at a time. What `old` lacks starts afresh. Collective."""
    master, params = flat.blank(layout)
    for bucket in layout_of(old).buckets:
        for weight, whole in (old.master if bucket.trainable else old.params).wholes(bucket):
            target = layout.named[weight.name]
            (master if layout.buckets[target.bucket].trainable else params).fill(target, whole.__getitem__)
    buffers = {name: buffer.to(layout.device) for name, buffer in old.buffers.items()}
    new = init(first_state(template, master, params, buffers, moments))

    before, changes = contents(old), {}
    # Counts belong to moments: fresh ones under an old count would get no bias correction.
    dropped = {"master", "params"}
    if not set(moments) <= set(old.opt_state):
        dropped.add("opt_state")
    if not keeps_scaler(layout_of(old).policy.loss_scale, layout):
        dropped.add("scaler")
    for path, item in contents(new).items():
        if path not in before or path.partition("/")[0] in dropped:
            continue
        if isinstance(item, Flat):
            changes[path] = _copied(before[path], item, own=path.startswith("opt_state"))
        elif path == COUNT:
            counts = dict(zip(old.master, before[path].tolist(), strict=True))
            changes[path] = item.new_tensor([counts.get(name, 0) for name in new.master])
        else:
            changes[path] = before[path].to(item.device)
    return with_contents(new, changes, moved(edits_of(old), template, layout_of(old).device, layout.device))


def _copied(source: Flat, fresh: Flat, own: bool) -> Flat:
    """`fresh`, with the values of the weights that `source` has too. One that is not our `own` may share memory."""
    target = fresh if own else fresh.map_buckets(torch.clone)
    names = set(target)
    for bucket in source.layout.buckets[: len(source.buckets)]:
        for weight, whole in source.wholes(bucket):
            if weight.name in names:
                target.fill(target.layout.named[weight.name], whole.__getitem__)
    return target

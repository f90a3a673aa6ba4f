"""A state's optimizer slots as a torch optimizer's `state_dict`, so that checkpoints pass to and from plain PyTorch."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from fmpt.errors import CheckpointError
from fmpt.ops.stored import NOTHING, codec_of
from fmpt.optim.protocol import COUNT, WHOLE
from fmpt.optim.slots import slots_in
from fmpt.runtime.frozen import Frozen
from fmpt.sharding.flat import Flat, is_flat
from fmpt.sharding.layout import HOST
from fmpt.state import State, layout_of, with_fields

OURS = "fmpt"  # a key beside "state" and "param_groups", which torch passes over
_COUNTERS = "step", "calls", "rng"


def as_torchs(state: State, numbers: Mapping[str, int], narrow: Collection[str], keep: bool) -> dict[str, Any]:
    """`numbers` has each weight's place in the optimizer. The masters of the `narrow` ones are kept too. Collective."""
    counts = dict(zip(state.master, state.opt_state[COUNT].tolist(), strict=True))
    slots: dict[str, dict[str, Tensor]] = {name: {} for name, count in counts.items() if count}
    for key, moment in state.opt_state.items():
        for name, whole in _wholes(moment, slots) if is_flat(moment) else ():
            if keep:
                slots[name][key] = whole.to(HOST, copy=True)
    for name, own in slots.items():
        own |= {key: value.to(HOST, copy=True) for key, value in state.opt_state.get(WHOLE, {}).get(name, {}).items()}
        if own:
            own.setdefault("step", torch.tensor(float(counts[name])))
    ours = {name: getattr(state, name).item() for name in _COUNTERS}
    ours["counts"] = {numbers[name]: count for name, count in counts.items()}
    ours["masters"] = {
        numbers[name]: whole.to(HOST, copy=True) for name, whole in _wholes(state.master, narrow) if keep
    }
    if layout_of(state).policy.loss_scale is None:
        ours["scaler"] = {key: value.item() for key, value in state.scaler._asdict().items()}
    return {"state": {numbers[name]: own for name, own in slots.items() if own}, OURS: ours}


def _wholes(source: Flat, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    for bucket in source.layout.trainable:
        if codec_of(source.stored[bucket.index]) != NOTHING and any(name in names for name in bucket.names):
            yield from ((weight.name, whole) for weight, whole in source.wholes(bucket) if weight.name in names)


def with_torchs(state: State, numbers: Mapping[str, int], saved: Mapping[str, Any]) -> State:
    """Writes into the moments of `state`. Collective."""
    layout, ours = layout_of(state), saved.get(OURS, {})
    wholes = {name: dict(own) for name, own in state.opt_state.get(WHOLE, {}).items()}
    counts = []
    for name, slots in slots_in(layout, state.opt_state).items():
        own = _by_slot(saved["state"].get(numbers[name], {}))
        counts.append(int(ours.get("counts", {}).get(numbers[name], own.get("step", bool(own)))))
        for key, slot in slots.items():
            shape = layout.named[name].shape if slot.shape is None else slot.shape
            values = own.get(key.removeprefix("own."), own.get(key)) if own else torch.zeros(()).expand(shape)
            if values is None or values.shape != shape:
                raise CheckpointError(
                    f"The optimizer's saved state has no {key} of shape {list(shape)} for {name}. Resume with the "
                    "model and the optimizer that were saved."
                )
            if slot.shape is None:
                state.opt_state[key].fill(layout.named[name], values.__getitem__)
            else:
                wholes[name][key] = values.to(wholes[name][key], copy=True)
    opt_state = {**state.opt_state, COUNT: state.opt_state[COUNT].new_tensor(counts)}
    if wholes:
        opt_state[WHOLE] = Frozen({name: Frozen(own) for name, own in wholes.items()})
    changes = {name: ours[name] for name in _COUNTERS if name in ours}
    if "scaler" in ours and layout.policy.loss_scale is None:
        changes["scaler"] = ours["scaler"]
    masters = {
        name: ours["masters"][numbers[name]] for name in state.master if numbers[name] in ours.get("masters", ())
    }
    return with_masters(with_fields(state, opt_state=Frozen(opt_state)).replace(**changes), masters)


def with_masters(state: State, wholes: Mapping[str, Tensor]) -> State:
    if not wholes:
        return state
    master = state.master.map_buckets(torch.clone)
    for name, whole in wholes.items():
        master.fill(master.layout.named[name], whole.__getitem__)
    return state.replace(master=master)


def _by_slot(saved: Any) -> dict[str, Tensor]:
    paths, leaves, _ = optree.tree_flatten_with_path(saved)
    return {".".join(map(str, path)): torch.as_tensor(leaf) for path, leaf in zip(paths, leaves, strict=True)}

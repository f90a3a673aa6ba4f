"""Runs a torch optimizer as an fmpt one, with the settings that its groups have at each step.

Its `state_dict` is translated both ways, so checkpoints pass to and from plain PyTorch.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from numbers import Real
from typing import Any

import optree
import torch
from torch import Tensor, nn

from fmpt import optim
from fmpt.errors import CheckpointError, ConfigError, listing
from fmpt.ops.stored import NOTHING, codec_of
from fmpt.optim.protocol import COUNT, WHOLE
from fmpt.optim.slots import slots_in
from fmpt.runtime.immutable import Frozen
from fmpt.sharding.layout.flat import Flat, is_flat
from fmpt.sharding.layout.layout import HOST
from fmpt.state import State, layout_of, with_fields

_OF_SPEED = {"params", "foreach", "fused", "capturable"}
_DEEPSPEEDS_ADAM = {"DeepSpeedCPUAdam", "FusedAdam"}
_SCALARS = bool | int | float | str | None
OURS = "fmpt"  # a key beside "state" and "param_groups", which torch passes over
_COUNTERS = "step", "calls", "rng"


def following(optimizer: torch.optim.Optimizer, groups: Mapping[str, int]) -> optim.Optimizer:
    """Make an fmpt optimizer that reads its settings from the torch one's groups. `groups` has each weight's group."""
    kind = type(optimizer)
    first = optimizer.param_groups[0]
    setting = functools.partial(_setting, optimizer, groups)
    if kind.__module__.startswith("bitsandbytes"):
        raise ConfigError(
            f"fmpt cannot run {kind.__name__} of bitsandbytes. Use torch.optim.AdamW, with compact=True for 8-bit "
            "moments or offload=True for paged ones."
        )
    if kind.__name__ in _DEEPSPEEDS_ADAM and hasattr(optimizer, "adam_w_mode"):
        for group in optimizer.param_groups:
            if group.get("amsgrad") or not group.get("bias_correction", True):
                raise ConfigError(
                    f"{kind.__name__} with amsgrad or without bias_correction is not supported. Leave both."
                )
        adam = optim.adamw if optimizer.adam_w_mode else optim.adam
        return adam(lr=setting("lr"), betas=setting("betas"), eps=setting("eps"), weight_decay=setting("weight_decay"))

    accepted = inspect.signature(kind).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    arguments = {key: value for key, value in _own_scalars(optimizer).items() if key in accepted}
    for key in (optimizer.defaults.keys() & first.keys()) - _OF_SPEED:
        if key in accepted:
            is_passed = not _is_always(optimizer, key, accepted[key].default)
        else:
            is_passed = takes_any and _is_live(key, first[key])
        if is_passed:
            arguments[key] = setting(key)
    arguments = dict(sorted(arguments.items()))
    of_first_group = {key: first.get(key, value) for key, value in arguments.items()}
    _require_rebuildable(optimizer, of_first_group)
    return optim.from_torch(kind, **arguments)


def group_numbers(optimizer: torch.optim.Optimizer, names: Mapping[int, str]) -> dict[str, int]:
    """Give the number of each weight's group, by its name. `names` has the model's, by the id of each parameter."""
    found = {}
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if id(parameter) in names:
                found[names[id(parameter)]] = number
            elif parameter.requires_grad:
                raise ConfigError(
                    f"Group {number} of the optimizer has a parameter of shape {list(parameter.shape)} that the model "
                    "did not have when training began. Make it an attribute of the model before that."
                )
    return found


def form_of(optimizer: torch.optim.Optimizer) -> Hashable:
    """Give a value that changes when `following` must run again: with a group's size, or any setting but a number."""
    form: list[Hashable] = [id(optimizer)]
    for group in optimizer.param_groups:
        fixed = []
        for key in optimizer.defaults:
            value = group.get(key)
            if not _is_live(key, value):
                fixed.append(repr(value))
        form.append((len(group["params"]), *fixed))
    return tuple(form)


def _is_always(optimizer: torch.optim.Optimizer, key: str, default: Any) -> bool:
    """Tell whether a setting is fixed at `default` in every group."""
    return all(not _is_live(key, group[key]) and group[key] == default for group in optimizer.param_groups)


def _is_live(key: str, value: Any) -> bool:
    """Tell whether a setting is read anew at each step.

    A zero is not, since it may save a slot, as SGD's momentum does.
    """
    if isinstance(value, tuple | list):
        return any(_is_live(key, member) for member in value)
    if isinstance(value, Tensor) or (key == "lr" and value is not None):
        return True
    return isinstance(value, Real) and not isinstance(value, bool) and value != 0


def _setting(optimizer: torch.optim.Optimizer, groups: Mapping[str, int], key: str) -> Any:
    def reader(number: int) -> Callable[[int], Any]:
        return lambda step: optimizer.param_groups[number][key]  # loading a state replaces the groups

    values = [group[key] for group in optimizer.param_groups]
    by_group = list(values)
    for number, value in enumerate(values):
        if _is_live(key, value):
            by_group[number] = reader(number)
    if not any(map(callable, by_group)) and all(value == values[0] for value in values):
        return values[0]
    return lambda name, shape: by_group[groups[name]]


def _own_scalars(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    scalars = {}
    for key, value in vars(optimizer).items():
        if isinstance(value, _SCALARS) and not key.startswith("_"):
            scalars[key] = value
    return scalars


def _require_rebuildable(optimizer: torch.optim.Optimizer, arguments: dict[str, Any]) -> None:
    """An argument that is kept outside the groups, under another name, would fall back to its default."""
    kind: Any = type(optimizer)
    if kind.__module__.startswith("torch.optim"):
        return
    try:
        lr = arguments.get("lr") or 1e-3
        again = kind([nn.Parameter(torch.zeros(2, 2))], **arguments | {"lr": lr})
    except (TypeError, ValueError) as error:
        if "lr" not in arguments or arguments["lr"] is None:
            return
        cause = f"made from its own settings, it raises: {error}"
    else:
        differing = []
        for key, value in _own_scalars(optimizer).items():
            if getattr(again, key, value) != value:
                differing.append(key)
        if not differing:
            return
        cause = f"its {listing(differing)} cannot be set from its groups"
    raise ConfigError(
        f"fmpt makes a {kind.__name__} anew for each weight, and {cause}. Keep its arguments in the defaults that it "
        "gives to Optimizer.__init__, or use a class of torch.optim."
    )


def to_torch_state(state: State, numbers: Mapping[str, int], half: Collection[str], keep: bool) -> dict[str, Any]:
    """Give a state's slots and counters in the form of a torch optimizer's `state_dict`. Collective.

    `numbers` has each weight's place in the optimizer. The masters of the `half` ones are kept too.
    """
    counts = dict(zip(state.master, state.opt_state[COUNT].tolist(), strict=True))
    slots: dict[str, dict[str, Tensor]] = {name: {} for name, count in counts.items() if count}
    for key, slot in state.opt_state.items():
        if not is_flat(slot):
            continue
        for name, full in _full_tensors(slot, slots):  # every rank joins the all-gathers, even if it keeps nothing
            if keep:
                slots[name][key] = full.to(HOST, copy=True)
    for name, own in slots.items():
        for key, value in state.opt_state.get(WHOLE, {}).get(name, {}).items():
            own[key] = value.to(HOST, copy=True)
        if own:
            own.setdefault("step", torch.tensor(float(counts[name])))
    ours = {name: getattr(state, name).item() for name in _COUNTERS}
    ours["counts"] = {numbers[name]: count for name, count in counts.items()}
    ours["masters"] = {}
    for name, full in _full_tensors(state.master, half):
        if keep:
            ours["masters"][numbers[name]] = full.to(HOST, copy=True)
    if layout_of(state).policy.loss_scale is None:
        ours["scaler"] = {key: value.item() for key, value in state.scaler._asdict().items()}
    by_number = {}
    for name, own in slots.items():
        if own:
            by_number[numbers[name]] = own
    return {"state": by_number, OURS: ours}


def _full_tensors(source: Flat, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    for bucket in source.layout.trainable:
        if codec_of(source.stored[bucket.index]) == NOTHING:
            continue
        if not any(name in names for name in bucket.names):
            continue
        for weight, full in source.full_tensors(bucket):
            if weight.name in names:
                yield weight.name, full


def with_torch_state(state: State, numbers: Mapping[str, int], saved: Mapping[str, Any]) -> State:
    """Give `state` with what a torch optimizer's `state_dict` holds.

    It writes into the slots of `state`. Collective.
    """
    ours = saved.get(OURS, {})
    opt_state = _loaded_slots(state, numbers, saved)
    changes = {name: ours[name] for name in _COUNTERS if name in ours}
    if "scaler" in ours and layout_of(state).policy.loss_scale is None:
        changes["scaler"] = ours["scaler"]
    saved_masters = ours.get("masters", {})
    masters = {}
    for name in state.master:
        if numbers[name] in saved_masters:
            masters[name] = saved_masters[numbers[name]]
    loaded = with_fields(state, opt_state=opt_state).replace(**changes)
    return with_masters(loaded, masters)


def _loaded_slots(state: State, numbers: Mapping[str, int], saved: Mapping[str, Any]) -> Frozen:
    """Give the new `opt_state`. Slots that have their weight's shape are filled in place, and others replaced."""
    layout = layout_of(state)
    saved_counts = saved.get(OURS, {}).get("counts", {})
    unsharded = {name: dict(own) for name, own in state.opt_state.get(WHOLE, {}).items()}
    counts = []
    for name, slots in slots_in(layout, state.opt_state).items():
        own = _by_slot(saved["state"].get(numbers[name], {}))
        torch_count: Tensor | int = 0
        if own:
            torch_count = own.get("step", 1)
        counts.append(int(saved_counts.get(numbers[name], torch_count)))
        for key, slot in slots.items():
            if slot.shape is None:
                values = _saved_slot(own, name, key, layout.named[name].shape)
                state.opt_state[key].fill(layout.named[name], values.__getitem__)
            else:
                values = _saved_slot(own, name, key, slot.shape)
                unsharded[name][key] = values.to(unsharded[name][key], copy=True)
    opt_state = {**state.opt_state, COUNT: state.opt_state[COUNT].new_tensor(counts)}
    if unsharded:
        opt_state[WHOLE] = Frozen({name: Frozen(own) for name, own in unsharded.items()})
    return Frozen(opt_state)


def _saved_slot(own: Mapping[str, Tensor], name: str, key: str, shape: tuple[int, ...]) -> Tensor:
    """Find one slot among those saved for the weight `name`. A weight that has none starts from zeros."""
    if not own:
        return torch.zeros(()).expand(shape)
    values = own.get(key.removeprefix("own."), own.get(key))
    if values is None or values.shape != shape:
        raise CheckpointError(
            f"The optimizer's saved state has no {key} of shape {list(shape)} for {name}. Resume with the "
            "model and the optimizer that were saved."
        )
    return values


def with_masters(state: State, full_tensors: Mapping[str, Tensor]) -> State:
    """Give `state` with these full values as the masters of some weights."""
    if not full_tensors:
        return state
    master = state.master.map_buckets(torch.clone)
    for name, full in full_tensors.items():
        master.fill(master.layout.named[name], full.__getitem__)
    return state.replace(master=master)


def _by_slot(saved: Any) -> dict[str, Tensor]:
    paths, leaves, _ = optree.tree_flatten_with_path(saved)
    slots = {}
    for path, leaf in zip(paths, leaves, strict=True):
        slots[".".join(map(str, path))] = torch.as_tensor(leaf)
    return slots

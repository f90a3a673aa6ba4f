"""An fmpt optimizer that does what a torch optimizer would, with the settings that its groups have at each step."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from fmpt import optim
from fmpt.errors import ConfigError, listing

_OF_SPEED = {"params", "foreach", "fused", "capturable"}
_DEEPSPEEDS_ADAM = {"DeepSpeedCPUAdam", "FusedAdam"}
_SCALARS = bool | int | float | str | None


def group_numbers(optimizer: torch.optim.Optimizer, names: Mapping[int, str]) -> dict[str, int]:
    """By weight. `names` has the model's, by the id of each parameter."""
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
    """Changes when `following` must be called again: with the groups' sizes, and with any setting but a number."""
    return id(optimizer), *(
        (
            len(group["params"]),
            *(repr(group.get(key)) for key in optimizer.defaults if not _is_live(key, group.get(key))),
        )
        for group in optimizer.param_groups
    )


def following(optimizer: torch.optim.Optimizer, groups: Mapping[str, int]) -> optim.Optimizer:
    kind, first = type(optimizer), optimizer.param_groups[0]
    setting = functools.partial(_setting, optimizer, groups)
    if kind.__module__.startswith("bitsandbytes"):
        raise ConfigError(
            f"fmpt cannot run {kind.__name__} of bitsandbytes. Use torch.optim.AdamW, with compact=True for 8-bit "
            "moments or offload=True for paged ones."
        )
    if kind.__name__ in _DEEPSPEEDS_ADAM and hasattr(optimizer, "adam_w_mode"):
        if any(group.get("amsgrad") or not group.get("bias_correction", True) for group in optimizer.param_groups):
            raise ConfigError(f"{kind.__name__} with amsgrad or without bias_correction is not supported. Leave both.")
        adam = optim.adamw if optimizer.adam_w_mode else optim.adam
        return adam(**{key: setting(key) for key in ("lr", "betas", "eps", "weight_decay")})

    accepted = inspect.signature(kind).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    arguments = {key: value for key, value in _own_scalars(optimizer).items() if key in accepted}
    for key in (optimizer.defaults.keys() & first.keys()) - _OF_SPEED:
        is_default = key in accepted and all(
            not _is_live(key, group[key]) and group[key] == accepted[key].default for group in optimizer.param_groups
        )
        if (key in accepted or (takes_any and _is_live(key, first[key]))) and not is_default:
            arguments[key] = setting(key)
    _require_rebuildable(optimizer, {key: first.get(key, value) for key, value in sorted(arguments.items())})
    return optim.from_torch(kind, **dict(sorted(arguments.items())))


def _is_live(key: str, value: Any) -> bool:
    """A zero is not, since it may spare a slot, as SGD's momentum does."""
    if isinstance(value, tuple | list):
        return any(_is_live(key, member) for member in value)
    if isinstance(value, Tensor) or (key == "lr" and value is not None):
        return True
    return isinstance(value, Real) and not isinstance(value, bool) and value != 0


def _setting(optimizer: torch.optim.Optimizer, groups: Mapping[str, int], key: str) -> Any:
    def reader(number: int) -> Callable[[int], Any]:
        return lambda step: optimizer.param_groups[number][key]  # loading a state replaces the groups

    values = [group[key] for group in optimizer.param_groups]
    by_group = [reader(at) if _is_live(key, value) else value for at, value in enumerate(values)]
    if not any(map(callable, by_group)) and all(value == values[0] for value in values):
        return values[0]
    return lambda name, shape: by_group[groups[name]]


def _own_scalars(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    attributes = vars(optimizer).items()
    return {key: value for key, value in attributes if isinstance(value, _SCALARS) and not key.startswith("_")}


def _require_rebuildable(optimizer: torch.optim.Optimizer, arguments: dict[str, Any]) -> None:
    """An argument that is kept outside the groups, under another name, would fall back to its default."""
    kind: Any = type(optimizer)
    if kind.__module__.startswith("torch.optim"):
        return
    try:
        again = kind([nn.Parameter(torch.zeros(2, 2))], **arguments | {"lr": arguments.get("lr") or 1e-3})
    except (TypeError, ValueError) as error:
        if "lr" not in arguments or arguments["lr"] is None:
            return
        cause = f"made from its own settings, it raises: {error}"
    else:
        differing = [key for key, value in _own_scalars(optimizer).items() if getattr(again, key, value) != value]
        if not differing:
            return
        cause = f"its {listing(differing)} cannot be set from its groups"
    raise ConfigError(
        f"fmpt makes a {kind.__name__} anew for each weight, and {cause}. Keep its arguments in the defaults that it "
        "gives to Optimizer.__init__, or use a class of torch.optim."
    )

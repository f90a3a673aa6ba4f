"""The route through a fused kernel, for an optimizer whose `step` is exactly one that a kernel computes."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fmpt import optim
from fmpt._compat import step_without_hooks
from fmpt.attached.optimizers.groups import Group, counts_on_the_device, setting
from fmpt.attached.optimizers.routes import STEP, Field, Route, with_any_rate
from fmpt.sharding.layout.layout import HOST

_ADAM = "lr", "betas", "eps", "weight_decay"
# Each kernel's optimizer, and the keys of a group that it reads.
_KERNELS: dict[str, tuple[Callable[..., optim.Optimizer], tuple[str, ...]]] = {
    "sgd": (optim.sgd, ("lr", "weight_decay")),
    "momentum": (optim.sgd, ("lr", "weight_decay", "momentum", "nesterov")),
    "adam": (optim.adam, _ADAM),
    "adamw": (optim.adamw, _ADAM),
}
_UNDERSTOOD = {"params", "foreach", "fused", "capturable", "decoupled_weight_decay", "momentum", "nesterov", *_ADAM}
_DEEPSPEEDS_ADAMS = "DeepSpeedCPUAdam", "FusedAdam"
_BESIDE_THE_STEP = "zero_grad", "state_dict", "load_state_dict", "add_param_group"


def routes(
    optimizer: torch.optim.Optimizer, numbers: Mapping[str, int], device: torch.device
) -> dict[str, Route] | None:
    """Give a route for each weight in `numbers`, which has its group. Give None unless kernels serve all groups."""
    kernels = [_kernel(optimizer, group) for group in optimizer.param_groups]
    if None in kernels:
        return None
    parts = {}
    found = {}
    for name, number in numbers.items():
        kernel: Any = kernels[number]
        make, keys = _KERNELS[kernel]
        if kernel not in parts:
            parts[kernel] = with_any_rate(make(**{key: setting(optimizer, numbers, key) for key in keys}))
        fields = {}
        if keys is _ADAM:
            fields[STEP] = Field(None, (), _kind_of_step(optimizer, optimizer.param_groups[number], device))
        for slot in parts[kernel].slots:  # type: ignore[union-attr]
            fields[slot] = Field(slot)
        found[name] = Route(parts[kernel], fields)
    return found


def _kernel(optimizer: Any, group: Group) -> str | None:
    if _is_deepspeeds(optimizer):
        if group.get("amsgrad") or not group.get("bias_correction", True):
            return None
        return "adamw" if optimizer.adam_w_mode else "adam"
    if _steps_as(optimizer, torch.optim.SGD) and _has_only_understood_settings(group, torch.optim.SGD):
        return "momentum" if group["momentum"] else "sgd"
    if _steps_as(optimizer, torch.optim.Adam) and _has_only_understood_settings(group, torch.optim.Adam):
        return "adamw" if group["decoupled_weight_decay"] else "adam"
    return None


def _is_deepspeeds(optimizer: torch.optim.Optimizer) -> bool:
    is_named_so = type(optimizer).__name__ in _DEEPSPEEDS_ADAMS and hasattr(optimizer, "adam_w_mode")
    return is_named_so and not isinstance(optimizer, torch.optim.Adam)


def _steps_as(optimizer: torch.optim.Optimizer, base: type[torch.optim.Optimizer]) -> bool:
    """A subclass does, unless it overrides `step` or a method that `step` may call."""
    kind = type(optimizer)
    if not issubclass(kind, base) or step_without_hooks(kind) is not step_without_hooks(base):
        return False
    if not inspect.getfile(step_without_hooks(base)).startswith(torch.optim.__path__[0]):  # the script has patched it
        return False
    for key, method in vars(base).items():
        if key.startswith("__") or key == "step" or key in _BESIDE_THE_STEP or not callable(method):
            continue
        # torch's compiler wraps these on each of its classes, when it is imported.
        if inspect.unwrap(getattr(kind, key)) is not inspect.unwrap(getattr(base, key)) or key in vars(optimizer):
            return False
    return True


def _has_only_understood_settings(group: Group, base: type) -> bool:
    return all(group.get(key, default) == default for key, default in _other_defaults(base).items())


@functools.cache
def _other_defaults(base: type) -> dict[str, Any]:
    arguments = inspect.signature(base).parameters
    return {key: argument.default for key, argument in arguments.items() if key not in _UNDERSTOOD}


def _kind_of_step(optimizer: torch.optim.Optimizer, group: Group, device: torch.device) -> type | torch.device:
    if _is_deepspeeds(optimizer):
        return int
    if counts_on_the_device(group):
        return device
    return HOST

"""Refuses the step of an optimizer that is not attached, where it would miss a skip or a clip in silence."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fmpt.attached.optimizers.groups import parameters_of
from fmpt.errors import ConfigError
from fmpt.state import layout_of
from fmpt.step.step import recipe_of
from fmpt.step.transform import hooks_of

if TYPE_CHECKING:
    from fmpt.attached.optimizers.optimizers import Optimizers


def watch(owner: "Optimizers") -> Callable[[], object]:
    """Look at every optimizer's step in this process, until `owner` is freed or the result is called."""
    reference = weakref.ref(owner)

    def check(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if (owner := reference()) is not None:
            _require_attached(owner, optimizer)

    holder = owner.holder
    has_a_loss_scale = layout_of(holder.stored).policy.loss_scale != 1
    if not has_a_loss_scale and not hooks_of(recipe_of(holder.step).transforms, "adjust"):
        return lambda: None
    return weakref.finalize(owner, register_optimizer_step_pre_hook(check).remove)


def _require_attached(owner: "Optimizers", optimizer: torch.optim.Optimizer) -> None:
    if owner.is_in_an_own_step or any(driver.optimizer is optimizer for driver in owner.drivers):
        return
    if not owner.holder.names.keys().isdisjoint(map(id, parameters_of(optimizer))):
        raise ConfigError(
            f"This {type(optimizer).__name__} steps an attached model's weights, but is not attached, so it would "
            "neither skip an overflow nor clip. Add it to attached.optimizers, or to the trainer's optimizers."
        )

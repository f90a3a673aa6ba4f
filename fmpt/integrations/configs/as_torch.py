"""A config's optimizer and schedule as torch objects, for a trainer whose callbacks read and change those."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from fmpt import optim
from fmpt.optim.protocol import Named
from fmpt.optim.schedules import Rate, value_at

Group = dict[str, Any]


class _Stepping(torch.optim.Optimizer):
    """An optimizer that takes all of its settings from its groups."""

    def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
        super().__init__(params, defaults)

    def _loss_of(self, closure: Callable[[], Any] | None) -> Any:
        if closure is None:
            return None
        with torch.enable_grad():
            return closure()

    def _with_gradients(self) -> list[tuple[Any, Group]]:
        found = []
        for group in self.param_groups:
            found += [(weight, group) for weight in group["params"] if weight.grad is not None]
        return found


class Lion(_Stepping):
    """Lion, as `fmpt.optim.lion` computes it."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Make one update."""
        loss = self._loss_of(closure)
        for weight, group in self._with_gradients():
            state = self.state[weight]
            if not state:
                state["exp_avg"] = torch.zeros_like(weight)
            for_the_step, for_the_mean = group["betas"]
            direction = state["exp_avg"].lerp(weight.grad, 1 - for_the_step).sign_()
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
            state["exp_avg"].lerp_(weight.grad, 1 - for_the_mean)
        return loss


class Lamb(_Stepping):
    """DeepSpeed's LAMB, which corrects the bias in the rate and bounds the trust ratio."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Make one update."""
        loss = self._loss_of(closure)
        for weight, group in self._with_gradients():
            state = self.state[weight]
            if not state:
                state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
            state["step"] += 1
            first, second = group["betas"]
            mean = state["exp_avg"].lerp_(weight.grad, 1 - first)
            squares = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - second)
            rate = group["lr"]
            if group["bias_correction"]:
                rate *= (1 - second ** state["step"]) ** 0.5 / (1 - first ** state["step"])
            change = (mean / squares.sqrt().add_(group["eps"])).add_(weight, alpha=group["weight_decay"])
            of_weight = weight.norm()
            of_change = change.norm()
            ratio = (of_weight / of_change).clamp(*group["trust"])
            weight.sub_(change.mul_(torch.where((of_weight > 0) & (of_change > 0), ratio, 1) * rate))
        return loss


class MuonAndAdam(_Stepping):
    """Torch's Muon for some groups and its Adam or AdamW for the others, as each group's "kind" says."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Make one update."""
        loss = self._loss_of(closure)
        for group in self.param_groups:
            if group["params"]:
                part = _CLASSES[group["kind"]]([dict(group)])
                part.state = self.state
                part.step()
        return loss


_CLASSES: dict[str, Any] = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
_CLASSES |= {"muon": torch.optim.Muon, "lion": Lion, "lamb": Lamb}


def optimizer(described: optim.Optimizer, groups: Sequence[Mapping[str, nn.Parameter]]) -> torch.optim.Optimizer:
    """Make the torch optimizer that updates as `described` does. `groups` have its parameters, by name."""
    if described.name in _CLASSES:
        listed = [{"params": list(group.values())} for group in groups]
        return _CLASSES[described.name](listed, **described.settings)
    parameters = {name: parameter for group in groups for name, parameter in group.items()}
    weights = [Named((name,), parameter.shape) for name, parameter in parameters.items()]
    parts = []
    for part, own in described.share_out(weights):
        parts.append({"params": [parameters[weight.names[0]] for weight in own], "kind": part.name, **part.settings})
    return MuonAndAdam(parts, lr=described.settings["lr"])


class Scheduled(LRScheduler):
    """Has each group follow the schedule that `scheduler` gives for the group's first rate."""

    def __init__(self, optimizer: torch.optim.Optimizer, scheduler: Callable[[float], Rate]) -> None:
        self._scheduler = scheduler
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        """Give each group's rate for the next update."""
        return [value_at(self._scheduler(float(first)), self.last_epoch) for first in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        """Give what a checkpoint needs, which is only numbers."""
        return {key: value for key, value in super().state_dict().items() if key != "_scheduler"}

"""A script's torch optimizers, run on the state of an attached model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fmpt import optim
from fmpt.attached.holder import Holder
from fmpt.attached.optimizers.translation import following, form_of, group_numbers, to_torch_state, with_torch_state
from fmpt.model.index import ModelIndex
from fmpt.state import layout_of, with_fields

_CARRIED = "opt_state", "scaler", "step", "calls", "rng"


class Optimizers:
    """The optimizers of one attached model."""

    def __init__(self, holder: Holder, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.holder = holder
        self.all = list(optimizers)
        self._kept: dict[str, Any] = {}

    def take_over(self) -> None:
        """Have the holder take the model's weights, and the optimizers' state with them. Collective."""
        weights = ModelIndex(self.holder.model).weights
        self._lay_out([name for name, weight in weights.items() if weight.requires_grad])
        kept = self._kept
        self._kept = {}
        if kept.pop("layout", None) == layout_of(self.holder.state):
            self.holder.state = with_fields(self.holder.state, **kept)
        elif self.all and self.all[0].state:
            self.load_state_dict(self.all[0], self.all[0].state_dict())

    def give_back(self) -> None:
        """Keep the optimizers' state, before the holder lets go of its own. Collective."""
        self._kept = {"layout": layout_of(self.holder.state)}
        for name in _CARRIED:
            self._kept[name] = getattr(self.holder.state, name)

    def follow(self) -> None:
        """Lay the state out anew, if the script has thawed weights or changed its optimizers. Collective."""
        if self._present_form() != self._form:
            self._lay_out(self.holder.weights.asking_for_gradients())

    def step(self) -> None:
        """Make each optimizer's update. Collective."""
        grads = self.holder.gradients.take(self._numbers(self.all[0]))
        if grads is not None:
            self.holder.update(grads)

    def state_dict(self, optimizer: torch.optim.Optimizer, keep: bool) -> dict[str, Any]:
        """Give what `optimizer.state_dict()` would without fmpt. Collective."""
        self.follow()
        with self.holder.meeting("attached.optimizer_state_dict"):
            half = {name for name, parameter in self.holder.weights.parameters.items() if parameter.itemsize < 4}
        return optimizer.state_dict() | to_torch_state(self.holder.state, self._numbers(optimizer), half, keep)

    def load_state_dict(self, optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
        """Load an optimizer's state as its `load_state_dict` does. Collective."""
        optimizer.load_state_dict({"state": {}, "param_groups": saved["param_groups"]})
        self.follow()
        self.holder.state = with_torch_state(self.holder.state, self._numbers(optimizer), saved)

    def _numbers(self, optimizer: torch.optim.Optimizer) -> dict[str, int]:
        parameters = []
        for group in optimizer.param_groups:
            parameters += group["params"]
        numbers = {}
        for number, parameter in enumerate(parameters):
            if id(parameter) in self.holder.names:
                numbers[self.holder.names[id(parameter)]] = number
        return numbers

    def _lay_out(self, asking: Sequence[str]) -> None:
        chosen = optim.sgd()
        trained = set(asking)
        for optimizer in self.all:
            numbers = group_numbers(optimizer, self.holder.names)
            chosen = self.holder.keywords.get("optimizer") or following(optimizer, numbers)
            trained &= numbers.keys()
        self.holder.lay_out(trained, chosen)
        self._form = self._present_form()

    def _present_form(self) -> tuple:
        return self.holder.weights.asking_for_gradients(), list(map(form_of, self.all))

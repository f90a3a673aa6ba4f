"""`Holder`: the state behind an attached model, which its parameters, gradients and optimizers all share."""

import contextlib
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from torch import nn

from fmpt.attached import meetings
from fmpt.attached.gradients import Gradients
from fmpt.attached.live_model import LiveModel
from fmpt.attached.weights import AttachedWeights
from fmpt.build import build_step
from fmpt.errors import StateError
from fmpt.model.index import ModelIndex
from fmpt.model.template import Template
from fmpt.optim import Optimizer
from fmpt.sharding.comm.devices import as_current
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of
from fmpt.step import init
from fmpt.step.batches import Batches
from fmpt.step.grads import Grads
from fmpt.step.metrics import Metrics
from fmpt.step.step import Step, recipe_of, with_batches
from fmpt.step.transform import Transform


class Holder:
    """Holds a model's weights in a state, from the first `lay_out` until `release`."""

    stored: State  # which may lack the newest writes to the model's weights
    step: Step
    live: LiveModel
    names: dict[int, str]  # of the model's parameters, by their ids

    def __init__(self, model: nn.Module, transforms: Sequence[Transform], keywords: dict[str, Any]) -> None:
        self.model = model
        self.transforms = tuple(transforms)
        self.keywords = keywords
        self.gradients = Gradients(self)
        self.metrics: Metrics | None = None  # of the last update
        self._weights: AttachedWeights | None = None

    @property
    def is_attached(self) -> bool:
        """Whether the state holds the model's weights."""
        return self._weights is not None

    @property
    def is_in_a_call(self) -> bool:
        """Whether a call has bound the state's weights."""
        return self.is_attached and self.live.is_in_a_call

    @property
    def weights(self) -> AttachedWeights:
        """What serves the model's parameters."""
        if self._weights is None:
            raise StateError("The model has been detached. Call reattach() first.")
        return self._weights

    @property
    def state(self) -> State:
        """The newest state, with any writes to the model's weights in it."""
        self.weights.take_in_writes()
        return self.stored

    @state.setter
    def state(self, state: State) -> None:
        """Have the model's weights be those of `state` from now on."""
        self.weights.take_in_writes()  # or reads would go on seeing what was handed out
        self.stored = state
        self.weights_changed()

    def meeting(self, what: str) -> contextlib.AbstractContextManager[Vote]:
        """Open a vote of all ranks, also inside a call. After it, plain collectives are safe."""
        return meetings.meeting(self, what)

    def prepare(self) -> None:
        """Name the model's parameters as they are now. The first `lay_out` follows."""
        self.live = LiveModel(self.model)
        weights = ModelIndex(self.model).weights
        self.names = {id(weight): name for name, weight in reversed(weights.items())}

    def lay_out(self, trained: Collection[str], optimizer: Optimizer) -> None:
        """Have `optimizer` train the weights `trained`, beside those that have masters already. Collective."""
        step = build_step(run_given, *self.transforms, **{**self.keywords, "optimizer": optimizer})
        step = with_batches(step, Batches)  # each of a script's losses is right as it is
        if self.is_attached:
            self._lay_out_again(step, {*trained, *self.state.master})
        else:
            self._take_the_weights(step, trained)
        self.step = step

    def update(self, grads: Grads) -> Metrics:
        """Apply `grads` to the state. Collective."""
        self.state, self.metrics = self.step.update(self.state, grads)
        return self.metrics

    def weights_changed(self) -> None:
        """Note that the state's compute weights have changed, so that a running call binds them again."""

    def release(self) -> None:
        """Give the model its weights back, whole and in host memory. Collective."""
        self.weights.restore()
        self._weights = None
        self.gradients = Gradients(self)
        del self.stored, self.step

    def _take_the_weights(self, step: Step, trained: Collection[str]) -> None:
        with self.live.as_ordinary(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The model is in eval mode")  # the front end sets the mode
            template = Template.of_live_model(self.live, self.model)
            self.stored = init.init(recipe_of(step), self.model, None, None, trained.__contains__, template)
        self._weights = AttachedWeights(self)

    def _lay_out_again(self, step: Step, trained: Collection[str]) -> None:
        thawed = [name for name in self.weights.parameters if name in trained and name not in self.state.master]
        values = self.weights.full_tensors(thawed)
        with as_current(layout_of(self.state).device):
            state = step.init(self.state, trainable=trained.__contains__)
        self.state = state
        for name in thawed:
            self.weights.exact.pop(name, None)
            weight = layout_of(state).named[name]
            state.master.fill(weight, values[name].__getitem__)


def run_given(model: nn.Module, batch: Any, function: Any) -> Any:
    """Serve as the loss of an attached step: call the script's own function, which knows its model."""
    return function(batch)

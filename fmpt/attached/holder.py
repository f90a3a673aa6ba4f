"""`Holder`: the state behind an attached model, which its parameters, gradients and optimizers all share."""

import contextlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fmpt.attached import meetings
from fmpt.attached.gradients import Gradients
from fmpt.attached.live_model import LiveModel
from fmpt.attached.parameters import AttachedParameter, serving_grad
from fmpt.attached.passes import ScriptPasses, run_script
from fmpt.attached.retries import Retries
from fmpt.attached.weights import AttachedWeights
from fmpt.build import build_step
from fmpt.errors import ModelError, StateError
from fmpt.model.index import ModelIndex
from fmpt.model.template import Template
from fmpt.optim import Optimizer
from fmpt.runtime import rng
from fmpt.runtime.batch import Microbatches
from fmpt.runtime.scopes import without_autocast
from fmpt.sharding.comm.devices import as_current
from fmpt.sharding.comm.mesh import READERS
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of
from fmpt.step import init
from fmpt.step.batches import Batches
from fmpt.step.call import current
from fmpt.step.contents import with_extras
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
        self.has_own_weight = "weight" in keywords
        self.frozen: list[Any] = []  # other attached models, whose states are bound in each call
        self.gradients = Gradients(self)
        self.retries = Retries(self)
        self.passes: ScriptPasses | None = None  # of the training call that is running
        self._extras: Mapping[str, Any] = {}  # of the state that `release` has let go of, such as a moving average
        self._on_release = contextlib.ExitStack()
        self.metrics: Metrics | None = None  # of the last update
        self._weights: AttachedWeights | None = None

    @property
    def is_attached(self) -> bool:
        """Whether the state holds the model's weights."""
        return self._weights is not None

    @property
    def is_in_a_call(self) -> bool:
        """Whether a call has bound the state's weights."""
        return self.is_attached and self.live.running is not None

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
        self.weights.follow_the_state()

    def meeting(self, what: str) -> contextlib.AbstractContextManager[Vote]:
        """Open a vote of all ranks, also inside a call. After it, plain collectives are safe."""
        return meetings.meeting(self, what)

    def prepare(self) -> None:
        """Name the model's parameters as they are now. The first `lay_out` follows."""
        index = ModelIndex(self.model)
        _require_attachable(index)
        self.live = LiveModel(self)
        weights = index.weights
        self.names = {id(weight): name for name, weight in reversed(weights.items())}

    def lay_out(self, trained: Collection[str], optimizer: Optimizer) -> None:
        """Have `optimizer` train the weights `trained`, beside those that have masters already. Collective."""
        keywords = {"weight": _as_under_ddp, **self.keywords, "optimizer": optimizer}
        step = build_step(run_given, *self.transforms, **keywords)
        step = with_batches(step, Batches)  # each of a script's losses is right as it is
        if self.is_attached:
            with self.gradients.carried():
                self._lay_out_again(step, {*trained, *self.state.master})
        else:
            self._take_the_weights(step, trained)
        self.step = step

    def companions(self) -> list[State]:
        """Give the states of the frozen models that are bound in each call."""
        return [other.state for other in self.frozen if other.is_attached]

    def share_random_numbers(self) -> None:
        """Before a call: have the ranks that split one model draw alike, as the first of them would. Collective."""
        layout = layout_of(self.stored)
        mesh = layout.mesh
        if mesh.ranks == mesh.data_ranks:
            return
        with self.meeting("the start of a call") as vote:
            vote.submit(alike=mesh.balance(rng.mark(layout.device), *READERS))
        if vote.result.sum("alike"):
            rng.share(layout.device, mesh.group(*READERS).all_gather_object)

    def sum_over_ranks(self) -> None:
        """Complete the gradients that earlier calls have left on each rank. Collective."""
        if self.passes is not None:
            self.passes.sum_over_ranks()
        elif self.is_in_a_call:
            raise StateError(
                "Gradients were used in an evaluation step, before the ranks had summed them. Use them in a training "
                "step or between steps."
            )
        else:
            run_script(self, recipe_of(self.step), "summing the gradients", len, Microbatches([]), last=True, divisor=1)

    def update(self, grads: Grads) -> Metrics:
        """Apply `grads` to the state, also in the middle of a call. Collective."""
        self.weights.writes.require_alike("optimizer.step")
        if self.is_in_a_call:
            current.get().finish_reading()
            with self.meeting("optimizer.step"):
                self.before_a_write()
        with without_autocast(layout_of(self.stored).device):
            self.state, self.metrics = self.step.update(self.state, grads)
        return self.metrics

    def before_a_write(self) -> None:
        """Let a running call's all-gathers end, since they read the compute weights."""
        self.weights_changed()

    def weights_changed(self, written: str | None = None) -> None:
        """Note that the state's compute weights have changed, so that a running call binds them again."""
        if self.live.running is not None:
            self.retries.forbid("has changed the weights")
            self.live.running.weights_changed(written)
        if self.passes is not None:
            self.passes.follow()

    def release(self) -> None:
        """Give the model its weights back, whole and in host memory, and drop its gradients. Collective."""
        self.weights.restore()
        self._on_release.close()
        self._weights = None
        self.gradients = Gradients(self)
        self.retries = Retries(self)
        self._extras = self.stored.extras
        del self.stored, self.step

    def _take_the_weights(self, step: Step, trained: Collection[str]) -> None:
        earlier = {self.names[id(each)]: each.grad for each in self.model.parameters() if each.grad is not None}
        with self.live.as_ordinary(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The model is in eval mode")  # the front end sets the mode
            template = Template.of_live_model(self.live, self.model)
            self.stored = init.init(recipe_of(step), self.model, None, None, trained.__contains__, template)
        self.stored = with_extras(self.stored, self._extras)
        self._extras = {}
        self._weights = AttachedWeights(self)
        self._on_release.enter_context(serving_grad(self))
        for name, grad in earlier.items():
            self.gradients.add_local(name, grad.to(layout_of(self.stored).device))

    def _lay_out_again(self, step: Step, trained: Collection[str]) -> None:
        with as_current(layout_of(self.state).device):
            state = step.init(self.state, trainable=trained.__contains__)
        self.state = state


def run_given(model: nn.Module, batch: Any, function: Any, *companions: nn.Module) -> Any:
    """Serve as the loss of an attached step: call the script's own function, which knows its model."""
    return function(batch)


def _require_attachable(index: ModelIndex) -> None:
    for ref in index.weight_refs():
        if isinstance(ref.module, torch.jit.ScriptModule):
            raise ModelError(
                f"{ref.name} belongs to a TorchScript module, which would not see the weights that fmpt holds. Use the "
                "module from before torch.jit, or keep a frozen one out of the model's children, such as in a list."
            )
        if type(ref.tensor) is AttachedParameter:
            raise ModelError(
                f"{ref.name} is attached already, by fmpt.attach or by a trainer that is still running. Detach it "
                "first, or pass a copy.deepcopy of the model."
            )


def _as_under_ddp(batch: Any) -> int:
    return 1

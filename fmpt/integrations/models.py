"""The models of one trainer: the one that it trains, and the frozen ones that it runs beside that.

They are attached while the trainer works, and are ordinary models in between.
"""

import contextlib
import functools
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fmpt._compat import wrapping_call
from fmpt.attached.attached import Attached, attach
from fmpt.attached.frozen import Frozen
from fmpt.attached.parameters import AttachedParameter
from fmpt.errors import ConfigError, Error, ModelError
from fmpt.integrations import adapters
from fmpt.integrations.front_ends import needs_other_ranks, splits_the_model
from fmpt.integrations.meshes import require_the_same_rows
from fmpt.runtime.scopes import patched


class Models:
    """Attaches a trainer's models when they are first needed in a `session`, and detaches them at its end.

    `policy` gives the model to train. `finish` is applied to the outputs of each model.
    """

    def __init__(
        self, policy: Callable[[], nn.Module], keywords: dict[str, Any], device: torch.device, finish: Callable
    ) -> None:
        self.keywords = keywords
        self.attached: Attached | None = None  # the policy
        self.is_in_a_session = False
        self.needs_reduction = False  # of the policy's gradients, since it has not been wrapped in DDP
        self._policy = policy
        self._device = device
        self._finish = finish
        self._of_training: Attached | None = None  # which keeps the optimizer's state from one run to the next
        self._frozen: list[nn.Module] = []
        self._states: dict[nn.Module, Frozen] = {}  # of those that are attached
        self._whole: set[nn.Module] = set()
        self._watched: set[nn.Module] = set()
        self._watches = contextlib.ExitStack()

    @contextlib.contextmanager
    def session(self, policy: nn.Module | None) -> Iterator[None]:
        """Open a scope in which the models run on fmpt, whoever calls them. Collective.

        Inside another session it leaves attached what it finds so.
        """
        is_nested = self.is_in_a_session
        if is_nested and self.attached is not None:
            yield
            return
        self.is_in_a_session = True
        try:
            for model in (policy, *self._frozen):
                self.watch(model)
            yield
            self._detach(Attached.detach)  # which may raise another rank's error
        except BaseException:
            self._detach(Attached.detach_after_an_error)
            raise
        finally:
            self.is_in_a_session = is_nested

    def add_frozen(self, model: nn.Module) -> bool:
        """Take a model that is only run, such as a reference. Gives False if it has weights in common with another."""
        if model in self._frozen:
            return True
        own = set(map(id, model.parameters()))
        for other in (self._policy(), *self._frozen):
            if not own or not own.isdisjoint(map(id, other.parameters())):
                return False
        self._frozen.append(model)
        self._place(model)
        self.watch(model)
        return True

    def leave_to(self, optimizer: torch.optim.Optimizer) -> None:
        """Take no model for a frozen one after all, if `optimizer` trains some of it."""
        trained: set[int] = set()
        for group in optimizer.param_groups:
            trained.update(map(id, group["params"]))
        for model in list(self._frozen):
            if model not in self._states and not trained.isdisjoint(map(id, model.parameters())):
                self._leave_alone(model)

    def watch(self, model: nn.Module | None) -> None:
        """Have `model(...)` and `model.generate(...)` open a call where there is none, until the session ends."""
        if model is None or model in self._watched or not self.is_in_a_session:
            return
        self._watched.add(model)
        self._watches.enter_context(wrapping_call(model, self._forward))
        if hasattr(type(model), "generate"):
            self._watches.enter_context(patched(vars(model), {"generate": self._generate_of(model)}))

    def attach(self, optimizer: torch.optim.Optimizer | None = None) -> Attached:
        """Attach what is not yet attached, and have `optimizer` train the policy, if one is given. Collective."""
        if self.attached is None:
            self.attached = self._attach_the_policy(optimizer)
        if optimizer is not None:
            self._of_training = self.attached
            if self.attached.optimizer is not optimizer:
                self.attached.optimizer = optimizer
        for model in list(self._frozen):
            if model not in self._states and not self.attached.holder.is_in_a_call:
                self._attach_frozen(model, self.attached)
        return self.attached

    def apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` in a call, in the present grad mode. The ranks of one data rank must give the same rows."""
        attached = self.attach()
        if attached.holder.is_in_a_call:
            return function(*args, **kwargs)
        require_the_same_rows(attached, [args, kwargs])
        return attached.apply(torch.set_grad_enabled(torch.is_grad_enabled())(function), *args, **kwargs)

    @contextlib.contextmanager
    def whole_weights(self, model: nn.Module, to_save: bool = False) -> Iterator[None]:
        """Open a scope in which any rank can read `model`. Collective, unless it is in another.

        With `to_save`, what a PEFT model leaves out of its files is not gathered.
        """
        attached = self._attached_of(model)
        if attached is None or model in self._whole:
            yield
            return
        base = not to_save or adapters.has_changed_frozen_weights(model, attached.state)
        self._whole.add(model)
        try:
            with attached.whole_weights(base=base):
                yield
        finally:
            self._whole.remove(model)

    def note_changes(self, resumed_from: str | None = None) -> None:
        """Record what training has changed in the base of a PEFT model, so that it is saved with the adapter."""
        if self.attached is not None and self.attached is self._of_training:
            adapters.note_changes(self.attached.holder.model, self.attached.state, resumed_from)

    def _attached_of(self, model: nn.Module) -> Attached | None:
        if self.attached is not None:
            for each in (self.attached, *self.attached.frozen):
                if each.holder.model is model:
                    return each
        return None

    def _attach_the_policy(self, optimizer: torch.optim.Optimizer | None) -> Attached:
        policy = self._policy()
        if any(isinstance(weight, AttachedParameter) for weight in policy.parameters()):
            raise ModelError(
                "Another trainer, or fmpt.attach, holds this model's weights at the moment. To evaluate the model "
                "during that run, call the running trainer's evaluate(dataset), or use a Trainer without with_fmpt."
            )
        self.watch(policy)
        earlier = self._of_training
        if earlier is None or earlier.optimizer is not optimizer or earlier.holder.model is not policy:
            return attach(policy, optimizer, **self.keywords)
        earlier.reattach()
        return earlier

    def _attach_frozen(self, model: nn.Module, policy: Attached) -> None:
        try:
            self._states[model] = Frozen(model, policy, self.keywords)
        except (ConfigError, ModelError) as error:
            self._leave_alone(model)
            warnings.warn(
                f"The frozen {type(model).__name__} stays whole on each rank, with its own weights, since it cannot be "
                f"laid out like the model that is trained: {error}",
                stacklevel=2,
            )

    def _leave_alone(self, model: nn.Module) -> None:
        self._frozen.remove(model)
        model.to(self._device)

    def _detach(self, detach: Callable[[Attached], None]) -> None:
        self._watches.close()
        self._watched.clear()
        if self.attached is not None:
            with contextlib.suppress(Error):  # a state that an error has spoilt has nothing to note
                self.note_changes()
            detach(self.attached)
            if self.attached.is_attached:  # the ranks have lost touch
                return
            if not splits_the_model(self.keywords):
                self.attached.holder.model.to(self._device)
            self.attached = None
        for model, frozen in list(self._states.items()):
            detach(frozen.attached)
            if not frozen.attached.is_attached:
                self._states.pop(model).release()
                self._place(model)

    def _place(self, frozen: nn.Module) -> None:
        """A model that is to be split or quantised may not fit one GPU."""
        if not splits_the_model(self.keywords) and not self.keywords.get("quantize"):
            frozen.to(self._device)

    def _forward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        attached = self._attached_if_it_matters()
        if attached is None or torch.is_grad_enabled():  # a graph has to outlive the call that would be opened
            return self._finish(call(*args, **kwargs))
        return self._finish(self.apply(call, *args, **kwargs))

    def _generate_of(self, model: Any) -> types.MethodType:
        """Ranks generate different numbers of tokens, so all the forwards have to be in one call."""
        own = model.generate

        @functools.wraps(type(model).generate)
        def generate(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if module is not model:  # a copy
                return type(module).generate(module, *args, **kwargs)
            if self._attached_if_it_matters() is None:
                return own(*args, **kwargs)
            return self.apply(own, *args, **kwargs)

        return types.MethodType(generate, model)

    def _attached_if_it_matters(self) -> Attached | None:
        """A trainer may run a model outside its loop, as for a reference's log-probabilities."""
        changes_results = self.keywords.get("amp") or self.keywords.get("quantize") or self.keywords.get("fuse")
        trains = self.needs_reduction and torch.is_grad_enabled()
        if self.attached is not None or trains or changes_results or needs_other_ranks(self.keywords):
            return self.attach()
        return None

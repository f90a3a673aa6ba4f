"""One of a script's optimizers while it is attached: its `step`, `zero_grad`, `state_dict` and `load_state_dict`."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from fmpt._compat import mark_as_stepped, step_without_hooks, takes_hooks
from fmpt.attached.optimizers import saving
from fmpt.attached.optimizers.buckets import full_tensors, meet_if_spread
from fmpt.attached.optimizers.entries import Entry, Sharded, place
from fmpt.attached.optimizers.groups import counts_on_the_device, group_numbers, parameters_of, with_groups
from fmpt.attached.optimizers.methods import Replaced
from fmpt.attached.optimizers.moments import Moments, misfit
from fmpt.attached.optimizers.own_step import OwnStep
from fmpt.errors import CheckpointError
from fmpt.runtime.interrupts import uninterrupted
from fmpt.sharding.layout.flat import Flat
from fmpt.state import layout_of
from fmpt.step import health
from fmpt.step.grads import Grads

if TYPE_CHECKING:
    from fmpt.attached.optimizers.optimizers import Optimizers


class Driver:
    """Takes over the methods of one optimizer, until `let_go`."""

    def __init__(self, owner: "Optimizers", optimizer: torch.optim.Optimizer) -> None:
        self.owner = owner
        self.holder = owner.holder
        self.optimizer = optimizer
        self.label = type(optimizer).__name__
        self.moments = Moments(self.holder, optimizer)
        self.runs_itself = True  # and not through the state's update
        self.is_inside_another = False
        self.names: dict[str, int] = {}  # of the model's weights that it has, each with its group
        self.has_a_weight_twice = False
        self._has_outsiders = False  # parameters that are not the model's
        self._own_step: OwnStep | None = None  # while one runs
        self._keep: bool | None = None  # while a checkpoint is made: whether this rank keeps the moments
        self._updates = 0
        self._unreached: set[str] = set()
        self._step_with_hooks = torch.optim.Optimizer.profile_hook_step(self._evaluate_and_update)
        self._step = Replaced(optimizer, "step", self.step)
        self._zero_grad = Replaced(optimizer, "zero_grad", self.zero_grad)
        self._load = Replaced(optimizer, "load_state_dict", self.load_state_dict)
        self._hooks = contextlib.ExitStack()
        if takes_hooks(optimizer):
            self._hooks.enter_context(optimizer.register_state_dict_post_hook(self._fill_state_dict, prepend=True))

    @property
    def has_the_step_of_its_class(self) -> bool:
        """Whether `step` is its class's, between torch's hooks, and the script has not replaced it on this object."""
        return self._step.was_the_class_own and takes_hooks(self.optimizer)

    def read_groups(self) -> None:
        """Note which parameters the optimizer has now."""
        self.names = group_numbers(self.optimizer, self.holder.names)
        ids = list(map(id, parameters_of(self.optimizer)))
        self.has_a_weight_twice = len(set(ids)) < len(ids)
        self._has_outsiders = len(self.names) < len(set(ids))

    def let_go(self) -> None:
        """Give the optimizer its own methods back."""
        for method in (self._step, self._zero_grad, self._load):
            method.undo()
        self._hooks.close()

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Do as `optimizer.step` does. Collective."""
        if self.owner.is_in_an_own_step:  # that of an optimizer around this one
            return self._step.inner(*args, **kwargs)
        self.owner.follow()
        if self not in self.owner.drivers:
            return self._step.inner(*args, **kwargs)
        mark_as_stepped(self.optimizer)
        has_other_arguments = len(args) > 1 or kwargs.keys() - {"closure"}
        is_asked_to_unscale = hasattr(self.optimizer, "found_inf")  # by a GradScaler of the script's own
        if self.runs_itself or has_other_arguments or is_asked_to_unscale:
            return self._run_itself(self._step.inner, args, kwargs)
        return self._step_with_hooks(self.optimizer, *args, **kwargs)

    def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
        """Do as `optimizer.zero_grad` does. Setting gradients to None needs no look at them."""
        is_torchs = type(self.optimizer).zero_grad is torch.optim.Optimizer.zero_grad
        sets_to_none = all(args) and all(kwargs.values()) and kwargs.keys() <= {"set_to_none"}
        if not (is_torchs and self._zero_grad.was_the_class_own and sets_to_none) or self.owner.is_in_an_own_step:
            return self._zero_grad.inner(*args, **kwargs)
        names = []
        for parameter in parameters_of(self.optimizer):
            name = self.holder.names.get(id(parameter))
            if name is None:
                parameter.grad = None
            else:
                names.append(name)
        self.holder.gradients.drop(names)
        return None

    @property
    def has_plain_parameters(self) -> bool:
        """Whether the optimizer's own `step` is running, outside its closure."""
        return self._own_step is not None and self._own_step.has_plain_parameters

    def _evaluate_and_update(self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        """Take the place of the class's `step`, between its hooks."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        is_laid_out = self.owner.follow()
        if self.runs_itself or not is_laid_out:
            self._run_itself(step_without_hooks(type(optimizer)), (optimizer,), {})
        else:
            self._update()
        return loss

    @uninterrupted
    def _update(self) -> None:
        grads = self.holder.gradients.take(self.names.keys())
        skipped: Any = False
        if grads is not None:
            with self.owner.changing_the_state():
                skipped = self.holder.update(grads).skipped
            self._watch(grads)
        if self._has_outsiders and not skipped:
            self._step_outsiders()

    def _step_outsiders(self) -> None:
        """The class steps each weight by itself, as its route has shown, so a copy can step those of no state."""
        groups = []
        for group in self.optimizer.param_groups:
            outsiders = [each for each in group["params"] if id(each) not in self.holder.names]
            groups.append(group | {"params": outsiders})
        copy = with_groups(self.optimizer, groups)
        state = self.moments.unfilled()
        for parameter in parameters_of(copy):
            if (entry := state.get(parameter)) is not None:
                copy.state[parameter] = entry
        step_without_hooks(type(copy))(copy)
        for parameter, entry in copy.state.items():
            state[parameter] = entry

    def _run_itself(self, step: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        own_step = OwnStep(self.holder, self.names, type(self.optimizer), self.owner.changing_the_state)
        before = self._own_step
        self._own_step = own_step
        try:
            result = own_step.run(step, args, kwargs)
        finally:
            self._own_step = before
        if own_step.grads is not None:
            self._watch(own_step.grads)
        return result

    def _watch(self, grads: Grads) -> None:
        """Warn once of weights that asked for a gradient in each of the first updates, and got none."""
        if self._updates >= health.UNUSED_PATIENCE:
            return
        self._updates += 1
        used = zip(self.holder.stored.master, grads.used.tolist(), strict=True)
        unreached = {name for name, is_used in used if not is_used and name in self.names}
        unreached &= set(self.holder.weights.asking_for_gradients())
        if self._updates > 1:
            unreached &= self._unreached
        self._unreached = unreached
        if unreached and self._updates == health.UNUSED_PATIENCE:
            health.warn_of([name for name in self.names if name in unreached], self._updates)

    def place_own_state(self, device: torch.device) -> None:
        """Move to `device` what the optimizer itself holds for the model's weights."""
        state = self.moments.unfilled()
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) in self.holder.names:
                    place(state.get(parameter), parameter, device, with_step=counts_on_the_device(group))

    def gather_own_state(self) -> None:
        """Make whole what was left sharded, for the optimizer's own `step`. Collective."""
        wanted: dict[tuple[str, Flat], dict[str, dict]] = {}
        for entry in self.optimizer.state.values():
            for key, value in entry.items() if isinstance(entry, dict) else ():
                if type(value) is Sharded:
                    wanted.setdefault((key, value.flat), {})[value.weight] = entry
        if wanted:
            meet_if_spread(self.holder, "optimizer.state")
        for (key, flat), entries in wanted.items():
            for name, full in full_tensors(flat, entries):
                entries[name][key] = full.clone()

    @uninterrupted
    def checkpoint(self, keep: bool) -> dict[str, Any]:
        """Give the optimizer's `state_dict` with copies of the moments in host memory, and fmpt's own key."""
        self._keep = keep
        try:
            saved = self.optimizer.state_dict()
        finally:
            self._keep = None
        return {**saved, saving.OURS: saving.describe(self.holder, self._places(), keep)}

    def _places(self) -> dict[str, int]:
        places: dict[str, int] = {}
        for number, parameter in enumerate(parameters_of(self.optimizer)):
            if id(parameter) in self.holder.names:
                places.setdefault(self.holder.names[id(parameter)], number)
        return places

    @uninterrupted
    def _fill_state_dict(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        """Replace views by whole tensors. As in torch, plain ones stay the optimizer's own, unless they are kept."""
        state = saved["state"]
        places = self._places()
        names = [name for name in self.moments.fields if name in places]
        values = {}
        if names and (self._keep is not None or not self.owner.has_plain_masters):
            self.moments.take_in()
            values = self.moments.full_values(names, keep=self._keep is not False)
            self.moments.refresh()
        for number, entry in state.items():
            if type(entry) is Entry:
                state[number] = dict(entry)
        for name, own in values.items():
            entry = state.get(places[name], {})
            state[places[name]] = {key: entry[key] for key in entry.keys() - self.moments.fields[name].keys()} | own

    @uninterrupted
    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Do as `optimizer.load_state_dict` does, from a dict made with fmpt or without. Collective."""
        self.owner.follow()
        ours = state_dict.get(saving.OURS)
        if ours is not None and not ours.get("nested"):
            state_dict = saving.with_nested_state(state_dict)
        held_back: dict[str, Any] = {}

        def before(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            return saved | {"state": self._without_held_back(saved, held_back)}

        def after(optimizer: torch.optim.Optimizer) -> None:
            self._load_held_back(held_back)

        with contextlib.ExitStack() as hooks:  # which come between the script's own and torch's work
            if takes_hooks(self.optimizer):
                hooks.enter_context(self.optimizer.register_load_state_dict_pre_hook(before))
                hooks.enter_context(self.optimizer.register_load_state_dict_post_hook(after, prepend=True))
            result = self._load.inner(state_dict, *args, **kwargs)
        if ours is not None:
            with self.owner.changing_the_state():
                saving.restore(self.holder, self._places(), ours, self.moments.fields)
        return result

    def _without_held_back(self, saved: Mapping[str, Any], held_back: dict[str, Any]) -> dict[Any, Any]:
        """torch would move whole moments to the device, and round them to a 16-bit parameter's dtype."""
        state = dict(saved["state"])
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        for number, parameter in zip(numbers, parameters_of(self.optimizer), strict=False):
            name = self.holder.names.get(id(parameter))
            if name is None or number not in state:
                continue
            if name in self.moments.fields or parameter.itemsize < 4:
                held_back[name] = state.pop(number)
        return state

    def _load_held_back(self, held_back: Mapping[str, Any]) -> None:
        self.owner.follow()  # the groups that were loaded may need another route
        parameters = self.holder.weights.parameters
        for name, entry in held_back.items():
            if cause := misfit(self.moments.fields.get(name, {}), entry, parameters[name].shape):
                raise CheckpointError(
                    f"The optimizer's saved state has {cause} for {name}. Resume with the model and the optimizer "
                    "that were saved."
                )
        with self.owner.changing_the_state():
            for name, entry in held_back.items():
                self.optimizer.state[parameters[name]] = dict(entry)
            self.moments.take_in()
        if self.runs_itself:
            self.place_own_state(layout_of(self.holder.stored).device)

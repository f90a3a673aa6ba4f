"""One trip of all ranks through the model: states are bound to working copies, and the ranks end or fail together."""

import contextvars
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from fmpt.errors import ModelError, StateError
from fmpt.model.attributes import Edits
from fmpt.model.binding import Binding
from fmpt.model.blocks import Block, blocks_through
from fmpt.model.guards import OutOfReach, current_weight, unless_passed
from fmpt.model.working_copy import WorkingCopy
from fmpt.runtime.batch import on_device
from fmpt.runtime.interrupts import Forced
from fmpt.runtime.lazy.addresses import true_addresses
from fmpt.runtime.pool import Pool, of_this_call
from fmpt.runtime.scopes import NOTHING, Scope, autocast
from fmpt.sharding.collectives.expected import Collectives
from fmpt.sharding.comm.connections import Disconnected
from fmpt.sharding.comm.group import VoteResult
from fmpt.sharding.layout.layout import Layout
from fmpt.state import State, edits_of, layout_of, ready, template_of
from fmpt.step.explain import explained
from fmpt.step.transform import ModelHooks
from fmpt.transforms.amp import arithmetic

# For `fmpt.gather`, which is called from inside a loss and so has no other way to find its ranks.
current: contextvars.ContextVar["Call"] = contextvars.ContextVar("fmpt_call")


class Bound(NamedTuple):
    """One state inside a call."""

    model: Any
    copy: WorkingCopy
    binding: Binding


def other_states(state: State, args: Iterable[Any]) -> list[State]:
    """The states among a call's arguments."""
    own, found = layout_of(state), []
    for arg in args:
        if isinstance(arg, State):
            layout = layout_of(arg)
            if layout.device != own.device or (layout.exchanges and layout.mesh != own.mesh):
                raise StateError(
                    f"A state among the arguments ({layout.settings}) is spread over the ranks differently from the "
                    f"one being stepped ({own.settings}). Lay it out alike with step.init(state)."
                )
            found.append(ready(arg))
    return found


class Call:
    """`states[0]` is the call's own, and runs through `hooks`. The others arrive as frozen models."""

    def __init__(
        self,
        name: str,
        states: list[State],
        args: tuple,
        hooks: ModelHooks,
        collectives: Collectives,
        pool: Pool,
        training: bool,
    ) -> None:
        self.name, self.states, self.collectives, self.training = name, states, collectives, training
        self.layout, self._hooks, self.pool = layout_of(states[0]), hooks, pool
        self.args = args
        self.bound: list[Bound] = []
        self.microbatch = 0  # the number of the one that is running
        self.seed: Any = 1.0  # what its backward will start from
        self.microbatch_counts = 1, 1  # the fewest and the most that any rank has
        self.buffers: dict[str, torch.Tensor] = {}  # as training has left them
        self.edits: Edits = ()

    def run(self, body: Callable[[], None], numbers: Callable[[], dict[str, float]] = dict) -> VoteResult:
        """Run `body` while the states are `bound`, then vote. Gives the tally of all ranks' `numbers()`."""
        token, weights_token = current.set(self), current_weight.set(self._current_weight)
        pool_token = of_this_call.set(self.pool)
        try:
            self._run_explained(body)
            return self.collectives.finish(**numbers())
        except (Exception, KeyboardInterrupt) as error:
            self.bound.clear()
            if self.collectives.world.size == 1 or isinstance(error, Disconnected | Forced):
                raise
            self.collectives.fail(self.name, error)
        finally:
            current.reset(token)
            of_this_call.reset(pool_token)
            current_weight.reset(weights_token)

    def arguments(self, args: Iterable[Any]) -> list[Any]:
        """`args`, with each state replaced by its model, and each tensor on the device."""
        others, found = iter(self.bound[1:]), []
        for arg in args:
            if isinstance(arg, State):
                found.append(next(others).model)
            else:
                found.append(on_device(arg, self.layout.device))
        return found

    def _run_explained(self, body: Callable[[], None]) -> None:
        try:
            self._bind_and_run(body)
        except RuntimeError as error:
            better = explained(error, self.states[0])
            if better is error:
                raise
            raise better from error

    def _bind_and_run(self, body: Callable[[], None]) -> None:
        """Bind the next state, around the binding of those after it and `body`."""
        number = len(self.bound)
        if number == len(self.states):
            self._run_guarded(body)
            return
        state = self.states[number]
        layout, template, edits = layout_of(state), template_of(state), edits_of(state)
        hooks = layout.policy.model_hooks if number else self._hooks
        idle = template.idle_copies((layout, hooks.kind))
        try:
            copy = idle.pop()
        except IndexError:
            make = template.live.working_copy if template.live else functools.partial(WorkingCopy, template)
            copy = make(layout, hooks.prepare)
        addressed = copy.addressed[self.training]
        binding = Binding(state.params, number, self.collectives, addressed)

        def with_model(model: Any) -> None:
            self.bound.append(Bound(model, copy, binding))
            with NOTHING if self.training else copy.in_eval_mode(), self._own_precision(copy, layout):
                self._bind_and_run(body)
            if self.training and number == 0:
                self.buffers = _checked_buffers(state, copy.buffers())

        try:
            binding.weights = hooks.bind(binding, None)
            copy.call(with_model, binding.weights, state.buffers, edits)
            addressed.learn(binding.copied())
            if self.training and number == 0:
                _refuse_lost_hooks(copy, binding, hooks)
                self.edits = copy.edits(edits, layout, binding.is_weight)
            # A copy whose call has raised is not used again, since it may be in any condition.
            if copy.restore():
                idle.append(copy)
        finally:
            binding.release(id(template.index))

    def _current_weight(self, key: tuple[int, int, str]) -> torch.Tensor | None:
        model, number, name = key
        if number >= len(self.bound) or model != id(template_of(self.states[number]).index):
            return None
        binding = self.bound[number].binding
        return binding.weights[binding.layout.named[name].index]

    def _run_guarded(self, body: Callable[[], None]) -> None:
        originals = [unless_passed(template_of(state).originals, self.args) for state in self.states]
        dtypes = {bound.binding.layout.policy.dtype for bound in self.bound}
        is_lazy = any(bound.binding.has_lazy_weights() for bound in self.bound)
        with (
            self.bound[0].copy.addressed[self.training].seals.checked(),
            OutOfReach(originals),
            _in_this_thread(self.layout),
            arithmetic(self.layout.device, dtypes, self.pool),
            true_addresses() if is_lazy else NOTHING,
        ):
            body()

    def _own_precision(self, copy: WorkingCopy, layout: Layout) -> Scope:
        """A state among the arguments is called under the autocast of the call's own, so each module sets its own."""
        if layout.policy.dtype == self.layout.policy.dtype:
            return NOTHING
        return blocks_through(copy.index.modules, functools.partial(_in_precision_of, layout))


def _in_precision_of(layout: Layout, block: Block, args: tuple, kwargs: dict) -> Any:
    with autocast(layout.device, layout.policy.dtype):
        return block.forward(*args, **kwargs)


def _in_this_thread(layout: Layout) -> Scope:
    """On a GPU, backward and recomputation would run in a thread that knows nothing of this call."""
    if layout.device.type == "cpu":
        return NOTHING
    return torch.autograd.set_multithreading_enabled(False)


def _checked_buffers(state: State, buffers: dict[str, Any]) -> dict[str, torch.Tensor]:
    for name, old in state.buffers.items():
        if getattr(buffers[name], "shape", None) != old.shape:
            raise ModelError(
                f"The buffer {name} changed its shape from {list(old.shape)} in forward, and a state's shapes are "
                "fixed. Run the model once on the longest input before step.init, or keep it in a plain attribute."
            )
        buffers[name] = buffers[name].detach().to(old)
    return {name: buffers[name] for name in state.buffers}


def _refuse_lost_hooks(copy: WorkingCopy, binding: Binding, hooks: ModelHooks) -> None:
    """A hook on a weight ends with the call, which is right only if every call registers it."""
    hooked, (step, before) = binding.hooked_by_the_model(), copy.hooked
    copy.hooked = hooks, hooked
    if step is hooks and before - hooked:
        raise ModelError(
            f"An earlier step put a gradient hook on {min(before - hooked)}, and this one has not. Each step has new "
            "parameters, so register the hook in every forward, or use the adjust hook of a transform."
        )

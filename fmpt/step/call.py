"""One trip of all ranks through the model: states are bound to their models, and the ranks end or fail together."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from fmpt.errors import ConfigError, ModelError, StateError
from fmpt.model.attributes import Edits
from fmpt.model.binding import Binding
from fmpt.model.collector import Take
from fmpt.model.guards import OutOfReach, current_weight, unless_passed
from fmpt.model.runnable import Bound, Runnable
from fmpt.model.working_copy import WorkingCopy
from fmpt.reductions.piece import Piece
from fmpt.runtime.batch import on_device
from fmpt.runtime.interrupts import Forced, shared_errors
from fmpt.runtime.lazy.addresses import true_addresses
from fmpt.runtime.pool import Pool, of_this_call
from fmpt.runtime.scopes import NOTHING, Scope, backward_in_this_thread, without_autocast
from fmpt.sharding.collectives.expected import Collectives
from fmpt.sharding.comm.connections import Disconnected
from fmpt.sharding.comm.group import VoteResult
from fmpt.state import State, edits_of, layout_of, ready, template_of
from fmpt.step.explain import explained
from fmpt.step.transform import Context, ContextHook, ModelHooks, wrap

# For `fmpt.gather`, which is called from inside a loss and so has no other way to find its ranks.
current: contextvars.ContextVar["Call"] = contextvars.ContextVar("fmpt_call")


class Call:
    """Runs a function while states are bound to their models.

    `states[0]` is the call's own, and runs with `hooks`. The others come from `args`, and arrive as frozen models.
    """

    forward_scope: Callable[[], Scope]  # as the `context` hooks have chosen it
    block_scope: Callable[[], Scope]  # likewise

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
        self.name = name
        self.states = states
        self.args = args
        self.collectives = collectives
        self.pool = pool
        self.training = training
        self.layout = layout_of(states[0])
        self.bound: list[Bound] = []
        self.replaced: list[Binding] = []  # those of older states, which backward may still reach
        self.late_readers: list[Callable[[], None]] = []  # of the weights. Each is called before those change.
        self.gradient_readers: list[Take] = []  # each sees the gradients of this rank as backward makes them
        self.microbatch = 0  # the number of the one that is running
        self.seed: Any = 1.0  # what its backward will start from, or None if it will have none
        self.piece: Piece | None = None  # which follows its loss, if the batch is in several
        self.takes_gradients = False  # on this rank, and for an update
        self.microbatch_counts = 1, 1  # the fewest and the most that any rank has
        self.buffers: dict[str, Tensor] = {}  # as training has left them
        self.edits: Edits = ()
        self._hooks = [hooks]  # of each state
        for other in states[1:]:
            self._hooks.append(layout_of(other).policy.model_hooks)
        self._bindings = contextlib.ExitStack()
        self._has_started = False
        self._has_ended = False

    def run(self, body: Callable[[], None], numbers: Callable[[], dict[str, float]] = dict) -> VoteResult:
        """Run `body` while the states are `bound`. Then vote with all ranks on the `numbers()` that each gives."""
        call_token = current.set(self)
        weight_token = current_weight.set(self._current_weight)
        pool_token = of_this_call.set(self.pool)
        try:
            self._bind_and_run(body)
            return self.collectives.finish(**numbers())
        except shared_errors() as error:
            self.bound.clear()
            if self.collectives.world.size == 1 or isinstance(error, Disconnected | Forced):
                raise
            self.collectives.fail(self.name, error)
        finally:
            current.reset(call_token)
            current_weight.reset(weight_token)
            of_this_call.reset(pool_token)

    def arguments(self, args: Iterable[Any]) -> list[Any]:
        """Give `args` with each state replaced by its model, and each tensor on the device."""
        others = iter(self.bound[1:])
        found = []
        for arg in args:
            if isinstance(arg, State):
                found.append(next(others).model)
            else:
                found.append(on_device(arg, self.layout.device))
        return found

    def finish_reading(self) -> None:
        """Have whatever has put off reading the weights do so, since they are about to change."""
        for read in self.late_readers:
            read()

    def replace(self, number: int, state: State) -> None:
        """Go on with a newer state of the same layout. Its model has the old weights until `rebind`."""
        self.finish_reading()
        _, runnable, binding = self.bound[number]
        if binding not in self.replaced:
            runnable.addressed[self.training].learn(binding.copied())
            self.replaced.append(binding)
        self.states[number] = state
        self.collectives.follow([each.params for each in self.states])

    def rebind(self, number: int) -> None:
        """Give a model the parameters of the state that `replace` has brought."""
        self.bound[number] = self._bindings.enter_context(self._bind_to(self.bound[number].runnable, number))

    def current_buffers(self) -> dict[str, Tensor]:
        """Give the buffers of the call's own model, as a state holds them."""
        return _checked_buffers(self.states[0], self.bound[0].runnable.buffers())

    def _bind_and_run(self, body: Callable[[], None]) -> None:
        with self._bindings as stack:
            for number in range(len(self.states)):
                self.bound.append(stack.enter_context(self._bind(number)))
            run = functools.partial(self._run_guarded, body)
            for bound in self.bound:  # each puts its model's `functional_call` around the rest
                run = functools.partial(bound.runnable.call, run)
            run()

    @contextlib.contextmanager
    def _bind(self, number: int) -> Iterator[Bound]:
        """Bind one state to an idle model. One whose call has raised may be in any condition, and is not used again."""
        state = self.states[number]
        hooks = self._hooks[number]
        edits = edits_of(state)
        idle = template_of(state).idle_copies((layout_of(state), hooks.kind))
        runnable = _idle_or_new(idle, state, hooks)
        with self._bind_to(runnable, number) as bound:
            mode = NOTHING if self.training else runnable.in_eval_mode()
            with mode:
                yield bound
            if self.takes_gradients and number == 0:
                _refuse_lost_hooks(runnable, bound.binding, hooks)
            if self.training and number == 0:
                self.edits = runnable.edits(edits, bound.binding.is_weight)
            is_restored = runnable.restore()
        if is_restored:
            idle.append(runnable)

    @contextlib.contextmanager
    def _bind_to(self, runnable: Runnable, number: int) -> Iterator[Bound]:
        state = self.states[number]
        addressed = runnable.addressed[self.training]
        binding = Binding(state.params, number, self.collectives, addressed)
        try:
            binding.weights = self._hooks[number].bind(binding, None)
            yield Bound(runnable.bind(binding.weights, state.buffers, edits_of(state)), runnable, binding)
            if binding not in self.replaced:
                addressed.learn(binding.copied())
        finally:
            binding.release(id(template_of(state).index))

    def _run_guarded(self, body: Callable[[], None]) -> None:
        own = self.bound[0].runnable
        originals = []
        context_hooks: dict[ContextHook, None] = {}  # a hook that several states have runs once
        for state, hooks in zip(self.states, self._hooks, strict=True):
            originals.append(unless_passed(template_of(state).originals, self.args))
            context_hooks |= dict.fromkeys(hooks.context)
        with (
            own.addressed[self.training].seals.checked(),
            OutOfReach(originals),
            backward_in_this_thread(self.layout.device),
            without_autocast(self.layout.device),  # the caller's would make the result depend on more than the state
            self._addresses(),
        ):
            run = wrap(tuple(context_hooks), functools.partial(self._run_in_context, body))
            run(Context(self.bound, contextlib.nullcontext, contextlib.nullcontext))
        if not self._has_ended:
            raise _not_once()
        if self.training:
            self.buffers = self.current_buffers()

    def _run_in_context(self, body: Callable[[], None], context: Context) -> None:
        """The plain function inside the `context` hooks."""
        if self._has_started:
            raise _not_once()
        self._has_started = True
        self.forward_scope = context.forward_scope
        self.block_scope = context.block_scope
        try:
            body()
        except RuntimeError as error:
            better = explained(error, self.states[0])
            if better is error:
                raise
            raise better from error
        self._has_ended = True

    def _addresses(self) -> Scope:
        for bound in self.bound:
            if bound.binding.has_lazy_weights():
                return true_addresses()
        return NOTHING

    def _current_weight(self, key: tuple[int, int, str]) -> Tensor | None:
        model, number, name = key
        if number >= len(self.bound) or model != id(template_of(self.states[number]).index):
            return None
        binding = self.bound[number].binding
        return binding.weights[binding.layout.named[name].index]


def other_states(state: State, args: Iterable[Any]) -> list[State]:
    """Find the states among a call's arguments."""
    own = layout_of(state)
    found = []
    for arg in args:
        if not isinstance(arg, State):
            continue
        layout = layout_of(arg)
        if layout.device != own.device or (layout.exchanges and layout.mesh != own.mesh):
            raise StateError(
                f"A state among the arguments ({layout.settings}) is spread over the ranks differently from the "
                f"one being stepped ({own.settings}). Lay it out alike with step.init(state)."
            )
        found.append(ready(arg))
    return found


def _idle_or_new(idle: list[Runnable], state: State, hooks: ModelHooks) -> Runnable:
    with contextlib.suppress(IndexError):  # another thread may take the last between a look and the pop
        return idle.pop()
    template = template_of(state)
    if template.live:
        return template.live.runnable(layout_of(state), hooks.prepare)
    return WorkingCopy(template, layout_of(state), hooks.prepare)


def _not_once() -> ConfigError:
    return ConfigError(
        "A context hook must call inner(context) once, and let its errors pass. To take several passes, use the "
        "gradients hook."
    )


def _checked_buffers(state: State, buffers: dict[str, Any]) -> dict[str, Tensor]:
    checked = {}
    for name, old in state.buffers.items():
        if getattr(buffers[name], "shape", None) != old.shape:
            raise ModelError(
                f"The buffer {name} changed its shape from {list(old.shape)} in forward, and a state's shapes are "
                "fixed. Run the model once on the longest input before step.init, or keep it in a plain attribute."
            )
        checked[name] = buffers[name].detach().to(old)
    return checked


def _refuse_lost_hooks(runnable: Runnable, binding: Binding, step: ModelHooks) -> None:
    """A gradient hook on a weight ends with the call, which is right only if every call registers it."""
    last_step, before = runnable.hooked
    hooked = binding.hooked_by_the_model()
    runnable.hooked = step, hooked
    if last_step is step and before - hooked:
        raise ModelError(
            f"An earlier step put a gradient hook on {min(before - hooked)}, and this one has not. Each step has new "
            "parameters, so register the hook in every forward, or use the adjust hook of a transform."
        )

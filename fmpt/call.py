"""One trip of all ranks through the model: binds states to shells, serves collectives, and fails together."""

import contextvars
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from fmpt.errors import StateError
from fmpt.model.shell import Shell, blocks_through, borrow
from fmpt.ops.pool import Pool
from fmpt.ops.precision import arithmetic
from fmpt.sharding.agree import Lockstep, raise_together
from fmpt.sharding.gather import Gatherer
from fmpt.sharding.group import Disconnected, Group
from fmpt.sharding.tape import Op, Tape
from fmpt.state import State

# For `fmpt.gather`, which is called from inside a loss and so has no other way to find its ranks.
current: contextvars.ContextVar["Call"] = contextvars.ContextVar("fmpt_call")


def guests(state: State, args: Iterable[Any]) -> list[State]:
    """The states among a call's arguments."""
    found = [arg._conformed() for arg in args if isinstance(arg, State)]
    for layout in (guest._layout for guest in found):
        if layout.device != state._layout.device or (layout.exchanges and layout.place != state._layout.place):
            raise StateError(
                f"A state among the arguments ({layout.settings}) is spread over the ranks differently from the one "
                f"being stepped ({state._layout.settings}). Lay it out alike with step.init(state)."
            )
    return found


class Call:
    """`states[0]` is the call's own. The others arrive as frozen models. With `alone`, no other rank takes part."""

    def __init__(
        self, name: str, states: list[State], pool: Pool, phases: Iterable[Sequence[Op]], alone: bool = False
    ) -> None:
        self.name, self.states, self.pool = name, states, pool
        self.layout = states[0]._layout
        groups = self.layout.groups
        self.world = Group() if alone else groups.world
        self.tape = Tape(groups.data, phases)
        self.everyone, self.grid = Lockstep(self.world), Lockstep(groups.tensor)
        self.shares: Sequence[Sequence[float]] = ()  # by rank: its weight and its count of microbatches
        self.microbatch = 0  # the number of the one that is running
        self.settles: list[Callable[[], None]] = []  # each waits for collectives that are still in flight
        self.shells: list[Shell] = []
        self.buffers: dict[str, Tensor] = {}
        self.notes: list[Sequence[float]] = []

    def run(self, body: Callable[[], Any], training: bool, note: Callable[[], Sequence[float]] = tuple) -> Any:
        """Run `body` while `shells` are bound. Afterwards `notes` holds every rank's `note()`, of up to two numbers."""
        buckets = [*map(self._gathered, range(len(self.states)), self.states)]
        token = current.set(self)
        result = error = None
        sound = False
        try:
            dtypes = set()
            for state, (bound, fetch) in zip(self.states, buckets, strict=True):
                shell = borrow(state._template, state._layout)
                shell.link.fetch, shell.grid.lockstep = fetch, self.grid
                if self.shells:
                    body = functools.partial(self._beside, shell, body, state)
                self.shells.append(shell)
                shell.bind(bound, frozen=len(self.shells) > 1, training=training)
                dtypes.add(shell.layout.policy.dtype)
            with arithmetic(self.layout.device, dtypes, self.pool):
                result, self.buffers = self.shells[0].call(body, self.states[0].buffers)
            sound = True
        except Exception as caught:
            if self.world.size == 1 or isinstance(caught, Disconnected):
                raise
            error = caught
        finally:
            current.reset(token)
            for shell, state in zip(self.shells, self.states, strict=False):
                shell.release(state._template, sound)
        self.notes = [note()] if self.world.size == 1 else self._close(error, note())
        return result

    def models(self, args: Iterable[Any]) -> list[Any]:
        """`args`, with each state replaced by its model, and each tensor on the device."""
        shells = iter(self.shells[1:])
        args = [arg.to(self.layout.device) if isinstance(arg, Tensor) else arg for arg in args]
        return [next(shells).parts.model if isinstance(arg, State) else arg for arg in args]

    def _beside(self, shell: Shell, body: Callable[[], Any], state: State) -> Any:
        """Run `body` with a state among the arguments bound too, in its own precision."""
        differs = shell.layout.policy.dtype != self.layout.policy.dtype
        with blocks_through(shell.parts, list(shell.parts.modules) if differs else (), shell.in_own_precision):
            return shell.call(body, state.buffers)[0]

    def _gathered(self, at: int, state: State) -> tuple[Any, Any]:
        if "params" not in state._layout.sharded:
            return state.params.buckets, None
        gatherer = Gatherer(state._layout, state.params.buckets, self.pool, self.tape, at)
        self.settles.append(gatherer.settle)
        return gatherer.vectors(), gatherer.fetch

    def _close(self, error: Exception | None, note: Sequence[float]) -> list[Sequence[float]]:
        # Farewells go out first and do not block, so a rank that waits in one group cannot hold up another group.
        self.grid.leave([])
        self.everyone.leave([error is not None, *note])
        self.tape.close(failed=error is not None)
        for settle in self.settles:
            settle()
        self.tape.players.clear()  # they refer back to the tape, and a cycle would keep their buffers alive
        self.grid.outcome()
        rows = self.everyone.outcome()
        if any(row[0] for row in rows):
            raise_together(self.world, self.name, error)
        return [row[1:] for row in rows]

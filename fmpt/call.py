"""One trip of all ranks through the model: binds states to shells, serves collectives, and fails together."""

import contextvars
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fmpt.errors import StateError
from fmpt.model.shell import Shell, blocks_through, borrow
from fmpt.ops.pool import Pool
from fmpt.ops.precision import arithmetic
from fmpt.placement import explain_devices, on_device
from fmpt.sharding.comm.agree import raise_together, stand_in
from fmpt.sharding.comm.connections import Disconnected
from fmpt.sharding.comm.group import Group
from fmpt.sharding.comm.orders import prefetched
from fmpt.sharding.comm.sequencer import Kind, Op, Sequencer
from fmpt.sharding.comm.spare import Spare
from fmpt.sharding.comm.tally import Tally
from fmpt.sharding.tensor.grid import GridStandIn
from fmpt.sharding.zero import predict
from fmpt.sharding.zero.gather import Gatherer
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


def spare_for(states: list[State]) -> Spare:
    """To be made before the vote that starts a call."""
    return Spare(predict.largest_message([state._layout for state in states]), states[0]._layout.device)


class Call:
    """`states[0]` is the call's own. The others arrive as frozen models.

    `needs` are the collectives that the call is expected to make, and `learnt` says that an earlier call made them.
    With a `world` of one rank, no other takes part.
    """

    def __init__(
        self, name: str, states: list[State], world: Group, pool: Pool, spare: Spare, needs: Sequence[Op], learnt: bool
    ) -> None:
        self.name, self.states, self.world, self.pool = name, states, world, pool
        self.layout = layout = states[0]._layout
        grid = layout.groups.tensor if world.size > 1 else Group()
        self.sequencer = Sequencer(world, grid, prefetched(needs, layout.overlap) if needs else (), learnt)
        self.gatherer = Gatherer([state.params for state in states], self.sequencer, pool, spare)
        self.sequencer.players = {Kind.GATHER: self.gatherer, Kind.SPLIT: GridStandIn(layout.place, layout.device)}
        self.microbatch = 0  # the number of the one that is running
        self.microbatch_counts = 1, 1  # the fewest and the most that any rank has
        self.shells: list[Shell] = []

    def run(self, body: Callable[[], Any], training: bool, finish: Callable[[], Sequence[float]] = tuple) -> Tally:
        """Run `body` while `shells` are bound, and then `finish`. Gives the tally of the numbers that `finish` gave."""
        try:
            self._run_bound(body, training)
            tally = self.sequencer.finish(finish())
            self.gatherer.drop()
            return tally
        except Exception as error:
            explain_devices(error)
            if self.world.size == 1 or isinstance(error, Disconnected):
                raise
            self.shells.clear()
            stand_in(self.world, self.sequencer.give_up, error)
            raise_together(self.world, self.name, error)
        finally:
            self.sequencer.players.clear()  # they refer back to it, and a cycle would keep their buffers alive

    def _run_bound(self, body: Callable[[], Any], training: bool) -> None:
        token = current.set(self)
        sound = False
        try:
            dtypes = set()
            for at, state in enumerate(self.states):
                sharded = "params" in state._layout.sharded
                buckets = self.gatherer.vectors(at) if sharded else state.params.buckets
                shell = borrow(state._template, state._layout)
                shell.link.fetch = functools.partial(self.gatherer.fetch, at)
                shell.grid.sequencer = self.sequencer
                if self.shells:
                    body = functools.partial(self._beside, shell, body, state)
                self.shells.append(shell)
                shell.bind(buckets, frozen=at > 0, training=training)
                dtypes.add(shell.layout.policy.dtype)
            # On a GPU, backward and recomputation would run in a thread that knows nothing of this call.
            with torch.autograd.set_multithreading_enabled(False), arithmetic(self.layout.device, dtypes, self.pool):
                _, self.buffers = self.shells[0].call(body, self.states[0].buffers)
            sound = True
        finally:
            current.reset(token)
            for shell, state in zip(self.shells, self.states, strict=False):
                shell.release(state._template, sound)

    def models(self, args: Iterable[Any]) -> list[Any]:
        """`args`, with each state replaced by its model, and each tensor on the device."""
        shells = iter(self.shells[1:])
        return [
            next(shells).parts.model if isinstance(arg, State) else on_device(arg, self.layout.device) for arg in args
        ]

    def _beside(self, shell: Shell, body: Callable[[], Any], state: State) -> Any:
        """Run `body` with a state among the arguments bound too, in its own precision."""
        differs = shell.layout.policy.dtype != self.layout.policy.dtype
        with blocks_through(shell.parts, list(shell.parts.modules) if differs else (), shell.in_own_precision):
            return shell.call(body, state.buffers)[0]

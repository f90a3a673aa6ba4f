"""The 1F1B schedule: the order in which a stage runs its passes, and the collectives that it expects in each."""

import contextlib
import functools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt._compat import is_inside_an_autograd_function
from fmpt.errors import ModelError
from fmpt.model.blocks import Block, blocks_through
from fmpt.runtime import rng
from fmpt.sharding.collectives import expected
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.sequencer import DONE, Op
from fmpt.sharding.layout.layout import HOST, Layout
from fmpt.step.microbatches import Microbatch
from fmpt.step.passes import Passes, Schedule
from fmpt.transforms.pipeline.p2p import StageBuffers, StageCollectives, votes_after_each_action
from fmpt.transforms.pipeline.relay import Handover, Relay
from fmpt.transforms.pipeline.remote import Missing, require_present
from fmpt.transforms.pipeline.route import BlockCall, Report, Route

_INSTEAD = "which a pipeline cannot follow. Use remat=True, or checkpoint each block alone with use_reentrant=False."


class OneForwardOneBackward(Schedule):
    """Runs this stage's part of each microbatch, and passes activations and gradients to its neighbours."""

    def __init__(self, route: Route) -> None:
        self.route = route

    def collectives(self, passes: Passes, recorded: Sequence[Op] | None) -> StageCollectives:
        """Make the call's collectives, in the recorded order or else in the one that 1F1B leads to."""
        plan = passes.plan
        params = [state.params for state in plan.states]
        layouts = [each.layout for each in params]
        order = recorded or expected_on_this_stage(layouts, plan.most, passes.has_backward)
        if not passes.reduces:
            order = expected.without_reductions(order)
        count = len(plan.microbatches)
        self._stage = StageCollectives(
            params, passes.recipe.pool, plan.dummy_buffer, order, recorded is not None, count
        )
        return self._stage

    def run(self, passes: Passes) -> None:
        """Run this stage's actions in order.

        A pipeline with fewer microbatches than the others skips the first positions, so that all end together.
        """
        plan = passes.plan
        in_flight: deque[tuple[Relay, Tensor | None]] = deque()
        positions = [None] * (plan.most - len(plan.microbatches)) + plan.microbatches
        passes.means.paths = self.route.aux_paths
        with intercepted(passes) as gate:
            for action in one_forward_one_backward(passes.layout.mesh, plan.most):
                microbatch = positions[action.position]
                if microbatch and action.is_forward:
                    in_flight.append(self._forward(passes, gate, microbatch))
                elif microbatch:
                    relay, loss = in_flight.popleft()
                    self._backward(passes, microbatch, relay, loss)
                    del relay, loss  # their activations must not last through the next forward
                self._stage.end_action()

    def buffers(self, passes: Passes) -> StageBuffers:
        """Give the model's buffers, as the stages will share them."""
        return StageBuffers(passes.layout, passes.state.buffers, passes.call.buffers, passes.plan.first)

    def _forward(self, passes: Passes, gate: "_Gate", microbatch: Microbatch) -> tuple[Relay, Tensor | None]:
        before = self._stage.before
        after = self._stage.after
        reports: list[Report] = []
        arrived: dict[str, Tensor] = {}
        if before is not None:
            reports, arrived = before.receive()
        relay = Relay(self.route, passes.layout, gate.weights, reports, arrived)
        result: tuple = ()
        try:
            with gate.open_to(relay.block):
                if after is None:
                    result = passes.forward(microbatch)
                else:
                    self._up_to_the_next_stage(passes, microbatch, relay)
            relay.end()
            require_present(result)
        except Missing as missing:
            missing.microbatch = microbatch.number
            raise
        if after is None:
            loss, aux = result
            passes.count(microbatch, loss, aux)
            return relay, loss
        after.send(relay.reports, relay.to_send)
        return relay, None

    def _up_to_the_next_stage(self, passes: Passes, microbatch: Microbatch, relay: Relay) -> None:
        """Run the loss until it reaches a later stage's block.

        It may also end between blocks, at something that it lacks. If that was too soon, the next stage tells.
        """
        try:
            passes.forward(microbatch)
        except Handover:
            pass
        except Missing:
            if not relay.is_between_blocks:
                raise

    def _backward(self, passes: Passes, microbatch: Microbatch, relay: Relay, loss: Tensor | None) -> None:
        """Where there is no backward, the empty messages still keep a stage from running ahead."""
        before = self._stage.before
        after = self._stage.after
        if after is not None:
            _, grads = after.receive()
            passes.backward(microbatch, {relay.to_send[name]: grad for name, grad in grads.items()})
        elif loss is not None:
            passes.backward_from_loss(microbatch, loss)
        if before is not None:
            before.send(None, relay.gradients())


@contextlib.contextmanager
def intercepted(passes: Passes) -> Iterator["_Gate"]:
    """Send every call of a staged block through a gate."""
    gate = _Gate(passes)
    runnable = passes.call.bound[0].runnable
    with blocks_through({name: runnable.module(name) for name in passes.layout.policy.staged}, gate):
        yield gate


class _Gate:
    """Every call of a staged block comes through here, a recomputation in backward too."""

    def __init__(self, passes: Passes) -> None:
        self._layout = passes.layout
        self.weights = dict(zip(passes.state.params, passes.call.bound[0].binding.weights, strict=True))
        self._visit: Callable[[BlockCall], Any] = self._recompute
        self._counts: Counter[str] = Counter()
        self._is_inside = False

    @contextlib.contextmanager
    def open_to(self, visit: Callable[[BlockCall], Any]) -> Iterator[None]:
        """Give the calls of one forward pass to `visit`."""
        self._visit = visit
        self._counts = Counter()
        try:
            yield
        finally:
            self._visit = self._recompute

    def __call__(self, block: Block, args: tuple, kwargs: dict) -> Any:
        """The random streams go on alike after a block, whether this stage has run it or not."""
        if self._is_inside:
            return block.forward(*args, **kwargs)
        if is_inside_an_autograd_function():
            raise ModelError(f"{block.name} is called inside a reentrant checkpoint, {_INSTEAD}")
        self._counts[block.name] += 1
        name = block.name
        if self._counts[block.name] > 1:
            name = f"{block.name} (call {self._counts[block.name]})"
        key = int(torch.randint(1 << 62, (), device=HOST))
        block = block._replace(forward=functools.partial(rng.with_own_twisters, key, block.forward))
        self._is_inside = True
        try:
            output = self._visit(BlockCall(name, block, args, kwargs))
        finally:
            self._is_inside = False
        rng.seed_torch(self._layout.device, key)
        return output

    def _recompute(self, call: BlockCall) -> Any:
        if self._layout.policy.staged[call.block.name] != self._layout.mesh.stage:
            raise ModelError(f"The model recomputes {call.block.name} together with another stage's work, {_INSTEAD}")
        return call.block.forward(*call.args, **call.kwargs)


class ScheduleAction(NamedTuple):
    """The forward or the backward pass of one microbatch."""

    is_forward: bool
    position: int  # the place of its microbatch


def one_forward_one_backward(mesh: Mesh, positions: int) -> Iterator[ScheduleAction]:
    """Give this stage's actions in order.

    A stage is never more microbatches ahead of its backward than there are stages after it.
    """
    lead = mesh.stages - 1 - mesh.stage
    for position in range(positions + lead):
        if position < positions:
            yield ScheduleAction(True, position)
        if position >= lead:
            yield ScheduleAction(False, position - lead)


def expected_on_this_stage(layouts: Sequence[Layout], positions: int, has_backward: bool) -> list[Op]:
    """List the collectives that this stage's ranks expect in one call, in order."""
    layout = layouts[0]
    mesh = layout.mesh
    visits = []
    for visit in layout.visits:
        if visit.stage <= mesh.stage and any(map(layout.on_this_stage, layout.units[visit.unit])):
            visits.append(visit)
    ops: list[Op] = []
    in_forward = expected.forward(layouts, visits, "params" in layout.sharded)
    in_backward: list[Op] = []
    if "params" in layout.sharded:
        ops += expected.vectors(layouts)
    if has_backward:
        in_backward = expected.backward(layout, visits, kept=0)
    for action in one_forward_one_backward(mesh, positions):
        if action.is_forward:
            ops += in_forward
        elif action.position == positions - 1 or expected.reduces_each_microbatch(layout, positions):
            ops += in_backward
        else:
            ops += expected.without_reductions(in_backward)
        if votes_after_each_action(layout):
            ops.append(DONE)
    return ops

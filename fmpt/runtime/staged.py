"""The two schedules of a pipeline: the one in which each stage runs its own blocks, and the rehearsal for that."""

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import is_inside_an_autograd_function
from fmpt.errors import ModelError
from fmpt.model.blocks import Block, blocks_through
from fmpt.runtime.passes import Passes, Schedule
from fmpt.runtime.workload import Microbatch
from fmpt.sharding.comm.sequencer import Op
from fmpt.sharding.layout import HOST
from fmpt.sharding.pipeline import turns
from fmpt.sharding.pipeline.absent import Missing, require_present
from fmpt.sharding.pipeline.buffers import StageBuffers
from fmpt.sharding.pipeline.collectives import StageCollectives
from fmpt.sharding.pipeline.relay import Handover, Relay
from fmpt.sharding.pipeline.route import BlockCall, Route
from fmpt.sharding.pipeline.trace import Trace

_INSTEAD = "which a pipeline cannot follow. Use remat=True, or checkpoint each block alone with use_reentrant=False."


class Staged(Schedule):
    def __init__(self, route: Route) -> None:
        self.route = route

    def collectives(self, passes: Passes, learnt: Sequence[Op] | None) -> StageCollectives:
        workload, params = passes.workload, [state.params for state in passes.workload.states]
        needs = learnt or turns.needs([each.layout for each in params], workload.most, passes.has_backward)
        count = len(workload.microbatches)
        self._stage = StageCollectives(params, passes.recipe.pool, workload.spare, needs, learnt is not None, count)
        return self._stage

    def run(self, passes: Passes) -> None:
        """A pipeline with fewer microbatches than the others sits out the first turns, so that all end together."""
        workload, in_flight = passes.workload, deque[tuple[Relay, Tensor | None]]()
        slots = [None] * (workload.most - len(workload.microbatches)) + workload.microbatches
        passes.means.paths = self.route.aux_paths
        with _intercepted(passes) as gate:
            for is_forward, slot in turns.one_forward_one_backward(passes.layout.mesh, workload.most):
                if (microbatch := slots[slot]) and is_forward:
                    in_flight.append(self._forward(passes, gate, microbatch))
                elif microbatch:
                    self._backward(passes, microbatch, *in_flight.popleft())
                self._stage.end_turn()

    def buffers(self, passes: Passes) -> StageBuffers:
        return StageBuffers(passes.layout, passes.state.buffers, passes.call.buffers)

    def _forward(self, passes: Passes, gate: "_Gate", microbatch: Microbatch) -> tuple[Relay, Tensor | None]:
        before, after = self._stage.before, self._stage.after
        relay = Relay(self.route, passes.layout, gate.weights, *(before.receive() if before else ([], {})))
        try:
            with gate.open_to(relay.block):
                result = self._up_to_the_next_stage(passes, microbatch, relay) if after else passes.forward(microbatch)
            relay.end()
            require_present(result)
        except Missing as missing:
            missing.microbatch = microbatch.number
            raise
        if after is None:
            return relay, passes.loss(microbatch, *result)
        after.send(relay.reports, relay.cargo)
        return relay, None

    def _up_to_the_next_stage(self, passes: Passes, microbatch: Microbatch, relay: Relay) -> tuple:
        """It may also end between blocks, at something that it lacks. If that was too soon, the next stage tells."""
        try:
            passes.forward(microbatch)
        except Handover:
            pass
        except Missing:
            if not relay.is_between_blocks:
                raise
        return ()

    def _backward(self, passes: Passes, microbatch: Microbatch, relay: Relay, loss: Tensor | None) -> None:
        """Where there is no backward, the empty messages still keep a stage from running ahead."""
        before, after = self._stage.before, self._stage.after
        if after is not None:
            _, grads = after.receive()
            passes.backward(microbatch, {relay.cargo[name]: grad for name, grad in grads.items()})
        elif loss is not None:
            passes.backward_from_loss(microbatch, loss)
        if before is not None:
            before.send(None, relay.gradients())


class Rehearsal(Schedule):
    """Every rank runs all blocks, on borrowed weights."""

    def __init__(self, route: Route) -> None:
        self.route = route

    def run(self, passes: Passes) -> None:
        with _intercepted(passes) as gate:
            for microbatch in passes.workload.microbatches:
                trace = Trace(self.route, passes.layout, gate.weights)
                with trace, gate.open_to(trace.block):
                    result = passes.forward(microbatch)
                trace.end(result)
                passes.loss(microbatch, *result)


@contextlib.contextmanager
def _intercepted(passes: Passes) -> Iterator["_Gate"]:
    gate, copy = _Gate(passes), passes.call.bound[0].copy
    with blocks_through({name: copy.module(name) for name in passes.layout.policy.staged}, gate):
        yield gate


class _Gate:
    """Every call of a staged block comes through here, a recomputation in backward too."""

    def __init__(self, passes: Passes) -> None:
        self._layout, self._seed = passes.layout, passes.seed_generators
        self.weights = dict(zip(passes.state.params, passes.call.bound[0].binding.weights, strict=True))
        self._visit: Callable[[BlockCall], Any] = self._recompute
        self._counts: Counter[str] = Counter()
        self._is_inside = False

    @contextlib.contextmanager
    def open_to(self, visit: Callable[[BlockCall], Any]) -> Iterator[None]:
        """For one forward pass."""
        self._visit, self._counts = visit, Counter()
        try:
            yield
        finally:
            self._visit = self._recompute

    def __call__(self, block: Block, args: tuple, kwargs: dict) -> Any:
        """The random stream goes on alike after a block, whether this stage has run it or not."""
        if self._is_inside:
            return block.forward(*args, **kwargs)
        if is_inside_an_autograd_function():
            raise ModelError(f"{block.name} is called inside a reentrant checkpoint, {_INSTEAD}")
        self._counts[block.name] += 1
        name = block.name if self._counts[block.name] == 1 else f"{block.name} (call {self._counts[block.name]})"
        key, self._is_inside = int(torch.randint(1 << 62, (), device=HOST)), True
        try:
            output = self._visit(BlockCall(name, block, args, kwargs))
        finally:
            self._is_inside = False
        self._seed(key)
        return output

    def _recompute(self, call: BlockCall) -> Any:
        if self._layout.policy.staged[call.block.name] != self._layout.mesh.stage:
            raise ModelError(f"The model recomputes {call.block.name} together with another stage's work, {_INSTEAD}")
        return call.block.forward(*call.args, **call.kwargs)

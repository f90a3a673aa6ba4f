"""Forward and backward over a batch's microbatches, and the sums over ranks that follow."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.profiler import record_function

from fmpt import batch as batches
from fmpt.call import Call
from fmpt.errors import LossError, ModelError
from fmpt.metrics import Means, Path, means
from fmpt.model.shell import blocks_through, check_source
from fmpt.ops import kernels, rng
from fmpt.ops.pool import Pool
from fmpt.ops.precision import NOTHING, Scope, autocast, gradients
from fmpt.placement import criteria_on
from fmpt.sharding.comm.agree import StandIn, digest
from fmpt.sharding.comm.orders import LearntOrders, path_digest
from fmpt.sharding.comm.sequencer import Kind, Op
from fmpt.sharding.comm.spare import Spare
from fmpt.sharding.flat import Flat
from fmpt.sharding.layout import Layout
from fmpt.sharding.zero import predict
from fmpt.sharding.zero.reduce import Reducer
from fmpt.stages import Stage
from fmpt.state import State


def profiled(stage: str) -> Scope:
    """A named range in a `torch.profiler` trace, which costs nothing when no profiler runs."""
    return record_function(f"fmpt.{stage}") if torch.autograd._profiler_enabled() else NOTHING


class Work(NamedTuple):
    """What the ranks have agreed to run."""

    name: str
    states: list[State]  # the call's own, then those among `args`
    args: tuple
    pieces: list[tuple[int, Any, float]]  # this rank's microbatches that weigh something: number, batch, weight
    weight: float  # of the whole batch
    counts: tuple[int, int]  # the fewest and the most microbatches that any rank has
    key: Hashable  # equal for calls that should make the same collectives
    loss_fn: Callable[..., Any]
    forward: Stage
    block: Stage
    blocks: tuple[str, ...]
    pool: Pool
    spare: Spare
    orders: LearntOrders


class Outcome(NamedTuple):
    loss: Tensor
    aux: Any
    sums: Flat  # fp32, or in the compute dtype where there was nothing to add
    squares: Tensor  # of all ranks' sums
    used: Tensor
    buffers: dict[str, Tensor]


def evaluate(work: Work, debts: deque[StandIn]) -> tuple[Tensor, Any]:
    """The whole batch's loss and aux, in eval mode."""
    layouts = [state._layout for state in work.states]
    call = _call(work, predict.forward(layouts) * work.counts[1])
    with gradients(False):
        found, paths, _ = _run(work, call, False, lambda loss, at, share: None, lambda: True)
    debts.appendleft(_totals_stand_in(call.layout, paths, 0))
    return means(_sum_over_ranks(call.layout, found.values(paths), [], debts)[0], paths)


def differentiate(work: Work, debts: deque[StandIn]) -> Outcome:
    """The whole batch's gradient, times the loss scale and the number of data ranks."""
    state, rounds = work.states[0], work.counts[1]
    layouts = [state._layout for state in work.states]
    layout, ranks = layouts[0], layouts[0].place.data_ranks
    gathers = any("params" in each.sharded for each in layouts)
    eager = rounds == 1 or (ranks > 1 and ("grads" in layout.sharded or gathers))
    call = _call(work, (predict.forward(layouts) + predict.backward(layout)) * (rounds if eager else 1))
    reducer = call.sequencer.players[Kind.REDUCE] = Reducer(layout, call.sequencer, work.pool, work.spare, eager)
    sums: list[Tensor] = []
    buffers = _Buffers()

    def backward(loss: Tensor, at: int, share: float) -> None:
        shell, last = call.shells[0], at == len(work.pieces) - 1
        if work.forward not in shell.checked:
            check_source(loss, state._template)
            shell.checked.add(work.forward)
        shell.check()
        reducer.begin(last)
        if loss.requires_grad:
            shell.link.take = reducer.take
            with profiled("backward"):
                _backward(loss, state.scaler.scale if share * ranks == 1 else state.scaler.scale * (share * ranks))
            shell.link.take = None
            shell.hand_over(reducer.bins.add_together)
        reducer.flush()
        if last:
            _check_buffers(state, shell.buffers())

    def finish() -> bool:
        """Allocates all that the collectives after the vote need."""
        sums.extend(reducer.sums())
        buffers.pack(layout, call.buffers)
        return any(reducer.bins.used)

    with gradients(True):
        found, paths, reached = _run(work, call, True, backward, finish)
    with profiled("reduce"):
        reducer.complete()
        _make_replicas_alike(layout, sums)
        buffers.broadcast(layout)
    debts.appendleft(_totals_stand_in(layout, paths, 1 + len(layout.trained)))
    if work.weight and not reached:
        raise LossError(
            "The loss depends on no trainable weight. Compute it from the model that loss_fn receives, and do not "
            "detach it, rebuild it with torch.tensor, or run under torch.no_grad."
        )
    with profiled("norm"):
        squares = _squares(layout, sums)
        used = torch.frombuffer(reducer.bins.used, dtype=torch.bool).to(layout.device, non_blocking=True)
        values, (squares, used) = _sum_over_ranks(layout, found.values(paths), [squares, used], debts)
    return Outcome(*means(values, paths), Flat(layout, "master", sums), squares, used, buffers.by_name)


def _backward(loss: Tensor, seed: Tensor) -> None:
    """`loss.backward(seed)` without its checks of shapes, which import sympy and cost as much as a small layer."""
    if type(loss) is not Tensor:
        return loss.backward(seed)
    _engine_run_backward((loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def _call(work: Work, predicted: Sequence[Op]) -> Call:
    learnt = work.orders.get(work.key)
    needs = [*predict.vectors([state._layout for state in work.states]), *predicted] if learnt is None else learnt
    world = work.states[0]._layout.groups.world
    return Call(work.name, work.states, world, work.pool, work.spare, needs, learnt is not None)


def _run(
    work: Work, call: Call, training: bool, after: Callable[[Tensor, int, float], None], finish: Callable[[], bool]
) -> tuple[Means, list[Path], bool]:
    layout, key, weight = call.layout, work.states[0].rng.item(), work.weight
    found = Means(layout.device)
    call.microbatch_counts = work.counts

    def body() -> None:
        shell, args = call.shells[0], call.models(work.args)
        with (
            rng.borrowed(layout.device) as seed,
            blocks_through(shell.parts, work.blocks, work.block),
            criteria_on(layout.device, [work.loss_fn, *work.args]),
        ):
            for at, (number, microbatch, piece) in enumerate(work.pieces):
                call.microbatch = number
                seed(rng.derive(key, layout.place.data_rank, number))
                with profiled("forward"), autocast(layout.device, layout.policy.dtype):
                    try:
                        loss, aux = work.forward(shell.parts.model, batches.for_loss(microbatch, layout.device), *args)
                    except LossError:
                        shell.check()  # a loss_fn that returns nothing has often called backward itself
                        raise
                found.add(loss, aux, piece / weight)
                after(loss if loss.dtype == torch.float32 else loss.float(), at, piece / weight)
                del loss, aux
                call.gatherer.end_microbatch()

    used = call.sequencer.used
    tally = call.run(body, training, lambda: [finish(), digest(repr(list(found.aux))), path_digest(used)])
    if call.sequencer.mispredicted and work.orders.get(work.key) is not None:
        work.orders.distrust(work.key)
    elif tally.agreed(2) and (call.sequencer.mispredicted or layout.place.tp > 1):
        work.orders.learn(work.key, used)
    paths = list(found.aux)
    if not tally.agreed(1):
        paths = list(dict.fromkeys(map(tuple, itertools.chain(*call.world.share(paths)))))
    return found, paths, bool(tally.most[0])


def _totals_stand_in(layout: Layout, paths: list[Path], others: int) -> StandIn:
    zeros = functools.partial(torch.zeros, 1 + 2 * len(paths) + others, dtype=torch.float64, device=layout.device)
    return lambda: layout.groups.world.sum(zeros())


def _sum_over_ranks(
    layout: Layout, values: list[Tensor], others: list[Tensor], debts: deque[StandIn]
) -> tuple[list[Tensor], list[Tensor]]:
    """In one message: `values`, which a grid holds alike and so count once, and `others`, which count everywhere."""
    if layout.place.ranks == 1:
        debts.popleft()
        return values, others
    own = torch.stack(values).double()
    parts = [own if layout.place.cell == (0, 0) else torch.zeros_like(own), *(other.reshape(-1) for other in others)]
    totals = layout.groups.world.sum(torch.cat(parts))
    debts.popleft()
    total, *rest = totals.split([len(part) for part in parts])
    return list(total.float()), [new.view_as(old).to(old.dtype) for new, old in zip(rest, others, strict=True)]


def _make_replicas_alike(layout: Layout, sums: list[Tensor]) -> None:
    """Give a grid's copies of a weight one gradient, so that kernels which are not deterministic cannot part them."""
    if layout.place.tp == 1:
        return
    for bucket, total in zip(layout.trainable, sums, strict=True):
        for axis in {0, 1} - bucket.axes:
            layout.groups.axes[axis].broadcast(total)


def _squares(layout: Layout, sums: list[Tensor]) -> Tensor:
    """This rank's part of the sum of squares. Over all ranks, each value counts once."""
    own = (lambda total: total) if "master" in layout.sharded else layout.groups.data.piece
    parts = [own(total) for bucket, total in zip(layout.trainable, sums, strict=True) if layout.owns(bucket)]
    return (
        kernels(layout.device).squares(parts) if parts else torch.zeros((), dtype=torch.float64, device=layout.device)
    )


def _check_buffers(state: State, buffers: dict[str, Tensor]) -> None:
    for name, old in state.buffers.items():
        if getattr(buffers[name], "shape", None) != old.shape:
            raise ModelError(
                f"The buffer {name} changed its shape from {list(old.shape)} in forward, and a state's shapes are "
                "fixed. Run the model once on the longest input before step.init, or keep it in a plain attribute."
            )


class _Buffers:
    """Gives every rank the buffers of rank 0, in one message for each dtype."""

    def pack(self, layout: Layout, buffers: dict[str, Tensor]) -> None:
        self.by_name = {name: buffer.detach() for name, buffer in buffers.items()}
        self._messages: list[Tensor] = []
        if layout.place.ranks == 1:
            return
        for dtype in dict.fromkeys(buffer.dtype for buffer in buffers.values()):
            alike = {name: buffer for name, buffer in self.by_name.items() if buffer.dtype == dtype}
            self._messages.append(torch.cat([buffer.reshape(-1) for buffer in alike.values()]))
            parts = self._messages[-1].split([buffer.numel() for buffer in alike.values()])
            for (name, buffer), part in zip(alike.items(), parts, strict=True):
                self.by_name[name] = part.view(buffer.shape)

    def broadcast(self, layout: Layout) -> None:
        for message in self._messages:
            layout.groups.world.broadcast(message)

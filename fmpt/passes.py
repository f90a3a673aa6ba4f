"""Forward and backward over a batch's microbatches, and the sums over ranks that follow."""

import itertools
from collections.abc import Callable, Sequence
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
from fmpt.sharding.agree import digest
from fmpt.sharding.flat import Flat
from fmpt.sharding.gather import backward_tape, forward_tape
from fmpt.sharding.layout import Layout
from fmpt.sharding.reduce import Reducer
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
    shares: Sequence[Sequence[float]]  # by rank: its weight and its count of such microbatches
    weight: float  # of the whole batch
    rounds: int  # the most microbatches that any rank has
    forward: Stage
    block: Stage
    blocks: tuple[str, ...]
    pool: Pool


class Outcome(NamedTuple):
    loss: Tensor
    aux: Any
    sums: Flat  # fp32, or in the compute dtype where there was nothing to add
    squares: Tensor  # of all ranks' sums
    used: Tensor
    buffers: dict[str, Tensor]


def evaluate(work: Work) -> tuple[Tensor, Any]:
    """The whole batch's loss and aux, in eval mode."""
    tape = _forward_tape(work)
    call = Call(work.name, work.states, work.pool, [] if tape is None else [tape] * work.rounds)
    with gradients(False):
        found, paths = _run(work, call, False, lambda loss, at, share: call.tape.end_phase(), lambda: True)
    return means(_sum_over_ranks(call.layout, found.values(paths), [])[0], paths)


def differentiate(work: Work) -> Outcome:
    """The whole batch's gradient, times the loss scale and the number of data ranks."""
    state = work.states[0]
    layout, ranks = state._layout, state._layout.place.data_ranks
    gathers = _forward_tape(work)
    eager = work.rounds == 1 or (ranks > 1 and ("grads" in layout.sharded or gathers is not None))
    one_round = [] if ranks == 1 else [*([] if gathers is None else [gathers]), backward_tape(layout)]
    call = Call(work.name, work.states, work.pool, one_round * (max(work.rounds, 1) if eager else 1))
    reducer = Reducer(layout, work.pool, call.tape, eager)
    call.settles.append(reducer.settle)

    def backward(loss: Tensor, at: int, share: float) -> None:
        shell, last = call.shells[0], at == len(work.pieces) - 1
        if work.forward not in shell.checked:
            check_source(loss, state._template)
            shell.checked.add(work.forward)
        shell.check()
        if gathers is not None:
            call.tape.end_phase()
        reducer.begin(last)
        if loss.requires_grad:
            shell.link.take = reducer.take
            with profiled("backward"):
                _backward(loss, state.scaler.scale if share * ranks == 1 else state.scaler.scale * (share * ranks))
            shell.link.take = None
            shell.hand_over(reducer.take_together)
        reducer.flush()
        if last:
            _check_buffers(state, shell.buffers())
        elif eager:
            call.tape.end_phase()

    with gradients(True):
        found, paths = _run(work, call, True, backward, lambda: any(reducer.used))
    with profiled("reduce"):
        sums = _replicated_alike(layout, reducer.sums())
    with profiled("norm"):
        squares = _squares(layout, sums)
        used = torch.frombuffer(reducer.used, dtype=torch.bool).to(layout.device, non_blocking=True)
        values, (squares, used) = _sum_over_ranks(layout, found.values(paths), [squares, used])
    return Outcome(
        *means(values, paths), Flat(layout, "master", sums), squares, used, _rank_zeros(layout, call.buffers)
    )


def _backward(loss: Tensor, seed: Tensor) -> None:
    """`loss.backward(seed)` without its checks of shapes, which import sympy and cost as much as a small layer."""
    if type(loss) is not Tensor:
        return loss.backward(seed)
    _engine_run_backward((loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def _forward_tape(work: Work) -> list | None:
    """None if no model gathers. Nothing is predicted when several do, since they may be called in any order."""
    sharded = ["params" in state._layout.sharded for state in work.states]
    return [] if any(sharded[1:]) else forward_tape(work.states[0]._layout) if sharded[0] else None


def _run(
    work: Work, call: Call, training: bool, after: Callable[[Tensor, int, float], None], reached: Callable[[], bool]
) -> tuple[Means, list[Path]]:
    layout, key, weight = call.layout, work.states[0].rng.item(), work.weight
    found = Means(layout.device)
    call.shares = work.shares

    def body() -> None:
        shell, args = call.shells[0], call.models(work.args)
        with rng.borrowed(layout.device) as seed, blocks_through(shell.parts, work.blocks, work.block):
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

    call.run(body, training, lambda: [digest(repr(list(found.aux))), reached()])
    digests, trained, *_ = zip(*call.notes, strict=True)
    if weight and not any(trained):
        raise LossError(
            "The loss depends on no trainable weight. Compute it from the model that loss_fn receives, and do not "
            "detach it, rebuild it with torch.tensor, or run under torch.no_grad."
        )
    paths = list(found.aux)
    if len(set(digests)) > 1:
        paths = list(dict.fromkeys(map(tuple, itertools.chain(*call.world.share(paths)))))
    return found, paths


def _sum_over_ranks(layout: Layout, values: list[Tensor], others: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """In one message: `values`, which a grid holds alike and so count once, and `others`, which count everywhere."""
    if layout.place.ranks == 1:
        return values, others
    own = torch.stack(values).double()
    parts = [own if layout.place.cell == (0, 0) else torch.zeros_like(own), *(other.reshape(-1) for other in others)]
    total, *rest = layout.groups.world.sum(torch.cat(parts)).split([len(part) for part in parts])
    return list(total.float()), [new.view_as(old).to(old.dtype) for new, old in zip(rest, others, strict=True)]


def _replicated_alike(layout: Layout, sums: list[Tensor]) -> list[Tensor]:
    """Give a grid's copies of a weight one gradient, so that kernels which are not deterministic cannot part them."""
    for bucket, total in zip(layout.trainable, sums, strict=True) if layout.place.tp > 1 else ():
        for axis in {0, 1} - bucket.axes:
            layout.groups.axes[axis].broadcast(total)
    return sums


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


def _rank_zeros(layout: Layout, buffers: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rank 0's buffers, in one message for each dtype."""
    buffers = {name: buffer.detach() for name, buffer in buffers.items()}
    for dtype in dict.fromkeys(buffer.dtype for buffer in buffers.values()) if layout.place.ranks > 1 else ():
        alike = {name: buffer for name, buffer in buffers.items() if buffer.dtype == dtype}
        values = torch.cat([buffer.reshape(-1) for buffer in alike.values()])
        layout.groups.world.broadcast(values)
        for (name, buffer), part in zip(alike.items(), values.split([b.numel() for b in alike.values()]), strict=True):
            buffers[name] = part.view(buffer.shape)
    return buffers

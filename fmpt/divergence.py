"""Notices a run that only skips, from counters that reach the host one call late so that no step waits for itself."""

from typing import NamedTuple

import torch
from torch import Tensor

from fmpt.errors import DivergedError, listing
from fmpt.ops.scalars import HostCopy, held, negated, read
from fmpt.sharding.comm.agree import Together
from fmpt.stages import Grads
from fmpt.state import State

PATIENCE = 20


class Counters(NamedTuple):
    step: int
    stuck: int


def count_stuck(state: State, grads: Grads) -> State:
    """The plain `finish` stage. A batch that weighs nothing neither ends nor lengthens a run of skips."""
    before = read(state.scaler.stuck)
    stuck = before * read(grads.skipped) + negated(read(grads.finite))
    if type(stuck) is int and stuck == before:
        return state
    return state._with(scaler=state.scaler._replace(stuck=held(stuck, torch.int64, state._layout.device)))


def send_counters(state: State) -> None:
    """Start to copy a new state's counters to the host."""
    if state.step.is_cuda:
        state._notes["counters"] = HostCopy([state.step, state.scaler.stuck])


def counters(state: State) -> Counters:
    """The state's counters. This waits for the step that made the state, but for nothing queued since."""
    if state.step.is_cpu:
        return Counters(int(state.step.item()), int(state.scaler.stuck.item()))
    if "counters" not in state._notes:
        send_counters(state)
    return Counters(*map(int, state._notes["counters"].numbers()))


def check(state: State, grads: Grads, loss: Tensor) -> None:
    """Raise if `state` is stuck. Once that has been said, the same state may go on with a batch that is finite."""
    stuck = counters(state).stuck
    if stuck < PATIENCE or (state._notes.get("told") and grads.finite):
        return
    state._notes["told"] = True
    with Together(state._layout.groups.world, "step"):
        own = [name for name, part in grads._sums.items() if not part.isfinite().all()]
    found = state._layout.groups.world.share(own)
    names = list(dict.fromkeys(name for names in found for name in names))
    if not loss.isfinite():
        where = f"On this batch the loss itself is {float(loss)}, so the data or the forward pass is at fault."
    elif names:
        where = f"On this batch the loss is finite, but the gradients of {listing(names, 4)} are not."
    else:
        where = "This batch is finite, so earlier data was at fault."
    raise DivergedError(
        f"The last {stuck} steps were skipped for non-finite gradients, and no lower loss scale can help. {where} "
        "fmpt.diagnose(step, state, batch) names the first place where a value stops being finite. The state is "
        "unharmed: save it, or call the step again with a sound batch."
    )

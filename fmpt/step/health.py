"""Notices a run that does not learn: one that only skips, or has weights that get no gradient.

The counters reach the host one call late, so that no step waits for its own results.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fmpt.errors import DivergedError, StateError, listing
from fmpt.runtime.scalars import HostCopy, as_number_on_cpu, as_tensor, negated
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of, notes_of, template_of, with_fields
from fmpt.step.grads import Grads, raw_sums

PATIENCE = 20  # skips in a row, after which a step raises
UNUSED_PATIENCE = 2  # updates. After these, a step looks once.


class Counters(NamedTuple):
    """What the host needs to know of a state."""

    step: int
    calls: int
    stuck: int
    lr_factor: float
    may_have_unused: bool  # false spares a look at each weight's count, for which a GPU would be waited for


def check(state: State, grads: Grads) -> None:
    """Before an update: raise if `state` only skips, and warn once of weights that have had no gradient."""
    known = counters(state)
    if not 0 <= known.lr_factor < math.inf:
        raise StateError(f"state.lr_factor is {known.lr_factor}. Use a finite number of at least 0.")
    if known.stuck >= PATIENCE:
        _raise_diverged(state, grads, known.stuck)
    is_attached = template_of(state).live is not None  # a script's own optimizers know which weights are frozen
    if known.step == UNUSED_PATIENCE and known.may_have_unused and not is_attached:
        warn(state)


def count_stuck(state: State, grads: Grads) -> State:
    """Count the skips in a row. This is the plain function inside the `finish` hooks.

    A batch that weighs nothing neither ends nor lengthens a run of skips.
    """
    before = as_number_on_cpu(state.scaler.stuck)
    stuck = before * as_number_on_cpu(grads.skipped) + negated(as_number_on_cpu(grads.finite))
    if type(stuck) is int and stuck == before:
        return state
    scaler = state.scaler._replace(stuck=as_tensor(stuck, torch.int64, layout_of(state).device))
    return with_fields(state, scaler=scaler)


def send_counters(state: State) -> None:
    """Start to copy a new state's counters to the host."""
    if state.step.is_cuda:
        unused = state.opt_state["count"].min() == 0
        notes_of(state)["counters"] = HostCopy([state.step, state.calls, state.scaler.stuck, state.lr_factor, unused])


def counters(state: State) -> Counters:
    """Read the state's counters. This waits for the step that made the state, but for nothing queued since."""
    if state.step.is_cpu:
        return Counters(int(state.step), int(state.calls), int(state.scaler.stuck), state.lr_factor.item(), True)
    if "counters" not in notes_of(state):
        send_counters(state)
    step, calls, stuck, lr_factor, unused = notes_of(state)["counters"].numbers()
    return Counters(int(step), int(calls), int(stuck), lr_factor, bool(unused))


def _raise_diverged(state: State, grads: Grads, stuck: int) -> None:
    """Once that has been said, the same state may go on with a batch that is finite."""
    if notes_of(state).get("told") and grads.finite:
        return
    notes_of(state)["told"] = True
    with Vote(layout_of(state).mesh.world, "step"):
        own = [name for name, part in raw_sums(grads).items() if not part.isfinite().all()]
    names = layout_of(state).mesh.world.union(own)
    if not grads.loss.isfinite():
        where = f"On this batch the loss itself is {float(grads.loss)}, so the data or the forward pass is at fault."
    elif names:
        where = f"On this batch the loss is finite, but the gradients of {listing(names, 4)} are not."
    else:
        where = "This batch is finite, so earlier data was at fault."
    raise DivergedError(
        f"The last {stuck} steps were skipped for non-finite gradients, and no lower loss scale can help. {where} "
        "fmpt.diagnose(step, state, batch) names the first place where a value stops being finite. The state is "
        "unharmed: save it, or call the step again with a sound batch."
    )


def warn(state: State) -> None:
    """Warn of trainable weights that no update has reached. Plain PyTorch leaves them as they are without a word."""
    counts = state.opt_state["count"].tolist()
    names = [name for name, count in zip(state.master, counts, strict=True) if not count]
    if names and any(counts):
        warn_of(names, max(counts))


def warn_of(names: Sequence[str], updates: int) -> None:
    """Warn that the weights `names` have had no gradient in so many updates."""
    warnings.warn(
        f"No gradient has reached {listing(names)} in {updates} update(s). If they should learn, look for a "
        "detach, a no_grad, or a reentrant checkpoint whose inputs need no gradient. If the loss does not use "
        "them, freeze them, which also saves their memory.",
        stacklevel=7,
    )

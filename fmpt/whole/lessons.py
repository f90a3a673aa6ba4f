"""What a trial run with known roles tells of the passes that a step will need."""

import math

import torch
from torch import Tensor

from fmpt.model.blocks import OUTSIDE
from fmpt.reductions import comparison
from fmpt.reductions.terms import How, Part
from fmpt.reductions.trace import FUNCTION, Trace
from fmpt.runtime.batch import Extent
from fmpt.whole.observed import Observed
from fmpt.whole.trials import Trial


def lesson_of(trial: Trial, size: Extent, weight: float, row_buffers: frozenset[str]) -> Observed:
    """Sum up a trial on a batch of this `size`, which `weight=` has counted so."""
    trace = trial.trace
    yardsticks = {}
    for part in trace.ledger.parts.values():
        if part.how == How.SUM and math.prod(getattr(part.value, "shape", ())) == 1:
            yardsticks[part.key,] = _yardstick(part, size)
    return Observed(
        yardsticks=yardsticks,
        moving_buffers=frozenset(trial.buffers) - row_buffers,
        needs_totals=trial.needs_totals,
        overrules_weight=set(trial.counts) != {weight},
        needs_the_model=_needs_the_model(trial),
        of_the_batch=frozenset(trace.of_the_batch),
        stand_ins={(name,): form for name, form in trace.stand_ins.items()},
        has_functions=trace.has_gradient_hooks or any(event.name == FUNCTION for event in trace.events),
        draws=trial.has_drawn or trace.has_dropout,
        sets_attributes=trial.has_set_attributes,
    )


def differing_buffers(trials: list[Trial]) -> frozenset[str]:
    """Name the buffers that depend on the rows, though all runs had the same totals."""
    found = set()
    for trial in trials:
        for name, buffer in trial.buffers.items():
            if not all(name in other.buffers and _are_close(buffer, other.buffers[name]) for other in trials):
                found.add(name)
    return frozenset(found)


def _needs_the_model(trial: Trial) -> bool:
    """Tell whether a run without the model's arithmetic could find other totals. Its random numbers would differ."""
    trace = trial.trace
    return trial.has_drawn or trace.roles.gathers or not trial.needed <= trace.of_the_batch or _is_steered(trace)


def _is_steered(trace: Trace) -> bool:
    """Tell whether the weights choose rows or a path outside the blocks, so that even a count may depend on them."""
    matters = comparison.behind(trace, ["loss", "buffer"])
    for event in trace.events:
        if event.block == OUTSIDE and event.of_weights and not event.is_float:
            is_logged = event.value is not None and event.name != "__bool__"  # or else it is a count, and is followed
            if event.site.number in matters or not (event.shapes or is_logged):
                return True
    return False


def _are_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.double(), second.double(), rtol=1e-4, equal_nan=True)


def _yardstick(part: Part, size: Extent) -> tuple[int, float]:
    """Say how a count's most follows from the size of a batch, in a way that other rows would give too."""
    most = max(part.size, size.rows)
    value = 0.0 if part.learns else abs(float(part.value))
    if most < value < math.inf:
        most = max(value, size.values)
    member = min((0, 1), key=lambda at: abs(math.log2(most / max(size[at], 1))))
    return member, 2.0 ** round(math.log2(most / max(size[member], 1)))

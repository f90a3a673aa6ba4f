"""Notices a run that skips too many steps to learn, though never enough in a row for the step itself to raise.

It reads the rows of the history, which reach the host one call late, so no step waits for it.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fmpt.loop.history import Row
from fmpt.state import State, layout_of
from fmpt.step.step import Step, recipe_of

_WINDOW = 100  # calls, of which half may not be skipped
_FEW = 3  # skips that may be most of a short run by chance
_MANY = 20  # skips that may not be even half of a run


class _Tally(NamedTuple):
    calls: int  # whose batches weigh something
    overflows: int
    curable: int  # the overflows that a lower loss scale may have prevented
    has_no_update: bool
    message: str


class Skips:
    """Watches the skipped steps of one start of a run."""

    def __init__(self, step: Any, args: tuple) -> None:
        self._step = step
        self._args = args
        self._recent: collections.deque[Row] = collections.deque(maxlen=_WINDOW)
        self._overflows = 0  # among those
        self._unreported: list[Any] = []  # the last call's batch, until its row has come
        self._skipped: list[Any] = []  # the last batch whose loss was finite, and whose gradient was not

    def add(self, batch: Any, row_before: Row | None) -> None:
        """Take a call's batch, and the row of the call before."""
        if self._unreported and row_before is not None and row_before["weight"]:
            if len(self._recent) == _WINDOW:
                self._overflows -= _overflowed(self._recent[0])
            self._recent.append(row_before)
            self._overflows += _overflowed(row_before)
            if _overflowed(row_before) and math.isfinite(row_before["loss"]):
                self._skipped = self._unreported
        self._unreported = [batch]

    def of_recent_calls(self, state: State) -> str | None:
        """Say why the run does not learn, if the last calls show that. Collective."""
        if len(self._recent) < _WINDOW or 2 * self._overflows < _WINDOW:
            return None
        rows = list(self._recent)
        self._recent.clear()
        self._overflows = 0
        return self._verdict(rows, state)

    def of_whole_run(self, rows: Sequence[Row], state: State) -> str | None:
        """Say why a run that has ended, with these rows, has not learnt, if so. Collective."""
        rows = [row for row in rows if "skipped" in row]
        if rows:
            self.add(None, rows[-1])
        return self._verdict(rows, state)

    def _verdict(self, rows: list[Row], state: State) -> str | None:
        """Rank 0's rows decide, since another may have lost its history."""
        lowest = self._lowest_scale(state)
        own = _tally(rows, lowest, state)
        tally = _Tally(*layout_of(state).mesh.world.all_gather_object(own)[0])
        if tally.has_no_update and not tally.curable:
            return tally.message
        if _are_too_many(tally.overflows - tally.curable, tally.calls):
            return tally.message
        if not tally.has_no_update and not _are_too_many(tally.overflows, tally.calls):
            return None
        if self._skipped and isinstance(self._step, Step):
            return None if self._is_finite_at(lowest, state) else tally.message
        return tally.message if tally.has_no_update else None

    def _lowest_scale(self, state: State) -> float:
        """Give the scale below which the state's own never goes."""
        if layout_of(state).policy.loss_scale is not None:
            return math.inf
        transforms = recipe_of(self._step).transforms if isinstance(self._step, Step) else ()
        return next((each.settings["min_scale"] for each in transforms if "min_scale" in each.settings), 1.0)

    def _is_finite_at(self, scale: float, state: State) -> bool:
        scaler = state.scaler._replace(scale=torch.full_like(state.scaler.scale, scale))
        return bool(self._step.gradients(state.replace(scaler=scaler), self._skipped[0], *self._args).finite)


def _tally(rows: list[Row], lowest_scale: float, state: State) -> _Tally:
    weighed = [row for row in rows if row["weight"]]
    overflows = list(filter(_overflowed, weighed))
    curable = [row for row in overflows if math.isfinite(row["loss"]) and row["loss_scale"] > lowest_scale]
    has_no_update = bool(rows) and all(row["skipped"] for row in rows)
    if has_no_update and len(rows) < _FEW:
        has_no_update = not int(state.step)
    return _Tally(len(weighed), len(overflows), len(curable), has_no_update, _explained(rows, overflows))


def _overflowed(row: Row) -> bool:
    """Tell whether a call was skipped for a value that is not finite. A transform may also skip one on purpose."""
    return bool(row["skipped"]) and not math.isfinite(row["grad_norm"] + row["loss"])


def _are_too_many(skips: int, calls: int) -> bool:
    if skips >= _MANY:
        return 2 * skips >= calls
    return skips >= _FEW and 2 * skips > calls


def _explained(rows: list[Row], overflows: list[Row]) -> str:
    count = f"{sum(row['skipped'] for row in rows):g} of the last {len(rows)} steps were skipped"
    if not any(row["weight"] for row in rows):
        return f"{count}, because their batches weigh nothing: they have no rows, or no labels but -100."
    if not overflows:
        return f"{count}, by a transform or because the learning rate is not finite."
    losses = [row for row in overflows if not math.isfinite(row["loss"])]
    if losses:
        call, loss = losses[0]["call"], losses[0]["loss"]
        where = f"In call {call:g} the loss itself was {loss}, so the data or the forward pass is at fault."
    else:
        where = f"The losses were finite, but not the gradients, first in call {overflows[0]['call']:g}."
    return (
        f"{count} for non-finite gradients, and no lower loss scale can help. {where} "
        "fmpt.diagnose(step, state, batch) names the first place where a value stops being finite."
    )

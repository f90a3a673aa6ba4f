"""Gradient accumulation."""

from typing import Any, Self

from fmpt.errors import BatchError, require_count
from fmpt.runtime.batch import Microbatches, rows
from fmpt.runtime.rows import cut
from fmpt.state import State
from fmpt.step.grads import Grads
from fmpt.step.transform import Gradients, Split, Transform
from fmpt.transforms import Depth

_MOST = 1 << 16


class OfLoaderBatches(int):
    """An `accum` from another trainer's config, which adds up several batches of so many `rows` for one update."""

    rows: int | None

    def __new__(cls, n: int, rows: int | None = None) -> Self:
        self = super().__new__(cls, n)
        self.rows = rows
        return self


class FirstBatchCheck:
    """Refuses a step's first batch if it is only one of the loader's. A later one may be an epoch's short last."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._has_passed = False

    def __call__(self, inner: Gradients, state: State, batch: Any, *args: Any) -> Grads:
        if not self._has_passed and not isinstance(batch, Microbatches) and rows(batch) == self._rows:
            raise BatchError(
                f"This batch has {self._rows} rows, as one of the loader's has in the config. That config makes one "
                "update of several batches, and a step makes one of each. Feed the step config.group(loader)."
            )
        grads = inner(state, batch, *args)
        self._has_passed = True
        return grads


def accumulate(n: int) -> Transform:
    """Split each batch's rows into `n` microbatches, unevenly if need be. One call is still one update."""
    require_count("accum", n, most=_MOST)

    def split(inner: Split, batch: Any) -> list[Any]:
        microbatches = []
        for part in cut(batch, n, range(n)):
            microbatches += inner(part)
        return microbatches

    check = None
    if isinstance(n, OfLoaderBatches) and n.rows:
        check = FirstBatchCheck(n.rows)
    return Transform("accumulate", settings={"n": int(n)}, depth=Depth.ACCUMULATE, split=split, gradients=check)

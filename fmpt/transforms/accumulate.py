"""Gradient accumulation."""

from typing import Any

from fmpt.errors import require_count
from fmpt.runtime.rows import cut
from fmpt.step.transform import Split, Transform
from fmpt.transforms import Depth

_MOST = 1 << 16


def accumulate(n: int) -> Transform:
    """Split each batch's rows into `n` microbatches, unevenly if need be. One call is still one update."""
    require_count("accum", n, most=_MOST)

    def split(inner: Split, batch: Any) -> list[Any]:
        microbatches = []
        for part in cut(batch, n, range(n)):
            microbatches += inner(part)
        return microbatches

    return Transform("accumulate", settings={"n": n}, depth=Depth.ACCUMULATE, split=split)

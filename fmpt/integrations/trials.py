"""Trial runs that show whether rows may move between the batches of one update without changing its gradient."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import own_buffers
from fmpt.attached.attached import Attached
from fmpt.runtime import rng
from fmpt.runtime.rows import Uncuttable, cut, join, rows, take
from fmpt.state import layout_of

_OF_FP32 = 1e-5
_OF_16_BITS = 2e-3


def is_a_sum_over_rows(attached: Attached, loss_of: Callable[[Any, float], Tensor], batch: Any) -> bool:
    """Tell whether `loss_of(batch, count)` is a sum over the rows, divided by `count`. Collective.

    Such a loss is 0 for an infinite count. And it adds up alike over rows (A, B) and (B, A), and over (A, A) and
    (B, B). These runs have one shape and one seed, so dropout and rounding hide nothing.
    """
    layout = layout_of(attached.state)
    tolerance = _OF_FP32 if layout.policy.dtype == torch.float32 else _OF_16_BITS
    pairs = _pairs_of_rows(batch)

    def run_all() -> list[float]:
        losses = []
        batches = pairs or [batch] * 4  # the other ranks make as many runs
        with rng.borrowed(layout.device) as seed:
            for each, count in zip([batches[0], *batches], [math.inf, 1, 1, 1, 1], strict=True):
                seed(0)
                losses.append(float(loss_of(each, count)))
        return losses

    with _put_back(attached.holder.model):
        attached.holder.model.train()
        uncounted, ab, ba, aa, bb = attached.apply(run_all)
    return bool(pairs) and uncounted == 0 and math.isclose(ab + ba, aa + bb, rel_tol=tolerance)


def _pairs_of_rows(batch: Any) -> list[Any]:
    try:
        (later,) = cut(batch, 2, [1])  # the last rows of a packed batch may be empty documents
        a = take(batch, 0, 1)
        b = take(later, 0, 1) if rows(later) else a
        return [join(pair) for pair in ([a, b], [b, a], [a, a], [b, b])]
    except Uncuttable:
        return []


@contextlib.contextmanager
def _put_back(model: nn.Module) -> Iterator[None]:
    """Undo what a forward does to the modules' attributes and buffers."""
    owners = []
    for module in model.modules():
        owners += [vars(module), own_buffers(module)]
    copies = list(map(dict, owners))
    buffers = {buffer: buffer.clone() for buffer in model.buffers()}
    try:
        yield
    finally:
        for owner, before in zip(owners, copies, strict=True):
            owner.clear()
            owner.update(before)
        with torch.no_grad():
            for buffer, values in buffers.items():
                buffer.copy_(values)

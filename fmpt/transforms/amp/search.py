"""Finds fp16's first loss scale. A step is pure, so a batch that overflows can be taken again at a lower one."""

from dataclasses import dataclass
from typing import Any

import torch

from fmpt.state import State, with_fields
from fmpt.step import health
from fmpt.step.grads import Grads, taken_at_scale
from fmpt.step.transform import Gradients

HIGHEST = 2**16  # the scale that is tried first
_STRIDE = 8  # from one try to the next, since each costs a whole batch
_MARGIN = 2  # below the first scale that works, for the batches that follow


@dataclass(frozen=True)
class ScaleSearch:
    """amp's `gradients` hook. It acts in a state's first call alone, so that no later one waits for a GPU."""

    min_scale: float

    def __call__(self, inner: Gradients, state: State, batch: Any, *args: Any) -> Grads:
        """Take the gradients, at a lower scale if they overflow. All ranks read the same totals, and so do alike."""
        grads = inner(state, batch, *args)
        if health.counters(state).calls or grads.finite:  # read only now, when the device has work in hand
            return grads
        if state.scaler.scale != HIGHEST:  # the user has put one into the state
            return grads
        scale: float = HIGHEST
        while not grads.finite:
            if scale <= self.min_scale or not grads.loss.isfinite():
                return grads  # no scale helps, so the state keeps its own
            scale = max(scale / _STRIDE, self.min_scale)
            del grads  # or two gradients would be held at once
            grads = _at(scale, inner, state, batch, args)
        del grads
        scale = max(scale / _MARGIN, self.min_scale)
        return taken_at_scale(_at(scale, inner, state, batch, args), torch.full_like(state.scaler.scale, scale))


def _at(scale: float, inner: Gradients, state: State, batch: Any, args: tuple) -> Grads:
    scaler = state.scaler._replace(scale=torch.full_like(state.scaler.scale, scale))
    return inner(with_fields(state, scaler=scaler), batch, *args)

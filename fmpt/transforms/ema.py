"""An exponential moving average of the weights, and the state that has it in their place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmpt.errors import StateError, require_number
from fmpt.ops.stored import decoded
from fmpt.optim.settings import at_step
from fmpt.runtime.immutable import Frozen
from fmpt.runtime.scalars import as_number_on_cpu
from fmpt.sharding.layout.flat import Flat
from fmpt.state import AVERAGE, State, require_state, with_fields
from fmpt.step import health
from fmpt.step.grads import Grads
from fmpt.step.transform import Init, NextState, Transform
from fmpt.transforms import Depth


def ema(decay: float | Callable[[int], float]) -> Transform:
    """Keep a moving average of the trained weights, which `fmpt.averaged` gives.

    It starts from the first weights, and each update makes it `decay * average + (1 - decay) * weights`. `decay` may
    be a schedule: a function of `state.step` before the update.
    """
    if not callable(decay):
        _require_decay(decay)

    def init(inner: Init, state: State) -> State:
        state = inner(state)
        return _with_average(state, state.master.map_buckets(torch.clone))

    def update(inner: NextState, state: State, grads: Grads) -> State:
        now = at_step(decay, health.counters(state).step)
        _require_decay(now)
        new = inner(state, grads)
        if new.step is state.step:  # another hook has left the optimizer out
            return new
        applied = as_number_on_cpu((new.step != state.step).to(new.master.layout.master_device))
        is_donated = new.master is state.master
        return _with_average(new, _moved(new.extras[AVERAGE], new.master, applied * (1.0 - now), is_donated))

    return Transform("ema", settings={"decay": decay}, depth=Depth.EMA, init=init, update=update)


def averaged(state: State) -> State:
    """Give `state` with the moving average of `fmpt.ema` as its weights. Collective at ZeRO levels 1 and 2.

    >>> import fmpt
    >>> step = fmpt.build_step(lambda tree, x: (tree["w"] * x).mean(), ema(0.75), optimizer=fmpt.optim.sgd(1.0))
    >>> state, _ = step(step.init({"w": torch.zeros(())}), torch.ones(1))
    >>> float(state.master["w"]), float(averaged(state).master["w"])
    (-1.0, -0.25)
    """
    average = require_state(state, "fmpt.averaged").extras.get(AVERAGE)
    if not isinstance(average, Flat):
        raise StateError(
            "The state has no moving average. Build the step with build_step(loss_fn, fmpt.ema(0.999)), and carry "
            "the state over with step.init(state)."
        )
    return state.replace(master=average.map_buckets(torch.clone))  # a donating step overwrites the average


def _require_decay(decay: Any) -> None:
    require_number("ema's decay", decay, least=0, below=1)


def _with_average(state: State, average: Flat) -> State:
    return with_fields(state, extras=Frozen({**state.extras, AVERAGE: average}))


def _moved(average: Flat, master: Flat, share: Tensor | float, in_place: bool) -> Flat:
    if not in_place:
        return average.map_buckets(lambda old, new: old.to(new).lerp(new, share), master)
    for old, new in zip(average.stored, master.stored, strict=True):
        old.lerp_(decoded(new), share)
    return average

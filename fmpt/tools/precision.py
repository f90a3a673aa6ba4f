"""Transforms with which the tools replay a step in another precision, whichever transform chose its own."""

from dataclasses import replace
from typing import Any

import torch

from fmpt.precision.scaler import Scaler
from fmpt.runtime.stages import Stage, Transform
from fmpt.sharding.layout import Policy
from fmpt.state import State

INNERMOST = 1000


def with_exact_moments() -> Transform:
    def layout(inner: Stage, index: Any, policy: Policy) -> Policy:
        return inner(index, replace(policy, moment_bits=32))

    return Transform("fmpt.with_exact_moments", depth=INNERMOST, layout=layout)


def in_precision(dtype: torch.dtype) -> Transform:
    """Compute in `dtype`, which needs no loss scale."""

    def layout(inner: Stage, index: Any, policy: Policy) -> Policy:
        return inner(index, replace(policy, dtype=dtype, loss_scale=1.0, master_bits=None))

    def init(inner: Stage, state: State) -> State:
        return inner(state.replace(scaler=Scaler.start(1, state.step.device)))

    return Transform("fmpt.in_precision", settings={"dtype": dtype}, depth=INNERMOST, layout=layout, init=init)

"""How the tools replay a step in another precision, whichever transform or flag chose its own."""

import sys
from dataclasses import replace

import torch

from fmpt.model.index import ModelIndex
from fmpt.runtime.pool import Pool
from fmpt.runtime.scaler import Scaler
from fmpt.runtime.scopes import NOTHING, Scope
from fmpt.sharding.layout.layout import Policy
from fmpt.state import State
from fmpt.step.transform import Init, MakePolicy, Transform
from fmpt.transforms.amp import cpu

INNERMOST = sys.maxsize  # a depth inside any that a user's transform may have


def with_exact_moments() -> Transform:
    """Keep the optimizer's slots in fp32."""

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        return inner(index, replace(policy, moment_bits=32))

    return Transform("fmpt.with_exact_moments", depth=INNERMOST, layout=layout)


def in_precision(dtype: torch.dtype) -> Transform:
    """Compute in `dtype`, which needs no loss scale."""

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        return inner(index, replace(policy, dtype=dtype, loss_scale=1.0, master_bits=None))

    def init(inner: Init, state: State) -> State:
        return inner(state.replace(scaler=Scaler.start(1, state.step.device)))

    return Transform("fmpt.in_precision", settings={"dtype": dtype}, depth=INNERMOST, layout=layout, init=init)


def fast_products(device: torch.device, dtype: torch.dtype) -> Scope:
    """Spare plain autocast the slow 16-bit products of a CPU that lacks the units. They are rounded as before."""
    if device.type == "cpu" and not cpu.has_units(dtype):
        return cpu.Widen(dtype, Pool())
    return NOTHING

"""How the tools replay a step in another precision, whichever transform or flag chose its own."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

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


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Turn off TF32, which cuDNN uses by default. It has 10 bits, and its rounding would look like a fault of the loss.

    torch has old flags and new ones for it, and refuses to read an old one that the new contradict. So set both.
    """
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        backends = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]
        using = [backend for backend in backends if backend.fp32_precision == "tf32"]
        for backend in [*backends, torch.backends.mkldnn.matmul]:  # type: ignore[attr-defined]
            stack.callback(_put_back, backend, backend.fp32_precision)
        with contextlib.suppress(RuntimeError):  # the user's own flags contradict each other
            if cudnn.allow_tf32:
                cudnn.allow_tf32 = False
                stack.callback(setattr, cudnn, "allow_tf32", True)
        with contextlib.suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                torch.set_float32_matmul_precision("highest")
                stack.callback(torch.set_float32_matmul_precision, precision)
        for backend in using:
            backend.fp32_precision = "ieee"
        yield


def _put_back(backend: Any, precision: str) -> None:
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision

"""A scope in which fp32 products have all their bits, for whatever compares two results."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fmpt.runtime.scopes import ProcessWide


@contextlib.contextmanager
def _turning_tf32_off() -> Iterator[None]:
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


without_tf32 = ProcessWide(_turning_tf32_off)

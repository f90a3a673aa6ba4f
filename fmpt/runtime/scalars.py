"""Arithmetic on 0-d tensors that is cheap on both devices.

On the CPU each torch operator costs as much as a small layer, so values are read and computed as Python numbers. On a
GPU a read would wait, so they stay tensors. Code between the two conversions uses only operators that
both have.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_FP32_MAX = torch.finfo(torch.float32).max


def as_number_on_cpu(value: Tensor) -> Any:
    return value.item() if value.is_cpu else value


def as_tensor(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`value` as a 0-d tensor. A number is written by the device, not copied to it, so nothing waits."""
    if type(value) is Tensor:
        return value.to(dtype)
    if type(value) is float and abs(value) > _FP32_MAX and dtype is torch.float32:
        value *= math.inf  # torch would raise
    return torch.scalar_tensor(value, dtype=dtype, device=device)


def negated(flag: Any) -> Any:
    return flag ^ True


def reciprocal(value: Any) -> Any:
    return math.inf if type(value) is float and not value else 1 / value


class HostCopy:
    """Scalars on their way to the host, all in one message.

    `float(tensor)` would wait for everything that the device has been given. Reading these waits only for what came
    before they were sent.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = list(values)
        self._places = [at for at, value in enumerate(values) if isinstance(value, Tensor) and value.is_cuda]
        if self._places:
            message = torch.stack([values[at].detach().reshape(()).double() for at in self._places])
            self._copy = message.to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream(message.device).record_event()

    def numbers(self) -> list[float]:
        if self._places:
            self._arrived.synchronize()
            for at, number in zip(self._places, self._copy.tolist(), strict=True):
                self._values[at] = number
        return [float(value) for value in self._values]

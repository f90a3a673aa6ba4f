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
    """Read a 0-d tensor as a Python number if it is on the CPU. On a GPU it stays a tensor."""
    if value.is_cpu:
        return value.item()
    return value


def as_tensor(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Give `value` as a 0-d tensor. A number is written by the device, not copied to it, so nothing waits."""
    if type(value) is Tensor:
        return value.to(dtype)
    if type(value) is float and abs(value) > _FP32_MAX and dtype is torch.float32:
        value *= math.inf  # torch would raise
    return torch.scalar_tensor(value, dtype=dtype, device=device)


def negated(flag: Any) -> Any:
    """Give `not flag`, for a bool or a 0-d tensor."""
    return flag ^ True


def reciprocal(value: Any) -> Any:
    """Give `1 / value`. For 0 that is infinity, for a float as for a tensor."""
    if type(value) is float and not value:
        return math.inf
    return 1 / value


class HostCopy:
    """Scalars on their way to the host, all in one message.

    `float(tensor)` would wait for everything that the device has been given. Reading these waits only for what came
    before they were sent.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = list(values)
        self._places = []  # of the values that are on a GPU
        for at, value in enumerate(values):
            if isinstance(value, Tensor) and value.is_cuda:
                self._places.append(at)
        if self._places:
            doubles = [values[at].detach().reshape(()).double() for at in self._places]
            message = torch.stack(doubles)
            self._copy = message.to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream(message.device).record_event()

    def numbers(self) -> list[float]:
        """Wait for the copy, and give the values as floats."""
        if self._places:
            self._arrived.synchronize()
            for at, number in zip(self._places, self._copy.tolist(), strict=True):
                self._values[at] = number
        return [float(value) for value in self._values]

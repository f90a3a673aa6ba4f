"""Arithmetic on 0-d tensors that is cheap on both devices.

On the CPU each torch operator costs as much as a small layer, so values are read and computed as Python numbers. On a
GPU a read would wait, so they stay tensors. Code between `read` and `held` uses only the operators that both have.
"""

import math
from typing import Any

import torch
from torch import Tensor

_FP32_MAX = torch.finfo(torch.float32).max


def read(value: Tensor) -> Any:
    return value.item() if value.is_cpu else value


def held(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`value` as a 0-d tensor. A number is written by the device, not copied to it, so nothing waits."""
    if type(value) is Tensor:
        return value.to(dtype)
    overflows = type(value) is float and abs(value) > _FP32_MAX and dtype is torch.float32
    return torch.scalar_tensor(value * math.inf if overflows else value, dtype=dtype, device=device)


def negated(flag: Any) -> Any:
    return flag ^ True


def reciprocal(value: Any) -> Any:
    return math.inf if type(value) is float and not value else 1 / value

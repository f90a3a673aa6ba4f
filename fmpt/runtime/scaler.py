"""The loss scale and its counters. Every state has one; without fp16 its scale stays 1."""

from typing import NamedTuple

import torch
from torch import Tensor


class Scaler(NamedTuple):
    scale: Tensor
    clean: Tensor  # updates since the last overflow or growth
    overflows: Tensor  # overflows since the scale last grew, which hysteresis counts
    stuck: Tensor  # skips in a row that no lower scale could cure

    @classmethod
    def start(cls, scale: float, device: torch.device) -> "Scaler":
        counters = (torch.zeros((), dtype=torch.int64, device=device) for _ in range(3))
        return cls(torch.tensor(scale, dtype=torch.float32, device=device), *counters)

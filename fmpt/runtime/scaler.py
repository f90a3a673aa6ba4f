"""The loss scale and its counters. Every state has one; without fp16 its scale stays 1."""

from typing import NamedTuple

import torch
from torch import Tensor


class Scaler(NamedTuple):
    """The loss scale, and the counters that say when it grows or shrinks."""

    scale: Tensor
    clean: Tensor  # updates since the last overflow or growth
    overflows: Tensor  # overflows since the scale last grew, which hysteresis counts
    stuck: Tensor  # skips in a row that no lower scale could cure

    @classmethod
    def start(cls, scale: float, device: torch.device) -> "Scaler":
        """Make the scaler of a new state."""
        return cls(
            scale=torch.tensor(scale, dtype=torch.float32, device=device),
            clean=torch.zeros((), dtype=torch.int64, device=device),
            overflows=torch.zeros((), dtype=torch.int64, device=device),
            stuck=torch.zeros((), dtype=torch.int64, device=device),
        )

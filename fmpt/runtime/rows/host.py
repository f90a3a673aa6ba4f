"""Reading the leaves that say where rows begin, with at most one wait for a GPU."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor


class HostArrays:
    """Gives leaves as arrays. The first that is on a GPU brings along all those that were announced."""

    def __init__(self) -> None:
        self._announced: list[Tensor] = []
        self._copies: dict[int, Tensor] = {}

    def announce(self, values: Iterable[Any]) -> None:
        """Note leaves that may be read."""
        self._announced += [value for value in values if isinstance(value, Tensor) and not value.is_cpu]

    def read(self, value: Any) -> np.ndarray:
        """Give a list, an array or an announced tensor as an array."""
        if not isinstance(value, Tensor):
            return np.asarray(value)
        if value.is_cpu:
            return value.detach().numpy()
        if not self._copies:
            self._copies = {id(leaf): leaf.detach().to("cpu", non_blocking=True) for leaf in self._announced}
            for device in {leaf.device for leaf in self._announced if leaf.is_cuda}:
                torch.cuda.current_stream(device).synchronize()
        return self._copies[id(value)].numpy()

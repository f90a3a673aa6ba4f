"""The result of a vote: the least, the greatest and the sum of each number. Its size does not grow with the ranks."""

import struct
from collections.abc import Sequence
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

WIDTH = 10  # every vote has this many numbers, so that ranks in different calls can still tell each other so
_MESSAGE = struct.Struct(f"{3 * WIDTH}d")


class Tally(NamedTuple):
    least: Sequence[float]
    most: Sequence[float]
    total: Sequence[float]

    @classmethod
    def of(cls, numbers: Sequence[float]) -> "Tally":
        """One rank's own vote."""
        return cls(numbers, numbers, numbers)

    def agreed(self, at: int) -> bool:
        """Whether all ranks gave the same number `at`."""
        return self.least[at] == self.most[at]

    def after(self, count: int) -> "Tally":
        """Without the first `count` numbers."""
        return Tally(self.least[count:], self.most[count:], self.total[count:])

    def merged(self, other: "Tally") -> "Tally":
        least = list(map(min, self.least, other.least))
        most = list(map(max, self.most, other.most))
        return Tally(least, most, list(map(add, self.total, other.total)))

    def message(self) -> Tensor:
        data = _MESSAGE.pack(*self.least, *self.most, *self.total)
        return torch.frombuffer(bytearray(data), dtype=torch.float64)

    @classmethod
    def read(cls, message: Tensor) -> "Tally":
        values = message.tolist()
        return cls(values[:WIDTH], values[WIDTH : 2 * WIDTH], values[2 * WIDTH :])

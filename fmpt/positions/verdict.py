"""What a trial has shown of a module."""

import math
from typing import NamedTuple

from torch import Tensor

from fmpt.positions.observer import Form


class Axis(NamedTuple):
    """Where an output has its positions."""

    dim: int
    is_flat: bool = False  # its first dimension has all rows' positions, end to end

    def opened(self, output: Tensor, rows: int) -> Tensor:
        """Give a view of the output whose dimension `dim` has the positions."""
        if self.is_flat:
            return output.unflatten(0, (rows, -1))
        return output

    def closed(self, opened: Tensor) -> Tensor:
        """Undo `opened`."""
        if self.is_flat:
            return opened.flatten(0, 1)
        return opened


class Passed(NamedTuple):
    """An output that is one of the arguments."""

    at: int


class Verdict(NamedTuple):
    """What a trial has shown of a module. The rest holds if it is position-wise."""

    is_position_wise: bool = False  # apart from its attention and its dropout
    outputs: tuple[Axis | Passed, ...] = ()  # for each leaf of its output
    attention: tuple[Form, ...] = ()  # for each call of it
    cache_layers: tuple[int, ...] = ()  # that it appends to
    drops_out: bool = False
    length: int = 0  # of the crowd
    threshold: float = math.inf  # the least length beyond that, at which the module takes another branch

    @property
    def attends(self) -> bool:
        """Whether it calls attention."""
        return bool(self.attention)

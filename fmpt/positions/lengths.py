"""Notes the numbers that a module compares its length with, as in `if length > window`. No sample may reach them."""

from collections.abc import Callable
from typing import Any

import torch


def _comparison(name: str) -> Callable[["Length", Any], Any]:
    def compare(self: "Length", other: Any) -> Any:
        if type(other) in (int, float) and int(self):
            self.thresholds.append(other * self.positions / int(self))
        return getattr(int, name)(self, other)

    return compare


def _arithmetic(name: str) -> Callable[["Length", Any], Any]:
    def compute(self: "Length", other: Any) -> Any:
        result = getattr(int, name)(self, other)
        if result is NotImplemented:
            return result
        return Length(result, self.positions, self.thresholds)

    return compute


class Length(int):
    """A size that grows with the number of `positions`. It adds to `thresholds` where a comparison would flip."""

    positions: int
    thresholds: list[float]

    def __new__(cls, size: int, positions: int, thresholds: list[float]) -> "Length":
        self = super().__new__(cls, size)
        self.positions = positions
        self.thresholds = thresholds
        return self

    __lt__ = _comparison("__lt__")
    __le__ = _comparison("__le__")
    __gt__ = _comparison("__gt__")
    __ge__ = _comparison("__ge__")
    __add__ = __radd__ = _arithmetic("__add__")
    __mul__ = __rmul__ = _arithmetic("__mul__")
    __sub__ = _arithmetic("__sub__")


def with_lengths(result: Any, positions: int, thresholds: list[float]) -> Any:
    """Give a shape or a size in which each multiple of `positions` is a `Length`."""
    if isinstance(result, torch.Size):
        return torch.Size([with_lengths(size, positions, thresholds) for size in result])
    if type(result) is int and result and result % positions == 0:
        return Length(result, positions, thresholds)
    return result

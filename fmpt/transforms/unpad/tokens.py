"""The distinct tokens of a call's rows, and the indices that lead from the rows to them and back."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_SIZES = 16  # of a packed row on a GPU, between one power of two and the next
_ALIGNMENT = 64


class Path(NamedTuple):
    """One row's way through the prefix tree."""

    row: int
    positions: np.ndarray  # that are not skipped
    shared: int  # so many of them at the start are those of the path before it


def paths_of(kept: np.ndarray, keys: np.ndarray | None) -> list[Path]:
    """Sort the rows so that each follows the one with which it has the longest start in common."""
    positions = [np.flatnonzero(row) for row in kept]
    filled = [row for row in range(len(kept)) if len(positions[row])]
    if keys is None:
        return [Path(row, positions[row], 0) for row in filled]
    words = {row: keys[row, positions[row]] for row in filled}
    paths = []
    before = np.empty(0, keys.dtype)
    for row in sorted(filled, key=lambda row: words[row].tobytes()):
        paths.append(Path(row, positions[row], _common_start(before, words[row])))
        before = words[row]
    return paths


def _common_start(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = np.append(first[:length] != second[:length], True)
    return int(differs.argmax())


def distinct(paths: list[Path]) -> int:
    """Count the tokens that must be computed."""
    return sum(len(path.positions) - path.shared for path in paths)


class Tokens:
    """Numbers the positions that must be computed. Together they make one *packed* row.

    A position that is not `kept` is a *hole*. Positions of one `key`, with the same keys before them, are *copies* of
    one token. With `is_shuffled`, neither the order of the packed row nor its length is like any row's.
    """

    def __init__(
        self, kept: np.ndarray, keys: np.ndarray | None, device: torch.device, is_shuffled: bool = False
    ) -> None:
        self.kept = kept
        self.keys = keys
        self.device = device
        self.rows, self.width = kept.shape
        self.paths = paths_of(kept, keys)
        self.count = distinct(self.paths)
        self.shares = any(path.shared for path in self.paths)
        self.has_holes = not kept.all()
        self.length = self._length(is_shuffled)

        places = np.arange(self.length)
        if is_shuffled:
            places = np.random.default_rng(0).permutation(self.length)
        self.numbers = np.full(kept.shape, places[0])  # of each position's token. A hole reads the first.
        firsts = []
        before = places[:0]
        start = 0
        for row, positions, shared in self.paths:
            stop = start + len(positions) - shared
            before = np.concatenate([before[:shared], places[start:stop]])
            self.numbers[row, positions] = before
            firsts.append(row * self.width + positions[shared:])
            start = stop
        self.firsts = np.empty(self.length, np.int64)  # where each token first occurs. The spare ones repeat some.
        self.firsts[places] = np.resize(np.concatenate(firsts), self.length)
        self.spares = places[self.count :]
        self.attention: dict = {}  # what `attention.py` has worked out for each mask

    def shuffled(self) -> "Tokens":
        """Give the same tokens in another order, with some more."""
        return Tokens(self.kept, self.keys, self.device, is_shuffled=True)

    def pack(self, positions: Tensor) -> Tensor:
        """Give each token's values, from those of all positions along dimension 0."""
        return positions.index_select(0, self._firsts)

    def unpack(self, tokens: Tensor) -> Tensor:
        """Give each position's values, from the tokens' along dimension 0. Backward adds up the copies' gradients."""
        return tokens.index_select(0, self._numbers)

    def other_values(self, positions: Tensor) -> Tensor:
        """Give values for the holes that are like a token's, and unlike those that `unpack` leaves there."""
        values = positions.detach().index_select(0, self.on_device(np.resize(self.firsts[1:], len(self.holes))))
        if not values.is_floating_point():
            return values
        return values.roll(1, -1) * 2

    @functools.cached_property
    def holes(self) -> Tensor:
        """The places of the holes among all positions."""
        return self.on_device(np.flatnonzero(~self.kept))

    @functools.cached_property
    def copies(self) -> tuple[Tensor, Tensor]:
        """The places of the positions that are not their token's first, and of those firsts."""
        firsts = self.firsts[self.numbers.ravel()]
        places = np.flatnonzero(self.kept.ravel() & (firsts != np.arange(len(firsts))))
        return self.on_device(places), self.on_device(firsts[places])

    def on_device(self, array: np.ndarray) -> Tensor:
        """Give an array as a tensor beside the model."""
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    @functools.cached_property
    def _firsts(self) -> Tensor:
        return self.on_device(self.firsts)

    @functools.cached_property
    def _numbers(self) -> Tensor:
        return self.on_device(self.numbers.ravel())

    def _length(self, is_shuffled: bool) -> int:
        """The packed row never has the rows' width or size, so a shape says which of them a tensor runs along."""
        length = self.count
        if is_shuffled:
            length = max(length, self.width) * 3 // 2 + 1
        step = 1
        if self.device.type != "cpu":  # whose libraries and allocator do best with few shapes
            step = max((1 << length.bit_length()) // (2 * _SIZES), _ALIGNMENT)
        length += -length % step
        while length in (1, self.width, self.kept.size):
            length += step
        return length

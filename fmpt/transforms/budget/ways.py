"""The ways to run a batch in less memory, what is known of each, and the choice among them.

Sizes are in tokens. All ranks know the same, and so choose alike.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from fmpt.step.transform import Transform


class Saving(NamedTuple):
    """Transforms that save memory and change no layout. They replace those of a step that have their names."""

    transforms: tuple[Transform, ...] = ()
    slowdown: float = 1.0
    redraws: bool = False  # dropout gets other masks


class Means(NamedTuple):
    """What other features offer for saving memory. `build.py` puts it together."""

    # From a step's transforms, its device and whether it trains: the savings. The last holds the least.
    savings: Callable[[Sequence[Transform], torch.device, bool], list[Saving]]
    # From a step's transforms and a number of tokens: those that regroup rows by length, and cut their padding.
    regrouping: Callable[[Sequence[Transform], int], list[Transform]]


class Way(NamedTuple):
    """How a batch is run."""

    level: int = 0  # the place of its saving
    most: int = 0  # tokens in a microbatch, as far as rows allow. With 0 the batch is cut as the user has asked.

    @property
    def kind(self) -> tuple[int, bool]:
        """What ways have in common that fit the same sizes. A finer cut holds sums that one piece may do without."""
        return self.level, bool(self.most)


PLAIN = Way()
_TIGHT = 1.25  # the slowdown of a way that only just fits


class Load(NamedTuple):
    """The size of a batch as it has been cut: the most that any rank has."""

    largest: int = 0  # of its microbatches
    total: int = 0
    microbatches: int = 1


class Limits:
    """For each kind of way, the least size of a microbatch that has run out of memory, and the most that has fitted.

    A size is `tight` if it fits only while the allocator keeps releasing its free memory.
    """

    def __init__(self) -> None:
        self.failed: dict[tuple[int, bool], int] = {}
        self.fitted: dict[tuple[int, bool], int] = {}
        self.tight: dict[tuple[int, bool], int] = {}

    def copy(self) -> "Limits":
        """Give limits that a call can add to, and drop if it fails."""
        other = Limits()
        other.failed = dict(self.failed)
        other.fitted = dict(self.fitted)
        other.tight = dict(self.tight)
        return other

    def may_fit(self, way: Way, size: int) -> bool:
        """Tell whether a microbatch of this size is worth trying."""
        return size < self.failed.get(way.kind, math.inf)

    def note_failure(self, way: Way, size: int) -> None:
        """What does not fit as the user has cut it does not fit as one of finer microbatches either."""
        for kind in {way.kind, (way.level, True)}:
            self.failed[kind] = min(size, self.failed.get(kind, size))
            if self.fitted.get(kind, 0) >= size:
                del self.fitted[kind]

    def is_tight(self, way: Way, size: int) -> bool:
        """Tell whether a microbatch of this size would only just fit."""
        return size >= self.tight.get(way.kind, math.inf)

    def note_success(self, way: Way, size: int, is_tight: bool) -> None:
        """The first time that a size fits does not show it to be tight, since trials and other ways have run too."""
        if is_tight and size <= self.fitted.get(way.kind, 0):
            for kind in {way.kind, (way.level, True)}:
                self.tight[kind] = min(size, self.tight.get(kind, size))
        self.fitted[way.kind] = max(size, self.fitted.get(way.kind, 0))

    def finer(self, level: int) -> Way:
        """Give the way that cuts finer at a level that has failed: to half of that size, or to what has fitted."""
        kind = level, True
        return Way(level, max(self.failed[kind] // 2, self.fitted.get(kind, 0), 1))

    def roomier(self, level: int) -> Way | None:
        """Give the way that cuts to half of the size that is tight at a level, if one is."""
        size = self.tight.get((level, True))
        if size is None:
            return None
        return Way(level, max(size // 2, 1))


class Choice:
    """Chooses the way for one batch, from the `limits` and from what this call has found out about the batch.

    `overhead` is what a microbatch costs whatever its size, in tokens. With 0, the savings are tried in their order.
    A way that `changes` the result, if only to another that is as good, comes after all that do not.
    """

    def __init__(
        self, savings: Sequence[Saving], limits: Limits, overhead: float, changes: Callable[[Way], str]
    ) -> None:
        self.limits = limits
        self.whole = Load()  # as the user has cut it
        self.floor = 0  # the size of a microbatch that cannot be cut further, such as a long row
        self.may_cut = True
        self.least_level = 0
        self._savings = savings
        self._overhead = overhead
        self._changes = changes

    def best(self) -> Way | None:
        """Give the fastest way that may fit, if there is one."""
        return min(self._open_ways(), key=self._cost, default=None)

    def _open_ways(self) -> Iterator[Way]:
        for level in range(self.least_level, len(self._savings)):
            if self.limits.may_fit(Way(level), self.whole.largest):
                yield Way(level)
            elif self._is_open(finer := self.limits.finer(level), self.floor):
                yield finer
            roomier = self.limits.roomier(level)
            if roomier and self._is_open(roomier, max(roomier.most, self.floor)):
                yield roomier

    def _is_open(self, finer: Way, size: int) -> bool:
        return self.may_cut and self.limits.may_fit(finer, size)

    def _cost(self, way: Way) -> tuple[bool, float]:
        count = self.whole.microbatches
        size = self.whole.largest
        if way.most:
            size = max(way.most, self.floor)
            count = max(math.ceil(self.whole.total / size), count)
        work = max(self.whole.total, 1) + count * self._overhead
        if self.limits.is_tight(way, size):
            work *= _TIGHT
        return bool(self._changes(way)), work * self._savings[way.level].slowdown

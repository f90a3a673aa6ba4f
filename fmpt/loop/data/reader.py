"""Reads a loader pass after pass, such that a resumed run gets the same batches.

Those depend on the epoch, the loader's own generators, and the process's random streams.
"""

import collections
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from fmpt._compat import forget_workers, stop_workers
from fmpt.checkpoint import tagged
from fmpt.errors import CheckpointError, Uncuttable
from fmpt.loop.data import augmentation, order
from fmpt.loop.data.loaders import (
    END,
    DataPosition,
    checksum_of,
    generator_states,
    has_examples,
    pieces_of,
    rewind_generators,
    rows_of,
    set_epoch,
    source_of,
)
from fmpt.runtime import rng
from fmpt.runtime.batch import Microbatches, size
from fmpt.runtime.rows import rows as count_rows
from fmpt.runtime.rows import take
from fmpt.state import State

_MOST_VALUES_AHEAD = 1 << 26  # that a preview holds


class Streams(NamedTuple):
    """Which random numbers a rank draws while it loads. Ranks with equal numbers here draw alike."""

    order: int = 0  # for all but the examples of a `DataLoader`. A pass's first batch is drawn alike regardless.
    augmentation: int = 0


class Reader:
    """Reads a loader from a `position`, and keeps that position up to date."""

    def __init__(self, loader: Any, position: DataPosition, streams: Streams) -> None:
        self.loader = loader
        self.position = position
        self.streams = streams
        self.notes_heads = False  # whether positions say what a user's own sampler drew
        self._source = source_of(loader)
        self._counts_rows = not has_examples(self._source)
        self._batches: Iterator[Any] | None = None
        self._ahead: collections.deque[Any] = collections.deque()  # loaded, and not yet read
        self._first: int | None = None  # the checksum of this pass's first batch
        self._count = 0  # of the batches that the loader has been asked for in this pass
        self._fetches = 0  # of the `DataLoader`'s own batches that went into the last of those
        self._is_in_place = False  # whether the batches before `position` have been passed over
        self._untrained: Any = None  # the batch that was read last, until it has been trained on

    def prepare(self, state: State) -> None:
        """Take the state that the next batch will train, of which a loader needs nothing. Collective."""

    def read(self) -> Any:
        """Give the next batch of this pass, or `END`."""
        if self._is_in_place:
            self._untrained = self._next()
        else:
            self._untrained = self._find_place()
            self._is_in_place = True
        return self._untrained

    def advance(self) -> Any:
        """Count the batch that was read as trained on, and give it."""
        batch = self._untrained
        position = self.position
        if batch is not END:
            self._untrained = None
            if position.rows is not None:
                position = position._replace(rows=position.rows + rows_of(batch))
        self.position = position._replace(batch=position.batch + 1, loader=None)
        return batch

    def end_pass(self) -> None:
        """Move to the start of the next pass."""
        following = self.position.at_start_of(self.position.epoch + 1)
        self.position = following._replace(generators=generator_states(self.loader))
        self._batches = None
        self._is_in_place = False

    def preview(self, count: int) -> list[Any]:
        """Give up to `count` batches from the beginning of this pass. `read` gives them again."""
        self._open(jumps=False)
        values = 0
        while self._ahead[-1] is not END and len(self._ahead) < count and values < _MOST_VALUES_AHEAD:
            values += size(pieces_of(self._ahead[-1]))
            self._ahead.append(self._load())
        return [batch for batch in self._ahead if batch is not END]

    def first_checksum(self) -> int:
        """Preview this pass's first batch, and give its checksum."""
        return checksum_of(next(iter(self.preview(1)), None))

    def serves(self, position: DataPosition) -> bool:
        """Tell whether, after a preview, this reader should go on to `position`, rather than a new one."""
        if isinstance(self._source, Iterator):  # what the preview took would be lost
            return position.loader is None or not self._is_stateful()
        return (position.key, position.epoch, position.loader) == (self.position.key, self.position.epoch, None)

    def move_to(self, position: DataPosition) -> None:
        """After a preview, go on from a position that this reader `serves`."""
        self.position = position._replace(generators=self.position.generators, loader=None)

    def close(self) -> None:
        """Stop the loader's workers."""
        stop_workers(self._batches)
        forget_workers(self._source)
        self._batches = None
        self._ahead.clear()
        self._is_in_place = False

    def exact_position(self) -> DataPosition:
        """Give the position to save. It has the loader's own state, if that stands where training does."""
        stands_there = self._is_in_place and self._untrained is None and not self._ahead
        if not stands_there or self.position.start or not self._is_stateful():
            return self.position
        try:
            return self.position._replace(loader=tagged.encode(self._source.state_dict()))
        except TypeError as error:
            warnings.warn(
                f"The loader's state_dict is not saved, since {error}. A resumed run will read and drop the earlier "
                "batches of its pass.",
                stacklevel=2,
            )
            return self.position

    def _is_stateful(self) -> bool:
        return hasattr(self._source, "state_dict") and hasattr(self._source, "load_state_dict")

    def _find_place(self) -> Any:
        """Give the batch at `position`."""
        jumps = self.position.loader is not None and self._is_stateful()
        if self._batches is None:
            self._open(jumps)
        if jumps:
            return self._next()
        if self._counts_rows and self.position.rows is not None:
            batch = self._after_rows(self.position.rows)
        else:
            batch = self._after_batches(self.position.batch)
        self.position = self.position._replace(first=self._first)
        return batch

    def _after_batches(self, count: int) -> Any:
        rows = 0
        for _ in range(count):
            batch = self._next()
            if self._counts_rows and batch is not END:
                rows += rows_of(batch)
        self.position = self.position._replace(rows=rows if self._counts_rows else None)
        return self._next()

    def _after_rows(self, rows: int) -> Any:
        batch = self._next()
        while batch is not END and rows_of(batch) <= rows:
            rows -= rows_of(batch)
            batch = self._next()
        if batch is END or not rows:
            return batch
        return _without_first(batch, rows)

    def _open(self, jumps: bool) -> None:
        """Start the loader, and take its first batch: many begin only when they are asked for one."""
        position = self.position
        key = rng.derive(position.key, position.epoch)
        set_epoch(self.loader, position.epoch)
        rewind_generators(self.loader, position.generators)
        self.position = position._replace(generators=generator_states(self.loader))
        if self.notes_heads:
            self.position = self.position._replace(head=order.head_of(self.loader, key))
        forget_workers(self._source)  # persistent ones would carry their random streams from pass to pass
        loader = self.loader
        if position.start:
            loader = order.rest_of_pass(loader, position)
        if not jumps:
            position = position._replace(batch=0, loader=None)
        self._count = position.batch
        with rng.host_seeded(key), augmentation.seeded(loader, position, self.streams.augmentation, self._fetching):
            if jumps:
                self._source.load_state_dict(tagged.decode(position.loader))
            self._batches = iter(loader)
            batch = self._load() if jumps else self._take()
        self._ahead.append(batch)
        if not jumps:
            self._first = checksum_of(batch)

    def _next(self) -> Any:
        if self._ahead:
            return self._ahead.popleft()
        return self._load()

    def _load(self) -> Any:
        with rng.host_seeded(rng.derive(self.position.key, self.position.epoch, self._count, self.streams.order)):
            return self._take()

    def _take(self) -> Any:
        assert self._batches is not None
        self._count += 1
        self._fetches = 0
        return next(self._batches, END)

    def _fetching(self) -> AbstractContextManager:
        """Seed the examples of one of the loader's batches. A group has several."""
        position = self.position
        self._fetches += 1
        place = position.epoch, position.start, self._count, self._fetches
        return rng.host_seeded(rng.derive(position.key, place, self.streams.augmentation))


def _without_first(batch: Any, rows: int) -> Any:
    """Leave out the rows of a batch that were trained on under another batch size."""
    rest = []
    for piece in pieces_of(batch):
        count = count_rows(piece)
        if rows <= 0:
            rest.append(piece)
        elif rows < count:
            try:
                rest.append(take(piece, rows, count))
            except Uncuttable as error:
                raise CheckpointError(
                    f"The run stopped inside a batch of the new size, which cannot be cut: {error.cause}. Go on with "
                    "the former batch size until the pass ends."
                ) from None
        rows -= count
    if isinstance(batch, Microbatches):
        return Microbatches(rest)
    return rest[0]

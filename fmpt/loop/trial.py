"""Checks a stream against a run's record, which takes reading its beginning. No batch is lost by that."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from fmpt.loop.data.loaders import DataPosition, checksum_of, parts_of, rows_of, source_of, undisturbed
from fmpt.loop.data.reader import Reader, Streams
from fmpt.loop.data.rollouts import reader_of
from fmpt.loop.data.sharing import first_checksum
from fmpt.loop.identity import marks
from fmpt.loop.identity.datasets import SAMPLES, Description, in_words
from fmpt.loop.relocation import Unreachable
from fmpt.runtime import rng
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.vote import Vote

_MOST_ROWS = 2048  # among which a row is looked for


class Trial:
    """Trial reads of a loader. The last one may become the run's reader, and any other is undone. All is collective."""

    def __init__(self, loader: Any, streams: Streams, mesh: Mesh) -> None:
        self._loader = loader
        self._streams = streams
        self._mesh = mesh
        self._is_read_once = isinstance(source_of(loader), Iterator)
        self._reader: Reader | None = None
        self._undo = contextlib.ExitStack()
        self._has_other_size = False  # than the recorded batches
        self._is_unchecked = False  # because no field of a row is as it was
        self._is_reordered = False  # as a recorded row has turned up in another place

    def difference(self, stored: Description, position: DataPosition) -> str | None:
        """Say how the stream differs from the `stored` one, which is at `position`. Random fields do not count."""
        opening = position.at_start_of(0) if stored.opening is None else DataPosition(*stored.opening)
        if opening.epoch == position.epoch:
            opening = opening._replace(generators=position.generators)
        with Vote(self._mesh.world, "fmpt.fit"):
            batches = self._preview(opening, len(stored.samples))
            samples = marks.marks_in(batches, map(int, stored.samples))
            has_other_size = bool(batches) and stored.size not in (None, rows_of(batches[0]))
        samples, self._has_other_size = self._of_rank_zero([samples, has_other_size])
        differing = marks.differing_fields(stored.samples, samples)
        if not differing or self._is_read_once:
            return in_words(differing)
        self._is_unchecked = all(set(mark) <= differing for mark in samples.values())
        return in_words(differing - self._random_fields(opening, stored, samples))

    def checked(self, position: DataPosition, has_passes: bool) -> DataPosition:
        """Give the position at which to go on, or raise `Unreachable`. A stream without an end has no rows to miss."""
        if position.has_begun and self._is_reordered and has_passes:
            raise Unreachable(
                "the stream gives its rows in another order now. It needs the former batch size, and to shuffle with "
                "torch's generator, with one of its own, or by set_epoch"
            )
        if position.has_begun and self._is_unchecked:
            warnings.warn(
                "The stream's rows are random, so fit goes on after as many as it has read, and cannot check them.",
                stacklevel=7,
            )
        if self._has_other_size:  # a loader's own state may count batches
            return position._replace(loader=None)
        if has_passes and _has_a_shuffle_buffer(self._loader):
            return position._replace(loader=None)
        return position

    def begins_as_before(self, position: DataPosition) -> bool:
        """Tell whether the pass begins with its former first batch, or with one that differs each time."""
        with Vote(self._mesh.world, "fmpt.fit") as vote:
            if position.first is None or position.loader is not None:
                differs = False
            elif self._is_read_once:
                differs = checksum_of(next(iter(self._preview(position, 1)), None)) != position.first
            else:
                first = first_checksum(self._loader, position)
                differs = first != position.first and first == first_checksum(self._loader, position)
            vote.submit(differs=differs)
        return not vote.result.any("differs")

    def reader_at(self, position: DataPosition) -> Reader:
        """End the trial, and give the run's reader."""
        reader = self._reader
        if reader is None or not reader.serves(position):
            self.close()
            return reader_of(self._loader, position, self._streams)
        self._reader = None
        self._undo.pop_all()
        reader.move_to(position)
        return reader

    def close(self) -> None:
        """Stop a read, and undo what it has done to the loader."""
        if self._reader is not None:
            self._reader.close()
            self._reader = None
        self._undo.close()

    def _random_fields(self, opening: DataPosition, stored: Description, samples: marks.Samples) -> set[str]:
        """Read the stream once more, and name the fields that differ from `samples`."""
        if self._has_other_size:  # its random numbers fall on other rows, so only fields without any can be compared
            opening = opening._replace(key=rng.derive(opening.key))
        with Vote(self._mesh.world, "fmpt.fit"):
            self.close()
            batches = self._preview(opening, SAMPLES if self._is_unchecked else len(stored.samples))
            random_fields = marks.differing_fields(samples, marks.marks_in(batches, map(int, samples)))
            is_reordered = self._is_unchecked and _has_moved(stored.samples, samples, batches)
            self.close()
        names, self._is_reordered = self._of_rank_zero([sorted(random_fields), is_reordered])
        return set(names)

    def _preview(self, position: DataPosition, count: int) -> list[Any]:
        self._undo.enter_context(undisturbed(self._loader))
        self._reader = Reader(self._loader, position, self._streams)
        return self._reader.preview(count)

    def _of_rank_zero(self, value: Any) -> Any:
        return self._mesh.world.all_gather_object(value if self._mesh.rank == 0 else None)[0]


def _has_a_shuffle_buffer(loader: Any) -> bool:
    """Tell whether a loader reads a shuffled Hugging Face stream, whose `state_dict` lacks the rows in its buffer."""
    waiting = [getattr(part, "_ex_iterable", None) for part in parts_of(loader)]
    while waiting:
        stage = waiting.pop()
        if type(stage).__name__ == "BufferShuffledExamplesIterable":
            return True
        if stage is not None:
            waiting += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", [])]
    return False


def _has_moved(stored: marks.Samples, present: marks.Samples, batches: list[Any]) -> bool:
    """Tell whether a row that is no longer in its place is in another place among `batches`."""
    elsewhere = marks.marks_in(batches, range(_MOST_ROWS))
    for place, mark in present.items():
        if mark != stored[place] and any(other == stored[place] for at, other in elsewhere.items() if at != place):
            return True
    return False

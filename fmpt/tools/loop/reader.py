"""Reads a loader pass after pass, such that a run which starts again from a `Place` gets the same batches."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from fmpt._compat import forget_workers, stop_workers
from fmpt.runtime import rng
from fmpt.tools.loop import jsonable, loaders
from fmpt.tools.loop.loaders import END, checksum_of


class Place(NamedTuple):
    """How far one rank has trained. It is JSON."""

    key: int
    epoch: int = 0
    batch: int = 0  # calls that this pass has served
    first: int | None = None  # the checksum of this pass's first batch
    generators: Any = None  # the loader's own, as this pass began
    loader: Any = None  # its `state_dict`, if it has one


class Reader:
    """Ranks with one `stream` draw the same random numbers. All draw the same for a pass's order and first batch.

    `place` may be of another loader, unless `is_own_place`. Then the pass starts from its beginning.
    """

    def __init__(self, loader: Any, place: Place, stream: int = 0, is_own_place: bool = True) -> None:
        self.loader, self.place, self._stream, self._is_own_place = loader, place, stream, is_own_place
        self._source = loaders.source_of(loader)
        self._batches: Iterator[Any] | None = None
        self._count = 0  # of the batches that have been asked for in this pass
        self._has_ended = False

    def read(self) -> Any:
        """The next batch of this pass, or `END`."""
        batch = self._open() if self._batches is None else self._next()
        self._has_ended = batch is END
        return batch

    def advance(self) -> None:
        """After a call on the batch that was read."""
        self.place = self.place._replace(batch=self.place.batch + 1, loader=None)

    def end_pass(self) -> None:
        self.place, self._batches = Place(self.place.key, self.place.epoch + 1, generators=self._generators()), None

    def close(self) -> None:
        stop_workers(self._batches)
        forget_workers(self._source)
        self._batches = None

    def exact_place(self) -> Place:
        """With the loader's own state, if that stands where training does."""
        stands_there = self._batches is not None and self._count == self.place.batch and not self._has_ended
        if not stands_there or not self._is_stateful():
            return self.place
        try:
            return self.place._replace(loader=jsonable.encode(self._source.state_dict()))
        except TypeError as error:
            warnings.warn(
                f"The loader's state_dict is not saved, since {error}. A resumed run will read and drop the earlier "
                "batches of its pass.",
                stacklevel=2,
            )
            return self.place

    def _is_stateful(self) -> bool:
        return hasattr(self._source, "state_dict") and hasattr(self._source, "load_state_dict")

    def _open(self) -> Any:
        place = self.place
        loaders.set_epoch(self.loader, place.epoch)
        self._rewind_generators()
        jumps = place.loader is not None and self._is_stateful()
        with loaders.seeded(rng.derive(place.key, place.epoch)):
            if jumps:
                self._source.load_state_dict(jsonable.decode(place.loader))
            forget_workers(self._source)  # persistent ones would carry their random streams from pass to pass
            self._batches, self._count = iter(self.loader), place.batch if jumps else 1
            batch = END if jumps else next(self._batches, END)
        if jumps:
            return self._next()
        self._compare_first(batch)
        while self._count <= self.place.batch:
            batch = self._next()
        return batch

    def _next(self) -> Any:
        assert self._batches is not None
        with loaders.seeded(rng.derive(self.place.key, self.place.epoch, self._count, self._stream)):
            self._count += 1
            return next(self._batches, END)

    def _rewind_generators(self) -> None:
        generators = loaders.generators_of(self.loader)
        states = jsonable.decode(self.place.generators) or []
        if [kind for kind, _ in states] == [type(generator).__name__ for generator in generators]:
            for generator, (_, state) in zip(generators, states, strict=True):
                loaders.set_state(generator, state)
        self.place = self.place._replace(generators=self._generators())

    def _generators(self) -> Any:
        generators = loaders.generators_of(self.loader)
        return jsonable.encode([(type(each).__name__, loaders.get_state(each)) for each in generators])

    def _compare_first(self, batch: Any) -> None:
        place, first = self.place, checksum_of(batch)
        self.place = place._replace(first=first)
        if place.first in (None, first):
            return
        if not self._is_own_place:
            self.place = self.place._replace(batch=0)
            return
        warnings.warn(
            f"The resumed run reads other data: pass {place.epoch} does not start with the batch that it started with "
            "before. Unless the data was changed, give the loader's order and its augmentation a generator or a "
            "set_epoch method, or give the loader state_dict and load_state_dict.",
            stacklevel=2,
        )

"""Reads a loader pass after pass, on all ranks in step, such that a resumed run gets the same batches.

Those depend on its epoch, its own generators, and the process's random streams. A loader that ends early or raises
hangs nobody.
"""

import contextlib
import itertools
import random
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from fmpt._compat import forget_workers, stop_workers, watch_loader_workers
from fmpt.checkpoint import tagged
from fmpt.runtime import generators, rng
from fmpt.runtime.batch import Grouped, Microbatches, checksum
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout.layout import HOST

END = object()
_USUAL_PARTS = {"loader", "dataloader", "sampler", "batch_sampler", "dataset", "datasets", "collate_fn", "transform"}


def source_of(loader: Any) -> Any:
    """What `fmpt.group` groups."""
    return source_of(loader.loader) if isinstance(loader, Grouped) else loader


def parts_of(loader: Any) -> list[Any]:
    """The loader, and its samplers, data sets and generators, however they are nested."""
    found = {id(loader): loader}
    waiting = [loader]
    while waiting:
        for name, value in getattr(waiting.pop(), "__dict__", {}).items():
            for part in value if name == "datasets" and isinstance(value, list | tuple) else [value]:
                is_a_part = name in _USUAL_PARTS or isinstance(part, DataLoader | Dataset | Sampler | generators.KINDS)
                if is_a_part and id(part) not in found:
                    found[id(part)] = part
                    waiting.append(part)
    return list(found.values())


def set_epoch(loader: Any, epoch: int) -> None:
    for part in parts_of(loader):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def generators_of(loader: Any) -> list[Any]:
    return [
        part for part in parts_of(loader) if isinstance(part, generators.KINDS) and part is not torch.default_generator
    ]


@contextlib.contextmanager
def seeded(key: int) -> Iterator[None]:
    """Inside, torch, `random` and NumPy draw from `key`. Afterwards they go on where they were."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with rng.borrowed(HOST) as seed:
            seed(key)
            random.seed(key)
            np.random.seed(key % 2**32)
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def one_pass(loader: Any) -> Iterator[Any]:
    """For held-out data: the same batches on every rank and at every time, whatever the loader draws."""
    batches = itertools.chain(loader)  # calls iter() late, inside the scope
    for number in itertools.count():
        with seeded(rng.derive(number)):
            batch = next(batches, END)
        if batch is END:
            return
        yield batch


def checksum_of(batch: Any) -> int:
    return checksum(batch if isinstance(batch, Microbatches) else [batch])


class DataPosition(NamedTuple):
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

    def __init__(self, loader: Any, place: DataPosition, stream: int = 0, is_own_place: bool = True) -> None:
        self.loader, self.place, self._stream, self._is_own_place = loader, place, stream, is_own_place
        self._source = source_of(loader)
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
        self.place, self._batches = (
            DataPosition(self.place.key, self.place.epoch + 1, generators=self._generators()),
            None,
        )

    def close(self) -> None:
        stop_workers(self._batches)
        forget_workers(self._source)
        self._batches = None

    def exact_place(self) -> DataPosition:
        """With the loader's own state, if that stands where training does."""
        stands_there = self._batches is not None and self._count == self.place.batch and not self._has_ended
        if not stands_there or not self._is_stateful():
            return self.place
        try:
            return self.place._replace(loader=tagged.encode(self._source.state_dict()))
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
        set_epoch(self.loader, place.epoch)
        self._rewind_generators()
        jumps = place.loader is not None and self._is_stateful()
        with seeded(rng.derive(place.key, place.epoch)):
            if jumps:
                self._source.load_state_dict(tagged.decode(place.loader))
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
        with seeded(rng.derive(self.place.key, self.place.epoch, self._count, self._stream)):
            self._count += 1
            return next(self._batches, END)

    def _rewind_generators(self) -> None:
        present = generators_of(self.loader)
        saved = tagged.decode(self.place.generators) or []
        saved_kinds = [kind for kind, _ in saved]
        if saved_kinds == [type(generator).__name__ for generator in present]:
            for generator, (_, state) in zip(present, saved, strict=True):
                generators.set_state(generator, state)
        self.place = self.place._replace(generators=self._generators())

    def _generators(self) -> Any:
        states = [(type(each).__name__, generators.get_state(each)) for each in generators_of(self.loader)]
        return tagged.encode(states)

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


class Fed(NamedTuple):
    batch: Any  # empty if this rank's loader has ended
    tokens: float  # of all ranks
    is_alike: bool  # on all ranks, if that was asked


def feed(mesh: Mesh, read: Callable[[], Any], prepare: Callable[[Any], Any], compare: bool = False) -> Fed | None:
    """The next batch, or None when no rank has one. It takes one vote."""
    with Vote(mesh.world, "fmpt.fit") as vote:
        given = read()
        batch = Microbatches([]) if given is END else prepare(given)
        vote.submit(has_one=given is not END, tokens=_tokens(batch), checksum=checksum_of(given) if compare else 0)
    result = vote.result
    if not result.any("has_one"):
        return None
    tokens = result.sum("tokens") * mesh.data_ranks / mesh.ranks
    return Fed(batch, tokens, compare and result.agreed("checksum") and bool(result.max("checksum")))


def _tokens(batch: Any) -> float:
    """Padding counts only if the mask is on a GPU, where reading it would wait for the last step."""
    if isinstance(batch, Microbatches):
        return sum(map(_tokens, batch))
    if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), Tensor):
        return 0
    mask = batch.get("attention_mask")
    if isinstance(mask, Tensor) and mask.is_cpu and mask.shape == ids.shape:
        return int(mask.count_nonzero())
    return ids.numel()


@contextlib.contextmanager
def workers_fail_only_when_read() -> Iterator[None]:
    """When a loader's worker dies, torch raises wherever the program is, such as in a save. Its loader notices too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    watch_loader_workers()
    torch_handler = signal.getsignal(signal.SIGCHLD)

    def quietly(number: int, frame: Any) -> None:
        if callable(torch_handler):
            with contextlib.suppress(RuntimeError):
                torch_handler(number, frame)

    signal.signal(signal.SIGCHLD, quietly)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, torch_handler or signal.SIG_DFL)

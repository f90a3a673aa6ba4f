"""Reads a loader pass after pass, on all ranks in step, such that a resumed run gets the same batches.

Those depend on its epoch, its own generators, and the process's random streams. A loader that ends early or raises
hangs nobody.
"""

import contextlib
import itertools
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from fmpt._compat import forget_workers, stop_workers, watch_loader_workers
from fmpt.checkpoint import tagged
from fmpt.runtime import generators, rng
from fmpt.runtime.batch import Grouped, Microbatches, checksum
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.vote import Vote

END = object()
_USUAL_PARTS = {"loader", "dataloader", "sampler", "batch_sampler", "dataset", "datasets", "collate_fn", "transform"}


class DataPosition(NamedTuple):
    """How far one rank has trained. It is JSON."""

    key: int
    epoch: int = 0
    batch: int = 0  # calls that this pass has served
    first: int | None = None  # the checksum of this pass's first batch
    generators: Any = None  # the loader's own, as this pass began
    loader: Any = None  # its `state_dict`, if it has one


class Reader:
    """Reads a loader from a `position`, and keeps that position up to date.

    Ranks with one `stream` draw the same random numbers. All draw the same for a pass's order and first batch.
    `position` may be of another loader, unless `is_own_position`. Then the pass starts from its beginning.
    """

    def __init__(self, loader: Any, position: DataPosition, stream: int = 0, is_own_position: bool = True) -> None:
        self.loader = loader
        self.position = position
        self._stream = stream
        self._is_own_position = is_own_position
        self._source = source_of(loader)
        self._batches: Iterator[Any] | None = None
        self._count = 0  # of the batches that have been asked for in this pass
        self._has_ended = False

    def read(self) -> Any:
        """Give the next batch of this pass, or `END`."""
        batch = self._open() if self._batches is None else self._next()
        self._has_ended = batch is END
        return batch

    def advance(self) -> None:
        """Count the batch that was read as trained on."""
        self.position = self.position._replace(batch=self.position.batch + 1, loader=None)

    def end_pass(self) -> None:
        """Move to the start of the next pass."""
        self.position = DataPosition(self.position.key, self.position.epoch + 1, generators=self._generators())
        self._batches = None

    def close(self) -> None:
        """Stop the loader's workers."""
        stop_workers(self._batches)
        forget_workers(self._source)
        self._batches = None

    def exact_position(self) -> DataPosition:
        """Give the position to save. It has the loader's own state, if that stands where training does."""
        stands_there = self._batches is not None and self._count == self.position.batch and not self._has_ended
        if not stands_there or not self._is_stateful():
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

    def _open(self) -> Any:
        position = self.position
        set_epoch(self.loader, position.epoch)
        self._rewind_generators()
        key = rng.derive(position.key, position.epoch)
        if position.loader is not None and self._is_stateful():
            with rng.host_seeded(key):
                self._source.load_state_dict(tagged.decode(position.loader))
                self._batches = self._new_iterator()
            self._count = position.batch
            return self._next()
        with rng.host_seeded(key):
            self._batches = self._new_iterator()
            self._count = 1
            batch = next(self._batches, END)
        self._compare_first(batch)
        while self._count <= self.position.batch:
            batch = self._next()
        return batch

    def _new_iterator(self) -> Iterator[Any]:
        forget_workers(self._source)  # persistent ones would carry their random streams from pass to pass
        return iter(self.loader)

    def _next(self) -> Any:
        assert self._batches is not None
        with rng.host_seeded(rng.derive(self.position.key, self.position.epoch, self._count, self._stream)):
            self._count += 1
            return next(self._batches, END)

    def _rewind_generators(self) -> None:
        present = generators_of(self.loader)
        saved = tagged.decode(self.position.generators) or []
        saved_kinds = [kind for kind, _ in saved]
        if saved_kinds == [type(generator).__name__ for generator in present]:
            for generator, (_, state) in zip(present, saved, strict=True):
                generators.set_state(generator, state)
        self.position = self.position._replace(generators=self._generators())

    def _generators(self) -> Any:
        states = [(type(each).__name__, generators.get_state(each)) for each in generators_of(self.loader)]
        return tagged.encode(states)

    def _compare_first(self, batch: Any) -> None:
        position = self.position
        first = checksum_of(batch)
        self.position = position._replace(first=first)
        if position.first in (None, first):
            return
        if not self._is_own_position:
            self.position = self.position._replace(batch=0)
            return
        warnings.warn(
            f"The resumed run reads other data: pass {position.epoch} does not start with the batch that it started "
            "with before. Unless the data was changed, give the loader's order and its augmentation a generator or a "
            "set_epoch method, or give the loader state_dict and load_state_dict.",
            stacklevel=2,
        )


class Fed(NamedTuple):
    """This rank's next batch, and what the ranks have learnt of each other's."""

    batch: Any  # empty if this rank's loader has ended
    tokens: float  # of all ranks
    is_alike: bool  # on all ranks, if that was asked


def feed(mesh: Mesh, read: Callable[[], Any], prepare: Callable[[Any], Any], compare: bool = False) -> Fed | None:
    """Read and prepare the next batch, or give None when no rank has one. It takes one vote."""
    with Vote(mesh.world, "fmpt.fit") as vote:
        given = read()
        batch = Microbatches([]) if given is END else prepare(given)
        own_checksum = checksum_of(given) if compare else 0
        vote.submit(has_one=given is not END, tokens=_tokens(batch), checksum=own_checksum)
    result = vote.result
    if not result.any("has_one"):
        return None
    tokens = result.sum("tokens") * mesh.data_ranks / mesh.ranks
    is_alike = compare and result.agreed("checksum") and bool(result.max("checksum"))
    return Fed(batch, tokens, is_alike)


def _tokens(batch: Any) -> float:
    """Padding counts only if the mask is on a GPU, where reading it would wait for the last step."""
    if isinstance(batch, Microbatches):
        return sum(map(_tokens, batch))
    if not isinstance(batch, Mapping):
        return 0
    ids = batch.get("input_ids")
    if not isinstance(ids, Tensor):
        return 0
    mask = batch.get("attention_mask")
    if isinstance(mask, Tensor) and mask.is_cpu and mask.shape == ids.shape:
        return int(mask.count_nonzero())
    return ids.numel()


def source_of(loader: Any) -> Any:
    """Give the loader inside any `fmpt.group`."""
    if isinstance(loader, Grouped):
        return source_of(loader.loader)
    return loader


def parts_of(loader: Any) -> list[Any]:
    """List the loader, and its samplers, data sets and generators, however they are nested."""
    found = {id(loader): loader}
    waiting = [loader]
    while waiting:
        for name, part in _attributes_of(waiting.pop()):
            is_a_part = name in _USUAL_PARTS or isinstance(part, DataLoader | Dataset | Sampler | generators.KINDS)
            if is_a_part and id(part) not in found:
                found[id(part)] = part
                waiting.append(part)
    return list(found.values())


def _attributes_of(part: Any) -> Iterator[tuple[str, Any]]:
    """Each member of a list of `datasets` counts as an attribute of that name."""
    for name, value in getattr(part, "__dict__", {}).items():
        if name == "datasets" and isinstance(value, list | tuple):
            for dataset in value:
                yield name, dataset
        else:
            yield name, value


def set_epoch(loader: Any, epoch: int) -> None:
    """Call `set_epoch` on each part of the loader that has it."""
    for part in parts_of(loader):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def generators_of(loader: Any) -> list[Any]:
    """List the loader's own random generators. torch's default one is the process's."""
    found = [part for part in parts_of(loader) if isinstance(part, generators.KINDS)]
    return [generator for generator in found if generator is not torch.default_generator]


def one_pass(loader: Any) -> Iterator[Any]:
    """Read held-out data once. The batches are the same on every rank and at every time, whatever the loader draws."""
    batches = itertools.chain(loader)  # calls iter() late, inside the scope
    for number in itertools.count():
        with rng.host_seeded(rng.derive(number)):
            batch = next(batches, END)
        if batch is END:
            return
        yield batch


def checksum_of(batch: Any) -> int:
    """Give a checksum of one batch, or of a group of microbatches."""
    if isinstance(batch, Microbatches):
        return checksum(batch)
    return checksum([batch])


@contextlib.contextmanager
def workers_fail_only_when_read() -> Iterator[None]:
    """Leave it to the loader to notice a dead worker. torch would raise wherever the program is, such as in a save."""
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

"""Loaders: what they are made of, a position in them, and how all ranks read them in step.

A loader that ends early or raises hangs nobody.
"""

import contextlib
import io
import itertools
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from fmpt._compat import watch_loader_workers
from fmpt.checkpoint import tagged
from fmpt.runtime import generators, rng
from fmpt.runtime.batch import Grouped, Microbatches, checksum
from fmpt.runtime.locks import WatchedLock
from fmpt.runtime.rows import rows
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.vote import Vote

END = object()
# Loaders and steps draw from the process's generators, so runs in several threads take turns at them.
drawing = WatchedLock()
_USUAL_PARTS = {"loader", "dataloader", "sampler", "batch_sampler", "dataset", "datasets", "collate_fn", "transform"}


class DataPosition(NamedTuple):
    """How far one rank has trained. It is JSON."""

    key: int
    epoch: int = 0
    batch: int = 0  # calls that this pass has served, since `start`
    first: int | None = None  # the checksum of this pass's first batch
    generators: Any = None  # the loader's own, as this pass began
    loader: Any = None  # its `state_dict`, if it has one
    rows: int | None = None  # that this pass has served, where no sampler says so
    start: int = 0  # examples that this pass had served when the batch size or the ranks changed
    order: str | None = None  # the order of the examples before that change, which the rest of the pass keeps
    head: int | None = None  # the checksum of the first indices that a sampler of the user's own drew in this pass
    pending: Any = None  # the rest of a rollout: a `Pending`, until a `Place` has made JSON of it

    @property
    def has_begun(self) -> bool:
        """Whether this pass has served anything."""
        return bool(self.batch or self.start)

    def at_start_of(self, epoch: int) -> "DataPosition":
        """Give the beginning of a pass, with the loader's generators wherever they are."""
        return DataPosition(self.key, epoch)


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


def is_a_function(batches: Any) -> bool:
    """Tell whether the data is a function of the state. A loader that can also be called is a loader."""
    return callable(batches) and not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__")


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


def generator_states(loader: Any) -> Any:
    """Give the states of the loader's own generators, as JSON."""
    return tagged.encode([(type(each).__name__, generators.get_state(each)) for each in generators_of(loader)])


def rewind_generators(loader: Any, states: Any) -> None:
    """Put the loader's own generators in `states`, unless those are None or of a loader with other generators."""
    present = generators_of(loader)
    saved = tagged.decode(states) or []
    if [kind for kind, _ in saved] == [type(generator).__name__ for generator in present]:
        for generator, (_, state) in zip(present, saved, strict=True):
            generators.set_state(generator, state)


@contextlib.contextmanager
def undisturbed(loader: Any) -> Iterator[None]:
    """Give a scope for a trial read. Afterwards the loader's parts have their attributes and generators as before."""
    states = generator_states(loader)
    attributes = [vars(part) for part in parts_of(loader) if isinstance(getattr(part, "__dict__", None), dict)]
    copies = list(map(dict, attributes))
    try:
        yield
    finally:
        for present, before in zip(attributes, copies, strict=True):
            for name in present.keys() - before.keys():
                del present[name]
            present.update(before)
        rewind_generators(loader, states)


def can_be_tried(loader: Any) -> bool:
    """Tell whether `undisturbed` can undo a read. It cannot if a sampler or a data set takes from an iterator."""
    for part in parts_of(loader):
        if isinstance(part, DataLoader):
            continue
        for value in (part, *getattr(part, "__dict__", {}).values()):
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                return False
    return True


def has_examples(loader: Any) -> bool:
    """Tell whether this is a `DataLoader` that takes examples from its data set by index."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return "sampler" in vars(loader) and isinstance(loader.dataset, Sized)


def pieces_of(batch: Any) -> list[Any]:
    """List the microbatches of a group, or else the one batch."""
    if isinstance(batch, Microbatches):
        return list(batch)
    return [batch]


def rows_of(batch: Any) -> int:
    """Count the rows by which a batch moves a position. A batch without any counts as one."""
    return max(sum(map(rows, pieces_of(batch))), 1)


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
    return checksum(pieces_of(batch))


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

"""The order in which a loader serves its examples, and the rest of a pass under another batch size or other ranks."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from fmpt._compat import without_iterator
from fmpt.loop.data.loaders import (
    DataPosition,
    can_be_tried,
    checksum_of,
    has_examples,
    is_a_function,
    source_of,
    undisturbed,
)
from fmpt.runtime import rng
from fmpt.runtime.batch import Grouped

# Folders store these words.
GIVEN = "the order of its batches"
ROLLOUTS = "a function of the state"
SEQUENTIAL = "the data set's order"
_RANDOM = "a shuffled order"
_SEEDED = "the order of a DistributedSampler with seed "
_HEAD = 8  # indices by which an order is known


@dataclasses.dataclass(frozen=True)
class Division:
    """How a loader divides a pass into calls and among ranks. It is JSON, and equal on all ranks."""

    order: str
    readers: int  # the ranks that read different rows
    take_turns: bool = False  # at one order, as under a `DistributedSampler`
    size: int | None = None  # examples that a reader takes for a call, if that is fixed
    workers: int = 0  # that a loader's `state_dict` is made for
    calls: int | None = dataclasses.field(default=None, compare=False)  # in a pass, if that is known

    @property
    def has_one_order(self) -> bool:
        """Whether what all ranks have served is the beginning of one order."""
        return self.take_turns or self.readers == 1


def division_of(loader: Any, readers: int) -> Division:
    """Describe a loader, of which `readers` ranks have different ones, unless its sampler says otherwise."""
    if is_a_function(loader):
        return Division(ROLLOUTS, readers)
    source = source_of(loader)
    if not isinstance(source, DataLoader):
        return Division(GIVEN, readers)
    workers = source.num_workers if hasattr(source, "load_state_dict") else 0
    if not has_examples(source):
        order = GIVEN
        if source.num_workers > 1:
            order = f"the order of {source.num_workers} workers with batches of {source.batch_size}"
        return Division(order, readers, size=source.batch_size, workers=workers)
    batcher = _batcher_of(source)
    if batcher is None:
        order = f"the order of a {type(source.batch_sampler).__name__} in groups of {_group_size(loader)}"
        return Division(order, readers, workers=workers)
    size = _group_size(loader) * (batcher.batch_size or 1)
    order = _order_of(source, batcher.sampler)
    if _is_stock(batcher.sampler, DistributedSampler):
        return Division(order, batcher.sampler.num_replicas, take_turns=True, size=size, workers=workers)
    return Division(order, readers, size=size, workers=workers)


def sampler_of(loader: DataLoader) -> Any:
    """Give the sampler that chooses the loader's examples, or else the one that chooses whole batches."""
    batcher = _batcher_of(loader)
    if batcher is None:
        return loader.batch_sampler
    return batcher.sampler


def is_reproducible(order: str) -> bool:
    """Tell whether an order follows from a position alone, whatever sampler a loader has now."""
    return order in (SEQUENTIAL, _RANDOM) or order.startswith(_SEEDED)


def head_of(loader: Any, key: int) -> int | None:
    """Give a checksum of the indices that a pass with `key` will begin with, if only its sampler knows them."""
    source = source_of(loader)
    if not has_examples(source) or is_reproducible(division_of(loader, 1).order):
        return None
    sampler = sampler_of(source)
    if not can_be_tried(sampler):
        return None
    with undisturbed(source), rng.host_seeded(key):
        return checksum_of(list(itertools.islice(sampler, _HEAD)))


def rest_of_pass(loader: Any, position: DataPosition) -> Any:
    """Copy a loader such that it leaves out the first `position.start` examples. No rank gets any for padding."""
    if isinstance(loader, Grouped):
        return dataclasses.replace(loader, loader=rest_of_pass(loader.loader, position))
    rest = without_iterator(loader)
    batcher = _batcher_of(loader)
    sampler = batcher.sampler
    rank = 0
    ranks = 1
    if _is_stock(sampler, DistributedSampler):
        rank = sampler.rank
        ranks = sampler.num_replicas
    assert position.order is not None
    if is_reproducible(position.order):
        sampler = _reproduced(position.order, len(loader.dataset), position.epoch)
    if position.order == _RANDOM:
        vars(rest)["generator"] = None  # the workers' seed came from torch's generator, just before the order
    indices = _Slice(sampler, position.start + rank, ranks)
    if batcher is loader:
        vars(rest)["sampler"] = indices  # a DataLoader refuses setattr
        return rest
    own = copy.copy(batcher)
    own.sampler = indices
    vars(rest)["sampler" if loader.batch_sampler is None else "batch_sampler"] = own
    return rest


@dataclasses.dataclass
class _Slice:
    """Every `step`-th index of a sampler, from `start` on."""

    sampler: Any
    start: int
    step: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.sampler, self.start, None, self.step)


def _reproduced(order: str, length: int, epoch: int) -> Any:
    examples: Any = range(length)
    if order == SEQUENTIAL:
        return examples
    if order == _RANDOM:
        return RandomSampler(examples)
    sampler: DistributedSampler = DistributedSampler(examples, 1, 0, seed=int(order.removeprefix(_SEEDED)))
    sampler.set_epoch(epoch)
    return sampler


def _order_of(loader: DataLoader, sampler: Any) -> str:
    length = len(loader.dataset)  # type: ignore[arg-type]
    if _is_stock(sampler, DistributedSampler) and len(sampler.dataset) == length:
        return f"{_SEEDED}{sampler.seed}" if sampler.shuffle else SEQUENTIAL
    if type(sampler) is SequentialSampler and len(sampler) == length:
        return SEQUENTIAL
    is_a_shuffle = type(sampler) is RandomSampler and len(sampler) == length and not sampler.replacement
    if is_a_shuffle and len(sampler.data_source) == length and sampler.generator is loader.generator is None:
        return _RANDOM
    order = f"the order of its own {type(sampler).__name__}"
    if hasattr(loader, "load_state_dict") and loader.num_workers:  # torchdata then begins its sampler twice
        return f"{order}, with workers"
    return order


def _batcher_of(loader: DataLoader) -> Any:
    """Give what takes single indices from a `sampler`, `batch_size` at a time. None if a user's class makes batches."""
    if loader.batch_sampler is None:
        return loader.sampler if _is_stock(loader.sampler, BatchSampler) else loader
    if _is_stock(loader.batch_sampler, BatchSampler):
        return loader.batch_sampler
    return None


def _is_stock(sampler: Any, kind: type) -> bool:
    """Tell whether a sampler is a `kind`, and draws as torch's or torchdata's does."""
    return isinstance(sampler, kind) and sampler.__iter__.__module__.partition(".")[0] in ("torch", "torchdata")  # type: ignore[attr-defined]


def _group_size(loader: Any) -> int:
    if isinstance(loader, Grouped):
        return loader.n * _group_size(loader.loader)
    return 1

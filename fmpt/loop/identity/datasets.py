"""Describes a run's training data, so that a later start can tell whether it has the same.

The description does not depend on the order that a sampler draws, on the batch size, or on how ranks share a loader.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

from fmpt._compat import stop_workers
from fmpt.loop.data import order
from fmpt.loop.data.loaders import (
    END,
    DataPosition,
    can_be_tried,
    generators_of,
    has_examples,
    is_a_function,
    rows_of,
    set_epoch,
    source_of,
    undisturbed,
)
from fmpt.loop.identity import marks
from fmpt.runtime import generators, rng
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.vote import Vote

SAMPLES = 64  # rows that are looked at
_MOST_VALUES = 1 << 28  # of a data set of tensors, that are added up


@dataclasses.dataclass
class Description:
    """What is known of some data. It is JSON. The `samples` are rank 0's."""

    kind: str  # "examples" of a `DataLoader`, a "list" of batches, a "stream" that is read in order, or a "function"
    readers: int  # the ranks that have different data
    rows: int | None = None  # of all readers
    totals: dict[str, marks.Total] = dataclasses.field(default_factory=dict)
    samples: marks.Samples = dataclasses.field(default_factory=dict)
    opening: Any = None  # the `DataPosition` at which a stream began the pass that its samples are from
    size: int | None = None  # the rows of that pass's first batch


class Served(NamedTuple):
    """The beginning of rank 0's data, which is all that a run has trained on."""

    rows: int
    total: marks.Total | None


class Data:
    """The data of this start of a run. Making one is collective."""

    def __init__(self, loader: Any, readers: int, mesh: Mesh) -> None:
        self.loader = loader
        self._mesh = mesh
        self._is_sampling = True
        self.by_batch: list[list[float]] = []  # of a list: each batch's rows, and its total
        self._indices: Any = ()  # of a `DataLoader`: the examples that it takes
        source = source_of(loader)
        with Vote(mesh.world, "fmpt.fit"):
            if has_examples(source):
                own = self._of_examples(source, readers)
            elif type(source) in (list, tuple):
                own = self._of_a_list(source, readers)
            elif is_a_function(source):
                own = Description("function", readers)
            else:
                own = Description("stream", readers)
        everyones = by_data_rank(mesh, dataclasses.asdict(own))
        self.description = _together([Description(**each) for each in everyones])

    def note(self, position: DataPosition, batch: Any) -> None:
        """Take a sample of a stream from the batch at `position`, which has been trained on."""
        description = self.description
        if description.kind != "stream" or not self._is_sampling or batch is END or position.rows is None:
            return
        if description.opening is None:
            description.opening = position.at_start_of(position.epoch)._replace(generators=position.generators)
        self._is_sampling = position.epoch == description.opening.epoch and position.batch < SAMPLES
        if self._is_sampling and self._mesh.rank == 0:
            description.size = description.size or rows_of(batch)
            for mark in marks.marks_in([batch], [0]).values():
                description.samples[str(position.rows)] = mark

    def is_that_of(self, stored: Description) -> None:
        """Note that this has turned out to be the data that `stored` describes."""
        if self.description.kind == "stream" and stored.samples and stored.readers == self.description.readers:
            self.description = stored
            self._is_sampling = False

    def total_before(self, rows: int | None) -> marks.Total | None:
        """Give the total of a list's first `rows` rows, if a batch ends there."""
        if not self.by_batch or rows is None:
            return None
        sums = np.cumsum([[0, 0, 0], *self.by_batch], axis=0)
        ends = sums[sums[:, 0] == rows]
        return ends[0, 1:].tolist() if len(ends) else None

    def differs_from(self, stored: Description, served: Served | None = None) -> str | None:
        """Say how this differs from other data, as far as shows without reading a stream. Collective.

        It may have another length if the run has been `served` only rows that both begin with.
        """
        with Vote(self._mesh.world, "fmpt.fit"):
            cause = self._difference(stored, served) if self._mesh.rank == 0 else None
        return self._mesh.world.all_gather_object(cause)[0]

    def _difference(self, stored: Description, served: Served | None) -> str | None:
        present = self.description
        if (stored.kind == "function") != (present.kind == "function"):
            return "only one of the two is a function of the state"
        if (stored.kind == "examples") != (present.kind == "examples"):
            return "only one of the two is a DataLoader that takes examples by index"
        if present.kind in ("stream", "function"):
            return None
        if stored.rows not in (None, present.rows):
            if served is not None and self._begins_with(stored, served):
                return None
            return f"it has {present.rows} rows where the run had {stored.rows}"
        for name in sorted(stored.totals.keys() & present.totals.keys()):
            if not marks.is_same_total(stored.totals[name], present.totals[name]):
                return f"its {name} differ"
        if stored.readers != present.readers:
            return None
        samples = present.samples
        if samples.keys() != stored.samples.keys():
            samples = self._samples(list(map(int, stored.samples)))
        return in_words(marks.differing_fields(stored.samples, samples))

    def _begins_with(self, stored: Description, served: Served) -> bool:
        present = self.description
        if stored.readers != present.readers or served.rows * present.readers > (present.rows or 0):
            return False
        total = self.total_before(served.rows)
        if total is not None and served.total is not None and not marks.is_same_total(served.total, total):
            return False
        places = [place for place in map(int, stored.samples) if place < served.rows]
        return not marks.differing_fields(stored.samples, self._samples(places))

    def _samples(self, places: list[int]) -> marks.Samples:
        source = source_of(self.loader)
        if not has_examples(source):
            return marks.marks_in(source, places)
        if not can_be_tried(source.dataset):
            return {}
        places = [place for place in places if place < len(self._indices)]
        return _sample(source, places, [int(self._indices[place]) for place in places])

    def _of_examples(self, loader: DataLoader, readers: int) -> Description:
        if order.division_of(loader, readers).take_turns:
            readers = 1
        dataset: Any = loader.dataset
        sampler = order.sampler_of(loader)
        chosen = getattr(sampler, "indices", sampler)  # as a SubsetRandomSampler has them
        is_a_subset = isinstance(chosen, list | tuple | range | np.ndarray | Tensor) and _are_integers(chosen)
        self._indices = np.sort(np.asarray(chosen)) if is_a_subset else range(len(dataset))
        description = Description("examples", readers, rows=len(self._indices))
        if is_a_subset:
            description.totals["indices"] = _total_of_indices(self._indices)
        elif isinstance(dataset, Subset) and _are_integers(dataset.indices):
            description.totals["indices"] = _total_of_indices(dataset.indices)
        elif isinstance(dataset, Tensor | TensorDataset):
            tensors = getattr(dataset, "tensors", [dataset])
            if sum(map(Tensor.numel, tensors)) <= _MOST_VALUES:
                description.totals["values"] = marks.total_of(tuple(tensors)).tolist()
        if isinstance(sampler, WeightedRandomSampler):
            description.totals["weights"] = marks.total_of(
                sampler.weights * _scattered(range(len(sampler.weights)))
            ).tolist()
        if self._mesh.rank == 0:
            description.samples = self._samples(_spread(len(self._indices)))
        return description

    def _of_a_list(self, batches: Any, readers: int) -> Description:
        distinct = {id(batch): batch for batch in batches}
        totals = dict(zip(distinct, _on_host(list(map(marks.total_of, distinct.values()))), strict=True))
        described = {key: [rows_of(batch), *totals[key]] for key, batch in distinct.items()}
        self.by_batch = [described[id(batch)] for batch in batches]
        rows, *total = np.array([[0, 0, 0], *self.by_batch]).sum(0).tolist()
        description = Description("list", readers, rows=int(rows), totals={"values": total})
        if self._mesh.rank == 0:
            description.samples = self._samples(_spread(int(rows)))
        return description


def by_data_rank(mesh: Mesh, value: Any) -> list[Any]:
    """Give the `value` of the first rank of each data rank. Collective."""
    found: dict[int, Any] = {}
    for data_rank, each in mesh.world.all_gather_object([mesh.data_rank, value]):
        found.setdefault(data_rank, each)
    return [found[data_rank] for data_rank in range(mesh.data_ranks)]


def in_words(fields: set[str]) -> str | None:
    """Say which fields of the rows differ, if any do."""
    if not fields:
        return None
    return f"the values of {min(fields)} differ"


def _together(parts: list[Description]) -> Description:
    """Add up the descriptions of the ranks' own data."""
    first = parts[0]
    if first.readers == 1 or first.rows is None:
        return first
    if first.kind == "list" and all((part.rows, part.totals) == (first.rows, first.totals) for part in parts):
        return dataclasses.replace(first, readers=1)
    totals = {}
    for name in first.totals:
        if all(name in part.totals for part in parts):
            totals[name] = np.sum([part.totals[name] for part in parts], axis=0).tolist()
    return dataclasses.replace(first, rows=sum(part.rows or 0 for part in parts), totals=totals)


def _on_host(totals: list[Tensor]) -> list[list[float]]:
    """Read tensors, of which some may be on a GPU, in one wait."""
    if not totals:
        return []
    device = next((total.device for total in totals if not total.is_cpu), totals[0].device)
    return torch.stack([total.to(device) for total in totals]).tolist()


def _are_integers(indices: Any) -> bool:
    return len(indices) > 0 and isinstance(indices[0], int | np.integer | Tensor) and np.ndim(indices[0]) == 0


def _total_of_indices(indices: Any) -> marks.Total:
    return marks.total_of(_scattered(indices)).tolist()


def _scattered(indices: Any) -> Tensor:
    """Give each index an erratic number, or sets of neighbours would have nearly equal sums."""
    return torch.from_numpy(np.sin(np.asarray(indices, dtype=np.float64) * 12.9898))


def _spread(length: int) -> list[int]:
    return sorted(set(np.linspace(0, length - 1, min(length, SAMPLES)).round().astype(int).tolist()))


def _sample(loader: DataLoader, places: list[int], indices: list[int]) -> marks.Samples:
    """Read some examples twice, each time with the same random numbers. A field that still differs tells nothing.

    They are read in a worker if the loader's are, since a data set may open files that must not be forked.
    """
    marker = _Marker(loader.dataset, loader.worker_init_fn, loader.collate_fn)
    options = {}
    if loader.num_workers:
        options = {"worker_init_fn": marker.begin, "multiprocessing_context": loader.multiprocessing_context}
    readings: tuple[marks.Samples, marks.Samples] = {}, {}
    with undisturbed(loader), rng.host_seeded(0):
        set_epoch(loader, 0)
        workers = min(loader.num_workers, 1)
        examples = iter(
            DataLoader(loader.dataset, sampler=indices * 2, num_workers=workers, collate_fn=marker.mark, **options)
        )
        marker.seed()
        for samples, place in itertools.product(readings, places):
            try:
                samples[str(place)] = next(examples)
            except Exception:  # an example that cannot be loaded is reported when training comes to it
                continue
        stop_workers(examples)
    return marks.without(readings[0], marks.differing_fields(*readings))


@dataclasses.dataclass
class _Marker:
    """The `worker_init_fn` and `collate_fn` of a loader that gives each example's mark."""

    dataset: Any
    user_init: Callable[[int], object] | None
    user_collate: Callable[[Any], Any]

    def begin(self, worker: int) -> None:
        """Prepare a worker."""
        if self.user_init is not None:
            self.user_init(worker)
        self.seed()

    def mark(self, examples: Any) -> marks.Mark:
        """Describe the one example in a batch, and seed the next."""
        try:
            example = examples[0] if isinstance(examples, list) else examples
            if isinstance(example, int | np.integer):  # an index, for which the user's function finds the data
                example = self.user_collate(examples)
            return marks.mark_of(example)
        finally:
            self.seed()

    def seed(self) -> None:
        """Put all generators that the data set may draw from in one fixed state."""
        rng.seed_host(0)
        for generator in generators_of(self.dataset):
            generators.seed(generator, 0)

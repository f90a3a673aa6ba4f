"""Where a run begins if it has no folder to resume from: at the first batch, or where the last `fit` left off."""

import dataclasses
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from fmpt.loop.data.loaders import DataPosition, has_examples, is_a_function, source_of
from fmpt.loop.data.order import Division, division_of
from fmpt.loop.data.reader import Reader
from fmpt.loop.data.rollouts import reader_of
from fmpt.loop.data.sharing import Sharing, first_position, sharing_of
from fmpt.loop.history import Row
from fmpt.loop.identity.datasets import Data, Description
from fmpt.loop.identity.runs import Identity, method_of, origin_of
from fmpt.loop.job import Job
from fmpt.loop.relocation import Place, Unreachable, among_examples
from fmpt.loop.store import Progress, Record, Store, in_a_new_run, record_in, runs_of
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, bookmark_of, layout_of, lineage_of, static_of


@dataclasses.dataclass
class Ledger:
    """All that a run with a folder records, and that does not change while it trains."""

    store: Store
    run: str
    runs: list[str]
    stage: int
    identity: Identity
    division: Division
    limits: list[int | None]
    phase: int = 0

    def record(self, state: State, progress: Progress, position: DataPosition) -> Record:
        """Describe the run as it stands. Collective."""
        mesh = layout_of(state).mesh
        origin, method, data = self.identity
        description = data.description
        if description.kind == "stream":  # rank 0 has been taking samples
            description = Description(**mesh.world.all_gather_object(dataclasses.asdict(description))[0])
        return Record(
            run=self.run,
            runs=self.runs,
            stage=self.stage,
            origin=origin,
            method=method,
            data=description,
            limits=self.limits,
            updates=int(state.step),
            progress=progress,
            place=Place.of(position, self.division, data, mesh),
            phase=self.phase,
        )


class Start(NamedTuple):
    """Where a run stands as the loop takes it over."""

    state: State
    progress: Progress
    reader: Reader
    rows: list[Row]
    identity: Identity | None = None
    ledger: Ledger | None = None
    is_saved: bool = True  # false if the folder must get this state, even if no call is made


class Unsaved(NamedTuple):
    """How far a run with a folder had come when it failed, beyond what its state's `lineage` says."""

    lineage: Any
    progress: Progress
    rows: list[Row]


class Bookmark(NamedTuple):
    """Where the `fit` that made a state left off."""

    position: DataPosition
    division: Division
    dataset: Callable[[], Any]  # a weak reference to the examples, if there are any
    function: Callable[[], Any] | None  # and to the data, if that is a function of the state
    reader: Reader | None  # kept open once `fit` is called repeatedly, so that no call reads earlier batches again
    unsaved: Unsaved | None

    @classmethod
    def of(cls, reader: Reader, keeps_it_open: bool, unsaved: Unsaved | None) -> "Bookmark":
        """Note where a reader stands."""
        source = source_of(reader.loader)
        dataset = _reference_to(source.dataset if has_examples(source) else None)
        function = _reference_to(source) if is_a_function(source) else None
        division = division_of(reader.loader, 1)
        return cls(reader.position, division, dataset, function, reader if keeps_it_open else None, unsaved)


def _reference_to(data: Any) -> Callable[[], Any]:
    try:
        return weakref.WeakMethod(data) if inspect.ismethod(data) else weakref.ref(data)
    except TypeError:  # as for a list
        return lambda: data


def identity_of(job: Job, state: State, sharing: Sharing) -> Identity:
    """Describe the run that would start from `state`. Collective."""
    record = record_in(lineage_of(state), "the state")
    origin = origin_of(state, parent=static_of(state).loaded if record is None else record.run)
    data = Data(job.batches, sharing.readers, layout_of(state).mesh)
    return Identity(origin, method_of(job.step, state, job.args, job.batches), data)


def without_a_folder(job: Job, state: State) -> Start:
    """A run that is counted in steps goes on within the pass that made `state`. Any other starts a new one."""
    mesh = layout_of(state).mesh
    bookmark = bookmark_of(state) if job.steps is not None else None
    saves = any(watcher.saves for watcher in job.watchers)
    reader = _open_reader(job, bookmark)
    identity = None
    if reader is None or saves:
        sharing = sharing_of(job.batches, job.shard, mesh)
    if saves:
        identity = identity_of(job, state, sharing)
        state = in_a_new_run(state, mesh)
    if reader is None and bookmark is not None:
        reader = _at_bookmark(job, bookmark, sharing, state)
    if reader is None:
        position = first_position(int(state.rng), job.batches, job.shard, mesh)
        reader = reader_of(job.batches, position, sharing.streams)
    return Start(state, Progress(), reader, [], identity)


def _open_reader(job: Job, bookmark: Bookmark | None) -> Reader | None:
    if bookmark is None or bookmark.reader is None:
        return None
    reader = bookmark.reader
    return reader if reader.loader is job.batches and reader.position is bookmark.position else None


def _at_bookmark(job: Job, bookmark: Bookmark, sharing: Sharing, state: State) -> Reader:
    """Go on in the same data, also with another batch size. Other data is read from its beginning."""
    position = bookmark.position
    beginning = position.at_start_of(position.epoch)
    if bookmark.function is not None or is_a_function(job.batches):
        is_the_same = bookmark.function is not None and job.batches == bookmark.function()
        return reader_of(job.batches, position if is_the_same else beginning, sharing.streams)
    division = division_of(job.batches, 1)
    if division != bookmark.division:
        source = source_of(job.batches)
        try:
            is_the_same = has_examples(source) and source.dataset is bookmark.dataset()
            position = among_examples(position, bookmark.division, division) if is_the_same else beginning
        except Unreachable:
            position = beginning
    reader = reader_of(job.batches, position, sharing.streams)
    with Vote(layout_of(state).mesh.world, "fmpt.fit") as vote:
        is_other = position.first is not None and reader.first_checksum() != position.first
        vote.submit(is_other=is_other)
    if not vote.result.any("is_other"):
        return reader
    if position.start:
        reader.close()
        return Reader(job.batches, beginning, sharing.streams)
    reader.move_to(beginning)
    return reader


def ledger_of(job: Job, store: Store, state: State, identity: Identity, sharing: Sharing) -> Ledger:
    """Make the ledger of a new run. Collective."""
    mesh = layout_of(state).mesh
    readers = identity.data.description.readers if identity.data.description.kind == "list" else sharing.readers
    with Vote(mesh.world, "fmpt.fit") as vote:
        division = division_of(job.batches, readers)
        try:
            calls = len(job.batches)
        except TypeError:
            calls = -1
        vote.submit(calls=calls)
    division = Division(**mesh.world.all_gather_object(dataclasses.asdict(division))[0])
    if vote.result.min("calls") >= 0 and identity.data.description.kind != "stream":  # whose length may be a guess
        division = dataclasses.replace(division, calls=int(vote.result.max("calls")))
    runs = runs_of(in_a_new_run(state, mesh))
    return Ledger(store, runs[-1], runs, 0, identity, division, [job.steps, job.epochs])

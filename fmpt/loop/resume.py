"""Decides what a folder means for a call of `fit`: a new run, the same one again, one that goes on, or another run."""

import contextlib
import dataclasses
from typing import Any

import optree
import torch

from fmpt.checkpoint import files
from fmpt.checkpoint.load import load
from fmpt.errors import CheckpointError
from fmpt.loop.data.loaders import DataPosition
from fmpt.loop.data.order import Division
from fmpt.loop.data.sharing import first_position, sharing_of
from fmpt.loop.history import Row
from fmpt.loop.identity.runs import other_function, other_method, other_origin, other_seed
from fmpt.loop.job import Job
from fmpt.loop.relocation import Place, Unreachable, relocated
from fmpt.loop.start import Ledger, Start, identity_of, ledger_of
from fmpt.loop.store import Progress, Record, Store, latest_in, record_in, runs_of
from fmpt.loop.trial import Trial
from fmpt.runtime import rng
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, bookmark_of, layout_of, lineage_of, with_lineage

_META = {"progress", "places", "history"}
_SHORT_META = {"key", "epoch", "batch", "rows"}  # format 1 has both


def with_a_folder(job: Job, state: State, store: Store) -> Start:
    """Find where the run stands. Nothing in the folder is changed. Collective."""
    mesh = layout_of(state).mesh
    saved = latest_in(store.root, mesh)
    sharing = sharing_of(job.batches, job.shard, mesh)
    ledger = ledger_of(job, store, state, identity_of(job, state, sharing), sharing)
    with contextlib.closing(Trial(job.batches, sharing.streams, mesh)) as trial:
        resumption = _Resumption(job, state, ledger, trial)
        if saved is None:
            return resumption.afresh()
        latest = record_in(saved.lineage, saved.path)
        if not isinstance(saved.meta, dict) or set(saved.meta) not in (_META, _SHORT_META):
            raise CheckpointError(
                f"{saved.path} was not saved by fmpt.fit. Use fmpt.load on it, and give fit a new folder."
            )
        if latest is None or set(saved.meta) == _SHORT_META:
            return resumption.of_format_1(saved.meta)
        if latest.run in runs_of(state):
            return resumption.of_a_descendant(latest, saved.meta)
        return resumption.of_the_same_script(latest, saved.meta)


class _Resumption:
    """The ways in which a run can begin in its folder. Each is collective."""

    def __init__(self, job: Job, state: State, ledger: Ledger, trial: Trial) -> None:
        self.job = job
        self.state = state
        self.store = ledger.store
        self.mesh = layout_of(state).mesh
        self.ledger = ledger
        self.data = ledger.identity.data
        self.trial = trial

    def afresh(self) -> Start:
        """Begin at the first batch, with no calls made."""
        position = first_position(int(self.state.rng), self.job.batches, self.job.shard, self.mesh)
        return self._start(self.state, Progress(), position, [])

    def of_the_same_script(self, latest: Record, meta: dict[str, Any]) -> Start:
        """Resume from the folder's state, if the state that was given is what its run began with."""
        origin, method, _ = self.ledger.identity
        if latest.progress.diverged and not latest.updates and latest.origin.shapes == origin.shapes:
            return self.afresh()  # the folder has nothing that was learnt
        has_other_length = self.ledger.division.calls != latest.place.division.calls
        has_other_length |= any(map(_is_above, self.ledger.limits, latest.limits))
        if cause := other_origin(latest.origin, origin, self.state):
            raise self._refusal(f"holds a run with {cause}")
        cause = other_method(latest.method, method, latest.updates, has_other_length) or self._other_data(latest)
        if cause is None and self._has_ended(latest):  # its weights would pass for the result of this call
            cause = other_function(latest.method, method) or other_seed(latest.origin, origin)
            cause = cause or _other_batch_size(latest.place, self.ledger.division, self.mesh)
        if cause is not None and latest.phase:
            raise CheckpointError(
                f"{self.store.root} holds phase {latest.phase + 1} of a run, with {cause}. Nothing in it has changed. "
                "To go on, skip the earlier calls of fit, and pass the next one the state of "
                f"fmpt.load({str(self.store.root)!r}, like=state). A script that gives each phase a new folder can "
                "be started again as it is."
            )
        if cause is not None:
            raise self._refusal(f"holds a run with {cause}")
        try:
            position = self._position_in(latest)
        except Unreachable as error:
            raise self._refusal(f"holds a run that cannot go on from the same row with this loader: {error}") from None
        state = load(self.store.root, self.state)
        self._take_over(latest, latest.runs)
        rows = self.store.read_history(meta["history"], latest.progress.calls)
        return self._start(state, latest.progress, position, rows)

    def of_a_descendant(self, latest: Record, meta: dict[str, Any]) -> Start:
        """Go on from the state that was given, at the place where it left the run."""
        own, recent_rows = self._own_record(latest)
        self._take_over(own, runs_of(self.state))
        self._require_no_second_branch(own, latest)
        position = own.place.own(self.mesh, self.ledger.division.readers)
        has_ended = self._has_ended(own)
        has_other_data = self._other_data(own) is not None
        if has_other_data or self._other_settings(own):
            self.ledger.phase += 1
            if has_ended:
                self.ledger.stage = latest.stage + 1
                return self.afresh()
        position = position.at_start_of(_next_epoch(own.place))
        if not has_other_data:
            with contextlib.suppress(Unreachable):
                position = self._position_in(own)
        rows = self.store.read_history(meta["history"] if own.stage == latest.stage else {}, own.progress.calls)
        last_saved = rows[-1]["call"] if rows else 0
        rows += [dict(row) for row in recent_rows if row["call"] > last_saved]
        is_saved = not has_ended or (own.progress == latest.progress and self._is_the_folders_state())
        return self._start(self.state, own.progress, position, rows)._replace(is_saved=is_saved)

    def of_format_1(self, meta: dict[str, Any]) -> Start:
        """Resume from a folder that has no record of its run. Only a pass's first batch tells its data."""
        try:
            if "rows" in meta:  # the short form
                calls = len(meta["rows"])
                progress = Progress(calls=calls, reviewed=calls, validated=calls)
                positions = [DataPosition(meta["key"], meta["epoch"], meta["batch"])]
            else:
                progress = Progress(**meta["progress"])
                positions = [DataPosition(*fields) for fields in meta["places"]]
            position = positions[self.mesh.data_rank if len(positions) == self.mesh.data_ranks else 0]
        except (TypeError, IndexError) as error:
            raise files.damaged(self.store.root, f"its record of the run cannot be read ({error!r})") from None
        if len(positions) not in (1, self.mesh.data_ranks):
            position = position._replace(loader=None)
        state = load(self.store.root, self.state)
        descends = _has_stepped_on_from(self.state, state)
        if descends:
            state = self.state
            origin = dataclasses.replace(self.ledger.identity.origin, calls=int(state.calls) - progress.calls)
            self.ledger.identity = self.ledger.identity._replace(origin=origin)
        if not self.trial.begins_as_before(position):
            if not descends:
                raise self._refusal(
                    f"holds a run with other data, batch size or ranks: pass {position.epoch} began with another batch"
                )
            position = position.at_start_of(position.epoch)
        rows = meta["rows"] if "rows" in meta else self.store.read_history(meta["history"], progress.calls)
        return self._start(state, progress, position, rows)

    def _start(self, state: State, progress: Progress, position: DataPosition, rows: list[Row]) -> Start:
        reader = self.trial.reader_at(position)
        reader.notes_heads = True
        if progress.stopped_by not in self.job.callbacks:
            progress.stopped_by = None
        state = with_lineage(state, self.ledger.record(state, progress, position).as_json())
        return Start(state, progress, reader, rows, self.ledger.identity, self.ledger)

    def _own_record(self, latest: Record) -> tuple[Record, list[Row]]:
        """Give how far the given state has come in the run. One that was recovered also has rows that no file has."""
        lineage = lineage_of(self.state)
        own = record_in(lineage, "the state")
        if own is None or own.run != latest.run:
            return latest, []
        bookmark = bookmark_of(self.state)
        if bookmark is None or bookmark.unsaved is None or bookmark.unsaved.lineage is not lineage:
            return own, []
        place = Place.of(bookmark.position, own.place.division, self.data, self.mesh)
        progress = dataclasses.replace(bookmark.unsaved.progress)
        return dataclasses.replace(own, progress=progress, place=place), bookmark.unsaved.rows

    def _require_no_second_branch(self, own: Record, latest: Record) -> None:
        """A sweep that starts each try from one earlier state would prune the checkpoints of the try before."""
        if own.method == latest.method and own.data.totals == latest.data.totals and own.stage == latest.stage:
            return
        causes = []
        for record in (own, latest):
            causes.append(self._other_settings(record) or self.data.differs_from(record.data))
        if all(causes):
            raise self._refusal(f"has gone on from this state already, and with other settings: {causes[1]}")

    def _take_over(self, record: Record, runs: list[str]) -> None:
        ledger = self.ledger
        ledger.run = record.run
        ledger.runs = [*(run for run in runs if run != record.run), record.run]
        ledger.stage = record.stage
        ledger.phase = record.phase
        ledger.identity = ledger.identity._replace(origin=record.origin)

    def _other_settings(self, record: Record) -> str | None:
        method = self.ledger.identity.method
        return other_method(record.method, method) or other_function(record.method, method)

    def _has_ended(self, record: Record) -> bool:
        """Tell whether this call would make no step from where `record` stands."""
        job = self.job
        progress = record.progress
        epoch = _next_epoch(record.place)
        if job.steps is not None and progress.calls >= job.steps:
            return True
        return progress.stopped_by in job.callbacks or (job.epochs is not None and epoch >= job.epochs)

    def _refusal(self, what: str) -> CheckpointError:
        root = self.store.root
        return CheckpointError(
            f"{root} {what}. Nothing in it has changed. To start afresh, give fit a new folder, or delete this one. "
            f"To go on from its weights all the same, pass fit the state of fmpt.load({str(root)!r}, like=state)."
        )

    def _position_in(self, record: Record) -> DataPosition:
        position = relocated(record.place, self.ledger.division, self.data, self.mesh)
        return self.trial.checked(position, has_passes=position.epoch > 0 or self.job.epochs is not None)

    def _other_data(self, record: Record) -> str | None:
        stored = record.data
        present = self.data.description
        cause = self.data.differs_from(stored, record.place.beginning())
        if cause is None and present.kind == "stream" and stored.samples and stored.readers == present.readers:
            cause = self.trial.difference(stored, record.place.own(self.mesh, present.readers))
        if cause is not None:
            return f"other data: {cause}"
        self.data.is_that_of(stored)
        return None

    def _is_the_folders_state(self) -> bool:
        try:
            stored = load(self.store.root, self.state)
        except CheckpointError:  # the state has been given other parts
            return False
        with Vote(self.mesh.world, "fmpt.fit") as vote:
            vote.submit(differs=not all(map(torch.equal, _trained_values(stored), _trained_values(self.state))))
        return not vote.result.any("differs")


def _trained_values(state: State) -> list[torch.Tensor]:
    parts = state.master, state.opt_state, state.buffers, state.extras, state.calls, state.lr_factor
    return optree.tree_leaves(parts, namespace="fmpt")


def _next_epoch(place: Place) -> int:
    """Give the pass that the next batch is in. All ranks are in the same."""
    position = place.positions[0]
    if not position.start and position.batch == place.division.calls:
        return position.epoch + 1
    return position.epoch


def _other_batch_size(place: Place, division: Division, mesh: Mesh) -> str | None:
    """Say how the batch size has changed. On other ranks, the same script may well choose another."""
    before = place.division.size
    if place.data_ranks != mesh.data_ranks or None in (before, division.size) or before == division.size:
        return None
    return f"another batch size: it was {before}, and is now {division.size}"


def _is_above(limit: int | None, before: int | None) -> bool:
    return before is not None and (limit is None or limit > before)


def _has_stepped_on_from(state: State, stored: State) -> bool:
    """Tell by their random keys, of which each call derives the next."""
    calls = int(state.calls) - int(stored.calls)
    key = int(stored.rng)
    for _ in range(calls):
        key = rng.derive(key)
    return calls >= 0 and key == int(state.rng)

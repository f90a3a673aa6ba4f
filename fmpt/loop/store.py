"""The folder that `fit` saves in and resumes from, and the record of the run that it keeps beside the state."""

import contextlib
import dataclasses
import errno
import fcntl
import json
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fmpt.checkpoint import files, folder
from fmpt.checkpoint.save import save
from fmpt.errors import CheckpointError
from fmpt.loop.history import Journal, Row
from fmpt.loop.identity.datasets import Description
from fmpt.loop.identity.runs import Method, Origin
from fmpt.loop.relocation import Place
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, lineage_of, with_lineage

_LOCK = "fmpt-run.lock"
_FIELDS_IN_META = 6  # of a position. The record has them all.


@dataclasses.dataclass
class Progress:
    """All of a run but its state and its position in the data. It is JSON, and equal on all ranks."""

    calls: int = 0
    reviewed: int = 0  # the last call that the callbacks have seen
    validated: int = 0  # the last call after which the state was validated
    memories: dict[str, Any] = dataclasses.field(default_factory=dict)  # by callback
    stopped_by: str | None = None
    diverged: int = 0  # the last call after which `fit` has raised for skipped steps


@dataclasses.dataclass
class Record:
    """A run, and how far it has come. A state carries it as its lineage, and so into checkpoints."""

    run: str  # a random token
    runs: list[str]  # those of all runs that the state descends from, the newest last
    stage: int  # how often the counts have started again
    origin: Origin
    method: Method
    data: Description
    limits: list[int | None]  # `steps` and `epochs`
    updates: int  # `state.step`
    progress: Progress
    place: Place
    phase: int = 0  # how often the run has gone on with other settings

    def as_json(self) -> dict[str, Any]:
        """Give a copy that shares nothing with this."""
        return json.loads(json.dumps(dataclasses.asdict(self)))


def runs_of(state: State) -> list[str]:
    """List the runs that a state descends from."""
    return list((lineage_of(state) or {}).get("runs", []))


def in_a_new_run(state: State, mesh: Mesh) -> State:
    """Give the state a lineage that ends in a new token. Collective."""
    token = mesh.world.all_gather_object(secrets.token_hex(8))[0]
    return with_lineage(state, (lineage_of(state) or {}) | {"runs": [*runs_of(state), token]})


def record_in(lineage: Any, source: object) -> Record | None:
    """Read a lineage. That of a run without a folder has no record."""
    if not isinstance(lineage, dict) or "place" not in lineage:
        return None
    try:
        return Record(
            run=lineage["run"],
            runs=list(lineage["runs"]),
            stage=lineage["stage"],
            origin=Origin(**lineage["origin"]),
            method=Method(**lineage["method"]),
            data=Description(**lineage["data"]),
            limits=lineage["limits"],
            updates=lineage["updates"],
            progress=Progress(**lineage["progress"]),
            place=Place.from_json(lineage["place"]),
            phase=lineage.get("phase", 0),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise files.damaged(Path(str(source)), f"its record of the run cannot be read ({error!r})") from None


class Store:
    """A run's folder: a series of checkpoints, and the files of its history."""

    def __init__(self, root: Path, keep: int, frozen: bool | None, mesh: Mesh) -> None:
        self.root = root
        self.keep = keep
        self.frozen = frozen
        self.journal = Journal(root, {})
        self._mesh = mesh

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Check that the folder can be written, and keep other jobs' runs out of it meanwhile. Collective."""
        with contextlib.ExitStack() as stack:
            with Vote(self._mesh.world, "fmpt.fit"), folder.explained("save to", self.root):
                folder.require_writable(self.root, self.keep)
                if self._mesh.rank == 0:
                    stack.enter_context(_locked(self.root))
            yield

    def read_history(self, lengths: dict[str, int], calls: int) -> list[Row]:
        """Give the rows of a run's first `calls` calls, and append to those from now on. Collective."""
        self.journal = Journal(self.root, lengths)
        with Vote(self._mesh.world, "fmpt.fit"):
            return self.journal.read(calls)

    def save(self, state: State, record: Record, rows: list[Row], prunes: bool) -> State:
        """Save the new rows of the history, and a checkpoint. Gives the state with its new lineage. Collective."""
        world = self._mesh.world
        with Vote(world, "fmpt.fit"), folder.explained("save to", self.root):
            if world.rank == 0:
                self.journal.write(rows)
        history = world.all_gather_object(self.journal.lengths)[0]
        lineage = record.as_json()
        places = [position[:_FIELDS_IN_META] for position in record.place.positions]
        meta = {"progress": lineage["progress"], "places": places, "history": history}
        state = with_lineage(state, lineage)
        save(state, self.root, meta=meta, keep=self.keep if prunes else sys.maxsize, frozen=self.frozen)
        return state


class Saved(NamedTuple):
    """What a checkpoint's manifest says of the run that saved it."""

    path: str
    meta: Any
    lineage: Any


def latest_in(root: Path, mesh: Mesh) -> Saved | None:
    """Find the newest checkpoint in a folder, as rank 0 sees it. Collective."""
    saved = None
    with Vote(mesh.world, "fmpt.fit"):
        found = folder.latest(root) if mesh.rank == 0 else None
        if found is not None:
            body = folder.manifest(found)
            saved = Saved(str(found), body.get("meta"), body.get("lineage"))
    fields = mesh.world.all_gather_object(saved)[0]
    if fields is None:
        return None
    return Saved(*fields)


@contextlib.contextmanager
def _locked(root: Path) -> Iterator[None]:
    """The lock ends with this process. A loader's workers do not inherit it, as they would one of `flock`."""
    path = root / _LOCK
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # any other is from a file system without locks
                raise CheckpointError(
                    f"Another job is running fit in {root}. Wait until it ends, or give each run its own folder."
                ) from None
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()

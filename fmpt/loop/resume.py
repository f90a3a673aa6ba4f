"""The folder that `fit` saves in and resumes from, and what it keeps there beside the state."""

import dataclasses
from pathlib import Path
from typing import Any

from fmpt.checkpoint import folder
from fmpt.checkpoint.load import load_with_meta
from fmpt.checkpoint.save import save
from fmpt.errors import CheckpointError
from fmpt.loop.data import DataPosition
from fmpt.loop.history import Journal, Row
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of


@dataclasses.dataclass
class Progress:
    """All of a run but its state and its position in the data. It is JSON, and equal on all ranks."""

    calls: int = 0
    reviewed: int = 0  # the last call that the callbacks have seen
    validated: int = 0  # the last call after which the state was validated
    memories: dict[str, Any] = dataclasses.field(default_factory=dict)  # by callback
    stopped_by: str | None = None


def worth_saving_frozen(state: State) -> bool:
    """Tell whether to save frozen weights. Not if they are most of the model, as when training an adapter or a head."""
    layout = layout_of(state)
    trained = sum(weight.size.numel() for weight in layout.trained)
    total = sum(weight.size.numel() for weight in layout.weights)
    return 2 * trained >= total


class Store:
    """A run's folder: a series of checkpoints, and the files of its history."""

    def __init__(self, root: Path, keep: int, frozen: bool) -> None:
        self.root = root
        self.keep = keep
        self.frozen = frozen
        self._journal = Journal(root, {})

    def resume(self, like: State) -> tuple[State, Progress, DataPosition, list[Row]] | None:
        """Load the latest checkpoint, if there is one. Collective."""
        mesh = layout_of(like).mesh
        with Vote(mesh.world, "fmpt.fit"):
            folder.require_writable(self.root, self.keep)
            found = folder.latest(self.root)
        if not mesh.world.all_gather_object(found is not None)[0]:
            return None
        state, meta = load_with_meta(self.root, like)
        if isinstance(meta, dict) and set(meta) == {"key", "epoch", "batch", "rows"}:  # format 1's short form
            calls = len(meta["rows"])
            progress = Progress(calls=calls, reviewed=calls, validated=calls)
            return state, progress, DataPosition(meta["key"], meta["epoch"], meta["batch"]), meta["rows"]
        if not isinstance(meta, dict) or set(meta) != {"progress", "places", "history"}:
            raise CheckpointError(f"{found} was not saved by fmpt.fit. Use fmpt.load on it, and give fit a new folder.")
        self._journal = Journal(self.root, meta["history"])
        positions = [DataPosition(*fields) for fields in meta["places"]]
        position = _own_position(positions, mesh.data_rank, mesh.data_ranks)
        return state, Progress(**meta["progress"]), position, self._journal.read()

    def save(self, state: State, progress: Progress, position: DataPosition, rows: list[Row]) -> None:
        """Save a checkpoint with every rank's position, and the new rows of the history. Collective."""
        mesh = layout_of(state).mesh
        with Vote(mesh.world, "fmpt.fit"), folder.explained("save to", self.root):
            if mesh.rank == 0:
                self._journal.write(rows)
        by_data_rank = dict(mesh.world.all_gather_object([mesh.data_rank, position]))
        positions = list(by_data_rank.values())
        if all(each == positions[0] for each in positions):
            positions = positions[:1]
        meta = {"progress": dataclasses.asdict(progress), "places": positions, "history": self._journal.lengths}
        save(state, self.root, meta=meta, keep=self.keep, frozen=self.frozen)


def _own_position(positions: list[DataPosition], data_rank: int, data_ranks: int) -> DataPosition:
    """With another number of ranks, each of which read its own rows, only the count of batches means anything."""
    if len(positions) == data_ranks:
        return positions[data_rank]
    if len(positions) == 1:
        return positions[0]
    return positions[0]._replace(loader=None)

"""The callback `keep_best`. Its folder says what the best score is, so that a later `fit` starts from that."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fmpt.checkpoint import files, folder
from fmpt.checkpoint.save import save
from fmpt.errors import CheckpointError, ConfigError
from fmpt.loop.identity.datasets import Data, Description
from fmpt.loop.identity.runs import Method, Origin, other_function, other_method, other_origin, other_seed
from fmpt.loop.run import Run, Setup, Watcher
from fmpt.loop.store import Saved, latest_in, runs_of
from fmpt.sharding.comm.vote import Vote
from fmpt.state import layout_of, lineage_of, with_lineage

_WAYS_ON = "Give this keep_best a new folder, or delete that one."


class KeepBest(Watcher):
    """Saves each state whose score beats that of the state in `path`.

    The saved state's lineage has the key "best", with the metric and the run that the score is of.
    """

    saves = True

    def __init__(self, path: Path, metric: str, mode: str) -> None:
        super().__init__("keep_best", metric, mode)
        self.path = path
        self._of_the_run: dict[str, Any] = {}

    def prepare(self, setup: Setup) -> None:
        """Raise unless the folder can be written, and holds nothing or a best that this run's scores compare with."""
        assert setup.identity is not None
        mesh = layout_of(setup.state).mesh
        with Vote(mesh.world, "fmpt.fit"):
            if setup.checkpoint is not None and setup.checkpoint.resolve() == self.path.resolve():
                raise ConfigError(
                    f"keep_best and checkpoint= both have the folder {self.path}. Give keep_best one of its own, such "
                    f"as {self.path / 'best'}."
                )
            folder.require_writable(self.path, None)
        held_out = None
        if not callable(setup.validation) and not isinstance(setup.validation, Mapping):
            held_out = Data(setup.validation, mesh.data_ranks, mesh)
        saved = latest_in(self.path, mesh)
        if saved is not None:
            self._best_in(saved)
            cause = _other_run(saved, setup, held_out)
            if cause is not None:
                raise CheckpointError(f"{self.path} holds the best state of a run with {cause}. {_WAYS_ON}")
        origin, method, data = setup.identity
        parts: dict[str, Any] = {"origin": origin, "method": method, "data": data.description}
        if held_out is not None:
            parts["held_out"] = held_out.description
        self._of_the_run = json.loads(json.dumps({name: dataclasses.asdict(part) for name, part in parts.items()}))

    def __call__(self, run: Run) -> None:
        if not run.validated:
            return
        row = run.metrics
        key = self.key_in(row)
        saved = latest_in(self.path, layout_of(run.state).mesh)
        best = None if saved is None else self._best_in(saved)
        if self.beats(row[key], best):
            lineage = (lineage_of(run.state) or {}) | {"best": {"key": key, "mode": self.mode, **self._of_the_run}}
            save(with_lineage(run.state, lineage), self.path, meta=row, frozen=None)

    def _best_in(self, saved: Saved) -> float | None:
        """Give the score that a checkpoint was kept for, if that is of this metric."""
        row = saved.meta if isinstance(saved.meta, dict) else {}
        try:
            key = self.key_in(row)
        except ConfigError:
            key = None
        note = _note_in(saved)
        if note and (note.get("key"), note.get("mode")) != (key, self.mode):
            raise CheckpointError(
                f"{self.path} holds the best state by {note.get('key')} with mode={note.get('mode')!r}, and this "
                f"keep_best watches metric={self.metric!r} with mode={self.mode!r}. {_WAYS_ON}"
            )
        if key is None or not isinstance(row[key], int | float):
            raise CheckpointError(
                f"{self.path} holds a checkpoint without a score {self.metric!r}, which keep_best would replace. "
                f"{_WAYS_ON}"
            )
        return None if math.isnan(row[key]) else row[key]


def _note_in(saved: Saved) -> dict[str, Any]:
    """Give what `KeepBest` has noted in a checkpoint. One of format 1 has nothing."""
    if not isinstance(saved.lineage, dict) or not isinstance(saved.lineage.get("best"), dict):
        return {}
    return saved.lineage["best"]


def _other_run(saved: Saved, setup: Setup, held_out: Data | None) -> str | None:
    """An earlier or later phase of the saved state's run may differ in anything but how it is scored."""
    assert setup.identity is not None
    note = _note_in(saved)
    if "origin" not in note:
        return None
    try:
        origin = Origin(**note["origin"])
        method = Method(**note["method"])
        data = Description(**note["data"])
        scored_on = Description(**note["held_out"]) if "held_out" in note else None
        own_runs = runs_of(setup.state)
        is_a_phase = saved.lineage["runs"][-1] in own_runs or own_runs[-1] in saved.lineage["runs"]
    except (LookupError, TypeError) as error:
        raise files.damaged(Path(saved.path), f"its record of the run cannot be read ({error!r})") from None
    if held_out is not None and scored_on is not None:
        is_comparable = (scored_on.kind, scored_on.readers) == (held_out.description.kind, held_out.description.readers)
        if is_comparable and (cause := held_out.differs_from(scored_on)):
            return f"other validation data: {cause}"
    if is_a_phase:
        is_scored_by_the_loss = held_out is not None and note["key"] == "validation/loss"
        return other_function(method, setup.identity.method, ("loss",)) if is_scored_by_the_loss else None
    cause = other_origin(origin, setup.identity.origin, setup.state)
    cause = cause or other_method(method, setup.identity.method, may_stretch=True)
    cause = cause or other_function(method, setup.identity.method) or other_seed(origin, setup.identity.origin)
    if cause is None and (cause := setup.identity.data.differs_from(data)):
        return f"other data: {cause}"
    return cause

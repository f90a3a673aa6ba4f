"""`fmpt.save`: each rank writes its own part, and rank 0 commits them all at once."""

import contextlib
import functools
import json
import os
import secrets
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

from fmpt.checkpoint import attributes, files, folder, parts
from fmpt.checkpoint.background import Saving, finish
from fmpt.checkpoint.frozen import describe
from fmpt.errors import CheckpointError, require_count, require_flag, require_path
from fmpt.runtime.interrupts import uninterrupted
from fmpt.sharding.comm.connections import Disconnected
from fmpt.sharding.comm.group import Group
from fmpt.sharding.comm.mesh import background_group
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, conformed, frozen_of, layout_of, lineage_of, require_state, template_of
from fmpt.step.contents import absent, contents

AnyPath = str | os.PathLike


class _Job(NamedTuple):
    """One rank's side of a save."""

    path: Path  # as the user gave it
    root: Path  # the same, even if the working directory changes during a background save
    keep: int | None
    body: dict[str, Any]
    changing: parts.Part
    frozen: parts.Part


@overload
def save(
    state: State, path: AnyPath, *, meta: Any = ..., frozen: bool | None = ..., keep: int | None = ...
) -> Path: ...
@overload
def save(
    state: State,
    path: AnyPath,
    *,
    meta: Any = ...,
    frozen: bool | None = ...,
    keep: int | None = ...,
    background: Literal[True],
) -> Saving: ...
@uninterrupted
def save(
    state: State,
    path: AnyPath,
    *,
    meta: Any = None,
    frozen: bool | None = True,
    keep: int | None = None,
    background: bool = False,
) -> Path | Saving:
    """Write the whole state to the folder `path`, atomically replacing a checkpoint that is there. Collective.

    `meta` is the user's own JSON; rank 0's is kept. Frozen weights are written once for each folder. `frozen=None`
    leaves out those that the model's own files hold, and `frozen=False` those that are as `step.init` took them. With
    `keep`, the checkpoint is the next of a series inside `path`, of which the last `keep` stay. With `background`,
    this copies the state to host memory and returns; call `.wait()` on the result.
    """
    layout = layout_of(require_state(state, "fmpt.save"))
    world = layout.mesh.world
    with Vote(world, "fmpt.save") as vote:
        finish()
        if keep is not None:
            require_count("keep", keep)
        if frozen is not None:
            require_flag("frozen", frozen)
        require_flag("background", background)
        root = require_path("path", path)
        state = conformed(state)
        edits = attributes.encode(state)
        body = _description(state, meta)
        vote.same = f"path={root}\nfrozen={frozen}\nkeep={keep}\nbackground={background}\n{layout.text}"
        vote.same += f"\na state after {int(state.calls)} calls"
    body["attributes"], their_tensors = attributes.of_all_ranks(state, edits)
    frozen_weights = frozen_of(state)
    body |= describe(state, frozen_weights, frozen)
    with Vote(world, "fmpt.save"):
        own = parts.changing(state, their_tensors)
        own_frozen = parts.frozen(frozen_weights, body["frozen"])
        if background:  # the next step may be a donating one
            own = own.on_host()
        if background and template_of(state).live is not None:  # only an attached model writes to frozen weights
            own_frozen = own_frozen.on_host()
    job = _Job(root, root.absolute(), keep, body, own, own_frozen)
    if background:
        return Saving(functools.partial(_write, background_group(layout.mesh), job))
    return _write(world, job)


def _description(state: State, meta: Any) -> dict[str, Any]:
    layout = layout_of(state)
    try:
        meta = json.loads(json.dumps(meta))
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"meta must be JSON: {error}. Turn tensors into numbers or lists first.") from None
    return {
        "meta": meta,
        "lineage": lineage_of(state),
        "weights": {weight.name: {"shape": weight.shape, "split": weight.split} for weight in layout.weights},
        "trained": list(state.master),
        "loss_scale": layout.policy.loss_scale,
        "contents": list(contents(state)),
        "absent": absent(state),
    }


def _write(world: Group, job: _Job) -> Path:
    with contextlib.ExitStack() as lock:
        with Vote(world, "fmpt.save"), folder.explained("save to", job.root):
            chosen = None
            if world.rank == 0:
                job.root.mkdir(parents=True, exist_ok=True)
                lock.enter_context(folder.locked(job.root, writes=True))
                target, previous = folder.prepare(job.root, job.keep, job.body["weights"])
                job.body["place"] = folder.place_of(job.root, target)
                job.body["files"] = _reuse_frozen(previous, target, job.body)
                chosen = [str(target.relative_to(job.root)), secrets.token_hex(8), bool(job.body["files"])]
        where, token, has_frozen = world.all_gather_object(chosen)[0]
        own = {f"fmpt-{token}-rank{world.rank:05d}.safetensors": job.changing}
        if job.frozen.tensors and not has_frozen:
            own[f"fmpt-{token}-frozen{world.rank:05d}.safetensors"] = job.frozen
        _write_into(world, job.root / where, token, job.body, own)
        with Vote(world, "fmpt.save"), folder.explained("save to", job.root):
            if job.keep and world.rank == 0:
                folder.prune(job.root, job.keep)
    return job.path / where


def _reuse_frozen(previous: folder.Checkpoint | None, target: Path, body: dict[str, Any]) -> dict[str, Any]:
    """Take over the previous checkpoint's files of frozen weights, if they hold these. Gives their records.

    In a series they are hard links, so each checkpoint is whole by itself, and any can be deleted or copied.
    """
    if previous is None or not body["frozen"] or previous.body["frozen"] != body["frozen"]:
        return {}
    before = previous.body["weights"]
    if any(tuple(before[name]["shape"]) != body["weights"][name]["shape"] for name in body["frozen"]):
        return {}
    records = {name: record for name, record in previous.body["files"].items() if "-frozen" in name}
    try:
        if not all(_is_untouched(previous.folder / name, record) for name, record in records.items()):
            return {}
        if target != previous.folder:
            for name in records:
                os.link(previous.folder / name, target / name)
    except OSError:  # a file is gone, or the file system has no hard links
        return {}
    body["weights"] |= {name: before[name] for name in body["frozen"]}  # with the split that they were saved under
    return records


def _is_untouched(file: Path, record: dict[str, Any]) -> bool:
    status = file.lstat()
    return (status.st_size, status.st_mtime_ns) == (record["bytes"], record["modified"])


def _write_into(world: Group, target: Path, token: str, body: dict[str, Any], own: dict[str, parts.Part]) -> None:
    try:
        with Vote(world, "fmpt.save"), folder.explained("save to", target):
            own_records = {name: part.write(target / name) for name, part in own.items()}
    except Disconnected:
        raise  # rank 0 may yet commit, so this rank's files must stay
    except Exception:
        if world.rank == 0:
            folder.sweep(target)
        raise
    records: dict[str, Any] = {}
    for of_one_rank in world.all_gather_object(own_records):
        records |= of_one_rank
    with Vote(world, "fmpt.save"), folder.explained("save to", target):
        if world.rank == 0:
            try:
                for name, record in records.items():
                    files.check_size(target / name, record)
                    record["modified"] = (target / name).stat().st_mtime_ns
                folder.commit(target, token, body | {"files": records | body["files"]})
            finally:
                folder.sweep(target)

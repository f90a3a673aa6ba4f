"""`fmpt.save`: each rank writes its own part, and rank 0 commits them all at once."""

import contextlib
import functools
import json
import os
import secrets
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from fmpt.checkpoint import attributes, base, files, folder
from fmpt.checkpoint.background import Saving, finish
from fmpt.errors import CheckpointError, require_count, require_flag, require_path
from fmpt.ops.stored import NOTHING, Stored, codec_of, copied, decoded
from fmpt.runtime.interrupts import uninterrupted
from fmpt.sharding.comm.connections import Disconnected
from fmpt.sharding.comm.group import Group
from fmpt.sharding.comm.mesh import background_group
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import HOST
from fmpt.state import State, conformed, layout_of, lineage_of, require_state
from fmpt.step.contents import absent, contents

AnyPath = str | os.PathLike


class _Values(NamedTuple):
    """A tensor to write. One that is encoded is decoded only as it is written."""

    stored: Stored
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "_Values":
        """Wrap a plain tensor."""
        return cls(tensor, tuple(tensor.shape))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in the file."""
        return self.stored.dtype if isinstance(self.stored, Tensor) else torch.float32

    def on_host(self) -> "_Values":
        """Copy the values to host memory, still encoded."""
        return self._replace(stored=copied(self.stored, HOST))

    def read(self) -> Tensor:
        """Give the values as a plain tensor."""
        if isinstance(self.stored, Tensor):
            return self.stored
        return decoded(self.stored)[: self.shape[0]]


class _Part(NamedTuple):
    """What one rank writes."""

    tensors: dict[str, _Values]
    starts: dict[str, int]  # for each piece of a weight, where it begins in the flattened part of `cell`
    cell: tuple[int, int]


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

    `meta` is the user's own JSON; rank 0's is kept. `frozen=False` leaves out the frozen weights. With `keep`, the
    checkpoint is the next of a series inside `path`, of which the last `keep` stay. With `background`, this copies
    the state to host memory and returns; call `.wait()` on the result.
    """
    layout = layout_of(require_state(state, "fmpt.save"))
    world = layout.mesh.world
    with Vote(world, "fmpt.save") as vote:
        finish()
        if keep is not None:
            require_count("keep", keep)
        if frozen is None:
            frozen = True
        require_flag("frozen", frozen)
        require_flag("background", background)
        root = require_path("path", path)
        state = conformed(state)
        edits, their_tensors = attributes.encode(state)
        body = _description(state, meta, frozen)
        part = _part(state, frozen, their_tensors)
        vote.same = f"path={root}\nfrozen={frozen}\nkeep={keep}\nbackground={background}\n{layout.text}"
        vote.same += f"\na state after {int(state.calls)} calls"
        if background:  # the next step may be a donating one
            part = part._replace(tensors={key: values.on_host() for key, values in part.tensors.items()})
    body["attributes"] = attributes.of_all_stages(state, edits)
    if not frozen:
        body["base"] = base.sketch(state)
    if background:
        return Saving(functools.partial(_write, background_group(layout.mesh), root, keep, body, part))
    return _write(world, root, keep, body, part)


def _description(state: State, meta: Any, frozen: bool) -> dict[str, Any]:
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
        "frozen": bool(frozen),
        "loss_scale": layout.policy.loss_scale,
        "contents": list(contents(state)),
        "absent": absent(state),
    }


def _part(state: State, frozen: bool, others: dict[str, Tensor]) -> _Part:
    """Each value is written once. Ranks that hold the same values share out the work."""
    layout = layout_of(state)
    tensors = {key: _Values.of(tensor) for key, tensor in others.items()}
    starts = {}
    for path, item in contents(state).items():
        if not isinstance(item, Flat):
            if layout.mesh.rank == 0:
                tensors[path] = _Values.of(item)
            continue
        buckets = layout.trainable
        if path == "params":  # the trainable ones follow from the masters
            buckets = layout.buckets[len(layout.trainable) :] if frozen else ()
        for bucket in filter(layout.is_primary_copy, buckets):
            share = layout.share(bucket)
            for weight in bucket.weights:
                stored, span = item.held(weight, share)
                if len(stored) and codec_of(stored) != NOTHING:
                    key = f"{path}/{weight.name}"
                    tensors[key] = _Values(stored, (span.stop - span.start,))
                    starts[key] = span.start
    by_width = sorted(tensors.items(), key=lambda entry: -entry[1].dtype.itemsize)  # which keeps each one aligned
    return _Part(dict(by_width), starts, layout.mesh.cell)


def _write(world: Group, root: Path, keep: int | None, body: dict[str, Any], part: _Part) -> Path:
    with contextlib.ExitStack() as lock:
        with Vote(world, "fmpt.save"), folder.explained("save to", root):
            chosen = None
            if world.rank == 0:
                root.mkdir(parents=True, exist_ok=True)
                lock.enter_context(folder.locked(root, writes=True))
                chosen = [str(folder.prepare(root, keep)), secrets.token_hex(8)]
        where, token = world.all_gather_object(chosen)[0]
        _write_into(world, Path(where), token, body, part)
        with Vote(world, "fmpt.save"), folder.explained("save to", root):
            if keep and world.rank == 0:
                folder.prune(root, keep)
    return Path(where)


def _write_into(world: Group, target: Path, token: str, body: dict[str, Any], part: _Part) -> None:
    file = target / f"fmpt-{token}-rank{world.rank:05d}.safetensors"
    try:
        with Vote(world, "fmpt.save"), folder.explained("save to", target):
            forms = {key: (values.dtype, values.shape) for key, values in part.tensors.items()}
            record = files.write(file, forms, map(_Values.read, part.tensors.values()))
            record |= {"starts": part.starts, "cell": part.cell}
    except Disconnected:
        raise  # rank 0 may yet commit, so this rank's file must stay
    except Exception:
        with contextlib.suppress(OSError):
            file.unlink()
        raise
    records = dict(world.all_gather_object([file.name, record]))
    with Vote(world, "fmpt.save"), folder.explained("save to", target):
        if world.rank == 0:
            try:
                for name, each in records.items():
                    files.check_size(target / name, each)
                folder.commit(target, token, body | {"files": records})
            finally:
                folder.sweep(target)

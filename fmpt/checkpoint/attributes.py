"""Stores what steps have changed in a model's plain attributes, as JSON and tensors. Nothing is pickled."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmpt._compat import has_storage
from fmpt.model.attributes import Edit, Edits, Expired
from fmpt.model.copying import is_not_function, reachable
from fmpt.model.huggingface import layers
from fmpt.model.snapshots import Deleted, snapshots_of
from fmpt.sharding.comm.mesh import PIPE
from fmpt.state import State, edits_of, layout_of, template_of

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


class _Unsavable(Exception):
    pass


def encode(state: State) -> tuple[list[Any] | None, dict[str, Tensor]]:
    """This rank's part: the edits that it speaks for, or None if one of them cannot be stored."""
    mesh = layout_of(state).mesh
    edits = [edit._replace(values=layers.without_own_hooks(edit.values)) for edit in edits_of(state)]
    edits = [edit for edit in edits if edit.values]
    if not edits or mesh.data_rank or not mesh.leads_grid:
        return [], {}
    paths = {id(value): path for path, value in _objects(state)}
    edits = [edit for edit in edits if _stage_of(state, paths, edit.owner) == mesh.stage]
    tensors: dict[str, Tensor] = {}

    def stored(tensor: Tensor) -> str:
        key = f"attributes/{mesh.stage}.{len(tensors)}"
        tensors[key] = tensor
        return key

    def encoded(value: Any) -> Any:
        if type(value) in (type(None), bool, int, float, str):
            return value
        if value is Deleted or type(value) is Expired:
            return ["deleted" if value is Deleted else "expired"]
        if type(value).__name__ in _SEQUENCES and (type(value) is tuple or id(value) not in paths):
            return [type(value).__name__, *map(encoded, value)]
        if id(value) in paths:
            return ["object", paths[id(value)]]
        if type(value) is dict:
            return ["dict", *([encoded(key), encoded(member)] for key, member in value.items())]
        if type(value) is Tensor and has_storage(value) and not value.is_meta:
            return ["on device" if value.device == layout_of(state).device else "on host", stored(value)]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return ["array" if isinstance(value, np.ndarray) else "number", stored(torch.tensor(np.array(value)))]
        raise _Unsavable(type(value).__name__)

    try:
        return [[paths[id(edit.owner)], edit.kind, encoded(edit.values)] for edit in edits], tensors
    except (_Unsavable, KeyError, RecursionError) as error:
        warnings.warn(
            f"The model has put a value in a plain attribute that a checkpoint cannot hold ({error}), so after a load "
            "all its plain attributes are as at step.init. Keep what must last in a buffer.",
            stacklevel=4,
        )
        return None, {}


def of_all_stages(state: State, own: list[Any] | None) -> list[Any]:
    """All of the edits, or none: a flag that is kept without what it stands for would mislead the model. Collective."""
    parts = layout_of(state).mesh.group(PIPE).all_gather_object(own)
    return [] if None in parts else list(itertools.chain(*parts))


def _stage_of(state: State, paths: dict[int, str], owner: Any) -> int:
    """What is in no block is the last stage's, which alone runs the loss to its end."""
    layout, modules, path = layout_of(state), template_of(state).index.modules, paths.get(id(owner))
    for name, stage in layout.policy.staged.items():
        if f"{path}/".startswith(f"{paths[id(modules[name])]}/"):
            return stage
    return layout.mesh.stages - 1


def decode(saved: list[Any], like: State, read: Callable[[str], Tensor]) -> Edits:
    objects = dict(_objects(like)) if saved else {}

    def decoded(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        kind, *parts = value
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(decoded, parts))
        readers: dict[str, Callable[[], Any]] = {
            "deleted": lambda: Deleted,
            "expired": Expired,
            "object": lambda: objects[parts[0]],
            "dict": lambda: {decoded(key): decoded(member) for key, member in parts},
            "on device": lambda: read(parts[0]).to(layout_of(like).device),
            "on host": lambda: read(parts[0]),
            "array": lambda: read(parts[0]).numpy(),
            "number": lambda: read(parts[0]).numpy()[()],
        }
        return readers[kind]()

    for path, kind, _ in saved:
        if kind not in [snapshot.kind for snapshot in snapshots_of(objects.get(path))]:
            warnings.warn(f"The model no longer has {path}, so its plain attributes are as at step.init.", stacklevel=4)
            return ()
    return tuple(Edit(objects[path], kind, decoded(values)) for path, kind, values in saved)


def _objects(state: State) -> list[tuple[str, Any]]:
    return list(reachable(template_of(state).index.model, is_not_function))

"""Stores what steps have changed in a model's plain attributes, as JSON and tensors. Nothing is pickled.

To the tags of `tagged`, this adds references to the model's own objects, and to tensors in the checkpoint's files.
"""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmpt._compat import has_storage
from fmpt.checkpoint import tagged
from fmpt.model.attributes import Edit, Edits, Expired
from fmpt.model.copying import is_not_function, reachable
from fmpt.model.huggingface import layers
from fmpt.model.snapshots import Deleted, snapshots_of
from fmpt.sharding.comm.mesh import PIPE
from fmpt.state import State, edits_of, layout_of, template_of


class _Unsavable(Exception):
    pass


def encode(state: State) -> tuple[list[Any] | None, dict[str, Tensor]]:
    """Give the edits that this rank saves, and the tensors in them. They are None if one of them cannot be stored."""
    layout = layout_of(state)
    mesh = layout.mesh
    edits = []
    for edit in edits_of(state):
        values = layers.without_own_hooks(edit.values)
        if values:
            edits.append(edit._replace(values=values))
    if not edits or mesh.data_rank or not mesh.leads_grid:
        return [], {}
    paths = {id(value): path for path, value in _objects(state)}
    edits = [edit for edit in edits if _stage_of(state, paths, edit.owner) == mesh.stage]
    tensors: dict[str, Tensor] = {}

    def stored(tensor: Tensor) -> str:
        key = f"attributes/{mesh.stage}.{len(tensors)}"
        tensors[key] = tensor
        return key

    def write(value: Any) -> list[Any] | None:
        if value is Deleted:
            return ["deleted"]
        if type(value) is Expired:
            return ["expired"]
        if id(value) in paths and type(value) is not tuple:
            return ["object", paths[id(value)]]
        if type(value) in (tuple, list, set, dict):
            return None
        if type(value) is Tensor and has_storage(value) and not value.is_meta:
            tag = "on device" if value.device == layout.device else "on host"
            return [tag, stored(value)]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            tag = "array" if isinstance(value, np.ndarray) else "number"
            return [tag, stored(torch.tensor(np.array(value)))]
        raise _Unsavable(type(value).__name__)

    try:
        return [[paths[id(edit.owner)], edit.kind, tagged.encode(edit.values, write)] for edit in edits], tensors
    except (_Unsavable, KeyError, RecursionError) as error:
        warnings.warn(
            f"The model has put a value in a plain attribute that a checkpoint cannot hold ({error}), so after a load "
            "all its plain attributes are as at step.init. Keep what must last in a buffer.",
            stacklevel=4,
        )
        return None, {}


def of_all_stages(state: State, own: list[Any] | None) -> list[Any]:
    """Join the edits of all pipeline stages. Collective.

    It gives all of them or none: a flag that is kept without what it stands for would mislead the model.
    """
    parts = layout_of(state).mesh.group(PIPE).all_gather_object(own)
    if None in parts:
        return []
    return list(itertools.chain.from_iterable(parts))


def _stage_of(state: State, paths: dict[int, str], owner: Any) -> int:
    """What is in no block is the last stage's, which alone runs the loss to its end."""
    layout = layout_of(state)
    modules = template_of(state).index.modules
    path = paths.get(id(owner))
    for name, stage in layout.policy.staged.items():
        if f"{path}/".startswith(f"{paths[id(modules[name])]}/"):
            return stage
    return layout.mesh.stages - 1


def decode(saved: list[Any], like: State, read: Callable[[str], Tensor]) -> Edits:
    """Give the `saved` edits as edits of `like`'s model. `read` gives a tensor of the checkpoint by its key."""
    if not saved:
        return ()
    objects = dict(_objects(like))
    readers: tagged.Readers = {
        "deleted": lambda parts: Deleted,
        "expired": lambda parts: Expired(),
        "object": lambda parts: objects[parts[0]],
        "on device": lambda parts: read(parts[0]).to(layout_of(like).device),
        "on host": lambda parts: read(parts[0]),
        "array": lambda parts: read(parts[0]).numpy(),
        "number": lambda parts: read(parts[0]).numpy()[()],
    }
    for path, kind, _ in saved:
        kinds = [snapshot.kind for snapshot in snapshots_of(objects.get(path))]
        if kind not in kinds:
            warnings.warn(f"The model no longer has {path}, so its plain attributes are as at step.init.", stacklevel=4)
            return ()
    return tuple(Edit(objects[path], kind, tagged.decode(values, readers)) for path, kind, values in saved)


def _objects(state: State) -> list[tuple[str, Any]]:
    return list(reachable(template_of(state).index.model, is_not_function))

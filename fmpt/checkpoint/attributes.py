"""Stores what steps have changed in each rank's plain attributes, as JSON and tensors. Nothing is pickled.

To the tags of `tagged`, this adds references to the model's own objects and to tensors in the checkpoint's files, and
a fixed set of standard types. What is equal on several ranks is stored once.
"""

import collections
import json
import random
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fmpt._compat import has_storage
from fmpt.checkpoint import files, tagged
from fmpt.errors import listing, printable
from fmpt.model.attributes import Edit, Edits, Expired
from fmpt.model.copying import is_not_function, reachable, slots_of
from fmpt.model.huggingface import layers
from fmpt.model.snapshots import Deleted, snapshots_of
from fmpt.pretrained.files import DTYPE_CODES
from fmpt.runtime import generators
from fmpt.sharding.comm.mesh import READERS
from fmpt.state import State, edits_of, layout_of, template_of

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_BIT_GENERATORS = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}


class _Standard(NamedTuple):
    """A type that is stored as the arguments from which it is made again."""

    kind: type
    arguments: Callable[[Any], tuple]
    make: Callable[..., Any] | None = None  # by default `kind`


def _in_state(generator: Any, state: Any) -> Any:
    generators.set_state(generator, state)
    return generator


_STANDARD = {
    "complex": _Standard(complex, lambda value: (value.real, value.imag)),
    "range": _Standard(range, lambda value: (value.start, value.stop, value.step)),
    "slice": _Standard(slice, lambda value: (value.start, value.stop, value.step)),
    "frozenset": _Standard(frozenset, lambda value: (list(value),)),
    "deque": _Standard(collections.deque, lambda value: (list(value), value.maxlen)),
    "ordered": _Standard(collections.OrderedDict, lambda value: (dict(value),)),
    "counter": _Standard(collections.Counter, lambda value: (dict(value),)),
    "defaultdict": _Standard(collections.defaultdict, lambda value: (value.default_factory, dict(value))),
    "namespace": _Standard(
        types.SimpleNamespace, lambda value: (vars(value),), lambda members: types.SimpleNamespace(**members)
    ),
    "size": _Standard(torch.Size, lambda value: (list(value),)),
    "dtype": _Standard(torch.dtype, lambda value: (str(value),), _DTYPES.__getitem__),
    "parameter": _Standard(nn.Parameter, lambda value: (value.detach(), value.requires_grad)),
    "torch generator": _Standard(
        torch.Generator,
        lambda value: (value.device, value.get_state()),
        lambda device, state: _in_state(torch.Generator(device), state),
    ),
    "python generator": _Standard(
        random.Random, lambda value: (value.getstate(),), lambda state: _in_state(random.Random(), state)
    ),
    "numpy generator": _Standard(
        np.random.Generator,
        lambda value: (value.bit_generator.state,),
        lambda state: _in_state(np.random.Generator(_BIT_GENERATORS[state["bit_generator"]]()), state),
    ),
}
_TAGS = {standard.kind: tag for tag, standard in _STANDARD.items()}


class Encoded(NamedTuple):
    """The edits that one rank saves, and the tensors in them."""

    edits: list[Any]
    tensors: dict[str, Tensor]


def encode(state: State) -> Encoded:
    """Give this rank's edits. A value that only a pickle could store is left out, with a warning."""
    edits = [edit._replace(values=layers.without_own_hooks(edit.values)) for edit in edits_of(state)]
    edits = [edit for edit in edits if edit.values]
    encoded = Encoded([], {})
    if not edits:
        return encoded
    layout = layout_of(state)
    paths = {id(value): path for path, value in _objects(state)}
    lost = []

    def storable(path: str | None, entries: dict[Any, Any]) -> dict[Any, Any]:
        kept = {}
        for key, value in entries.items():
            try:
                tagged.encode([key, value], _Writer(paths, layout.device, None))
                kept[key] = value
            except (TypeError, RecursionError) as error:
                lost.append(f"{_readable(path, key)} ({error})")
        return kept

    for edit in edits:
        path = paths.get(id(edit.owner))
        if _stage_of(state, paths, path) != layout.mesh.stage:
            continue
        if path is None:
            lost.append(f"{type(edit.owner).__name__} that only a function holds")
            continue
        if edit.kind == "slots":  # whose edit sets them all
            now = edit.values["all"]
            first = {name: value for name, value in slots_of(edit.owner).items() if name in now}
            values = storable(path, {"all": first | storable(path, now)})
        else:
            values = storable(path, edit.values)
        if values:
            writer = _Writer(paths, layout.device, encoded.tensors)
            encoded.edits.append([path, edit.kind, tagged.encode(values, writer)])
    if lost:
        warnings.warn(
            f"A checkpoint cannot hold the model's {listing(lost, 3)}. After a load, that is as at step.init. Keep "
            "what must last in tensors, numbers, strings and standard containers.",
            stacklevel=4,
        )
    return encoded


def _readable(path: str | None, key: object = "all") -> str:
    parts = [part for part in (path or "").split("/") if part not in ("", "_modules")]
    if key != "all":
        parts.append(str(key))
    return ".".join(parts)


class _Writer:
    """Writes what `tagged` does not know. A tensor's key follows from its values, so that ranks can share it.

    It collects the `tensors`. Without those, it only shows whether a value can be written.
    """

    def __init__(self, paths: dict[int, str], device: torch.device, tensors: dict[str, Tensor] | None) -> None:
        self.paths = paths
        self.device = device
        self.tensors = tensors

    def __call__(self, value: Any) -> list[Any] | None:
        if value is Deleted:
            return ["deleted"]
        if type(value) is Expired:
            return ["expired"]
        if id(value) in self.paths and type(value) is not tuple:
            return ["object", self.paths[id(value)]]
        if type(value) in (tuple, list, set, dict, bytes):
            return None
        if type(value) is Tensor and has_storage(value) and not value.is_meta:
            return ["on device" if value.device == self.device else "on host", self._key(value)]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return ["array" if isinstance(value, np.ndarray) else "number", self._key(torch.tensor(np.array(value)))]
        if type(value) is torch.device:
            return ["device", value.type == self.device.type]
        if isinstance(value, type) and value in _FACTORIES.values():
            return ["type", value.__name__]
        if type(value) in _TAGS:
            tag = _TAGS[type(value)]
            return [tag, *(tagged.encode(each, self) for each in _STANDARD[tag].arguments(value))]
        raise TypeError(f"it holds a {type(value).__name__}")

    def _key(self, tensor: Tensor) -> str:
        if tensor.dtype not in DTYPE_CODES:
            raise TypeError(f"it holds a tensor of {tensor.dtype}")
        if self.tensors is None:
            return ""
        values = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
        key = f"attributes/{DTYPE_CODES[values.dtype]}{list(values.shape)}{files.checksum_of(values)}"
        self.tensors[key] = values
        return key


def of_all_ranks(state: State, own: Encoded) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Give the manifest's entry for all ranks' edits, and the tensors that this rank is to write. Collective."""
    mesh = layout_of(state).mesh
    everyones = mesh.world.all_gather_object([own.edits, list(own.tensors)])
    written_by_others = set()
    for _, keys in everyones[: mesh.rank]:
        written_by_others.update(keys)
    tensors = {key: tensor for key, tensor in own.tensors.items() if key not in written_by_others}

    numbers: dict[str, int] = {}  # by the JSON of a list of edits
    by_data_rank = []
    for readers in mesh.members(*READERS):
        by_cell = []
        for cell in range(mesh.tp):
            edits = [edit for rank in readers[cell :: mesh.team] for edit in everyones[rank][0]]  # of all stages
            by_cell.append(numbers.setdefault(json.dumps(edits), len(numbers)))
        by_data_rank.append(by_cell)
    return {"edits": list(map(json.loads, numbers)), "ranks": by_data_rank}, tensors


def _stage_of(state: State, paths: dict[int, str], path: str | None) -> int:
    """What is in no block is the last stage's, which alone runs the loss to its end."""
    layout = layout_of(state)
    modules = template_of(state).index.modules
    for name, stage in layout.policy.staged.items():
        if f"{path}/".startswith(f"{paths[id(modules[name])]}/"):
            return stage
    return layout.mesh.stages - 1


def decode(saved: dict[str, Any] | list[Any], like: State, read: Callable[[str], Tensor]) -> Edits:
    """Give this rank's `saved` edits as edits of `like`'s model. `read` gives a tensor of the checkpoint by its key."""
    own = _of_this_rank(saved, like)
    if not own:
        return ()
    objects = dict(_objects(like))
    device = layout_of(like).device
    readers: dict[str, Callable[[list[Any]], Any]] = {
        "deleted": lambda parts: Deleted,
        "expired": lambda parts: Expired(),
        "object": lambda parts: objects[parts[0]],
        "on device": lambda parts: read(parts[0]).to(device),
        "on host": lambda parts: read(parts[0]),
        "array": lambda parts: read(parts[0]).numpy(),
        "number": lambda parts: read(parts[0]).numpy()[()],
        "device": lambda parts: device if parts[0] else torch.device("cpu"),
        "type": lambda parts: _FACTORIES[parts[0]],
    }

    def reader_of(standard: _Standard) -> Callable[[list[Any]], Any]:
        make = standard.make or standard.kind
        return lambda parts: make(*(tagged.decode(part, readers) for part in parts))

    readers |= {tag: reader_of(standard) for tag, standard in _STANDARD.items()}
    edits = []
    for path, kind, values in own:
        if kind in [snapshot.kind for snapshot in snapshots_of(objects.get(path))]:
            edits.append(Edit(objects[path], kind, tagged.decode(values, readers)))
        else:
            name = printable(_readable(path))
            warnings.warn(f"The model no longer has {name}, which the checkpoint holds.", stacklevel=5)
    return tuple(edits)


def _of_this_rank(saved: dict[str, Any] | list[Any], like: State) -> list[Any]:
    """Ranks beyond those that saved take theirs again, in turn."""
    if isinstance(saved, list):  # format 1 has only rank 0's
        return saved
    mesh = layout_of(like).mesh
    by_cell = saved["ranks"][mesh.data_rank % len(saved["ranks"])]
    cell = 0
    if len(by_cell) == mesh.tp:
        cell = mesh.rank % mesh.tp
    return saved["edits"][by_cell[cell]]


def _objects(state: State) -> list[tuple[str, Any]]:
    return list(reachable(template_of(state).index.model, is_not_function))

"""Pickles what passes between `fmpt.launch` and its own workers: code from notebook cells, and whole states."""

import dataclasses
import importlib
import pickle
import sys
from types import ModuleType
from typing import IO, Any

import cloudpickle
import optree
import torch
from torch import Tensor

from fmpt.model.attributes import Edits
from fmpt.model.template import Template
from fmpt.optim.slots import slots_in
from fmpt.runtime import inventory
from fmpt.sharding import flat
from fmpt.sharding.comm.agree import Agreement
from fmpt.sharding.comm.devices import compute_device
from fmpt.sharding.flat import Flat, is_flat
from fmpt.sharding.layout import HOST
from fmpt.sharding.mesh import Mesh
from fmpt.sharding.packing import pack
from fmpt.state import State, Static, edits_of, fields_of, layout_of, ready, template_of, with_fields


class Pickler(cloudpickle.Pickler):
    """`known` classes are sent by number. Sent back by value, they would overwrite the notebook's own methods."""

    def __init__(self, file: IO[bytes], known: tuple[type, ...] = ()) -> None:
        super().__init__(file)
        self.known, self.classes = {id(kind): at for at, kind in enumerate(known)}, []  # type: ignore[var-annotated]

    def persistent_id(self, thing: Any) -> int | None:
        return self.known.get(id(thing))

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, State):
            state = _whole(ready(thing))
            return _state, (template_of(state), edits_of(state), fields_of(state))
        if isinstance(thing, Flat):
            return Flat, (thing.layout, thing.kind, thing.stored)
        if type(thing) is Tensor and thing.is_cuda:  # torch would put it back on the GPU that it came from
            return _on_own_gpu, (thing.detach().cpu(), thing.requires_grad)
        if isinstance(thing, torch.device) and thing.type == "cuda" and thing.index is not None:
            return compute_device, ()
        if _is_a_module_of_its_own_class(thing):
            return importlib.import_module, (thing.__name__,)
        if isinstance(thing, type):
            self.classes.append(thing)
        return super().reducer_override(thing)


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], known: tuple[type, ...]) -> None:
        super().__init__(file)
        self.known = known

    def persistent_load(self, at: int) -> type:
        return self.known[at]


def _is_a_module_of_its_own_class(thing: Any) -> bool:
    """Such as `torch.backends.cudnn`. cloudpickle takes along each module that a function names, and fails on these."""
    if not isinstance(thing, ModuleType) or type(thing) is ModuleType:
        return False
    return sys.modules.get(thing.__name__) is thing


def _state(template: Template, edits: Edits, fields: dict[str, Any]) -> State:
    return State(Static(template, edits), fields)


def _on_own_gpu(values: Tensor, requires_grad: bool) -> Tensor:
    return values.to(compute_device()).requires_grad_(requires_grad)


def _whole(state: State) -> State:
    """The state as one process on the CPU would hold it. Collective if it is sharded or split."""
    old = layout_of(state)
    if old.mesh.ranks == 1 and old.device == HOST:
        return state
    if old.is_spread:
        with Agreement(old.mesh.world, "fmpt.launch to return a sharded state"):
            pass
    alone = dataclasses.replace(old.policy, mesh=Mesh(), device=HOST, splits={}, pairs=(), stages={}, staged={})
    layout = pack(template_of(state).entries, alone)

    def blank(item: Any) -> Any:
        return flat.plain_zeros(layout, item.kind) if isinstance(item, Flat) else item.to(HOST)

    extras = optree.tree_map(blank, state.extras, is_leaf=is_flat, namespace="fmpt")
    slots = slots_in(old, state.opt_state)
    return inventory.carry(state, template_of(state), layout, slots, lambda fresh: with_fields(fresh, extras=extras))

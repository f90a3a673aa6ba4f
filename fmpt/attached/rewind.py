"""Notes what a script's function can change besides weights and gradients, so that it can run again as if it had not.

That is the generators, the model's attributes and buffers, and the objects that the function leads to: through its
variables, through containers, and through whatever the script's own classes make. A library's objects are left alone,
since other threads may be using them.
"""

import contextlib
import functools
import inspect
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fmpt import errors
from fmpt._compat import own_buffers, own_children, own_parameters, version
from fmpt.model.closures import names_in, used_by
from fmpt.model.snapshots import Snapshot, snapshots_of
from fmpt.runtime import generators, rng

_CONTAINERS = dict, list, set, deque
_ATOMS = frozenset([int, float, bool, str, bytes, type(None)])
_PLAIN_MODULES = {"torch", "transformers", "peft", "bitsandbytes"}  # whose attributes hold nothing that grows
_FOLDERS = os.path.dirname(errors.__file__), *map(sysconfig.get_path, ("purelib", "platlib", "stdlib"))
_INSTALLED = tuple(folder + os.sep for folder in _FOLDERS)
_DEPTH = 6
_WIDTH = 64  # members of a container that are followed
_LONGEST = 4096  # members of a container that are noted. A longer list may only grow, and the rest are data.
_LARGEST = 1 << 18  # bytes of a tensor that is copied


class Modules:
    """A model's modules, sorted once by how much of each has to be looked at in every call."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self.ids = set(map(id, modules))
        self.own = [module for module in modules if not _is_plain(module)]
        self.buffers = [own_buffers(module) for module in modules]
        self.dicts: list[dict] = []  # of attributes, buffers and hooks
        for module in filter(_is_plain, modules):
            self.dicts += [vars(module), *(value for value in _attributes(module) if isinstance(value, dict))]


class Rewind:
    """What `modules`, `owners` and whatever `roots` lead to hold now. Owners count though they are a library's."""

    def __init__(self, device: torch.device, modules: Modules, roots: Iterable[Any], owners: Iterable[Any]) -> None:
        self._generators = rng.States.on(device)
        self._modules = modules
        self._filled = [(entries, entries.copy()) for entries in filter(None, modules.dicts)]
        self._snapshots: list[Snapshot] = []
        self._lengths: list[tuple[list, int]] = []
        self._globals: list[tuple[dict, str, Any]] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._seen = set(modules.ids)
        for buffers in filter(None, modules.buffers):
            self._follow(buffers.values(), 1)
            self._note_large_buffers(buffers.values())
        for owner in (*modules.own, *owners):
            self._seen.add(id(owner))
            self._note_object(owner, _DEPTH)
        self._follow(roots, _DEPTH)

    def obstacle(self) -> str:
        """Say, as a clause, what the script has done that cannot be undone."""
        if any(version(tensor) != then for tensor, then in self._versions):
            return "has changed a tensor in place that is too large to keep a copy of, or is a member of a list"
        return ""

    def has_drawn(self) -> bool:
        """Tell whether the script has drawn from the default generators."""
        return not self._generators.are_current()

    def restore(self) -> None:
        """Put everything back."""
        self._generators.restore()
        for entries in self._modules.dicts:
            entries.clear()
        for entries, then in self._filled:
            entries.update(then)
        for snapshot in self._snapshots:
            if snapshot.changed():
                snapshot.restore()
        for members, length in self._lengths:
            del members[length:]
        for names, name, value in self._globals:
            names[name] = value
        for tensor, values in self._copies:
            if tensor.shape != values.shape:
                tensor.data = values.clone()
            elif not torch.equal(tensor, values):
                tensor.data.copy_(values)

    def _follow(self, values: Iterable[Any], depth: int, copies: bool = True) -> None:
        for value in values:
            if type(value) in _ATOMS or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if isinstance(value, Tensor):
                self._note_tensor(value, copies)
            elif depth:
                self._note(value, depth - 1)

    def _note(self, value: Any, depth: int) -> None:
        if inspect.ismethod(value) or isinstance(value, functools.partial):
            self._follow(used_by(value), depth + 1)
        elif inspect.isfunction(value):
            self._note_function(value, depth)
        elif isinstance(value, nn.Module):
            if not _is_plain(value):
                self._note_object(value, depth)
        elif isinstance(value, (*_CONTAINERS, tuple)):
            self._note_container(value, depth)
        elif isinstance(value, generators.KINDS | np.ndarray):
            self._snapshots += snapshots_of(value)
        elif inspect.isclass(value) or inspect.ismodule(value):
            return
        elif isinstance(value, SimpleNamespace) or _is_the_scripts(type(value).__module__):
            self._note_object(value, depth)

    def _note_tensor(self, tensor: Tensor, copies: bool) -> None:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_inference():
            return
        is_plain = tensor.layout == torch.strided and not tensor.requires_grad and not tensor.is_meta
        if copies and is_plain and tensor.nbytes <= _LARGEST:
            with contextlib.suppress(torch.OutOfMemoryError):  # the other ranks would not hear of it here
                self._copies.append((tensor, tensor.clone()))
                return
        self._versions.append((tensor, version(tensor)))

    def _note_large_buffers(self, buffers: Iterable[Any]) -> None:
        """They are copied only if they are written. That may be through `.data`, which moves no version."""
        for buffer in buffers:
            if type(buffer) is Tensor and buffer.nbytes > _LARGEST and not buffer.is_inference():
                self._snapshots += snapshots_of(buffer)

    def _note_function(self, function: Any, depth: int) -> None:
        """A library's function may only pass on to the script's."""
        if not _is_the_scripts(function.__module__):
            return
        for cell in function.__closure__ or ():
            if cell != type(cell)():
                self._snapshots += snapshots_of(cell)
        names = function.__globals__
        self._globals += [(names, name, names[name]) for name in names_in(function.__code__) if name in names]
        self._follow(used_by(function), depth)

    def _note_container(self, container: Any, depth: int) -> None:
        if len(container) <= _LONGEST:
            self._snapshots += snapshots_of(container)
        elif isinstance(container, list):
            self._lengths.append((container, len(container)))
        if isinstance(container, dict) and len(container) <= _WIDTH:
            self._follow(dict.values(container), depth)
        elif len(container) <= _WIDTH:
            self._follow(container, depth, copies=False)

    def _note_object(self, owner: Any, depth: int) -> None:
        self._snapshots += snapshots_of(owner)
        if isinstance(owner, dict):
            self._follow(dict.values(owner), depth)
        self._follow(_attributes(owner), depth)
        self._follow(_members_of(owner.__class__), depth)
        if isinstance(owner, nn.Module):
            self._follow(own_children(owner).values(), depth)


def _attributes(owner: Any) -> list[Any]:
    """A module's parameters and children are no attributes here."""
    values = list(getattr(owner, "__dict__", {}).values())
    if not isinstance(owner, nn.Module):
        return values
    return [value for value in values if value is not own_parameters(owner) and value is not own_children(owner)]


@functools.lru_cache(maxsize=256)
def _members_of(kind: type) -> list[Any]:
    """List the containers of the script's own classes, and their methods, which may change globals."""
    bases = [base for base in kind.__mro__ if _is_the_scripts(base.__module__)]
    members = [member for base in bases for name, member in vars(base).items() if name != "__annotations__"]
    return [member for member in members if inspect.isfunction(member) or isinstance(member, _CONTAINERS)]


def _is_plain(module: nn.Module) -> bool:
    return type(module).__module__.partition(".")[0] in _PLAIN_MODULES


@functools.cache
def _is_the_scripts(module: str | None) -> bool:
    """Tell whether a Python module is neither built in nor installed. That of a notebook has no file."""
    if module in sys.builtin_module_names:
        return False
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module == "__main__" or not path.startswith(_INSTALLED)

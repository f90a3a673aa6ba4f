"""What a block can reach through its arguments and its attributes, and what its run has changed there.

All stages have the same, so a *path* from the roots names a value for all of them.
"""

import collections
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fmpt._compat import NON_PERSISTENT_BUFFERS, RNN_WEIGHT_LISTS, own_buffers, own_children, version
from fmpt.model.copying import VALUES
from fmpt.model.snapshots import Snapshot, snapshots_of

Path = tuple[Any, ...]
_SIMPLE = frozenset(VALUES)
_OF_ANY_MODULE = frozenset(vars(nn.Module())) - {NON_PERSISTENT_BUFFERS} | RNN_WEIGHT_LISTS
_DEEPEST = 6  # steps from an argument or from one of the block's modules
_LONGEST = 4096  # members of a container. A longer one is taken for constant data.
_ABSENT = object()
_CHILDREN, _BUFFERS = "<children>", "<buffers>"


class Assignment(NamedTuple):
    """A key of a dict, or an attribute, has a new value."""

    owner: Any
    key: Any
    value: Any

    def repeat(self) -> None:
        """Make the change on this stage."""
        _attributes(self.owner)[self.key] = self.value


class Extension(NamedTuple):
    """As an `Assignment` of the old tensor with more at its end, as a cache of keys gets for each token."""

    owner: Any
    key: Any
    dim: int
    tail: Tensor

    def repeat(self) -> None:
        """Make the change on this stage."""
        attributes = _attributes(self.owner)
        attributes[self.key] = torch.cat([attributes[self.key], self.tail], self.dim)


class Deletion(NamedTuple):
    """A key of a dict, or an attribute, is gone."""

    owner: Any
    key: Any

    def repeat(self) -> None:
        """Make the change on this stage."""
        _attributes(self.owner).pop(self.key, None)


class Refill(NamedTuple):
    """A list has other members."""

    owner: Any
    members: list[Any]

    def repeat(self) -> None:
        """Make the change on this stage."""
        self.owner.clear()
        self.owner.extend(self.members)


class Rewrite(NamedTuple):
    """An array or a set has other contents."""

    owner: Any
    contents: Any

    def repeat(self) -> None:
        """Make the change on this stage."""
        next(snapshots_of(self.owner)).write(self.contents)


class Write(NamedTuple):
    """A tensor has been changed in place."""

    path: Path
    values: Tensor


Change = Assignment | Extension | Deletion | Refill | Rewrite


class Found(NamedTuple):
    """A tensor as it was before the run."""

    path: Path
    tensor: Tensor
    version: int
    edge: Any  # the node and the output of it that its gradient goes to, if it takes one


class Surroundings:
    """A snapshot of all that `roots` lead to. It follows the children of `inside` modules, and of no others."""

    def __init__(self, roots: dict[str, Any], inside: set[nn.Module]) -> None:
        self.paths: dict[int, Path] = {}  # by id
        self.tensors: list[Found] = []
        self._inside = inside
        self._kept: dict[int, Snapshot] = {}  # of the modules' own tensors, by id
        self._contents: list[Snapshot] = []  # of arrays and sets
        self._before: list[tuple[Any, dict[Any, Any]]] = []  # each container with its members
        waiting: collections.deque[tuple[Path, Any, int]] = collections.deque([((), roots, 0)])
        while waiting:
            path, container, depth = waiting.popleft()
            members = self._members(container)
            self._before.append((container, members))
            for key, value in members.items():
                if type(value) in _SIMPLE or id(value) in self.paths or type(key) not in _SIMPLE:
                    continue
                self.paths[id(value)] = own = (*path, key)
                if isinstance(value, Tensor):
                    self._note(own, value)
                elif isinstance(value, np.ndarray | set):
                    self._contents += itertools.islice(snapshots_of(value), 1)
                elif isinstance(value, nn.Module) and value in inside:
                    waiting.append((own, value, 0))
                elif depth < _DEEPEST and _is_followed(value):
                    waiting.append((own, value, depth + 1))

    def changes(self) -> Iterator[Change]:
        """Yield what has been put into or taken out of each container."""
        for snapshot in self._contents:
            if snapshot.changed():
                yield Rewrite(snapshot.owner, snapshot.read())
        for owner, before in self._before:
            now = self._members(owner)
            if isinstance(owner, list | collections.deque):
                if len(now) != len(before) or any(now[at] is not value for at, value in before.items()):
                    yield Refill(owner, list(owner))
                continue
            for key in before.keys() - now.keys():
                yield Deletion(owner, key)
            for key, value in now.items():
                old = before.get(key, _ABSENT)
                if value is not old and not _is_code(value):
                    yield _extension(owner, key, old, value) or Assignment(owner, key, value)

    def written(self) -> list[Found]:
        """List the tensors that are seen to have been changed in place."""
        return [found for found in self.tensors if _version(found.tensor) != found.version]

    def statistics(self) -> list[Found]:
        """List the modules' tensors that have been written in any way, also through `.data` or by a kernel."""
        return [
            found for found in self.tensors if id(found.tensor) in self._kept and self._kept[id(found.tensor)].changed()
        ]

    def _members(self, container: Any) -> dict[Any, Any]:
        if isinstance(container, list | tuple | collections.deque):
            return dict(enumerate(container))
        if not isinstance(container, nn.Module):
            return dict(_attributes(container))
        members = {key: value for key, value in vars(container).items() if key not in _OF_ANY_MODULE}
        members[_BUFFERS] = own_buffers(container)
        if container in self._inside:
            members[_CHILDREN] = own_children(container)
        return members

    def _note(self, path: Path, tensor: Tensor) -> None:
        if type(tensor) not in (Tensor, nn.Parameter):  # such as a script's parameter, which stands for a weight
            return
        edge = None
        if tensor.requires_grad:
            edge = edge_of(tensor)
        elif path[0] == "module" and not tensor.is_inference():
            self._kept |= {id(tensor): snapshot for snapshot in itertools.islice(snapshots_of(tensor), 1)}
        self.tensors.append(Found(path, tensor, _version(tensor), edge))


def edge_of(tensor: Tensor) -> Any:
    """Name the place in a graph that a tensor's gradient goes to."""
    if tensor.grad_fn is None:
        return id(tensor)
    return tensor.grad_fn, tensor.output_nr


def at(roots: Mapping[str, Any], path: Path) -> Any:
    """Give the value that `path` leads to on this stage."""
    value: Any = roots
    for key in path:
        if isinstance(value, list | tuple | collections.deque):
            value = value[key]
        elif isinstance(value, nn.Module) and key == _CHILDREN:
            value = own_children(value)
        elif isinstance(value, nn.Module) and key == _BUFFERS:
            value = own_buffers(value)
        else:
            value = _attributes(value)[key]
    return value


def _attributes(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, dict):
        return owner
    return vars(owner)


def _is_followed(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | collections.deque):
        return len(value) <= _LONGEST
    return not _is_code(value) and isinstance(getattr(value, "__dict__", None), dict)


def _is_code(value: Any) -> bool:
    """Tell whether a value is a function, a class or the like, which only the stage that runs a block has a use for."""
    return isinstance(value, types.ModuleType) or (callable(value) and not isinstance(value, nn.Module))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version(tensor)


def _extension(owner: Any, key: Any, old: Any, new: Any) -> Extension | None:
    if type(old) is not Tensor or type(new) is not Tensor or old.requires_grad or new.requires_grad:
        return None
    if (old.ndim, old.dtype, old.device) != (new.ndim, new.dtype, new.device) or not old.numel():
        return None
    grown = [dim for dim in range(new.ndim) if old.shape[dim] != new.shape[dim]]
    if len(grown) != 1 or old.shape[grown[0]] > new.shape[grown[0]]:
        return None
    (dim,) = grown
    head, tail = new.tensor_split([old.shape[dim]], dim)
    if not torch.equal(head, old):
        return None
    return Extension(owner, key, dim, tail)

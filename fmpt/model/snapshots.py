"""Notes what mutable Python objects hold, so that changes to them can be found, described, replayed and undone."""

import copy
import itertools
import operator
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from fmpt._compat import copy_on_write, has_storage, storage_address, version
from fmpt.model.copying import attributes_of, has_slots, slots_of
from fmpt.runtime import generators

_LARGEST_ARRAY = 1 << 20  # bytes. A larger one is taken for a constant, since comparing it would slow every call.


class Snapshot:
    """One object's contents at some time. An *edit* is what has changed since: a dict of the new values."""

    kind = "contents"  # an object may have a second snapshot, of its attributes

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.before = self.read()

    def read(self) -> Any:
        """Copy the object's contents as they are now."""
        raise NotImplementedError

    def write(self, contents: Any) -> None:
        """Give the object contents that `read` gave."""
        raise NotImplementedError

    def changed(self) -> bool:
        """Tell whether the object has changed since the snapshot."""
        raise NotImplementedError

    def edit(self) -> dict[Any, Any]:
        """Describe what has changed since the snapshot."""
        return {"all": self.read()}

    def apply(self, edit: dict[Any, Any]) -> None:
        """Make the changes that an edit describes."""
        self.write(edit["all"])

    def restore(self) -> None:
        """Put the object back as it was at the snapshot."""
        self.write(self.before)

    def again(self) -> "Snapshot":
        """Take a snapshot of the same object, now."""
        later = copy.copy(self)
        later.before = later.read()
        return later


class Deleted:
    """In an edit, the value of a key that is gone."""


class _Entries(Snapshot):
    """Of a dict. Edits are by key, so they leave alone what another layout has put in the same dict."""

    def __init__(self, owner: Any, entries: dict, kind: str) -> None:
        self.container = entries
        self.kind = kind
        super().__init__(owner)

    def read(self) -> dict:
        return dict(self.container)

    def write(self, contents: dict) -> None:
        self.container.clear()
        self.container.update(contents)

    def changed(self) -> bool:
        if not _identical(self.container, self.before):
            return True
        return not _identical(self.container.values(), self.before.values())

    def edit(self) -> dict[Any, Any]:
        edit = dict.fromkeys(self.before.keys() - self.container.keys(), Deleted)
        for key, value in self.container.items():
            if self.before.get(key, Deleted) is not value:
                edit[key] = value
        return edit

    def apply(self, edit: dict[Any, Any]) -> None:
        for key, value in edit.items():
            if value is Deleted:
                self.container.pop(key, None)
            else:
                self.container[key] = value


class _Items(Snapshot):
    """Of a list, a deque or a set."""

    def __init__(self, owner: Any) -> None:
        self.container = owner
        super().__init__(owner)

    def read(self) -> list:
        return list(self.owner)

    def write(self, contents: list) -> None:
        self.owner.clear()
        if isinstance(self.owner, set):
            self.owner.update(contents)
        else:
            self.owner.extend(contents)

    def changed(self) -> bool:
        return not _identical(self.owner, self.before)


class _Slots(Snapshot):
    kind = "slots"

    def read(self) -> dict[str, Any]:
        return slots_of(self.owner)

    def write(self, contents: dict[str, Any]) -> None:
        for name in self.read().keys() - contents.keys():
            object.__delattr__(self.owner, name)
        for name, value in contents.items():
            object.__setattr__(self.owner, name, value)

    def changed(self) -> bool:
        return not _identical(self.read().values(), self.before.values())


class _Cell(Snapshot):
    def read(self) -> Any:
        return self.owner.cell_contents

    def write(self, contents: Any) -> None:
        self.owner.cell_contents = contents

    def changed(self) -> bool:
        return self.read() is not self.before


class _TensorValues(Snapshot):
    """Reading a tensor makes its memory copy-on-write, and any write moves it."""

    def read(self) -> Tensor:
        self.version = version(self.owner)
        return copy_on_write(self.owner.detach())

    def write(self, contents: Tensor) -> None:
        if self.owner.grad_fn is not None:
            self.owner.detach_()
        self.owner.data = copy_on_write(contents.to(self.owner.device))

    def changed(self) -> bool:
        return version(self.owner) != self.version or storage_address(self.owner) != storage_address(self.before)

    def edit(self) -> dict[Any, Any]:
        return {"all": self.owner.detach()}

    def restore(self) -> None:
        super().restore()
        self.version = version(self.owner)


class _ArrayValues(Snapshot):
    def read(self) -> np.ndarray:
        return self.owner.copy()

    def write(self, contents: np.ndarray) -> None:
        self.owner[...] = contents

    def changed(self) -> bool:
        return self.owner.tobytes() != self.before.tobytes()


class _GeneratorState(Snapshot):
    def read(self) -> Any:
        return generators.get_state(self.owner)

    def write(self, contents: Any) -> None:
        generators.set_state(self.owner, contents)

    def changed(self) -> bool:
        return not generators.has_state(self.owner, self.before)


def snapshots_of(value: Any) -> Iterator[Snapshot]:
    """Take each snapshot that applies to `value`.

    There is none of an object that cannot change, or whose insides cannot be read.
    """
    if isinstance(value, dict):
        yield _Entries(value, value, "contents")
    if type(value) is Tensor and has_storage(value) and not value.is_meta and value.numel():
        yield _TensorValues(value)
    if isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY:
        yield _ArrayValues(value)
    if has_slots(value):
        yield _Slots(value)
    if isinstance(value, (list, deque, set)):
        yield _Items(value)
    if isinstance(value, types.CellType):
        yield _Cell(value)
    if isinstance(value, generators.KINDS):
        yield _GeneratorState(value)
    attributes = attributes_of(value)
    if attributes is not None:
        yield _Entries(value, attributes, "attributes")


def _identical(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Watch:
    """Snapshots of many objects. That no container has changed is found without a line of Python for each."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self.snapshots: list[Snapshot] = []
        for value in objects:
            self.snapshots += snapshots_of(value)
        self._others: list[Snapshot] = []  # of what is no container
        self._empty: list[Any] = []
        self._filled: list[Any] = []
        for snapshot in self.snapshots:
            if not isinstance(snapshot, (_Entries, _Items)):
                self._others.append(snapshot)
            elif snapshot.container:
                self._filled.append(snapshot.container)
            else:
                self._empty.append(snapshot.container)
        dict_values = [container.values() for container in self._filled if isinstance(container, dict)]
        self._views = self._filled + dict_values
        self._lengths = list(map(len, self._filled))
        self._count = sum(map(len, self._views))
        self._members = self._members_now()  # kept, so that no other object can take a member's address

    def changed(self) -> list[Snapshot]:
        """List the snapshots whose objects have changed."""
        suspects = self._others if self._containers_are_as_before() else self.snapshots
        return [snapshot for snapshot in suspects if snapshot.changed()]

    def _containers_are_as_before(self) -> bool:
        if any(self._empty) or list(map(len, self._filled)) != self._lengths:
            return False
        return self._members_now().tobytes() == self._members.tobytes()

    def _members_now(self) -> np.ndarray:
        """The bytes of an array of objects are their addresses."""
        return np.fromiter(itertools.chain.from_iterable(self._views), object, self._count)

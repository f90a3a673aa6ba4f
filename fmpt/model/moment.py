"""A block as it was at one moment, for a recomputation to go back to."""

import contextlib
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from fmpt._compat import own_children
from fmpt.model.copying import VALUES, attributes_of, slots_of
from fmpt.model.snapshots import Snapshot, snapshots_of

_CONTAINERS = {dict, OrderedDict, list, set, deque}
_PLAIN = frozenset(VALUES)
_LONGEST = 4096  # members of a container. A longer one is taken for constant data.


class Moment:
    """The attributes, hooks, weights and buffers of a module and its descendants, and what those lead to."""

    def __init__(self, block: nn.Module) -> None:
        self._empty: list[Any] = []  # most of a module's containers, which need no snapshot
        self._snapshots: list[Snapshot] = []
        self._trainable: list[tuple[Tensor, bool]] = []
        inside = set(block.modules())
        seen: set[int] = set()
        waiting: list[Any] = [block]
        while waiting:
            value = waiting.pop()
            if type(value) in _CONTAINERS and not value:
                self._empty.append(value)
            elif type(value) not in _PLAIN and id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, nn.Module) and value not in inside:
                    seen.add(id(own_children(value)))  # a reference to the parent would bring in the whole model
                waiting += self._note(value)

    def _note(self, value: Any) -> Iterable[Any]:
        """Gives what `value` holds."""
        if isinstance(value, nn.Parameter):
            self._trainable.append((value, value.requires_grad))
            return ()
        if isinstance(value, Tensor) and value.requires_grad:
            return ()
        members: list[Any] = []
        if isinstance(value, dict | list | tuple | set | deque):
            if len(value) > _LONGEST:
                return ()
            members += value.values() if isinstance(value, dict) else value
        self._snapshots += snapshots_of(value)
        return [*members, *(attributes_of(value) or {}).values(), *slots_of(value).values()]

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Within this, all is as it was then. Afterwards it is as it is now, whatever was done in between."""
        filled = [snapshot for container in self._empty if container for snapshot in snapshots_of(container)]
        later = [snapshot.again() for snapshot in self._snapshots if snapshot.changed()]
        switched = [(weight, then) for weight, then in self._trainable if weight.requires_grad != then]
        self._go_back()
        for weight, then in switched:
            weight.requires_grad_(then)
        try:
            yield
        finally:
            self._go_back()
            for snapshot in [*filled, *later]:
                snapshot.restore()
            for weight, then in switched:
                weight.requires_grad_(not then)

    def _go_back(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for snapshot in self._snapshots:
            if snapshot.changed():
                snapshot.restore()

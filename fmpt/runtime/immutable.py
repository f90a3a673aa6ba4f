"""What keeps a state from changing: a frozen dict, and leases that end when memory is donated.

Donations are counted on the storage, so the count reaches all that share the memory.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

import optree
from torch import Tensor

from fmpt.errors import StateError


class _Immutable(StateError, AttributeError, TypeError):
    pass


def refuse_change(*args: Any, **kwargs: Any) -> NoReturn:
    """Raise, in the place of any method that would change a state."""
    raise _Immutable("A state is immutable. Make a changed copy with state.replace(field=value).")


class Frozen(dict[str, Any]):
    """A dict that refuses every change. It is a pytree node, with its keys sorted."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = refuse_change

    def __reduce__(self) -> tuple:
        return Frozen, (dict(self),)

    def __tree_flatten__(self) -> tuple[list[Any], tuple[str, ...], tuple[str, ...]]:
        keys = tuple(sorted(self))
        return [self[key] for key in keys], keys, keys

    @classmethod
    def __tree_unflatten__(cls, keys: tuple[str, ...], values: Iterable[Any]) -> "Frozen":
        return cls(zip(keys, values, strict=True))


optree.register_pytree_node(Frozen, Frozen.__tree_flatten__, Frozen.__tree_unflatten__, namespace="fmpt")


class Lease:
    """The right to read some tensors, which ends when any of them is donated."""

    __slots__ = ("_counts",)

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._counts: list[
            tuple[list[int], int]
        ] = []  # each storage's counter of donations, and its value at the start
        for tensor in tensors:
            donations = vars(tensor.untyped_storage()).setdefault("fmpt_donations", [0])
            self._counts.append((donations, donations[0]))

    def check(self) -> None:
        """Raise if any of the tensors has been donated."""
        for donations, seen in self._counts:
            if donations[0] != seen:
                raise StateError(
                    "This state was donated: a step built with donate=True has reused its memory. Use the state that "
                    "the step returned, which fmpt.recover(state) finds too, or build the step with donate=False to "
                    "keep old states."
                )

    def check_first(self) -> None:
        """Check the first tensor alone.

        That is enough for tensors that are only ever donated together, and quick however many there are.
        """
        for donations, seen in self._counts:
            if donations[0] != seen:
                self.check()
            return

    def end(self, count: int) -> None:
        """Donate the first `count` tensors."""
        for donations, seen in self._counts[:count]:
            donations[0] = seen + 1

    def renewed(self) -> "Lease":
        """Give a new lease on the same memory, which begins now."""
        new = object.__new__(Lease)
        new._counts = [(donations, donations[0]) for donations, _ in self._counts]
        return new

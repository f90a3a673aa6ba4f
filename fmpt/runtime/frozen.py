"""A dict that cannot be changed, for the fields of a state."""

from collections.abc import Iterable
from typing import Any, NoReturn

import optree

from fmpt.errors import StateError


class _Immutable(StateError, AttributeError, TypeError):
    pass


def refuse_change(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Immutable("A state is immutable. Make a changed copy with state.replace(field=value).")


class Frozen(dict[str, Any]):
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

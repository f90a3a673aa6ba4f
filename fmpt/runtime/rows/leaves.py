"""The leaves of a batch, which is any nesting of mappings, lists, tuples and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

ARRAYS = (Tensor, np.ndarray)


def map_leaves(function: Callable[[str, Any], Any], node: Any, path: str = "batch", whole: Container[str] = ()) -> Any:
    """Make a copy of a batch with `function(path, leaf)` for each leaf. A list of strings is one leaf.

    So is whatever has its path in `whole`. optree would treat a tokenizer's output and a dataclass as leaves,
    and sort the keys of a dict.
    """
    if isinstance(node, Tensor) or path in whole:
        return function(path, node)
    if isinstance(node, (list, tuple)) and not is_text(node) and not isinstance(node, PackedSequence):
        values = [map_leaves(function, value, f"{path}[{at}]", whole) for at, value in enumerate(node)]
        if hasattr(node, "_fields"):  # a named tuple
            return type(node)(*values)
        return type(node)(values)
    if isinstance(node, Mapping):
        items = {key: map_leaves(function, value, f"{path}[{key!r}]", whole) for key, value in node.items()}
        if type(node) is dict or not hasattr(node, "__setitem__"):
            return items
        changed: Any = copy.copy(node)
        for key, value in items.items():
            changed[key] = value
        return changed
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        changed = copy.copy(node)
        for field in dataclasses.fields(node):
            value = map_leaves(function, getattr(node, field.name), f"{path}.{field.name}", whole)
            object.__setattr__(changed, field.name, value)
        return changed
    return function(path, node)


def leaves(batch: Any) -> list[tuple[str, Any]]:
    """List the leaves of a batch, each after its path."""
    found: list[tuple[str, Any]] = []

    def note(path: str, leaf: Any) -> Any:
        found.append((path, leaf))
        return leaf

    map_leaves(note, batch)
    return found


def plain_tensors(batch: Any) -> list[Tensor]:
    """Give the leaves of the usual batch, a flat dict, tuple or list of tensors, which need no walk. Else nothing."""
    members = batch.values() if type(batch) is dict else batch
    if type(batch) in (dict, tuple, list) and set(map(type, members)) == {Tensor}:
        return list(members)
    return []


def is_text(node: Any) -> bool:
    """Tell whether `node` is a list or a tuple of strings."""
    return type(node) in (list, tuple) and len(node) > 0 and all(isinstance(item, str) for item in node)


def is_list(node: Any) -> bool:
    """Tell whether `node` is a list or a tuple whose members have no names."""
    return isinstance(node, list | tuple) and not hasattr(node, "_fields")


def fields_of(node: Any, path: str = "") -> tuple[dict[Any, Any], dict[Any, str]]:
    """Give the members of a mapping, a named tuple or a dataclass, and their paths, both by name. Others have none."""
    if isinstance(node, Mapping):
        return dict(node), {key: f"{path}[{key!r}]" for key in node}
    if isinstance(node, tuple) and hasattr(node, "_fields") and not isinstance(node, PackedSequence):
        paths = {name: f"{path}[{at}]" for at, name in enumerate(node._fields)}
        return dict(zip(paths, node, strict=True)), paths
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        paths = {field.name: f"{path}.{field.name}" for field in dataclasses.fields(node)}
        return {name: getattr(node, name) for name in paths}, paths
    return {}, {}


def shape_of(leaf: Any) -> tuple[int, ...]:
    """Give the shape of a tensor or an array. Anything else has no dimensions."""
    if isinstance(leaf, ARRAYS):
        return leaf.shape
    return ()


def row_count(leaf: Any) -> int | None:
    """Give the length of one leaf's dimension 0, or None if it has no such dimension."""
    if isinstance(leaf, ARRAYS) and leaf.ndim:
        return leaf.shape[0]
    if is_text(leaf):
        return len(leaf)
    return None

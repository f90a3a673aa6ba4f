"""The leaves of a batch, which is any nesting of mappings, lists, tuples and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

ARRAYS = (Tensor, np.ndarray)


def map_leaves(function: Callable[[str, Any], Any], node: Any, path: str = "batch") -> Any:
    """Make a copy of a batch with `function(path, leaf)` for each leaf. A list of strings is one leaf.

    optree would treat a tokenizer's output and a dataclass as leaves, and sort the keys of a dict.
    """
    if isinstance(node, Tensor):
        return function(path, node)
    if isinstance(node, (list, tuple)) and not is_text(node) and not isinstance(node, PackedSequence):
        values = [map_leaves(function, value, f"{path}[{at}]") for at, value in enumerate(node)]
        if hasattr(node, "_fields"):  # a named tuple
            return type(node)(*values)
        return type(node)(values)
    if isinstance(node, Mapping):
        items = {key: map_leaves(function, value, f"{path}[{key!r}]") for key, value in node.items()}
        if type(node) is dict or not hasattr(node, "__setitem__"):
            return items
        changed: Any = copy.copy(node)
        for key, value in items.items():
            changed[key] = value
        return changed
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        changed = copy.copy(node)
        for field in dataclasses.fields(node):
            value = map_leaves(function, getattr(node, field.name), f"{path}.{field.name}")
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

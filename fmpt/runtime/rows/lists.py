"""Lists and tuples: those with a member for each row, told from those that hold a batch's fields."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fmpt.runtime.rows.leaves import fields_of, is_list, leaves, row_count, shape_of


class RowList(list):
    """A list that was cut by rows. Its few members might otherwise be taken for fields when the piece is weighed."""


class RowTuple(tuple):
    """The same for a tuple."""

    __slots__ = ()


def is_marked(node: Any) -> bool:
    """Tell whether an earlier cut found that `node` has a member for each row."""
    return isinstance(node, RowList | RowTuple)


def members_between(node: Sequence[Any], start: int, stop: int) -> Sequence[Any]:
    """Give the members `start:stop`, marked as rows unless they are single values, which cannot be mistaken."""
    members = node[start:stop]
    if members and not is_marked(node) and all(map(_is_single, node)):
        return members
    if isinstance(node, tuple):
        return RowTuple(members)
    return RowList(members)


def holds_fields(node: Sequence[Any], is_batch: bool) -> bool:
    """Tell whether the members cannot be rows, whatever their number. `is_batch` says that `node` is the whole batch.

    Rows are of one form, as `x` and `y` seldom are.
    """
    if is_marked(node) or all(map(_is_single, node)):
        return False
    if any(map(is_marked, node)) or (is_batch and isinstance(node, tuple)):
        return True
    if len({_form(member) for member in node} - {None}) <= 1:
        return is_batch and not _is_a_list_of_examples(node)
    if any(shape_of(leaf) for _, leaf in leaves(node)):
        return True
    return all(map(is_list, node)) and len(set(map(len, node))) == 1


def counts_within(node: Sequence[Any]) -> set[int]:
    """Give the counts of rows that the members would have, if they were fields."""
    if all(map(_is_single, node)):
        return set()
    return {count for _, leaf in leaves(node) if (count := row_count(leaf)) is not None}


def possible_rows(node: Sequence[Any]) -> list[int]:
    """List how many rows a list of like members may stand for, the likelier first."""
    within = counts_within(node)
    if len(within) != 1:
        return [len(node)]
    if _are_examples(node):
        return [len(node), *within]
    return [*within, len(node)]


def differ_as_fields(node: Sequence[Any]) -> bool:
    """Tell whether like members differ in their keys or, in a tuple, in their features."""
    members = [member for member in node if member is not None]
    if len({frozenset(fields_of(member)[0]) for member in members}) > 1:
        return True
    return isinstance(node, tuple) and len({shape_of(member)[1:] for member in members}) > 1


def _is_a_list_of_examples(batch: Sequence[Any]) -> bool:
    """Tell whether like members are examples. Tensors of one length are fields, as a DataLoader gives them."""
    if len({shape_of(member)[1:] for member in batch}) > 1:
        return False
    return len(counts_within(batch)) != 1 or _are_examples(batch)


def _are_examples(node: Sequence[Any]) -> bool:
    """Tell whether each member is a record such as a data set gives: with a single value, or of named vectors only."""
    if differ_as_fields(node):
        return False
    for member in node:
        if _is_single(member) or shape_of(member):
            return False
        values = [leaf for _, leaf in leaves(member) if leaf is not None]
        has_only_vectors = all(len(shape_of(value)) == 1 for value in values)
        if not any(map(_is_single, values)) and (is_list(member) or not has_only_vectors):
            return False
    return True


def _is_single(node: Any) -> bool:
    """Tell whether `node` has neither members nor dimensions, as a number, a string or a PIL image."""
    if isinstance(node, int | float | str):
        return True
    return not (isinstance(node, list | tuple) or shape_of(node) or fields_of(node)[0])


def _form(node: Any) -> Hashable:
    """Give what all rows of one list have in common. None, the form of what is missing or empty, suits any."""
    if node is None:
        return None
    if isinstance(node, str):
        return "string"
    if _is_single(node):
        return "value"
    if isinstance(node, Tensor):
        return node.ndim, node.is_floating_point()
    if isinstance(node, np.ndarray):
        return node.ndim, node.dtype.kind == "f"
    if is_list(node):
        return frozenset(map(_form, node)) - {None} or None
    return "record"

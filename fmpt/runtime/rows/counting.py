"""How many rows a batch has. Only shapes are read, so nothing waits for a GPU."""

from collections.abc import Sequence
from typing import Any

from fmpt.runtime.rows import images, lists, tokens
from fmpt.runtime.rows.leaves import fields_of, is_list, plain_tensors, shape_of

_OF_OTHER_FORMATS = frozenset([*tokens.OFFSETS, *images.PIXELS, "position_ids"])


def rows(batch: Any) -> int:
    """Count the rows of a batch, which is its default weight.

    Where leaves disagree, it is the count that most of them have. It is 1 if none has rows.
    """
    count = plain_rows(batch)
    if count is None:
        return Census(batch).count
    return count


def plain_rows(batch: Any) -> int | None:
    """Count the rows of the usual batch, which is flat and has them in dimension 0 of every leaf. Else give None."""
    counts = {tensor.shape[0] if tensor.ndim else None for tensor in plain_tensors(batch)}
    if len(counts) != 1:
        return None
    may_differ = type(batch) is dict and not _OF_OTHER_FORMATS.isdisjoint(batch)
    if may_differ and (tokens.packed_rows(batch) is not None or tokens.has_mrope(batch) or images.media_in(batch)):
        return None
    return counts.pop()


class Census:
    """What the leaves of a batch say of its rows.

    Tensors decide. Where there are none outside lists, the lists do, and after those the images.
    """

    def __init__(self, batch: Any) -> None:
        self.certain: list[int] = []
        self.lists: list[Sequence[Any]] = []  # which may have a member for each row
        self._images: list[int] = []
        self._visit(batch, is_batch=True)
        counts = self.certain or self._counts_of_lists() or self._images
        self.has_rows = bool(counts)
        self.count = max(counts, key=counts.count, default=1)

    def _counts_of_lists(self) -> list[int]:
        counts: list[int] = []
        for node in self.lists:
            counts += dict.fromkeys(lists.possible_rows(node))
        return counts

    def _visit(self, node: Any, is_batch: bool = False) -> None:
        if shape_of(node) or lists.is_marked(node):
            self.certain.append(len(node))
        elif not is_list(node):
            self._visit_fields(fields_of(node)[0])
        elif lists.holds_fields(node, is_batch):
            for member in node:
                self._visit(member)
        elif node:
            self.lists.append(node)

    def _visit_fields(self, fields: dict[Any, Any]) -> None:
        if not fields:
            return
        packed = tokens.packed_rows(fields)
        if packed is not None:
            self.certain.append(packed)
            return
        apart = set()
        for medium in images.media_in(fields):
            names = images.names_of(medium, fields)
            self._images.append(len(fields[names[0]]))
            apart.update(names)
        if tokens.has_mrope(fields):
            apart.add("position_ids")
        for name, value in fields.items():
            if name not in apart:
                self._visit(value)

"""Cutting a batch between its rows."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from torch.nn.utils.rnn import PackedSequence

from fmpt.errors import Uncuttable, listing
from fmpt.runtime.rows import images, lists, tokens
from fmpt.runtime.rows.counting import Census, plain_rows
from fmpt.runtime.rows.host import HostArrays
from fmpt.runtime.rows.leaves import fields_of, is_list, map_leaves, shape_of


def cut(batch: Any, parts: int, wanted: Iterable[int]) -> list[Any]:
    """Cut a batch into `parts` runs of rows, and give the `wanted` ones.

    Earlier runs are the longer, and later ones may be empty.
    """
    if parts == 1:
        return [batch]
    try:
        cuts = Cuts(batch)
    except Uncuttable as error:
        raise Uncuttable.because(error.cause, parts) from None
    return [cuts.take(cuts.start_of(at, parts), cuts.start_of(at + 1, parts)) for at in wanted]


def take(batch: Any, start: int, stop: int) -> Any:
    """Give the rows `start:stop` of a batch, which may be none."""
    cuts = Cuts(batch)
    start, stop, _ = slice(start, stop).indices(cuts.count)
    return cuts.take(start, max(start, stop))


def has_movable_rows(batch: Any) -> bool:
    """Tell whether row i of a batch is just member i of each tensor and of each list of single values."""
    try:
        return Cuts(batch).is_simple
    except Uncuttable:
        return False


class Cuts:
    """How each leaf of one batch is cut. What has no cutter goes whole to every piece."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        self.is_simple = True
        self.documents: dict[str, tokens.Documents] = {}  # by the path of the fields that hold them
        self._cutters: dict[str, tokens.Cutter] = {}
        count = plain_rows(batch)
        self._is_plain = count is not None
        if count is not None:
            self.count = self._filled = count
            return
        self._census = Census(batch)
        self.count = self._census.count
        self._filled = self.count  # the rows before the empty documents with which offsets may be padded
        self._counts: dict[str, int] = {}
        self._host = HostArrays()
        self._announce(batch)
        self._visit(batch, "batch")
        self._require_agreement()

    def start_of(self, part: int, parts: int) -> int:
        """Give the row at which that one of `parts` even runs starts."""
        share, extra = divmod(self._filled, parts)
        start = part * share + min(part, extra)
        if part and start == self._filled:
            return self.count
        return start

    def is_cut(self, path: str) -> bool:
        """Tell whether the list at `path` is shared out among the rows."""
        return path in self._cutters

    def take(self, start: int, stop: int) -> Any:
        """Give the rows `start:stop`."""
        if self._is_plain:
            return map_leaves(lambda _, leaf: leaf[start:stop], self._batch)

        def part_of(path: str, leaf: Any) -> Any:
            if path in self._cutters:
                return self._cutters[path](start, stop)
            return leaf

        return map_leaves(part_of, self._batch, whole=self._cutters)

    def _require_agreement(self) -> None:
        if len(set(self._counts.values())) > 1:
            one_of_each = {count: f"{path} has {count}" for path, count in reversed(self._counts.items())}
            raise Uncuttable.because(f"its leaves disagree on rows ({listing(one_of_each.values())})")
        if not self._census.has_rows:
            raise Uncuttable.because("it has no rows")

    def _announce(self, node: Any) -> None:
        """Tell the host of every leaf that may be read, so that they all come in one wait."""
        fields, _ = fields_of(node)
        if fields:
            self._host.announce(map(fields.get, tokens.OFFSETS))
            for medium in images.media_in(fields):
                self._host.announce(images.to_read(medium, fields))
        for member in node if is_list(node) else fields.values():
            if not isinstance(member, int | float | str):
                self._announce(member)

    def _visit(self, node: Any, path: str) -> None:
        if shape_of(node):
            self._counts[path] = len(node)
            self._cutters[path] = lambda start, stop: node[start:stop]
        elif isinstance(node, PackedSequence):
            raise Uncuttable.because(f"{path} is a PackedSequence")
        elif not is_list(node):
            self._visit_fields(node, path)
        elif self._has_a_member_a_row(node, path):
            self._counts[path] = len(node)
            self._cutters[path] = functools.partial(lists.members_between, node)
            self.is_simple &= not lists.is_marked(lists.members_between(node, 0, 1))
        elif self._has_fields(node):
            for at, member in enumerate(node):
                self._visit(member, f"{path}[{at}]")
        elif node and not self._census.certain:  # nothing shows that this list is the constant, and not another
            self._counts[path] = len(node)

    def _has_a_member_a_row(self, node: Sequence[Any], path: str) -> bool:
        if lists.is_marked(node):
            return True
        is_batch = node is self._batch
        if len(node) != self.count or lists.holds_fields(node, is_batch):
            return False
        if is_batch or lists.counts_within(node) != {self.count} or self._is_a_batch_of_lists():
            return True
        if self.count == 1 or lists.differ_as_fields(node):
            return False
        raise Uncuttable.because(
            f"{path} has {self.count} members of {self.count} rows each, so either could be the batch's rows"
        )

    def _is_a_batch_of_lists(self) -> bool:
        """Tell whether all tensors are in lists, and some list can only have a member for each row."""
        if self._census.certain:
            return False
        return any(len(lists.counts_within(node)) > 1 for node in self._census.lists)

    def _has_fields(self, node: Sequence[Any]) -> bool:
        """Tell fields from a constant, for a list that does not have a member for each row."""
        if lists.holds_fields(node, node is self._batch) or lists.counts_within(node):
            return True
        if any(isinstance(member, PackedSequence) for member in node):
            return True
        return isinstance(node, tuple) and any(map(is_list, node))

    def _visit_fields(self, node: Any, path: str) -> None:
        fields, paths = fields_of(node, path)
        if not fields:
            return
        cutters = self._cutters_by_name(fields, path)
        for name, value in fields.items():
            if name in cutters:
                self.is_simple = False
                self._cutters[paths[name]] = cutters[name]
            else:
                self._visit(value, paths[name])

    def _cutters_by_name(self, fields: dict[Any, Any], path: str) -> dict[Any, tokens.Cutter]:
        """Give cutters for the fields whose names say that their rows are not in dimension 0."""
        cutters: dict[Any, tokens.Cutter] = {}
        if tokens.has_mrope(fields):
            cutters["position_ids"] = lambda start, stop: fields["position_ids"][:, start:stop]
        token_borders = None
        packed = tokens.packed_rows(fields)
        if packed is not None:
            self._counts[path] = packed
            documents = tokens.Documents(fields, packed, self._host)
            self.documents[path] = documents
            cutters.update(documents.cutters())
            token_borders = documents.borders
            self._filled = token_borders.index(documents.total) or packed
        for medium in images.media_in(fields):
            found = images.Images(medium, fields, self.count, token_borders, self._host).cutters()
            for name in images.names_of(medium, fields):
                cutters.pop(name, None)  # there may happen to be as many patches as tokens
            cutters.update(found)
        return cutters

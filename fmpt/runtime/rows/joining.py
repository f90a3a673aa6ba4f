"""Joining batches, row after row: the inverse of cutting."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmpt.errors import Uncuttable
from fmpt.runtime.rows import images, lists, tokens
from fmpt.runtime.rows.counting import plain_rows, rows
from fmpt.runtime.rows.cutting import Cuts
from fmpt.runtime.rows.leaves import ARRAYS, fields_of, is_list, map_leaves, shape_of


def join(batches: Sequence[Any]) -> Any:
    """Give one batch with the rows of `batches`, one after the other. Batches of no rows are passed over.

    What a cut leaves whole must be the same in all, and is kept once. Nothing is padded or cast: batches that do not
    fit together raise `Uncuttable`.

    >>> join([{"x": torch.tensor([1, 2]), "scale": 3}, {"x": torch.tensor([4]), "scale": 3}])
    {'x': tensor([1, 2, 4]), 'scale': 3}
    """
    if not batches:
        raise Uncuttable.because("there are no pieces")
    counts = [plain_rows(batch) for batch in batches]
    if all(counts):
        return _join_plain(batches)
    filled = [batch for batch in batches if rows(batch)] or [batches[0]]
    if len(filled) == 1:
        return filled[0]
    return _Join(filled).batch()


def _join_plain(batches: Sequence[Any]) -> Any:
    """Join flat dicts, tuples or lists of tensors, which need no walk."""
    _require_one_type(batches, "batch")
    first = batches[0]
    if type(first) is dict:
        _require_same_keys(batches, "batch")
        return {key: _concatenated([batch[key] for batch in batches], f"batch[{key!r}]") for key in first}
    _require_same_length(batches, "batch")
    columns = zip(*batches, strict=True)
    return type(first)(_concatenated(column, f"batch[{at}]") for at, column in enumerate(columns))


class _Join:
    """A walk through all pieces at once. A piece of few rows may be read in two ways, so they decide together."""

    def __init__(self, pieces: Sequence[Any]) -> None:
        self._pieces = pieces
        self._cuts = [Cuts(piece) for piece in pieces]
        self._joined: dict[str, Any] = {}
        self._has_pieces_without_images = False

    def batch(self) -> Any:
        """Give the joined batch."""
        self._visit(self._pieces, self._cuts, "batch")
        batch = map_leaves(self._joined.get, self._pieces[0], whole=self._joined)
        if self._has_pieces_without_images:
            Cuts(batch)  # which raises if nothing shows any longer whose images they are
        return batch

    def _visit(self, nodes: Sequence[Any], cuts: Sequence[Cuts], path: str) -> None:
        _require_one_type(nodes, path)
        if any(map(shape_of, nodes)):
            self._joined[path] = _concatenated(nodes, path)
        elif is_list(nodes[0]):
            self._visit_lists(nodes, cuts, path)
        elif any(fields_of(node)[0] for node in nodes):
            self._visit_fields(nodes, cuts, path)
        elif not all(_is_same(nodes[0], node) for node in nodes):
            raise Uncuttable.because(f"the pieces differ in {path}, which has no rows")

    def _visit_lists(self, nodes: Sequence[Any], cuts: Sequence[Cuts], path: str) -> None:
        is_cut = any(own.is_cut(path) for own in cuts)
        if is_cut and all(own.is_cut(path) or len(node) == own.count for node, own in zip(nodes, cuts, strict=True)):
            self._joined[path] = _chained(nodes)
            return
        _require_same_length(nodes, path)
        for at, members in enumerate(zip(*nodes, strict=True)):
            self._visit(members, cuts, f"{path}[{at}]")

    def _visit_fields(self, nodes: Sequence[Any], cuts: Sequence[Cuts], path: str) -> None:
        records = [fields_of(node)[0] for node in nodes]
        _require_same_keys(records, path)
        documents = [own.documents[path] for own in cuts if path in own.documents]
        if 0 < len(documents) < len(records):
            raise Uncuttable.because(f"only some of the pieces have packed documents in {path}")
        pixels_of = _pixels_by_name(records)
        has_mrope = all(map(tokens.has_mrope, records))
        for name, own_path in fields_of(nodes[0], path)[1].items():
            values = [record[name] for record in records]
            dimension = int(has_mrope and name == "position_ids")
            if name in pixels_of:
                self._visit_images(values, [record[pixels_of[name]] for record in records], cuts, own_path)
            elif documents and _is_of_documents(name, values, documents):
                self._joined[own_path] = _packed(name, values, documents, own_path, dimension)
            elif dimension:
                self._joined[own_path] = _concatenated(values, own_path, dimension)
            else:
                self._visit(values, cuts, own_path)

    def _visit_images(self, values: list[Any], pixels: list[Any], cuts: Sequence[Cuts], path: str) -> None:
        """Pass over the None that a piece with no images has in their place."""
        is_present = [value is not None or own is not None for value, own in zip(values, pixels, strict=True)]
        present = list(itertools.compress(values, is_present))
        self._has_pieces_without_images |= not all(is_present)
        self._visit(present, list(itertools.compress(cuts, is_present)), path)
        self._joined.setdefault(path, present[0])


def _pixels_by_name(records: Sequence[dict[Any, Any]]) -> dict[str, str]:
    """Give, for each field that lists images or videos in some piece, the name of their pixels."""
    found = {}
    for record in records:
        for medium in images.media_in(record):
            found.update(dict.fromkeys(images.names_of(medium, record), medium.pixels))
    return found


def _is_of_documents(name: Any, values: Sequence[Any], documents: Sequence[tokens.Documents]) -> bool:
    """Tell whether a field of packed pieces may run along the tokens, or describes the documents."""
    if name in tokens.LONGEST and all(isinstance(value, int) for value in values):
        return True
    return all(name in own.names for own in documents) or all(map(shape_of, values))


def _packed(name: Any, values: Sequence[Any], documents: Sequence[tokens.Documents], path: str, dimension: int) -> Any:
    """Join one field of packed pieces. `dimension` has its rows, unless it runs along the tokens in every piece."""
    _require_one_type(values, path)
    if isinstance(values[0], int):
        return max(values)
    if name in documents[0].names:
        return _offsets(values, [own.total for own in documents], path)
    of_tokens = {own.dimension_of_tokens(name) for own in documents}
    if len(of_tokens) == 1:
        dimension = of_tokens.pop() or dimension
    if name == "seq_idx":
        before = itertools.accumulate((own.size for own in documents), initial=0)
        values = [value + first for value, first in zip(values, before, strict=False)]
    return _concatenated(values, path, dimension)


def _offsets(values: Sequence[Any], totals: Sequence[int], path: str) -> Any:
    """Join offsets, so that each piece's go on from the tokens before it."""
    later = list(zip(values[1:], itertools.accumulate(totals), strict=False))
    if is_list(values[0]):
        return type(values[0])([*values[0], *(offset + before for own, before in later for offset in own[1:])])
    return _concatenated([values[0], *(own[1:] + before for own, before in later)], path)


def _concatenated(values: Sequence[Any], path: str, dimension: int = 0) -> Any:
    """Concatenate tensors or arrays that differ in that dimension alone."""
    first = values[0]
    for value in values[1:]:
        if value.ndim != first.ndim or _other_sizes(value, dimension) != _other_sizes(first, dimension):
            raise Uncuttable.because(f"the pieces' {path} have shapes {tuple(first.shape)} and {tuple(value.shape)}")
        if _dtype(value) != _dtype(first):
            raise Uncuttable.because(f"the pieces' {path} have dtypes {first.dtype} and {value.dtype}")
        if isinstance(first, Tensor) and value.device != first.device:
            raise Uncuttable.because(f"the pieces' {path} are on {first.device} and {value.device}")
    if isinstance(first, Tensor):
        return torch.cat(list(values), dimension)
    return np.concatenate(values, dimension)


def _other_sizes(value: Any, dimension: int) -> list[int]:
    sizes = list(value.shape)
    del sizes[dimension : dimension + 1]
    return sizes


def _dtype(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "SU":  # whose width is just that of the longest string
        return value.dtype.kind
    return value.dtype


def _chained(nodes: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """Join lists that have a member for each row, and mark the result as a cut would."""
    kind = next((type(node) for node in nodes if lists.is_marked(node)), _type(nodes[0]))
    members = kind(itertools.chain.from_iterable(nodes))
    return lists.members_between(members, 0, len(members))


def _is_same(one: Any, other: Any) -> bool:
    """Compare two values of one type that have no rows. Pieces of one batch share theirs, so no GPU is waited for."""
    if one is other:
        return True
    if isinstance(one, ARRAYS) and one.dtype != other.dtype:
        return False
    try:
        return bool(one == other) or bool(one != one and other != other)  # as two NaNs are
    except (RuntimeError, TypeError, ValueError):  # an object that compares member by member, or on another device
        return False


def _type(node: Any) -> type:
    if isinstance(node, Tensor):
        return Tensor
    if lists.is_marked(node):
        return tuple if isinstance(node, tuple) else list
    return type(node)


def _require_one_type(nodes: Sequence[Any], path: str) -> None:
    first, *others = dict.fromkeys(map(_type, nodes))
    if others:
        raise Uncuttable.because(f"the pieces' {path} have types {first.__name__} and {others[0].__name__}")


def _require_same_keys(records: Sequence[dict[Any, Any]], path: str) -> None:
    for record in records[1:]:
        if record.keys() != records[0].keys():
            key = min(map(repr, record.keys() ^ records[0].keys()))
            raise Uncuttable.because(f"only some of the pieces have {path}[{key}]")


def _require_same_length(nodes: Sequence[Sequence[Any]], path: str) -> None:
    first, *others = dict.fromkeys(map(len, nodes))
    if others:
        raise Uncuttable.because(f"the pieces' {path} have {first} and {others[0]} members")

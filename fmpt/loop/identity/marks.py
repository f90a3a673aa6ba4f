"""A few numbers for a row, or for many, by which a resumed run knows its data again.

They are sums, and are compared to within rounding, since another machine may preprocess a row a little differently.
Padding does not count where it is zero, -100, or hidden by an `attention_mask`.
"""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmpt.errors import Uncuttable
from fmpt.loop.data.loaders import pieces_of
from fmpt.runtime.batch import IGNORED
from fmpt.runtime.rows import rows, take
from fmpt.runtime.rows.leaves import fields_of

Mark = dict[str, list[float] | None]  # by field of a row: a projection and the norm, or None if the field is random
Samples = dict[str, Mark]  # by the row's place in the data
Total = list[float]  # the sum of some rows' values, and that of their squares

_OF_A_ROW = 1e-4
_OF_A_TOTAL = 1e-7
_AT_ONCE_ON_CPU = 1 << 15  # values, so that they stay in the cache
_AT_ONCE_ON_GPU = 1 << 22
_DEEPEST = 3  # levels of attributes
_GOLDEN_ANGLE = 2.399963229728653


def mark_of(row: Any) -> Mark:
    """Describe one example."""
    return _marked(_fields(row))


def marks_in(batches: Iterable[Any], places: Iterable[int]) -> Samples:
    """Describe the rows at `places` in some batches. Of a batch that cannot be cut, only the first row has a mark."""
    waiting = sorted(places, reverse=True)
    samples = {}
    start = 0
    for piece in itertools.chain.from_iterable(map(pieces_of, batches)):
        stop = start + rows(piece)
        while waiting and waiting[-1] < stop:
            place = waiting.pop()
            try:
                samples[str(place)] = _marked(_fields_with_rows(take(piece, place - start, place - start + 1)))
            except (Uncuttable, RuntimeError):  # torch cannot slice a sparse tensor
                if place == start:
                    samples[str(place)] = mark_of(piece)
        if not waiting:
            break
        start = stop
    return samples


def differing_fields(stored: Samples, present: Samples) -> set[str]:
    """Name the fields that differ in any row that both have."""
    found: set[str] = set()
    for place in stored.keys() & present.keys():
        before = stored[place]
        now = present[place]
        found |= before.keys() ^ now.keys()
        found |= {field for field in before.keys() & now.keys() if not _is_close(before[field], now[field])}
    return found


def without(samples: Samples, random_fields: set[str]) -> Samples:
    """Note that some fields tell nothing."""
    return {place: mark | dict.fromkeys(random_fields) for place, mark in samples.items()}


def total_of(batch: Any) -> Tensor:
    """Give a batch's `Total`, on its device. Totals add up, wherever batches begin and end."""
    total = torch.zeros(2, dtype=torch.float64)
    for piece in pieces_of(batch):
        for _, values in _fields_with_rows(piece):
            for part in values.reshape(-1).split(_AT_ONCE_ON_CPU if values.is_cpu else _AT_ONCE_ON_GPU):
                part = _as_doubles(part)
                total = total.to(part.device) + torch.stack([part.sum(), part @ part])
    return total


def is_same_total(stored: Sequence[float], present: Sequence[float]) -> bool:
    """Tell whether two totals are of the same rows."""
    squares = stored[1]
    if not math.isclose(squares, present[1], rel_tol=_OF_A_TOTAL):
        return False
    return math.isclose(stored[0], present[0], rel_tol=_OF_A_TOTAL, abs_tol=_OF_A_ROW * math.sqrt(squares))


def _is_close(before: list[float] | None, now: list[float] | None) -> bool:
    if before is None or now is None:
        return True
    allowed = _OF_A_ROW * before[1]
    return all(abs(first - second) <= allowed for first, second in zip(before, now, strict=True))


def _marked(fields: Iterable[tuple[str, Tensor]]) -> Mark:
    mark: Mark = {}
    for field, values in fields:
        values = _as_doubles(values.cpu().reshape(-1))
        weights = torch.cos(torch.arange(len(values), dtype=torch.float64) * _GOLDEN_ANGLE)
        mark[field] = [float(f"{number:.7g}") for number in (values @ weights, values.norm())]
    return mark


def _as_doubles(values: Tensor) -> Tensor:
    if values.is_complex():
        values = values.abs()
    if values.dtype in (torch.int64, torch.int32):
        values = values.masked_fill(values == IGNORED, 0)
    return values.double().nan_to_num(0, 0, 0)


def _fields_with_rows(batch: Any) -> list[tuple[str, Tensor]]:
    """A single number beside the rows, such as their count, depends on the batch size."""
    fields = list(_fields(batch))
    return [(field, values) for field, values in fields if values.ndim] or fields


def _fields(node: Any, path: str = "row") -> Iterator[tuple[str, Tensor]]:
    """Yield the numbers in a row or a batch, field by field. A text counts as its checksum."""
    values = _numbers(node)
    if values is not None:
        yield path, values
        return
    members, paths = fields_of(node, path)
    if not members and isinstance(node, list | tuple):
        members = dict(enumerate(node))
        paths = {at: f"{path}[{at}]" for at in members}
    if not members:
        yield from _tensors_in(node, path, _DEEPEST)
    mask = node.get("attention_mask") if isinstance(node, Mapping) else None
    for name, member in members.items():
        if isinstance(mask, Tensor) and isinstance(member, Tensor) and member.shape == mask.shape:
            member = member[mask.to(member.device) != 0]
        yield from _fields(member, paths[name])


def _tensors_in(node: Any, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    """Look inside an object of any class, such as a graph. Its other attributes need not be data."""
    if isinstance(node, Tensor | np.ndarray):
        values = _numbers(node)
        if values is not None:
            yield path, values
    elif depth and not callable(node):
        members = node if isinstance(node, dict) else getattr(node, "__dict__", {})
        for name, member in members.items():
            yield from _tensors_in(member, f"{path}.{name}", depth - 1)


def _numbers(leaf: Any) -> Tensor | None:
    if isinstance(leaf, Tensor):
        if leaf.is_nested or leaf.is_meta:
            return None
        return leaf.detach() if leaf.layout == torch.strided else leaf.detach().to_sparse_coo().coalesce().values()
    if isinstance(leaf, str | bytes):
        return torch.tensor(_checksum(leaf))
    if isinstance(leaf, list | tuple) and leaf and all(isinstance(member, str | bytes) for member in leaf):
        return torch.tensor(list(map(_checksum, leaf)))
    is_a_list = isinstance(leaf, list) and all(isinstance(member, Real) for member in leaf)
    if is_a_list or isinstance(leaf, Real) or hasattr(leaf, "__array_interface__"):  # as images have
        array = np.asarray(leaf)
        if array.dtype.kind in "biuf":
            return torch.tensor(array.astype(np.float64))
    return None


def _checksum(text: str | bytes) -> int:
    if isinstance(text, str):
        text = text.encode(errors="replace")
    return zlib.crc32(text)

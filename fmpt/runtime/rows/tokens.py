"""Tokens whose rows are not dimension 0: documents that are packed end to end, and the positions of M-RoPE."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fmpt.errors import Uncuttable
from fmpt.runtime.rows.host import HostArrays
from fmpt.runtime.rows.leaves import is_list, shape_of

Cutter = Callable[[int, int], Any]  # gives one leaf's part of the rows `start:stop`

OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seq_lens", "cu_seqlens_q", "cu_seqlens_k", "cu_seqlens")
LONGEST = ("max_length_q", "max_length_k", "max_seqlen_q", "max_seqlen_k", "max_seqlen")


def has_mrope(fields: Mapping[Any, Any]) -> bool:
    """Tell whether `position_ids` is axes x rows x length, with three axes of an image and perhaps one of the text."""
    shape = shape_of(fields.get("position_ids"))
    if len(shape) != 3 or shape[0] not in (3, 4):
        return False
    return any(shape_of(fields.get(name))[:2] == shape[1:] for name in ("input_ids", "inputs_embeds", "attention_mask"))


def packed_rows(fields: Mapping[Any, Any]) -> int | None:
    """Count the rows of fields that hold packed documents, without reading them. None if they hold none.

    The documents are the rows, unless they are packed into several rows of `input_ids`.
    """
    names = _names_of_offsets(fields)
    if not names:
        return None
    shape = shape_of(fields.get("input_ids"))
    if 0 in shape:
        return 0
    if len(shape) == 2 and shape[0] > 1:
        return shape[0]
    return len(fields[names[0]]) - 1


def _names_of_offsets(fields: Mapping[Any, Any]) -> list[str]:
    names = []
    for name in filter(fields.__contains__, OFFSETS):
        value = fields[name]
        is_vector = len(shape_of(value)) == 1 or (is_list(value) and all(isinstance(item, int) for item in value))
        if is_vector and len(value):
            names.append(name)
    return names


class Documents:
    """The `count` rows of packed fields. `borders` has the token at which each row starts, and then the total."""

    def __init__(self, fields: Mapping[Any, Any], count: int, host: HostArrays) -> None:
        self._fields = fields
        self.names = _names_of_offsets(fields)
        name = self.names[0]
        self._offsets = host.read(fields[name])
        if self._offsets.dtype.kind not in "iu" or self._offsets[0] or (np.diff(self._offsets) < 0).any():
            raise Uncuttable.because(f"{name} does not rise from 0")
        for other in self.names[1:]:
            if not np.array_equal(host.read(fields[other]), self._offsets):
                raise Uncuttable.because(f"{name} and {other} differ")
        self.total = int(self._offsets[-1])
        self.size = len(self._offsets) - 1  # in documents
        self._first = np.arange(count + 1)  # the document with which each row starts
        if self.total and count != len(self._offsets) - 1:
            starts = np.arange(count + 1) * shape_of(fields["input_ids"])[-1]
            if starts[-1] != self.total or not np.isin(starts, self._offsets).all():
                raise Uncuttable.because(f"the documents of {name} do not end with the rows of input_ids")
            self._first = self._offsets.searchsorted(starts)
        self.borders: list[int] = self._offsets[self._first].tolist()

    def cutters(self) -> dict[Any, Cutter]:
        """Give a cutter for each field that runs along the tokens, or describes the documents."""
        cutters: dict[Any, Cutter] = {}
        for name, value in self._fields.items():
            dimension = self.dimension_of_tokens(name)
            if name in self.names:
                cutters[name] = functools.partial(self._own_offsets, value)
            elif name in LONGEST and isinstance(value, int):
                cutters[name] = self._longest
            elif name == "seq_idx" and shape_of(value):
                cutters[name] = functools.partial(self._numbered_anew, value, dimension)
            elif dimension is not None:
                cutters[name] = functools.partial(self._tokens, value, dimension)
        return cutters

    def dimension_of_tokens(self, name: Any) -> int | None:
        """Give the dimension in which that field runs along the tokens, if any."""
        shape = shape_of(self._fields[name])
        if name == "position_ids" and shape in ((3, 1, self.total), (4, 1, self.total)):
            return 2
        if shape[:2] == (1, self.total):
            return 1
        if shape[:1] == (self.total,):
            return 0
        return None

    def _tokens(self, leaf: Any, dimension: int, start: int, stop: int) -> Any:
        before = (slice(None),) * dimension
        return leaf[(*before, slice(self.borders[start], self.borders[stop]))]

    def _own_offsets(self, leaf: Any, start: int, stop: int) -> Any:
        own = leaf[int(self._first[start]) : int(self._first[stop]) + 1]
        if is_list(own):
            return type(own)(offset - self.borders[start] for offset in own)
        return own - self.borders[start]

    def _longest(self, start: int, stop: int) -> int:
        own = self._offsets[self._first[start] : self._first[stop] + 1]
        return int(np.diff(own).max(initial=0))

    def _numbered_anew(self, leaf: Any, dimension: int | None, start: int, stop: int) -> Any:
        if dimension is None:
            return leaf[start:stop] - int(self._first[start])
        return self._tokens(leaf, dimension, start, stop) - int(self._first[start])

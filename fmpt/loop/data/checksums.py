"""Numbers by which the ranks find out whether they were given the same held-out rows."""

import io
import itertools
import pickle
import secrets
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmpt.loop.data.loaders import pieces_of
from fmpt.runtime.batch import checksum
from fmpt.runtime.rows import rows
from fmpt.runtime.rows.leaves import is_text, leaves

_MODULUS = 1 << 48  # a vote carries such numbers exactly


class _Pickler(pickle.Pickler):
    """Writes what an object holds, to be hashed and never loaded. A tensor's own pickle has its address in it."""

    def reducer_override(self, value: Any) -> Any:
        """Describe an object by its state and its class's name, since a local class has no pickle."""
        if isinstance(value, Tensor):
            return int, (checksum([value]),)
        if "<" in getattr(value, "__qualname__", ""):
            return str, (value.__qualname__,)
        return NotImplemented


def of_batches(batches: Iterable[Any]) -> int:
    """Give a number that is equal for equal batches, and almost surely differs for others.

    It looks inside objects of any class, such as graphs and images. One that hides its content is like no other.
    """
    total = 0
    for piece in itertools.chain.from_iterable(map(pieces_of, batches)):
        total = zlib.crc32(checksum([piece]).to_bytes(4), total)
        for _, leaf in leaves(piece):
            if not isinstance(leaf, Tensor | np.ndarray | str | int | float | None) and not is_text(leaf):
                total = zlib.crc32(_content_of(leaf), total)
    return total


def with_rows_of(batch: Any, before: int) -> int:
    """Add a batch to a number for all rows so far, which depends neither on their order nor on where batches end."""
    return (before + sum(sum(_of_rows(piece)) for piece in pieces_of(batch))) % _MODULUS


def _of_rows(piece: Any) -> list[int]:
    """Give a number for each row. A piece whose leaves do not all have its rows counts as one."""
    totals = [0] * rows(piece)
    for _, leaf in leaves(piece):
        if isinstance(leaf, Tensor) and leaf.ndim and len(leaf) == len(totals):
            members: Any = _bytes_by_row(leaf)
        elif (isinstance(leaf, np.ndarray) and leaf.shape[:1] == (len(totals),)) or is_text(leaf):
            members = [repr(np.asarray(member).tolist()).encode() for member in leaf]
        else:
            members = None
        if members is None or len(members) != len(totals):
            return [of_batches([piece])]
        totals = list(map(zlib.crc32, members, totals))
    return totals


def _bytes_by_row(tensor: Tensor) -> np.ndarray:
    values = tensor.detach().to_dense().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return values.view(torch.uint8).numpy().reshape(len(tensor), tensor.shape[1:].numel() * tensor.itemsize)


def _content_of(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except Exception:  # an object's own __reduce__ may raise anything
        return secrets.token_bytes(8)
    return file.getvalue()

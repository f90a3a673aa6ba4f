"""Measures batches in tokens, and cuts them to a size."""

import collections
import math
import re
from typing import Any

import numpy as np
from torch import Tensor

from fmpt.runtime.rows import cut, rows
from fmpt.runtime.rows.leaves import is_text, leaves


def tokens(batch: Any) -> int:
    """Count the positions of a batch's token ids, padding too. Without ids, count the values of its largest field.

    Only shapes are read. The members of a list make one field.
    """
    ids: collections.Counter[str] = collections.Counter()
    values: collections.Counter[str] = collections.Counter()
    for path, leaf in leaves(batch):
        field = re.sub(r"(?<!^batch)\[\d+\]", "", path)
        if is_text(leaf):
            values[field] += sum(map(len, leaf))
        elif isinstance(leaf, Tensor | np.ndarray):
            values[field] += math.prod(leaf.shape)
            if _are_whole_numbers(leaf) and leaf.ndim == 2:
                ids[field] += math.prod(leaf.shape)
    return max([rows(batch), *(ids or values).values()])


def _are_whole_numbers(leaf: Tensor | np.ndarray) -> bool:
    if isinstance(leaf, Tensor):
        return not leaf.is_floating_point() and not leaf.is_complex()
    return leaf.dtype.kind in "biu"


def finer(most: int, batch: Any) -> list[Any]:
    """Cut a batch into even runs of rows with so many tokens at `most`. A longer row is left by itself."""
    size = tokens(batch)
    count = rows(batch)
    if size <= most or count <= 1:
        return [batch]
    rows_in_a_run = max(count * most // size, 1)
    parts = math.ceil(count / rows_in_a_run)
    pieces = []
    for piece in cut(batch, parts, range(parts)):
        if rows(piece) == count:  # the others have only the empty documents with which offsets may be padded
            return [batch]
        if rows(piece):
            pieces += finer(most, piece)  # packed documents differ in length
    return pieces

"""Chooses the rows for trial runs. A row without a label would show little, since its sums are all 0."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt.reductions.roles import Place
from fmpt.runtime.batch import IGNORED, checksum, weigh
from fmpt.runtime.rows import has_movable_rows, join, rows, take
from fmpt.runtime.rows.leaves import leaves, map_leaves

_CANDIDATES = 16
_SHORTEST = 8  # positions, to which rows may be shortened


class Sample(NamedTuple):
    """What a trial is to run on: runs of `unit` rows of `batch`."""

    kind: int
    batch: Any
    unit: int
    is_a_piece: bool = False  # the loss is to be run on so many rows, so it may be written for just those
    is_the_users: bool = False  # the batch is a piece that the user has made, and fmpt does not cut
    decided: Mapping[Place, bool] = {}  # the branches that a real run has taken on totals


def two_runs_of_rows(batch: Any, unit: int, weight: Callable[[Any], Any] | None) -> tuple[Any, Any]:
    """Give two runs of `unit` rows: the fullest, and one that is least like it but lacks no leaf.

    Where there is only one, the other is its second half twice.
    """
    count = rows(batch)
    if count < 2 * unit:
        first = take(batch, 0, unit)
        if unit == 1:
            return first, first
        return first, join([take(first, unit // 2, unit), take(first, (unit + 1) // 2, unit)])
    runs = [take(batch, start, start + unit) for start in _some_of(range(0, count - unit + 1, unit))]
    weighty = [run for run, own in zip(runs, weigh(weight, runs), strict=True) if own and rows(run) == unit]
    runs = fullest_first(weighty or runs)
    filled_leaves, _ = _fullness(runs[0])
    alike = [run for run in runs[1:] if _fullness(run)[0] == filled_leaves]
    return runs[0], (alike or runs[:2])[-1]


def with_doubled_counts(doubled: Any, piece: Any) -> Any:
    """Double each number in a batch that counts the rows or the labels of the user's `piece`."""
    counts = {rows(piece)}
    for path, leaf in leaves(piece):
        if not isinstance(leaf, Tensor) or not leaf.ndim or leaf.is_sparse:
            continue
        if "label" in path or bool((leaf == IGNORED).any()):
            counts |= {int((leaf != IGNORED).sum()), int((leaf[..., 1:] != IGNORED).sum())}
        elif bool(((leaf == 0) | (leaf == 1)).all()):
            counts.add(int((leaf == 1).sum()))

    def double(path: str, leaf: Any) -> Any:
        is_a_number = type(leaf) is int or (isinstance(leaf, Tensor) and not leaf.ndim)
        if is_a_number and not re.search(r"\[\d+\]$|num_items_in_batch", path) and float(leaf) in counts - {0, 1}:
            return 2 * leaf
        return leaf

    return map_leaves(double, doubled)


def holds_its_count(piece: Any) -> bool:
    """Tell whether a piece has such a number, which would be wrong for a part of it."""
    return checksum([with_doubled_counts(piece, piece)]) != checksum([piece])


def shortened(batch: Any) -> Any | None:
    """Give a batch of tokens with half of the positions of its longest leaves: the fuller half. Else give None."""
    ids = [leaf for _, leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim == 2]
    width = max((leaf.shape[1] for leaf in ids if not leaf.is_floating_point()), default=0)
    if width < 2 * _SHORTEST or not has_movable_rows(batch):
        return None

    def half(start: int) -> Any:
        def of_leaf(_: str, leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf.shape[1:2] == (width,):
                return leaf[:, start : start + width // 2].contiguous()
            return leaf

        return map_leaves(of_leaf, batch)

    return fullest_first([half(0), half(width - width // 2)])[0]


def fullest_first(pieces: Sequence[Any]) -> list[Any]:
    """Sort some of the pieces by how many of their values are neither 0 nor an ignored label."""
    return sorted(_some_of(pieces), key=_fullness, reverse=True)


def _some_of(candidates: Sequence[Any]) -> Sequence[Any]:
    return candidates[:: (len(candidates) - 1) // _CANDIDATES + 1] if candidates else ()


def _fullness(piece: Any) -> tuple[int, float]:
    """Count the leaves that hold anything, and add up how full each is."""
    filled_leaves = 0
    fullness = 0.0
    for _, leaf in leaves(piece):
        if isinstance(leaf, Tensor) and leaf.numel() and not leaf.is_sparse:
            is_ignored = leaf < 0 if leaf.dtype in (torch.int64, torch.int32) else leaf == 0
            filled_leaves += not is_ignored.all()
            fullness += int((~is_ignored & (leaf != 0)).sum()) / leaf.numel()
    return filled_leaves, fullness

"""Deals a batch's rows to its microbatches, so that rows that begin alike stay together and each has as much work."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmpt.runtime.rows import Uncuttable, has_movable_rows, join, row_count, rows
from fmpt.runtime.rows.leaves import leaves, map_leaves
from fmpt.transforms.unpad.calls import are_full_and_unlike
from fmpt.transforms.unpad.tokens import Path, distinct, paths_of
from fmpt.transforms.unpad.trimming import name_of_leaf

_IDS = "input_ids"
_LEAST_GAIN = 0.05  # in all tokens, or in those of the largest microbatch


def grouped(microbatches: list[Any], mask: str) -> tuple[list[Any], float]:
    """Give as many microbatches, with as many rows each. Also gives the share of their tokens that are copies."""
    found = [_tokens_of(batch, mask) for batch in microbatches]
    tokens = [each for each in found if each is not None]
    if len(tokens) < len(found) or len({ids.shape[1] for ids, _ in tokens}) != 1:
        return microbatches, 0
    all_ids, masks = map(torch.cat, zip(*tokens, strict=True))
    if are_full_and_unlike(all_ids, masks):
        return microbatches, 0
    ids = all_ids.numpy()
    kept = masks.numpy()
    keys = ids.astype(np.int64) * ids.shape[1] + np.arange(ids.shape[1])
    sizes = [len(each) for each, _ in tokens]
    given = np.split(np.arange(len(ids)), np.cumsum(sizes)[:-1])
    dealt = _dealt(paths_of(kept, keys), sizes)
    before, after = ([distinct(paths_of(kept[rows], keys[rows])) for rows in deal] for deal in (given, dealt))
    gain = 1 - min(sum(after) / max(sum(before), 1), max(after) / max(*before, 1))
    if (
        gain >= _LEAST_GAIN
        and sum(after) <= sum(before) * (1 + _LEAST_GAIN)
        and all(map(has_movable_rows, microbatches))
    ):
        try:
            whole = join(microbatches)
        except Uncuttable:
            pass
        else:
            return [_rows_of(whole, own) for own in dealt], 1 - sum(after) / kept.sum()
    return microbatches, 1 - sum(before) / max(kept.sum(), 1)


def positions(batch: Any) -> int:
    """Count a batch's token ids."""
    return sum(leaf.numel() for path, leaf in leaves(batch) if name_of_leaf(path) == _IDS and isinstance(leaf, Tensor))


def _tokens_of(batch: Any, mask: str) -> tuple[Tensor, Tensor] | None:
    """Give a batch's ids and which are not padding, unless they are on a GPU."""
    named = {name_of_leaf(path): leaf for path, leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.is_cpu}
    ids = named.get(_IDS)
    if ids is None or ids.ndim != 2 or ids.is_floating_point() or len(ids) != rows(batch):
        return None
    if mask in named and named[mask].shape == ids.shape:
        return ids, named[mask] != 0
    return ids, torch.ones_like(ids, dtype=torch.bool)


def _dealt(paths: list[Path], sizes: list[int]) -> list[np.ndarray]:
    """Give each family of rows, the largest first, to the microbatch with the least work that has room for it."""
    dealt: list[list[int]] = [[] for _ in sizes]
    work = [0] * len(sizes)
    waiting = [paths] * bool(paths)
    while waiting:
        waiting.sort(key=_work)
        family = waiting.pop()
        roomy = [at for at, size in enumerate(sizes) if len(dealt[at]) + len(family) <= size]
        if not roomy:
            waiting += _branches(family)
            continue
        at = min(roomy, key=work.__getitem__)
        dealt[at] += [path.row for path in family]
        work[at] += _work(family)
    empty = iter(sorted(set(range(sum(sizes))) - {path.row for path in paths}))
    for size, own in zip(sizes, dealt, strict=True):
        own += itertools.islice(empty, size - len(own))
    return [np.array(sorted(own), np.int64) for own in dealt]


def _work(family: list[Path]) -> int:
    return distinct(family) + family[0].shared


def _branches(family: list[Path]) -> list[list[Path]]:
    """Part a family where its rows have the least in common."""
    least = min(path.shared for path in family[1:])
    starts = [at for at, path in enumerate(family) if not at or path.shared == least]
    return [family[start:stop] for start, stop in itertools.pairwise([*starts, len(family)])]


def _rows_of(batch: Any, numbers: np.ndarray) -> Any:
    count = rows(batch)

    def chosen(_: str, leaf: Any) -> Any:
        if row_count(leaf) != count:
            return leaf
        if isinstance(leaf, list | tuple):
            return type(leaf)(leaf[number] for number in numbers)
        return leaf[numbers.tolist()]

    return map_leaves(chosen, batch)

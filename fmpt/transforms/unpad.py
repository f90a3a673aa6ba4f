"""`unpad`: a step's rows are regrouped by length, and each microbatch loses the padding that all its rows have."""

import itertools
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmpt.errors import invalid, require_flag
from fmpt.integrations.huggingface import batches as their_names
from fmpt.model.index import ModelIndex
from fmpt.runtime.batch import map_leaves, row_count
from fmpt.runtime.padding import Padded
from fmpt.runtime.stages import Stage, Transform, tell

_MOST_PLACES = 256  # at which sorted rows may be parted

Row = tuple[int, int, int]  # its length, its microbatch, and its number there


def unpad(mask: str = "attention_mask", *, along: Collection[str] = (), regroup: bool = True) -> Transform:
    """Put rows of like length together, and cut the padding on their right. `mask` names the leaf that is 0 there.

    There are never more microbatches than before, nor a larger one. A position that has a label is never cut. `along`
    names further leaves that have a value for each position, if that does not show in their padding. With
    `regroup=False` rows stay where they are, as a loss that pairs them needs.
    """
    if not isinstance(mask, str) or not mask:
        raise invalid("mask", mask, "the name of a leaf of the batch")
    if not isinstance(along, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in along):
        raise invalid("along", along, "a list of the names of leaves")

    require_flag("regroup", regroup)

    def cut_padding(inner: Stage, index: ModelIndex, microbatches: list[Any]) -> list[Any]:
        kinds: dict[Hashable, list[Padded]] = {}
        regrouped, has_a_decoder = [], their_names.has_a_decoder(index.roots.values())
        for piece in (Padded(batch, mask, along, has_a_decoder) for batch in microbatches):
            if piece.obstacle is None and piece.rows:
                kinds.setdefault(piece.kind() if regroup else id(piece), []).append(piece)
                continue
            regrouped.append(piece.batch)
            if piece.rows:
                tell(transform, f"unpad left a microbatch as it was: {piece.obstacle}. See unpad's along=.")
        for pieces in kinds.values():
            regrouped += _regrouped(pieces)
        return inner(index, regrouped)

    settings: dict[str, Any] = {"mask": mask}
    if along:
        settings["along"] = sorted(along)
    if not regroup:
        settings["regroup"] = False
    transform = Transform("unpad", settings=settings, depth=-55, regroup=cut_padding)
    return transform


def _regrouped(pieces: list[Padded]) -> list[Any]:
    if len(pieces) == 1:  # its rows keep their order
        return [_cut(pieces[0])]
    fills = {path: fill for piece in pieces for path, fill in piece.fills.items()}
    widths = dict.fromkeys(piece.width for piece in pieces)
    if len(widths) > 1 and len(fills) < len(pieces[0].along):  # no row shows what a leaf is padded with
        return [batch for width in widths for batch in _regrouped([each for each in pieces if each.width == width])]
    rows = [
        (max(length, 1), at, row)
        for at, piece in enumerate(pieces)
        for row, length in enumerate(piece.lengths.tolist())
    ]
    rows.sort(key=lambda row: -row[0])  # the longest first, so that its memory serves the others
    most_rows = len(rows)
    if any(_is_large(leaf) for path, leaf in pieces[0].leaves.items() if path not in pieces[0].along):
        most_rows = max(piece.rows for piece in pieces)
    most_positions = max(piece.rows * piece.width for piece in pieces)
    borders = _borders([row[0] for row in rows], len(pieces), most_rows, most_positions)
    if borders is None:
        return list(map(_cut, pieces))
    return [_joined(pieces, rows[start:stop], fills) for start, stop in itertools.pairwise(borders)]


def _is_large(leaf: Any) -> bool:
    """Whether a row costs memory that its length does not tell, as an image or a decoder's tokens do."""
    return isinstance(leaf, Tensor) and leaf.ndim > 1


def _borders(lengths: Sequence[int], count: int, most_rows: int, most_positions: int) -> list[int] | None:
    """Where to part the falling `lengths` into `count` runs, so that the fewest positions remain. None if none fit."""
    places = np.unique(np.linspace(0, len(lengths), max(_MOST_PLACES // count, 1) * count + 1).round().astype(int))
    rows = places[None] - places[:, None]  # of the run from one place to another
    positions = rows * np.append(lengths, 0)[places, None]
    costs = np.where((rows > 0) & (rows <= most_rows) & (positions <= most_positions), positions, np.inf)
    best = costs[0]
    starts: list[np.ndarray] = []  # for each run from the last, where it best starts if it stops at each place
    for _ in range(count - 1):
        totals = best[:, None] + costs
        best, starts = totals.min(0), [totals.argmin(0), *starts]
    if np.isinf(best[-1]):
        return None
    chosen = [len(places) - 1]
    for start_of in starts:
        chosen.insert(0, start_of[chosen[0]])
    return [0, *places[chosen].tolist()]


def _cut(piece: Padded) -> Any:
    length = max(int(piece.lengths.max()), 1)
    return map_leaves(lambda path, leaf: leaf[:, :length].contiguous() if path in piece.along else leaf, piece.batch)


def _joined(pieces: list[Padded], rows: list[Row], fills: dict[str, Tensor]) -> Any:
    length, numbers = rows[0][0], [[row for _, at, row in rows if at == each] for each in range(len(pieces))]
    sources = [(piece, own) for piece, own in zip(pieces, numbers, strict=True) if own]

    def joined(path: str, first: Any) -> Any:
        if row_count(first) is None:
            return first
        if not isinstance(first, Tensor):
            return type(first)(piece.leaves[path][row] for piece, own in sources for row in own)
        parts = [piece.leaves[path][own] for piece, own in sources]
        if path in pieces[0].along:
            parts = [_of_length(part, length, fills.get(path)) for part in parts]
        return torch.cat(parts)

    return map_leaves(joined, pieces[0].batch)


def _of_length(part: Tensor, length: int, fill: Tensor | None) -> Tensor:
    if part.shape[1] >= length:
        return part[:, :length]
    assert fill is not None
    return torch.cat([part, fill.expand(len(part), length - part.shape[1], *part.shape[2:])], 1)

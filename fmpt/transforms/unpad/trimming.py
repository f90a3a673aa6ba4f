"""Regroups a step's rows by length, and cuts from each microbatch the padding that all its rows have on the right."""

import itertools
import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fmpt.errors import BatchError
from fmpt.model.huggingface import batches as their_names
from fmpt.model.index import ModelIndex
from fmpt.runtime.batch import IGNORED
from fmpt.runtime.rows import has_movable_rows, row_count
from fmpt.runtime.rows.leaves import leaves, map_leaves

_MOST_PLACES = 256  # at which sorted rows may be parted
_WORTH_DEALING = 0.9  # of the positions. Where more hold tokens, rows stay where they are.


def trimmed(
    index: ModelIndex, microbatches: Sequence[Any], mask: str, along: Collection[str], regroup: bool
) -> tuple[list[Any], list[str]]:
    """Cut the padding on the right, and with `regroup` put rows of like length together first.

    Also gives the reasons for which microbatches were left as they were.
    """
    has_a_decoder = their_names.has_a_decoder(index.roots.values())
    kinds: dict[Hashable, list[PaddedBatch]] = {}
    regrouped = []
    obstacles = []
    for batch in microbatches:
        piece = PaddedBatch(batch, mask, along, has_a_decoder)
        if not piece.rows:
            regrouped.append(batch)
        elif piece.obstacle is not None:
            regrouped.append(batch)
            obstacles.append(piece.obstacle)
        elif regroup:
            kinds.setdefault(piece.kind(), []).append(piece)
        else:
            kinds[id(piece)] = [piece]
    for pieces in kinds.values():
        regrouped += _regrouped(pieces)
    return regrouped, obstacles


def trimmed_to(
    index: ModelIndex, microbatches: Sequence[Any], mask: str, along: Collection[str], most: int
) -> list[Any]:
    """Deal the rows to microbatches of so many positions at `most`, as many as it takes, and cut their padding.

    A longer row is left by itself. One microbatch keeps its rows in their order. Where little is padding, or it cannot
    be cut, the microbatches stay as they are.
    """
    has_a_decoder = their_names.has_a_decoder(index.roots.values())
    pieces = [PaddedBatch(batch, mask, along, has_a_decoder) for batch in microbatches]
    if any(piece.obstacle is not None or not piece.rows for piece in pieces):
        return list(microbatches)
    fills = {path: fill for piece in pieces for path, fill in piece.fills.items()}
    if len(pieces) == 1 or len({piece.kind() for piece in pieces}) > 1:
        return list(map(_cut, pieces))
    if len({piece.width for piece in pieces}) > 1 and len(fills) < len(pieces[0].along):
        return list(map(_cut, pieces))  # no row shows what a leaf is padded with
    rows = _longest_first(pieces)
    if sum(row.length for row in rows) > _WORTH_DEALING * sum(piece.rows * piece.width for piece in pieces):
        return list(microbatches)
    most_rows = len(rows)
    if _has_large_rows(pieces[0]):
        most_rows = max(piece.rows for piece in pieces)
    runs = [[rows[0]]]
    for row in rows[1:]:
        run = runs[-1]
        width = run[0].length
        if len(run) < most_rows and (len(run) + 1) * width <= most and 2 * row.length > width:
            run.append(row)
        else:
            runs.append([row])
    return [_joined(pieces, run, fills) for run in runs]


def has_a_mask(batch: Any, mask: str) -> bool:
    """Tell whether a batch has one leaf of this name."""
    return sum(name_of_leaf(path) == mask for path, _ in leaves(batch)) == 1


class PaddedBatch:
    """A microbatch, with the length of each row and the leaves that run along the positions.

    `obstacle` says why its padding cannot be cut. Leaves go by their paths, as `map_leaves` gives them.
    """

    def __init__(self, batch: Any, mask: str, named: Collection[str], has_a_decoder: bool) -> None:
        self.batch = batch
        self.leaves = dict(leaves(batch))
        self.mask_path = _mask_path(self.leaves, mask)
        self.mask = self.leaves[self.mask_path].cpu() != 0
        self.rows, self.width = self.mask.shape
        self.obstacle: str | None = None
        self.along = [self.mask_path]  # the leaves that have a value for each position
        self.lengths = _extents(self.mask)
        self.fills: dict[str, Tensor] = {self.mask_path: self.leaves[self.mask_path].new_zeros(())}
        self._after = torch.arange(self.width) >= self.lengths[:, None]  # each row's padding on the right
        roles = self._roles(named, has_a_decoder)
        for path in sorted(roles, key=lambda path: roles[path] != "input"):
            self._place(path, self.leaves[path], roles[path])
        if len(self.along) == 1 and self.obstacle is None:
            self.obstacle = f"no other leaf has the shape of {self.mask_path}"

    @property
    def may_grow(self) -> bool:
        """Whether rows may get more padding.

        With padding on the left, a loss may take the last position for the last token.
        """
        return bool((self.mask[:, :1].all(1) | ~self.mask.any(1)).all())

    def kind(self) -> Hashable:
        """Give a key that is equal for microbatches whose rows can be put together."""
        if not has_movable_rows(self.batch):
            return id(self)
        fixed_width = None if self.may_grow else self.width
        forms: list[Any] = [type(self.batch), fixed_width]
        for path, leaf in self.leaves.items():
            rows = row_count(leaf)
            if rows == self.rows and isinstance(leaf, Tensor):
                is_along = path in self.along
                inner_shape = leaf.shape[2:] if is_along else leaf.shape[1:]
                forms.append((path, leaf.dtype, leaf.device, is_along, inner_shape))
            elif rows == self.rows and isinstance(leaf, list | tuple):
                forms.append(path)
            elif rows is not None or re.search(r"\[\d+\]$", path):
                return id(self)  # such as an image's patches or a list of rewards, which cannot be told apart by row
            elif isinstance(leaf, str | int | float | None):
                forms.append((path, leaf))
            else:
                forms.append((path, id(leaf)))
        return tuple(forms)

    def _roles(self, named: Collection[str], has_a_decoder: bool) -> dict[str, str | None]:
        """Say what each array beside the mask is for, as far as its name tells."""
        prefix = name_of_leaf(self.mask_path).rpartition("attention_mask")[0]
        names = {name_of_leaf(path) for path in self.leaves}
        roles: dict[str, str | None] = {}
        for path, leaf in self.leaves.items():
            if path != self.mask_path and isinstance(leaf, Tensor | np.ndarray):
                roles[path] = their_names.role(name_of_leaf(path), prefix, names, has_a_decoder)
                if name_of_leaf(path) in named and roles[path] != "label":
                    roles[path] = "named"
        return roles

    def _place(self, path: str, leaf: Any, role: str | None) -> None:
        if role == "apart" or not self.rows:
            return
        has_the_masks_shape = isinstance(leaf, Tensor) and leaf.shape[:2] == self.mask.shape
        if role == "counts padding":
            self.obstacle = f"a model that takes {path} also reads the padding"
        elif has_the_masks_shape and (role or self.width not in leaf.shape[2:]):
            self._add(path, leaf, role)
        elif role in ("input", "named") or self._may_be_by_position(leaf.shape):
            self.obstacle = f"{path} seems to run along the positions, but is no tensor of the mask's shape"

    def _may_be_by_position(self, shape: tuple[int, ...]) -> bool:
        if len(shape) == 1:
            return shape[0] == self.width != self.rows
        return self.width in shape[1:] or self.width - 1 in shape[1:2]  # the second, as shifted targets are

    def _add(self, path: str, leaf: Tensor, role: str | None) -> None:
        padding = leaf.detach().cpu()[self._after]
        if role == "label" or (role != "input" and not leaf.is_floating_point() and bool((leaf == IGNORED).any())):
            self._add_labels(path, leaf, padding)
        elif role is not None or self._is_padding(padding):
            self.along.append(path)
            if len(padding):
                self.fills[path] = padding[0].to(leaf.device)
        else:
            self.obstacle = f"{path} has the shape of the mask, but holds more than padding where the mask is 0"

    def _is_padding(self, values: Tensor) -> bool:
        """Accept zeros, or one id in the first leaf beside the mask, which the tokens are taken to be."""
        if not values.any():
            return True
        is_first = len(self.along) == 1 and values.dtype in (torch.int64, torch.int32)
        return is_first and bool((values == values[:1]).all())

    def _add_labels(self, path: str, leaf: Tensor, padding: Tensor) -> None:
        self.along.append(path)
        has_label = (leaf != IGNORED).reshape(self.rows, self.width, -1).any(2)
        self.lengths = self.lengths.maximum(_extents(has_label.cpu()))
        if bool((padding == IGNORED).any()):
            self.fills[path] = leaf.new_full((), IGNORED)


def _extents(marked: Tensor) -> Tensor:
    """Give for each row the length that holds all its marks."""
    places = torch.arange(1, marked.shape[1] + 1) * marked
    return torch.nn.functional.pad(places, (1, 0)).amax(1)


def name_of_leaf(path: str) -> str:
    """Give the last key, field or index."""
    if path.endswith("]"):
        return path[:-1].rpartition("[")[2].strip("'\"")
    return path.rpartition(".")[2]


def _mask_path(found: dict[str, Any], mask: str) -> str:
    (path,) = [path for path in found if name_of_leaf(path) == mask]
    leaf = found[path]
    if not isinstance(leaf, Tensor) or leaf.ndim != 2:
        raise BatchError(f"unpad needs {path} to be a tensor of rows x positions, with 0 for padding.")
    if leaf.is_floating_point() and bool((leaf < 0).any()):
        raise BatchError(f"unpad needs {path} to have 0 for padding and 1 for a token, and it has negative values.")
    return path


class Row(NamedTuple):
    """One row of a step's batch, and where it lies."""

    length: int
    piece: int  # the place of its microbatch
    number: int  # its place there


def _regrouped(pieces: list[PaddedBatch]) -> list[Any]:
    """Make as many microbatches as there are `pieces`, each of rows of like length."""
    if len(pieces) == 1:  # its rows keep their order
        return [_cut(pieces[0])]
    fills: dict[str, Tensor] = {}
    by_width: dict[int, list[PaddedBatch]] = {}
    for piece in pieces:
        fills.update(piece.fills)
        by_width.setdefault(piece.width, []).append(piece)
    if len(by_width) > 1 and len(fills) < len(pieces[0].along):  # no row shows what a leaf is padded with
        regrouped = []
        for of_one_width in by_width.values():
            regrouped += _regrouped(of_one_width)
        return regrouped

    rows = _longest_first(pieces)
    most_rows = len(rows)
    if _has_large_rows(pieces[0]):
        most_rows = max(piece.rows for piece in pieces)
    most_positions = max(piece.rows * piece.width for piece in pieces)
    borders = _borders([row.length for row in rows], len(pieces), most_rows, most_positions)
    if borders is None:
        return [_cut(piece) for piece in pieces]
    return [_joined(pieces, rows[start:stop], fills) for start, stop in itertools.pairwise(borders)]


def _longest_first(pieces: list[PaddedBatch]) -> list[Row]:
    """Sort all rows, so that the memory of the longest serves the others."""
    rows = []
    for at, piece in enumerate(pieces):
        for number, length in enumerate(piece.lengths.tolist()):
            rows.append(Row(max(length, 1), at, number))
    return sorted(rows, key=lambda row: -row.length)


def _has_large_rows(piece: PaddedBatch) -> bool:
    """Tell whether a row costs memory that its length does not show, as an image or a decoder's tokens do."""
    for path, leaf in piece.leaves.items():
        if path not in piece.along and isinstance(leaf, Tensor) and leaf.ndim > 1:
            return True
    return False


def _borders(lengths: Sequence[int], count: int, most_rows: int, most_positions: int) -> list[int] | None:
    """Find where to part the falling `lengths` into `count` runs, so that the fewest positions remain.

    None if none fit.
    """
    places = np.unique(np.linspace(0, len(lengths), max(_MOST_PLACES // count, 1) * count + 1).round().astype(int))
    rows = places[None] - places[:, None]  # of the run from one place to another
    positions = rows * np.append(lengths, 0)[places, None]
    costs = np.where((rows > 0) & (rows <= most_rows) & (positions <= most_positions), positions, np.inf)
    best = costs[0]
    starts: list[np.ndarray] = []  # for each run from the last, where it best starts if it stops at each place
    for _ in range(count - 1):
        totals = best[:, None] + costs
        best = totals.min(0)
        starts.insert(0, totals.argmin(0))
    if np.isinf(best[-1]):
        return None
    chosen = [len(places) - 1]
    for start_of in starts:
        chosen.insert(0, start_of[chosen[0]])
    return [0, *places[chosen].tolist()]


def _cut(piece: PaddedBatch) -> Any:
    length = max(int(piece.lengths.max()), 1)

    def cut(path: str, leaf: Any) -> Any:
        if path in piece.along:
            return leaf[:, :length].contiguous()
        return leaf

    return map_leaves(cut, piece.batch)


def _joined(pieces: list[PaddedBatch], rows: list[Row], fills: dict[str, Tensor]) -> Any:
    """Make one microbatch of `rows`, of which the first is the longest."""
    length = rows[0].length
    numbers: dict[int, list[int]] = {}
    for row in rows:
        numbers.setdefault(row.piece, []).append(row.number)
    sources = [(pieces[at], numbers[at]) for at in sorted(numbers)]

    def joined(path: str, first: Any) -> Any:
        if row_count(first) is None:
            return first
        if not isinstance(first, Tensor):
            items = []
            for piece, own in sources:
                items += [piece.leaves[path][number] for number in own]
            return type(first)(items)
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

"""Images and videos that are listed for the whole batch, and the row to which each belongs."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fmpt.errors import Uncuttable
from fmpt.runtime.rows.host import HostArrays
from fmpt.runtime.rows.leaves import is_list, shape_of
from fmpt.runtime.rows.tokens import Cutter

_FEWEST_TOKENS = 4  # that stand for an image with no grid. Shorter runs of one token occur in any text.
_MERGED = (1, 4, 9, 16)  # how many patches may make one token


class Medium(NamedTuple):
    """The names that a batch has for its images, or for its videos."""

    pixels: str  # with a member for each patch if there is a grid, and else for each image or tile
    grid: str  # each image's frames, height and width, in patches
    counts: tuple[str, ...]  # how many each row has
    others: tuple[str, ...]  # with a member for each image or tile
    token_type: int  # in `mm_token_type_ids`


_MEDIA = (
    Medium(
        "pixel_values",
        "image_grid_thw",
        ("num_images", "num_tiles"),
        ("image_sizes", "image_position_ids", "pixel_attention_mask", "spatial_shapes"),
        token_type=1,
    ),
    Medium(
        "pixel_values_videos",
        "video_grid_thw",
        ("num_videos",),
        ("second_per_grid_ts", "video_position_ids"),
        token_type=2,
    ),
)
PIXELS = tuple(medium.pixels for medium in _MEDIA)
_TOKENS = ("input_ids", "attention_mask", "mm_token_type_ids")


def media_in(fields: Mapping[Any, Any]) -> list[Medium]:
    """List the media of which a row of these fields may have none, or several."""
    found = []
    for medium in _MEDIA:
        dimensions = len(shape_of(fields.get(medium.pixels)))
        # Rows x images x channels x height x width has rows already. With sizes, it is images x tiles.
        is_padded = medium.pixels == "pixel_values" and dimensions > 4 and "image_sizes" not in fields
        if dimensions and not is_padded and _present(fields, (medium.grid, *medium.counts, "input_ids")):
            found.append(medium)
    return found


def names_of(medium: Medium, fields: Mapping[Any, Any]) -> list[str]:
    """Name the fields that list the medium's images. The first has a member for each."""
    return _present(fields, (medium.grid, medium.pixels, *medium.others))


def to_read(medium: Medium, fields: Mapping[Any, Any]) -> list[Any]:
    """List the leaves that may say which image is in which row."""
    return [fields[name] for name in _present(fields, (medium.grid, *medium.counts, *_TOKENS))]


def _present(fields: Mapping[Any, Any], names: Sequence[str]) -> list[str]:
    return [name for name in names if shape_of(fields.get(name)) or is_list(fields.get(name))]


class Images:
    """One medium's images in `count` rows. `token_borders` says where the rows start, if they are packed."""

    def __init__(
        self, medium: Medium, fields: Mapping[Any, Any], count: int, token_borders: list[int] | None, host: HostArrays
    ) -> None:
        self._medium = medium
        self._fields = fields
        self._count = count
        self._token_borders = token_borders
        self._host = host
        self._names = names_of(medium, fields)
        self._total = len(fields[self._names[0]])
        self._grid: np.ndarray | None = None
        if self._names[0] == medium.grid:
            self._grid = host.read(fields[medium.grid])
            if self._grid.shape[1:] != (3,) or self._grid.prod(1).sum() != len(fields[medium.pixels]):
                raise Uncuttable.because(f"{medium.grid} does not count the patches of {medium.pixels}")

    def cutters(self) -> dict[Any, Cutter]:
        """Give a cutter for each field that lists the images, or none if these are simply one to a row."""
        borders = self._stated(self._total) or self._shown_by_tokens()
        if self._grid is None and borders == list(range(self._count + 1)):
            return {}
        cutters: dict[Any, Cutter] = {}
        for name in self._names:
            value = self._fields[name]
            own: list[int] | None = borders
            if name == self._medium.pixels and self._grid is not None:
                own = _borders(self._grid.prod(1))[borders].tolist()
            elif len(value) != self._total:
                own = self._stated(len(value))
            if own is not None:
                cutters[name] = functools.partial(_between, value, own)
        return cutters

    def _stated(self, total: int) -> list[int] | None:
        """Give the image at which each row starts, if a field has counts for the rows that add up to `total`."""
        for name in _present(self._fields, self._medium.counts):
            counts = self._host.read(self._fields[name])
            if counts.shape == (self._count,) and counts.dtype.kind in "iu" and counts.sum() == total:
                return _borders(counts).tolist()
        return None

    def _shown_by_tokens(self) -> list[int]:
        """Give the image at which each row starts, as the tokens that stand for images show."""
        if not self._total:
            return [0] * (self._count + 1)
        answers = set()
        for marked in self._possible_placeholders():
            token_borders = self._token_borders or np.arange(self._count + 1) * marked.shape[-1]
            places = np.flatnonzero(marked)
            starts = self._first_tokens(_runs(places, token_borders))
            before_rows = places.searchsorted(token_borders)
            if starts is not None and np.isin(before_rows, starts).all():
                answers.add(tuple(starts.searchsorted(before_rows).tolist()))
        if len(answers) == 1:
            return list(answers.pop())
        if not answers and self._total == self._count:
            return list(range(self._count + 1))
        raise Uncuttable.because(
            f"nothing in it shows to which row each part of {self._medium.pixels} belongs, "
            f"as {self._medium.counts[0]} would"
        )

    def _possible_placeholders(self) -> Iterator[np.ndarray]:
        """Give masks of the tokens that may stand for images. Only the model knows their id, so each id is tried."""
        types = self._along_tokens("mm_token_type_ids")
        if types is not None:
            yield types == self._medium.token_type
            return
        ids = self._along_tokens("input_ids")
        if ids is None:
            return
        is_real = np.ones(ids.shape, bool)
        mask = self._along_tokens("attention_mask")
        if mask is not None and mask.shape == ids.shape:
            is_real = mask != 0
        values, totals = np.unique(ids[is_real], return_counts=True)
        if self._grid is not None:
            is_possible = np.isin(totals * 1.0, self._grid.prod(1).sum() / np.array(_MERGED))
        else:
            is_possible = totals >= _FEWEST_TOKENS * self._total
            if mask is None:
                is_possible &= ~np.isin(values, ids[..., -1])  # which may be padding
        for value in values[is_possible]:
            yield (ids == value) & is_real

    def _along_tokens(self, name: str) -> np.ndarray | None:
        shape = shape_of(self._fields.get(name))
        is_by_row = len(shape) == 2 and shape[0] == self._count
        if shape and 0 not in shape and (is_by_row or self._token_borders):
            return self._host.read(self._fields[name])
        return None

    def _first_tokens(self, runs: np.ndarray) -> np.ndarray | None:
        """Give the placeholder at which each image starts, and their total. None if these `runs` suit no images."""
        tokens = runs.sum()
        if not tokens:
            return None
        if self._grid is not None:
            merged, rest = divmod(self._grid.prod(1).sum(), tokens)
            frames = np.repeat(self._grid[:, 1] * self._grid[:, 2], self._grid[:, 0])
            if not rest and not (frames % merged).any() and np.isin(_borders(runs), _borders(frames // merged)).all():
                return _borders(self._grid.prod(1) // merged)
        elif runs.min() < _FEWEST_TOKENS:
            return None
        elif not tokens % self._total and not (runs % (tokens // self._total)).any():
            return np.arange(self._total + 1) * (tokens // self._total)
        is_known = self._grid is None or "mm_token_type_ids" in self._fields
        if is_known and len(runs) == self._total:
            return _borders(runs)
        return None


def _borders(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lengths.cumsum()]).astype(np.int64)


def _runs(places: np.ndarray, token_borders: Any) -> np.ndarray:
    """Give the lengths of the runs of neighbouring `places`. A run ends with its row."""
    begins = (np.diff(places, prepend=-2) != 1) | np.isin(places, token_borders)
    return np.diff(np.flatnonzero(begins), append=len(places))


def _between(leaf: Any, borders: list[int], start: int, stop: int) -> Any:
    """Rows with no image get None, which is what a model expects of them."""
    if borders[start] == borders[stop]:
        return None
    return leaf[borders[start] : borders[stop]]

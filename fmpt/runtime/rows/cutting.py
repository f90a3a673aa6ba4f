"""How many rows a batch has, and how it is cut between them."""

from collections.abc import Iterable
from typing import Any

from torch.nn.utils.rnn import PackedSequence

from fmpt.errors import Uncuttable, listing
from fmpt.runtime.rows.leaves import ARRAYS, is_text, leaves, map_leaves, plain_tensors


def row_count(leaf: Any) -> int | None:
    """Give the number of rows of one leaf, or None if it has no such dimension."""
    if isinstance(leaf, ARRAYS) and leaf.ndim:
        return leaf.shape[0]
    if is_text(leaf):
        return len(leaf)
    return None


def rows(batch: Any) -> int:
    """Give the default weight: the count of rows that most leaves have, or 1 if none has rows."""
    found = plain_tensors(batch)
    if not found:
        found = [leaf for _, leaf in leaves(batch)]
    counts = [count for count in map(row_count, found) if count is not None]
    return max(counts, key=counts.count, default=1)


def cut(batch: Any, parts: int, wanted: Iterable[int]) -> list[Any]:
    """Cut a batch into `parts` runs of rows, and give the `wanted` ones.

    Earlier runs are the longer, and later ones may be empty.
    """
    if parts == 1:
        return [batch]
    share, extra = divmod(_rows_of_every_leaf(batch, parts), parts)
    pieces = []
    for at in wanted:
        start = at * share + min(at, extra)
        stop = (at + 1) * share + min(at + 1, extra)
        pieces.append(_slice_rows(batch, slice(start, stop)))
    return pieces


def take(batch: Any, start: int, stop: int) -> Any:
    """Give the rows `start:stop` of a batch, which may be none."""
    _rows_of_every_leaf(batch, None)
    return _slice_rows(batch, slice(start, stop))


def _rows_of_every_leaf(batch: Any, parts: int | None) -> int:
    """Give the count of rows that all leaves agree on, or refuse to cut the batch into `parts`."""
    counts = {}
    is_packed = False
    for path, leaf in leaves(batch):
        count = row_count(leaf)
        if count is not None:
            counts[path] = count
        elif isinstance(leaf, PackedSequence):
            is_packed = True
    distinct = set(counts.values())
    if len(distinct) == 1 and not is_packed:
        return distinct.pop()
    cause = "it has no rows"
    if len(distinct) > 1:
        one_of_each = {count: f"{path} has {count}" for path, count in reversed(counts.items())}
        cause = f"its leaves disagree on rows ({listing(one_of_each.values())})"
    raise Uncuttable.because(cause, parts)


def _slice_rows(batch: Any, span: slice) -> Any:
    def sliced(_: str, leaf: Any) -> Any:
        if row_count(leaf) is None:
            return leaf
        return leaf[span]

    return map_leaves(sliced, batch)

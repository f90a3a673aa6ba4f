"""Runs a position-wise module on one tile of positions after another, each as an activation checkpoint.

Autograd keeps the tiles' own graphs, so hooks on weights, unused weights and double backward need nothing special.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from fmpt._compat import copy_on_write, is_fake, is_faking, next_node_number, saved_tensors_hooks_in_force
from fmpt.model.blocks import Block
from fmpt.model.recompute import BlockSnapshot, Fetch, may_recompute, recomputed
from fmpt.positions.arguments import Arguments
from fmpt.positions.verdict import Passed, Verdict
from fmpt.runtime import repeats
from fmpt.runtime.scopes import NOTHING
from fmpt.transforms.tile.sums import joiner

_FEWEST = 2  # positions of a row in a tile. A module may take one alone for a step of decoding, or squeeze it away.
_MOST_TRACED = 4  # tiles
Run = Callable[[tuple, dict], Any]


def count_tiles(arguments: Arguments, positions: int) -> int:
    """Count the tiles of about one size that have at most so many `positions`, in all rows together."""
    if not arguments.rows:
        return 0
    width = max(positions // arguments.rows, 1)
    return min(math.ceil(arguments.length / width), arguments.length // _FEWEST)


def run_in_tiles(run: Run, part: Block, arguments: Arguments, verdict: Verdict, count: int) -> Any:
    """Give what `run(args, kwargs)` gives on all positions, from its results on `count` tiles."""
    width, longer = divmod(arguments.length, count)
    sizes = [width + 1] * longer + [width] * (count - longer)
    untraced = 0  # positions between the first tile and the last, for which `plan` needs only an output's memory
    if is_faking() and count > _MOST_TRACED:
        untraced = sum(sizes[1:-1])
        sizes = [sizes[0], untraced, sizes[-1]]
    tiles = _cut(arguments, sizes)
    if untraced:
        del tiles[1]
    structure = optree.tree_structure(arguments.unflatten(arguments.leaves))
    on_a_tile = functools.partial(_run_on_a_tile, run, structure, tuple(arguments.dims))
    saved = list(map(_save_now, tiles))
    snapshot = BlockSnapshot(part.module) if may_recompute() else None
    first_node = next_node_number()
    outputs: list[list[Any]] = []
    for leaves, fetches in zip(tiles, saved, strict=True):
        with repeats.counted(count - 1) if untraced and not outputs else NOTHING:
            output = recomputed(on_a_tile, part, leaves, {}, functools.partial(_look_up, fetches), snapshot)
        outputs.append(optree.tree_leaves(output))
    join = joiner(outputs, first_node)
    joined = []
    for at, form in enumerate(verdict.outputs):
        if isinstance(form, Passed):
            joined.append(arguments.leaves[form.at])
        else:
            pieces = [form.opened(leaves[at], arguments.rows) for leaves in outputs]
            if untraced:
                pieces.insert(1, _blank(pieces[0], form.dim, untraced))
            joined.append(form.closed(join(pieces, form.dim)))
    return optree.tree_structure(output).unflatten(joined)


def _blank(like: Tensor, dim: int, positions: int) -> Tensor:
    shape = list(like.shape)
    shape[dim] = positions
    return like.new_empty(shape)


def _cut(arguments: Arguments, sizes: list[int]) -> list[tuple]:
    """Give each tile's leaves. They are views from one `split`, whose backward makes the whole gradient only once."""
    split = arguments.cut(lambda leaf, dim: _as_it_is_now(leaf).split(sizes, dim))
    tiles = []
    for number in range(len(sizes)):
        tiles.append(tuple(leaf[number] if at in arguments.dims else leaf for at, leaf in enumerate(split)))
    return tiles


def _as_it_is_now(leaf: Tensor) -> Tensor:
    """The caller may write to it before backward, as in `x += mlp(x)`."""
    if type(leaf) is not Tensor or not may_recompute():
        return leaf
    return copy_on_write(leaf)


def _run_on_a_tile(
    run: Run, structure: optree.PyTreeSpec, cut: Sequence[int], part: Block, leaves: tuple, no_keywords: dict
) -> Any:
    """A tile of several rows has gaps, and a module may take a view that needs there to be none."""
    dense = {id(leaves[at]): leaves[at].contiguous() for at in cut}
    args, kwargs = structure.unflatten([dense.get(id(leaf), leaf) for leaf in leaves])
    return run(args, kwargs)


def _save_now(leaves: tuple) -> dict[int, Fetch]:
    """Give a tile's tensors to the hooks of an outer checkpoint, before any tile runs.

    A recomputation ends once it has all that the first run saved. So where the module is the last of its block to save
    anything, as an MLP usually is, the block's recomputation runs none of its tiles.
    """
    hooks = saved_tensors_hooks_in_force()
    if hooks is None or not may_recompute():
        return {}
    pack, unpack = hooks
    tensors = {id(leaf): leaf for leaf in leaves if type(leaf) is Tensor or is_fake(leaf)}
    with torch.no_grad():
        return {key: functools.partial(unpack, pack(tensor)) for key, tensor in tensors.items()}


def _look_up(fetches: dict[int, Fetch], tensor: Tensor) -> Fetch | None:
    return fetches.get(id(tensor))

"""Runs a function that gives a result for each row, on fewer rows at a time when it runs out of memory.

Its results can be joined only if each row's is its own. Trial runs show that: on rows (A, B), (A, A) and (B, B), which
have one shape and one seed, so that neither rounding nor sampling can hide a difference.
"""

import functools
from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from fmpt.errors import RowsBelongTogether
from fmpt.runtime import exhaustion, rng
from fmpt.runtime.rows import join, rows
from fmpt.sharding.comm.connections import Disconnected
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of
from fmpt.step.transform import RunBlock
from fmpt.transforms.budget.search import Search, of_applying
from fmpt.transforms.budget.sizes import finer
from fmpt.transforms.budget.ways import Means, Way
from fmpt.whole.samples import shortened, two_runs_of_rows

# From a hook for the blocks and some batches, to their outputs, whose leaves are tensors or lists. Collective.
Run = Callable[[RunBlock | None, list[Any]], list[Any]]


class RetriedOutputs:
    """Runs the batches of one `call` on a state."""

    def __init__(self, means: Means, state: State, call: str, run: Run) -> None:
        self._experience = of_applying(means, (), state)
        self._state = state
        self._call = call
        self._run = run
        self._world = layout_of(state).mesh.world
        self._device = layout_of(state).device
        self._has_tried_rows = False

    def __call__(self, batches: list[Any]) -> list[Any]:
        """Give the outputs of this rank's batches, or of their pieces, in order. Collective."""
        search = Search(self._experience, self._state, self._call)
        return search.run(functools.partial(self._attempt, search, batches, rng.States.on(self._device)))

    def _attempt(self, search: Search, batches: list[Any], generators: rng.States, way: Way) -> list[Any]:
        pieces = batches
        if way.most:
            with Vote(self._world, self._call):
                pieces = [piece for batch in batches for piece in finer(way.most, batch)]
            if not self._has_tried_rows:
                self._try_rows(batches if len(pieces) > len(batches) else [], generators)
        search.admit(pieces)
        generators.restore()
        with Vote(self._world, self._call):
            return self._run(self._experience.block_hook(way), pieces)

    def _try_rows(self, batches: list[Any], generators: rng.States) -> None:
        """Raise on all ranks unless the rows are independent. Rows that do not fit in pairs are shortened."""
        while True:
            try:
                has_drawn = self._compare(batches, generators)
                break
            except Disconnected:
                raise
            except Exception as error:  # on all ranks
                if not exhaustion.is_out_of_memory(error):
                    with Vote(self._world, self._call):
                        raise RowsBelongTogether(f"Its batch cannot be cut, since {_clause(error)}.") from error
                exhaustion.free_frames(error)
                shorter = [each for each in map(shortened, batches) if each is not None]
                if not self._world.anywhere(bool(shorter)):
                    with Vote(self._world, self._call):
                        raise
                batches = shorter or batches
        vote = self._world.all_reduce_host(has_drawn=has_drawn, has_rows=bool(batches))
        self._has_tried_rows = vote.any("has_rows")
        self._experience.draws |= vote.any("has_drawn")

    def _compare(self, batches: list[Any], generators: rng.States) -> bool:
        """Make the trial runs. Tells whether they have drawn random numbers."""
        trials: list[list[Any]] = [[], [], [], []]
        with Vote(self._world, self._call):
            if batches:
                a, b = two_runs_of_rows(max(batches, key=rows), 1, None)
                trials = [[join([a, b])], [join([a, a])], [join([b, b])], [a]]
        outputs = []
        for trial in trials:
            generators.restore()
            has_drawn = rng.watch(self._device)
            with Vote(self._world, self._call):
                outputs += self._run(None, trial)
        with Vote(self._world, self._call):
            if outputs and not _are_independent(*map(_leaves, outputs)):
                raise RowsBelongTogether("fn does not give each row a result of its own")
        return has_drawn()


def _clause(error: Exception) -> str:
    if isinstance(error, RowsBelongTogether):
        return str(error)
    return f"fn fails on a part of it ({type(error).__name__}: {str(error)[:120]})"


def _leaves(output: Any) -> list[Any]:
    return optree.tree_leaves(output, is_leaf=lambda node: isinstance(node, list))


def _are_independent(ab: list[Any], aa: list[Any], bb: list[Any], a: list[Any]) -> bool:
    if not len(ab) == len(aa) == len(bb) == len(a):
        return False
    for together, first, second, alone in zip(ab, aa, bb, a, strict=True):
        if len(first) != 2 * len(alone) or len(together) + len(together) != len(first) + len(second):
            return False
        own = len(alone)
        if not _agree(together[:own], first[:own]) or not _agree(together[own:], second[len(second) // 2 :]):
            return False
    return True


def _agree(first: Any, second: Any) -> bool:
    """Compare what both have, since rows that are generated together are padded to the longest."""
    if not isinstance(first, Tensor):
        return first == second
    if first.ndim != second.ndim:
        return False
    common = tuple(slice(min(lengths)) for lengths in zip(first.shape, second.shape, strict=True))
    first, second = first[common], second[common]
    if not first.is_floating_point():
        return torch.equal(first, second)
    scale = float(first.nan_to_num(0, 0, 0).abs().max()) if first.numel() else 0
    return torch.allclose(first, second, rtol=0, atol=1e-4 * scale, equal_nan=True)

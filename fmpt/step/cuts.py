"""How one rank's batch is cut into the pieces that the loss sees, before anything is known of the loss."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from fmpt.model.index import ModelIndex
from fmpt.step.recipe import Recipe


class Question(IntEnum):
    """What trial runs must show before a cut may be used. In a vote, the greatest is answered first."""

    NONE = 0
    PADDING = 1  # whether the loss reads it
    GRADIENT = 2  # whether backward adds one by itself
    ROLES = 3  # where the reductions are, in a loss that cannot be tried on single rows
    ROWS = 4  # whether runs of so many rows have anything to do with each other


class Cut(NamedTuple):
    """This rank's pieces."""

    pieces: Sequence[Any]
    is_followed: bool = False  # whether the loss's reductions must be made the whole batch's
    counts_are_seen: bool = False  # so that `weight=` decides nothing
    question: Question = Question.NONE
    origin: int = 0  # the mark of the batch that `step.shard` cut them from
    recomputed: Sequence[str] = ()


class Cutter:
    """Cuts a batch as the hooks say, but for `rearrange`, which needs trials. A front end's batches are cut so."""

    def __init__(self, recipe: Recipe, batch: Any) -> None:
        self.recipe = recipe
        self.batch = batch

    def cut(self, index: ModelIndex) -> Cut:
        """Cut the batch."""
        return Cut(self.recipe.regroup(index, self.recipe.pieces(self.batch)))

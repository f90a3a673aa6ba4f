"""What trial runs have shown of one loss on one model. All ranks know the same."""

from dataclasses import dataclass, field, replace
from typing import Any

from fmpt.reductions.roles import Deciding, Roles
from fmpt.sharding.comm.group import Group

INDEPENDENT = ""  # in the place of a reason against a cut
ANY_SIZE = 0  # in the place of a number of rows
_MOST_DOUBTS = 3


@dataclass(frozen=True)
class Observed:
    """A *kind* is that of `kind_of`. The order in which things were found affects only a call's cost."""

    roles: Roles = field(default_factory=Roles)
    # By kind and number of rows: why runs of so many rows must stay together with their neighbours.
    units: dict[tuple[int, int], str] = field(default_factory=dict)
    padding: dict[tuple[int], str] = field(default_factory=dict)  # by kind: why it must stay
    # By the key of a count: which member of the batch's `Extent` it is nearest to, and the factor between them.
    yardsticks: dict[tuple[int], tuple[int, float]] = field(default_factory=dict)
    doubtful: frozenset[int] = frozenset()  # the kinds whose trials had equal rows, or a loss without a value
    understood: frozenset[int] = frozenset()  # the kinds whose roles are known
    moving_buffers: frozenset[str] = frozenset()  # which forward changes, by totals or without any rows
    differentiates: bool = False  # the loss calls `autograd.grad`, so even a pass without backward needs the graph
    needs_totals: bool = False  # the loss's gradient cannot be taken before they are known
    overrules_weight: bool = False  # its counts are not what `weight=` counts, so even a piece of weight 0 is run
    needs_the_model: bool = False  # for the totals that are needed first. Else a `DryPiece` finds them.
    of_the_batch: frozenset[int] = frozenset()  # the keys of totals that no weight affects
    stand_ins: dict[tuple[str], int] = field(default_factory=dict)  # by block, for a `DryPiece`
    why_whole: str = ""  # a reason against any cut of fmpt's, which real pieces have shown
    # Calls whose result on all rows does not follow from those on pieces, such as a median.
    needs_all_rows_in_the_loss: str = ""
    needs_all_rows_in_aux: str = ""
    deciding: int = Deciding.ON_COUNTS
    has_compared_pieces: bool = False  # whose results were different functions
    has_functions: bool = False  # autograd Functions of a library, or gradient hooks
    has_tried_backward: bool = False
    adds_a_gradient: bool = False
    draws: bool = False  # random numbers, which differ with the cut
    sets_attributes: bool = False  # once for each microbatch
    doubts: int = 0  # how often that has been forgotten
    notes: frozenset[str] = frozenset()  # to warn of once

    def merged(self, other: "Observed") -> "Observed":
        """Give what both together have shown. A reason against a cut always stands."""
        merged: dict[str, Any] = {}
        for name, own in vars(self).items():
            more = getattr(other, name)
            if isinstance(own, Roles):
                merged[name] = own.merged(more)
            elif isinstance(own, dict):
                merged[name] = own | {key: own.get(key) or value for key, value in more.items()}
            elif isinstance(own, frozenset):
                merged[name] = own | more
            else:
                merged[name] = max(own, more)
        return Observed(**merged)

    def with_all_ranks(self, lesson: "Observed", world: Group) -> "Observed":
        """Add the `lesson` of each rank. Collective."""
        if world.size == 1:
            return self.merged(lesson)
        found = self
        for each in world.all_gather_object(lesson._as_json()):
            found = found.merged(_from_json(each))
        return found

    def without_doubts(self) -> "Observed":
        """Forget, a few times, what was seen on rows that show little, as a warm-up's zeros do."""
        if not self.doubtful or self.doubts == _MOST_DOUBTS:
            return self
        units = {key: reason for key, reason in self.units.items() if reason or key[0] not in self.doubtful}
        understood = self.understood - self.doubtful
        return replace(self, units=units, understood=understood, doubtful=frozenset(), doubts=self.doubts + 1)

    def noting(self, note: str) -> "Observed":
        """Give this with one more note."""
        if note in self.notes:
            return self
        return replace(self, notes=self.notes | {note})

    def _as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Roles):
                value = value.as_json()
            elif isinstance(value, dict):
                value = list(value.items())
            elif isinstance(value, frozenset):
                value = sorted(value)
            found[name] = value
        return found


def _from_json(found: dict[str, Any]) -> Observed:
    values: dict[str, Any] = {}
    for name, empty in vars(Observed()).items():
        value = found[name]
        if isinstance(empty, Roles):
            value = Roles.from_json(value)
        elif isinstance(empty, dict):
            value = {tuple(key): member for key, member in value}
        elif isinstance(empty, frozenset):
            value = frozenset(value)
        values[name] = value
    return Observed(**values)

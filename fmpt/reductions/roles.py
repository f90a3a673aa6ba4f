"""What trial runs have shown of each call in a loss: its *role*. Later runs look it up by the call's site."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

Place = tuple[int, int]  # a site, and how often it was reached before in this forward
EVERY_TIME = -1  # in a place, for a site in a loop over the rows
SELECTIONS = frozenset({"__getitem__", "nonzero", "masked_select", "where", "argwhere"})


class Use(IntEnum):
    """What a call does with operands that were computed from totals."""

    LOCAL = 0  # it takes this piece's own values, as a size, an index or a branch needs
    RECORD = 1  # likewise, and it becomes a term, to be computed again from the totals
    WHOLE = 2  # it needs the totals now: to bring them back to the rows, or into a buffer


class Deciding(IntEnum):
    """Which of the loss's branches on a total take the whole batch's value, and not the piece's own."""

    ON_COUNTS = 0  # those after the model, on sums of the batch alone
    ALWAYS = 1  # since pieces have ended differently
    NEVER = 2  # since a piece has failed on a path that its own values would not have taken


# How a number may follow from a sum over rows, or from one that was read: by name, the function and its inverse.
CURVES: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "same": (lambda x: x, lambda x: x),
    "reciprocal": (lambda x: x**-1.0, lambda x: x**-1.0),
    "sqrt": (lambda x: x**0.5, lambda x: x**2),
    "rsqrt": (lambda x: x**-0.5, lambda x: x**-2.0),
    "square": (lambda x: x**2, lambda x: x**0.5),
    "log": (lambda x: x.log() if isinstance(x, Tensor) else math.log(x), lambda x: math.e**x),
    "exp": (lambda x: math.e**x, math.log),
}


class Operand(NamedTuple):
    """An operand that is no term, but a `curve` of a sum over rows plus an `offset`, as `1 / (len(x) - 1)` is.

    With `read_at`, it is such a curve of the term that was read there.
    """

    position: int
    curve: str = "same"
    offset: float = 0
    read_at: Place | None = None
    size_of: Place | None = None  # the selection or the read whose count it is, though it may raise a 0 to 1


class Role(NamedTuple):
    """What is to be done at one place."""

    splits: bool = False  # it reduces over the rows
    use: Use = Use.LOCAL
    operands: tuple[Operand, ...] = ()
    settles: bool = False  # its result must be whole at once, since it is in a buffer or may leave this rank
    was_empty: bool = False  # it has only been seen to give 0, from which trials can tell little

    @property
    def acts(self) -> bool:
        """Whether there is anything to do."""
        return self.splits or self.use != Use.LOCAL

    def merged(self, other: "Role") -> "Role":
        """Give the role that does all that either does."""
        operands = {operand.position: operand for operand in (*other.operands, *self.operands)}
        return Role(
            self.splits or other.splits,
            max(self.use, other.use),
            tuple(operands.values()),
            self.settles or other.settles,
            self.was_empty and other.was_empty,
        )


@dataclass(frozen=True)
class Roles:
    """The roles in a loss, and what follows from them."""

    by_place: dict[Place, Role] = field(default_factory=dict)
    sites: frozenset[int] = frozenset()  # all that were seen
    names: frozenset[str] = frozenset()  # of the functions that have a role
    blocks: frozenset[str] = frozenset()  # in which any has
    # Forward passes over all pieces that it takes to find the totals which forward needs, and those in the loss.
    levels: int = 0
    loss_levels: int = 0
    depth: int = 0  # the most totals in a row through which backward goes from all rows to all rows
    gathers: bool = False
    decides: bool = False  # whether a branch takes a total
    loops_over_values: bool = False  # so that a site's later visits may be for other things in other pieces
    is_opaque: bool = False  # whether the loss has a mean over rows whose count cannot be seen
    is_compiled: bool = False  # whether the user's own `torch.compile` hides a place
    is_recomputed: bool = False  # whether the user's own activation checkpoint has a place that needs totals

    def merged(self, other: "Roles") -> "Roles":
        """Give what both together have shown."""
        by_place = dict(self.by_place)
        for place, role in other.by_place.items():
            by_place[place] = by_place.get(place, role).merged(role)
        rest: dict[str, Any] = {}
        for name, own in vars(self).items():
            if isinstance(own, frozenset):
                rest[name] = own | getattr(other, name)
            elif isinstance(own, int):
                rest[name] = max(own, getattr(other, name))
        return Roles(by_place, **rest)

    def with_places(self, places: Iterable[Place]) -> "Roles":
        """Give these roles with more places, which get the role of their site's first visit, or else none."""
        by_place = {}
        for site, visit in places:
            first = self.by_place.get((site, 0), Role())
            by_place[site, visit] = self.by_place.get((site, visit), first)._replace(was_empty=False)
        return self.merged(Roles(by_place, frozenset(site for site, _ in by_place)))

    def as_json(self) -> dict[str, Any]:
        """Give this in a form that can travel to other ranks."""
        found: dict[str, Any] = {}
        for name, value in vars(self).items():
            found[name] = sorted(value) if isinstance(value, frozenset) else value
        return found | {"by_place": list(self.by_place.items())}

    @classmethod
    def from_json(cls, found: dict[str, Any]) -> "Roles":
        """Read what `as_json` gave."""
        by_place = {}
        for place, (splits, use, operands, *flags) in found.pop("by_place"):
            own = [
                Operand(at, curve, offset, *(each and tuple(each) for each in places))
                for at, curve, offset, *places in operands
            ]
            by_place[tuple(place)] = Role(splits, Use(use), tuple(own), *flags)
        rest: dict[str, Any] = {}
        for name, value in found.items():
            rest[name] = frozenset(value) if isinstance(value, list) else value
        return cls(by_place, **rest)

"""What trial runs have shown of each call in a loss: its *role*. Later runs look it up by the call's site."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

Place = tuple[int, int]  # a site, and how often it was reached before in this forward
EVERY_TIME = -1  # in a place, for a site in a loop over the rows


class Use(IntEnum):
    """What a call does with operands that were computed from totals."""

    LOCAL = 0  # it takes this piece's own values, as a size, an index or a branch needs
    RECORD = 1  # likewise, and it becomes a term, to be computed again from the totals
    WHOLE = 2  # it needs the totals now: to bring them back to the rows, or into a buffer


class Growth(IntEnum):
    """How a value that no reduction has given depends on the rows."""

    SUM = 0  # it is a sum plus an offset, as `len(x) - 1` is
    RECIPROCAL = 1
    READ = 2  # it is what `item` has read from a term, plus an offset


class Operand(NamedTuple):
    """An operand of a call that depends on the rows, though it is no term."""

    position: int
    growth: Growth
    offset: float = 0
    read_at: Place = (0, 0)


class Role(NamedTuple):
    """What is to be done at one place."""

    splits: bool = False  # it reduces over the rows
    use: Use = Use.LOCAL
    operands: tuple[Operand, ...] = ()
    settles: bool = False  # its result must be whole at once, since it is in a buffer or may leave this rank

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
        """Give these roles with more places, at which nothing is to be done."""
        by_place = dict.fromkeys(places, Role())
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
        for place, (splits, use, operands, settles) in found.pop("by_place"):
            own = [Operand(at, Growth(growth), offset, tuple(read)) for at, growth, offset, read in operands]
            by_place[tuple(place)] = Role(splits, Use(use), tuple(own), settles)
        rest: dict[str, Any] = {}
        for name, value in found.items():
            rest[name] = frozenset(value) if isinstance(value, list) else value
        return cls(by_place, **rest)

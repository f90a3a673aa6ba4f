"""Which of one piece's tensors and numbers are its own values of terms."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fmpt.reductions.reads import Read
from fmpt.reductions.replay import writes_in_place
from fmpt.reductions.roles import CURVES, Operand, Place, Role
from fmpt.reductions.terms import Formula, How, Part, Term


class Ledger:
    """The terms of one forward pass, and the `parts` that they are made of, by key."""

    def __init__(self) -> None:
        self.parts: dict[int, Part] = {}
        self._terms: dict[int, tuple[Tensor, Term]] = {}  # by the id of this piece's value
        self._own_values: list[Part] = []
        self._reads: dict[Place, Term] = {}
        self._empty: set[Place] = set()  # the selections and reads that have found nothing

    def record(self, formula: Formula, result: Any) -> None:
        """Note a call that has become a term."""
        self._own_values += [term for term in formula.inputs if isinstance(term, Part) and term.how == How.OWN]
        self.remember(result, formula)

    def note_read(self, place: Place, tensor: Tensor, number: float) -> None:
        """Note that the host has read a number from a tensor."""
        if term := self.term_of(tensor):
            self._reads[place] = term
        if number == 0:
            self._empty.add(place)

    def note_selection(self, place: Place, result: Any) -> None:
        """Note whether a selection has found anything."""
        first = result[0] if isinstance(result, tuple) else result
        if not first.numel():
            self._empty.add(place)

    def term_of(self, value: Any) -> Term | None:
        """Give the term that a tensor is this piece's value of."""
        if id(value) in self._terms:
            return self._terms[id(value)][1]
        return None

    def has_a_term(self, args: tuple, kwargs: dict) -> bool:
        """Tell whether any argument of a call has a term."""
        if not self._terms:
            return False
        for arg in (*args, *kwargs.values()):
            if id(arg) in self._terms or isinstance(arg, Read):
                return True
            if type(arg) in (list, tuple) and not self._terms.keys().isdisjoint(map(id, arg)):
                return True
        return False

    def terms_among(self, leaves: Sequence[Any], place: Place, role: Role) -> dict[int, Term]:
        """Give the terms of a call's operands, by position."""
        terms = {}
        for position, leaf in enumerate(leaves):
            if term := self.term_of(leaf):
                terms[position] = term
        for operand in role.operands:
            if operand.position >= len(leaves) or operand.position in terms:
                continue
            if term := self._grown(operand, place, leaves[operand.position]):
                terms[operand.position] = term
        return terms

    def remember(self, result: Any, term: Term) -> None:
        """Note the term of a call's result."""
        if isinstance(result, Tensor):
            self._terms[id(result)] = result, term
        elif isinstance(result, tuple | list):
            for at, member in enumerate(result):
                self.remember(member, Formula("__getitem__", functools.partial(_member, at), [term], [at]))

    def forget_if_written(self, name: str, args: tuple) -> None:
        """Drop the term of a tensor that a call has changed in place."""
        if args and writes_in_place(name):
            self._terms.pop(id(args[0]), None)

    def register_hook(self, tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
        """Move a gradient hook from this piece's value to the term's, which is the one that backward goes through."""

        def hooked(value: Tensor) -> Tensor:
            value = value.clone()
            if value.requires_grad:
                value.register_hook(hook)
            return value

        self.remember(tensor, Formula("clone", hooked, [self._terms[id(tensor)][1]]))
        return tensor.clone().register_hook(hook)

    def close(self) -> None:
        """Let go of this piece's graph. Its terms can still be computed from the totals."""
        for term in self._own_values:
            term.value = term.value.detach()
        for part in self.parts.values():
            if isinstance(part.value, Tensor):
                part.value = part.value.detach()
        self._terms.clear()

    def _grown(self, operand: Operand, place: Place, value: Any) -> Term | None:
        """Make the term for an operand that grows with the rows."""
        curve, inverse = CURVES[operand.curve]
        offset = operand.offset
        if operand.read_at is None:
            own = inverse(value.clone() if isinstance(value, Tensor) else float(value)) - offset
            term = self._count(operand, place, own if isinstance(own, Tensor) else round(own, 9))
        elif operand.read_at in self._reads:
            term = Formula("detach", lambda read: read.detach().reshape(()), [self._reads[operand.read_at]])
        else:
            return None
        if offset:
            term = Formula("add", lambda total: total + offset, [term], [1, offset])
        if operand.curve != "same":
            term = Formula(operand.curve, curve, [term])
        return term

    def _count(self, operand: Operand, place: Place, own: Any) -> Term:
        """Where `max(count, 1)` has raised this piece's 0, it is the total that is to be raised."""

        def part(number: int, value: Any) -> Part:
            key = hash((place, -1, operand.position, number))
            return self.parts.setdefault(key, Part(How.SUM, value, key))

        if operand.size_of is None:
            return part(0, own)
        is_raised = operand.size_of in self._empty and own == 1
        parts = [part(0, own - is_raised), part(1, int(is_raised))]
        return Formula("at least 1", lambda total, raised: total + (total == 0) * (raised > 0), parts)


def _member(at: int, values: Sequence[Any]) -> Any:
    return values[at]

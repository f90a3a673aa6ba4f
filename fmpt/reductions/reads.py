"""Numbers that `item` has read from totals. They keep their terms through a ratio, as an accuracy in aux is."""

import operator
from typing import Any

from fmpt.reductions.rules import divided
from fmpt.reductions.terms import Formula, Term

_PERCENT = 100
_LARGEST_EPSILON = 1e-3


class Read:
    """A number with a `term`. With any other number it gives a plain one, since that may be a count of rows."""

    term: Term

    def __truediv__(self, other: Any) -> Any:
        quotient = float(self) / other  # type: ignore[arg-type]
        if isinstance(other, Read):
            return with_term(float(quotient), divided(self.term, other.term))
        return quotient

    def __mul__(self, other: Any) -> Any:
        product = super().__mul__(other)  # type: ignore[misc]
        if type(other) in (int, float) and other == _PERCENT:
            return self._changed(float(self) * other, "mul", operator.mul, other)  # type: ignore[arg-type]
        return product

    def __add__(self, other: Any) -> Any:
        if type(other) is float and abs(other) < _LARGEST_EPSILON:
            return self._changed(float(self) + other, "add", operator.add, other)  # type: ignore[arg-type]
        return super().__add__(other)  # type: ignore[misc]

    __rmul__ = __mul__

    def __reduce__(self) -> tuple:
        return type(self).__bases__[1], (self.real,)  # type: ignore[attr-defined]

    def _changed(self, value: float, name: str, function: Any, number: float) -> Any:
        return with_term(value, Formula(name, lambda total: function(total, number), [self.term], [number]))


class _Int(Read, int):
    pass


class _Float(Read, float):
    pass


def with_term(number: float, term: Term) -> Any:
    """Give a number that is equal to this one, and has a term."""
    read: Read = _Int(number) if isinstance(number, int) else _Float(number)
    read.term = term
    return read

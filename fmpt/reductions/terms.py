"""The small function in which a loss ends, as a graph of terms that can be computed again from other values.

Its leaves are *parts*: what one piece of the batch adds to a sum or to a maximum over all rows, which is the *total*.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

_made = itertools.count()


class How(IntEnum):
    """How the parts of all pieces make a total."""

    SUM = 0
    MAX = 1
    ROWS = 2  # one after the other
    OWN = 3  # not at all: it does not depend on the rows, or does so in a way that cannot be seen


class Term:
    """A value in the graph. Terms with one `signature` are the same function of the same totals, on any rank."""

    inputs: Sequence["Term"] = ()
    signature: int

    def __init__(self) -> None:
        self.order = next(_made)


class Part(Term):
    """One piece's part of the total called `key`. `size` is the number of values that went into it."""

    def __init__(self, how: How, value: Any, key: int = 0, size: float = 1) -> None:
        super().__init__()
        self.how = how
        self.value = value  # a tensor, or a number that the host has
        self.key = self.signature = key
        self.size = size
        self.is_in_terms = how != How.ROWS  # so that a result may need its total
        self.is_a_count = False  # of the labels of a cross-entropy

    @property
    def learns(self) -> bool:
        """Whether backward can go through it."""
        return isinstance(self.value, Tensor) and self.value.requires_grad

    def as_its_kind(self, number: float) -> Any:
        """Give a number in the form that this part has."""
        if isinstance(self.value, Tensor):
            return torch.full_like(self.value, number)
        return number


class Formula(Term):
    """`function(*inputs)`. `name` and `numbers` say all that the function does, so that ranks can compare theirs."""

    def __init__(
        self, name: str, function: Callable[..., Any], inputs: Sequence[Term], numbers: Iterable[float] = ()
    ) -> None:
        super().__init__()
        self.name = name
        self.function = function
        self.inputs = inputs
        self.numbers = tuple(numbers)
        self.signature = hash((zlib.crc32(name.encode()), *(term.signature for term in inputs), *self.numbers))


def terms_behind(last: Term) -> list[Term]:
    """List the terms that `last` is computed from, each after its inputs, and then itself."""
    found = {last}
    waiting = [last]
    while waiting:
        for term in waiting.pop().inputs:
            if term not in found:
                found.add(term)
                waiting.append(term)
    return sorted(found, key=lambda term: term.order)


def parts_behind(terms: Iterable[Term]) -> list[Part]:
    """List the parts of totals that `terms` are computed from."""
    found: dict[Part, None] = {}
    for last in terms:
        for term in terms_behind(last):
            if isinstance(term, Part) and term.how != How.OWN:
                found[term] = None
    return list(found)


def evaluate(last: Term, totals: dict[int, Any]) -> Any:
    """Compute a term in fp32, with `totals` in the place of the parts that have their keys."""
    values: dict[Term, Any] = {}
    for term in terms_behind(last):
        if isinstance(term, Part):
            value = totals.get(term.key, term.value)
        else:
            assert isinstance(term, Formula)
            value = term.function(*(values[each] for each in term.inputs))
        values[term] = widened(value)
    return values[last]


def widened(value: Any) -> Any:
    """Cast a 16-bit tensor to fp32."""
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        return value.float()
    return value

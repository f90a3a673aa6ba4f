"""Tells from a loss's terms whether its gradient can be taken before the totals are known.

It can where the loss is linear in its differentiable parts. Each then has a coefficient that only the counts decide.
"""

import itertools
from typing import NamedTuple

from torch import Tensor

from fmpt.reductions.terms import Formula, How, Part, Term, parts_behind, terms_behind

_ADD = {"add", "sub", "__radd__", "__rsub__", "stack", "cat"}
_MULTIPLY = {"mul", "__rmul__", "multiply"}
_DIVIDE = {"div", "true_divide", "divide"}
_LINEAR = {"neg", "sum", "mean", "clone", "to", "float", "type_as", "contiguous", "__getitem__", "loss"}
_LINEAR |= {"view", "reshape", "squeeze", "unsqueeze", "flatten"}

Divisors = tuple[Term, ...]


class Linear(NamedTuple):
    """A loss as a sum of differentiable values, each with a constant coefficient over some `divisors`."""

    divisors: list[Divisors]

    @property
    def common(self) -> Divisors | None:
        """The divisors that all have, if they have the same. A wrong guess at those only scales the gradient."""
        if len({tuple(term.signature for term in each) for each in self.divisors}) != 1:
            return None
        for part in parts_behind(self.divisors[0]):
            if isinstance(part.value, Tensor) and part.value.numel() != 1:
                return None
        return self.divisors[0]

    @property
    def is_on_the_host(self) -> bool:
        """Whether all counts are numbers, which the host can compare without waiting for a GPU."""
        return not any(isinstance(part.value, Tensor) for part in self.counts)

    @property
    def counts(self) -> list[Part]:
        """The parts that the divisors are computed from."""
        return parts_behind(term for each in self.divisors for term in each)


def linear_form(loss: Term) -> Linear | None:
    """Write the loss as `Linear`, or give None if it is not."""
    found: dict[Term, list[Divisors]] = {}  # for each term that backward goes through
    varying: set[Term] = set()  # the terms that depend on a total
    for term in terms_behind(loss):
        if isinstance(term, Part):
            if term.how != How.OWN:
                varying.add(term)
            if term.learns and term.how not in (How.SUM, How.OWN):
                return None
            if term.learns:
                found[term] = [()]
            continue
        assert isinstance(term, Formula)
        if not varying.isdisjoint(term.inputs):
            varying.add(term)
        if term.name == "detach" or not any(each in found for each in term.inputs):
            continue
        divisors = _divisors(term, found, varying)
        if divisors is None:
            return None
        found[term] = divisors
    return Linear(found.get(loss, []))


def _divisors(formula: Formula, found: dict[Term, list[Divisors]], varying: set[Term]) -> list[Divisors] | None:
    name = formula.name if formula.name.endswith("__") else formula.name.rstrip("_")
    inherited = [divisors for each in formula.inputs for divisors in found.get(each, [])]
    if formula not in varying or name in _ADD:
        return inherited
    first, *others = formula.inputs
    if name in _LINEAR and not others:
        return inherited
    if name in _MULTIPLY and sum(each in varying for each in formula.inputs) == 1:
        learning = [each for each in formula.inputs if each in found]
        return inherited if len(learning) == 1 and learning[0] in varying else None
    if name in _MULTIPLY:
        return _over_a_reciprocal(formula, found)
    if name in _DIVIDE and first in found and not any(each in found for each in others):
        more = tuple(each for each in others if each in varying)
        return [(*divisors, *more) for divisors in inherited]
    return None


def _over_a_reciprocal(product: Formula, found: dict[Term, list[Divisors]]) -> list[Divisors] | None:
    for value, factor in itertools.permutations(product.inputs):
        if isinstance(factor, Formula) and factor.name == "reciprocal" and factor not in found:
            return [(*divisors, *factor.inputs) for divisors in found[value]]
    return None

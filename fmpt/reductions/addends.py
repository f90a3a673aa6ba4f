"""Tells whether pieces whose losses end differently still give the whole batch's gradient.

They do where each leaves out some terms of one sum, as a piece without a box leaves out the boxes' loss.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fmpt.reductions.terms import Formula, How, Part, Term, terms_behind

_ADD = {"add", "__radd__"}
_SCALE = {"mul", "__rmul__", "div", "true_divide", "neg", "clone", "to", "float"}


class Addend(NamedTuple):
    """One term of the sum that a loss is."""

    signature: int
    keys: list[int]  # of the totals in it that backward goes through


def addends_of(loss: Term) -> list[Addend]:
    """Write a loss as a sum. What has no gradient is left out."""
    found = []
    for factors, term in _expanded(loss, ()):
        learning = [each for each in terms_behind(term) if isinstance(each, Part) and each.learns]
        if learning:
            keys = [part.key for part in learning if part.how != How.OWN]
            found.append(Addend(hash((term.signature, *factors)), keys))
    return found


def _expanded(term: Term, factors: tuple) -> Iterator[tuple[tuple, Term]]:
    name = term.name.removesuffix("_") if isinstance(term, Formula) else ""
    numbers = term.numbers[1::2] if isinstance(term, Formula) else ()
    if name in _ADD and len(term.inputs) + len(numbers) == 2:
        for each in term.inputs:
            yield from _expanded(each, factors)
    elif name in _SCALE and len(term.inputs) == 1:
        if 0 not in numbers:
            yield from _expanded(term.inputs[0], (*factors, *numbers, *[-1] * (name == "neg")))
    else:
        yield factors, term


def add_up(pieces: Sequence[Sequence[Addend]]) -> bool:
    """Tell whether these pieces' addends are those of one sum, of which each has left out only what it lacks."""
    if len({repr([keys for _, keys in addends]) for addends in pieces}) == 1:
        return True  # only constants differ, as one that is drawn at random does
    everyones = {signature: keys for addends in pieces for signature, keys in addends}
    for addends in pieces:
        signatures = {signature for signature, _ in addends}
        own_keys = {key for _, keys in addends for key in keys}
        left_out = [keys for signature, keys in everyones.items() if signature not in signatures]
        if any(not keys or not own_keys.isdisjoint(keys) for keys in left_out):
            return False
        if not addends and len(everyones) > 1:  # it has returned early, perhaps with rows for one of them
            return False
    return True

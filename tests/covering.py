"""Chooses the cases of a sweep that run outside the long profile, so that every value of every argument runs.

A case is a dict from an argument's name to its value. Only the cases' order and which of their values are alike decide
the choice, so every pytest worker makes the same one.
"""

import collections
import itertools
import math


def choose(cases, every, passes=1):
    """Give, for each of one or two passes, the indices of its cases.

    Each pass gets about one case in `every`, and more if the passes together would else leave a value out. No case runs
    in both.
    """
    values = [values_of(case) for case in cases]
    chosen = _cover(values, math.ceil(len(cases) * passes / every))
    if passes == 1:
        return [chosen]
    return _divide(chosen, values)


def values_of(case, path=()):
    """Give the values that a case tries. Each item of a dict and each member of a tuple is one, as is an empty dict."""
    if isinstance(case, tuple):
        case = dict(enumerate(case))
    if not isinstance(case, dict) or not case:
        return {(path, repr(case))}
    found = set()
    for key, value in case.items():
        found |= values_of(value, (*path, key))
    return found


def _cover(values, least):
    """Take the case that adds most, until there are `least` and no value is missing."""
    pairs = [set(map(frozenset, itertools.combinations(own, 2))) for own in values]
    missing_values = set().union(*values)
    missing_pairs = set().union(*pairs)
    uses = collections.Counter()

    def gain(at):
        repeats = sum(uses[value] for value in values[at])
        return len(values[at] & missing_values), len(pairs[at] & missing_pairs), -repeats

    left = list(range(len(values)))
    chosen = []
    while left and (missing_values or len(chosen) < least):
        best = max(left, key=gain)  # the first, among equals
        left.remove(best)
        chosen.append(best)
        missing_values -= values[best]
        missing_pairs -= pairs[best]
        uses.update(values[best])
    return sorted(chosen)


def _divide(chosen, values):
    """Of each two cases give one to either pass, whichever way round shows the passes more new values."""
    first, second = [], []

    def gain(for_first, for_second):
        new_to_first = values[for_first].difference(*(values[at] for at in first))
        new_to_second = values[for_second].difference(*(values[at] for at in second))
        return len(new_to_first) + len(new_to_second)

    for one, other in zip(chosen[::2], chosen[1::2], strict=False):
        if gain(other, one) > gain(one, other):
            one, other = other, one
        first.append(one)
        second.append(other)
    if len(chosen) % 2:
        first.append(chosen[-1])
    return [first, second]

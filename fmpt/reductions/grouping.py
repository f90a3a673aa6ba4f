"""Finds calls that group rows by a key, such as a prompt's number. No two rows of a trial need share one."""

from collections.abc import Callable, Iterator

from fmpt.model.blocks import OUTSIDE
from fmpt.reductions.growth import Doubling
from fmpt.reductions.trace import Event, Trace

_MATCHING = {"eq", "__eq__", "ne", "__ne__"}
_SCATTERS = {"scatter", "scatter_reduce", "index_reduce", "index_put", "index_copy", "put"}  # those that add have rules
_SCATTERS |= {f"{name}_" for name in _SCATTERS} | {"__setitem__"}


def by_their_shapes(trace: Trace, unit: int, doubling: Doubling) -> Iterator[Event]:
    """Yield such calls, from the run on `unit` rows twice."""
    for event in _first_visits(trace):
        compares_all_rows = not event.of_weights and doubling.is_rows_by_rows(event, unit)
        if compares_all_rows or _collects_rows(event, doubling):
            yield event


def by_their_keys(
    trace: Trace, other: Trace, doubling: Doubling, is_a_term: Callable[[Event], bool]
) -> Iterator[Event]:
    """Yield the comparisons of all rows with a key that is taken from the rows, since `other` rows give another."""

    def keys(of: Trace, event: Event) -> set[float | None]:
        operands = [each for visit in of.by_site[event.site.number] for each in visit.inputs[1:]]
        return {each.value for each in operands if not (each.source and is_a_term(each.source))}

    matches = [event for event in _first_visits(trace) if event.name in _MATCHING and doubling.gives_rows(event)]
    found = {event: (keys(trace, event), keys(other, event)) for event in matches if event.site.number in other.by_site}
    constants = {key for first, second in found.values() if first == second for key in first}  # such as all classes
    for event, (first, second) in found.items():
        if first - constants != second - constants:
            yield event


def _first_visits(trace: Trace) -> list[Event]:
    return [event for event, *_ in trace.by_site.values() if event.block == OUTSIDE and event.shapes]


def _collects_rows(event: Event, doubling: Doubling) -> bool:
    """Tell a scatter into places that do not grow with the rows, or a turn for one row that takes a list of others."""
    if doubling.is_in_a_loop(event) and doubling.takes_more_tensors(event):
        return True
    if event.name not in _SCATTERS or doubling.gives_rows(event):
        return False
    has_rows = any(doubling.has_rows(event, each, is_of_rows=False) for each in event.inputs)
    return has_rows or doubling.is_in_a_loop(event)

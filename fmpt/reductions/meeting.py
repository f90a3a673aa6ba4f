"""Finds calls that let rows meet by what they do. A few rows may not show it, as two are both among the top five."""

from collections.abc import Iterator

from fmpt.model.blocks import OUTSIDE
from fmpt.reductions.growth import Doubling
from fmpt.reductions.trace import Event, Trace

_ARITHMETIC = "add", "iadd", "sub", "isub", "mul", "imul", "getitem"


def by_their_kind(trace: Trace, doubling: Doubling) -> Iterator[Event]:
    """Yield such calls, from the run on the doubled rows."""
    for event in trace.events:
        if event.inputs and not doubling.is_in_a_loop(event) and _lets_rows_meet(event, doubling):
            yield event


def _lets_rows_meet(event: Event, doubling: Doubling) -> bool:
    """Integers that are sorted or added up in order are mostly lengths, offsets or experts, and do no harm."""
    first = event.inputs[0]
    if event.name == "randperm":
        return doubling.gives_rows(event)
    if event.name in ("lt", "le"):  # as for an expert's capacity
        return first.source is not None and _counts_places(first.source, doubling)
    if doubling.row_dimensions(event).isdisjoint(event.dimensions):
        return False
    if event.name == "__getitem__":  # such as the first ten rows
        return doubling.has_the_same_bounds(event)
    return first.is_float


def _counts_places(event: Event, doubling: Doubling) -> bool:
    """A place may be counted from 0, after those of an earlier choice, or only where a mask is set."""
    while event.name.strip("_") in _ARITHMETIC and event.inputs and event.inputs[0].source is not None:
        event = event.inputs[0].source
    return event.name == "cumsum" and not doubling.row_dimensions(event).isdisjoint(event.dimensions)


def loops_over_values(trace: Trace) -> bool:
    """Tell whether the loss asks which values its rows have, so that a loop may have other turns in other pieces."""
    return any("unique" in event.name and event.block == OUTSIDE for event in trace.events)

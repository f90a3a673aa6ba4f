"""Finds calls that group rows by a key, such as a prompt's number. No two rows of a trial need share one."""

from collections.abc import Iterator

from fmpt.model.blocks import OUTSIDE
from fmpt.reductions.analysis import Analysis
from fmpt.reductions.growth import Doubling
from fmpt.reductions.replay import writes_in_place
from fmpt.reductions.trace import Event, Trace

_MATCHING = {"eq", "__eq__", "ne", "__ne__", "isin"}
_SCATTERS = "scatter", "index_add", "index_reduce", "index_put", "index_copy", "put", "__setitem__"


def by_their_shapes(trace: Trace, unit: int, doubling: Doubling) -> Iterator[Event]:
    """Yield such calls, from the run on `unit` rows twice."""
    for event in _first_visits(trace):
        lists_others_for_each_row = doubling.is_in_a_loop(event) and doubling.takes_more_tensors(event)
        if lists_others_for_each_row or _compares_all_rows(event, unit, doubling) or _fills_a_table(event, doubling):
            yield event


def by_their_keys(trace: Trace, other: Trace, mixed: Trace, doubling: Doubling, analysis: Analysis) -> Iterator[Event]:
    """Yield the comparisons of all rows with a key that is taken from the rows, since `other` rows give another.

    A loop over the keys that occur, which has more turns on `mixed` rows, may only send each row to its expert. Of such
    a loop, yield the calls that combine or count the rows that it has picked.
    """

    def is_once_for_each_key(event: Event) -> bool:
        return len({len(each.by_site.get(event.site.number, ())) for each in (trace, other, mixed)}) > 1

    for match in _matches_with_own_keys(trace, other, doubling, analysis):
        if not is_once_for_each_key(match):
            yield match
            continue
        for event in filter(is_once_for_each_key, _computed_from(trace, match)):
            takes_a_count = bool(analysis.findings[event].role.operands)
            if takes_a_count or _combines_rows(event, doubling):
                yield event


def _matches_with_own_keys(trace: Trace, other: Trace, doubling: Doubling, analysis: Analysis) -> list[Event]:
    def keys(of: Trace, event: Event) -> set[float | None]:
        operands = [each for visit in of.by_site[event.site.number] for each in visit.inputs]
        return {each.value for each in operands if not (each.source and analysis.is_a_term(each.source))}

    matches = [event for event in _first_visits(trace) if event.name in _MATCHING and doubling.gives_rows(event)]
    found = {event: (keys(trace, event), keys(other, event)) for event in matches if event.site.number in other.by_site}
    constants = {key for first, second in found.values() if first == second for key in first}  # such as all classes
    return [event for event, (first, second) in found.items() if first - constants != second - constants]


def _computed_from(trace: Trace, start: Event) -> list[Event]:
    found = dict.fromkeys(trace.by_site[start.site.number])
    for event in trace.events:
        if any(each.source in found for each in event.inputs):
            found[event] = None
    return list(found)


def _combines_rows(event: Event, doubling: Doubling) -> bool:
    if not doubling.row_dimensions(event).isdisjoint(event.dimensions):
        return True
    takes_rows = any(doubling.has_rows(event, each, is_of_rows=False) for each in event.inputs)
    return takes_rows and not doubling.gives_rows(event)


def _first_visits(trace: Trace) -> list[Event]:
    return [event for event, *_ in trace.by_site.values() if event.block == OUTSIDE and event.shapes]


def _compares_all_rows(event: Event, unit: int, doubling: Doubling) -> bool:
    """What depends on the weights shows in its values."""
    tensors = [each for each in event.inputs if each.shape]
    return len(tensors) > 1 and not event.of_weights and doubling.is_rows_by_rows(event, unit)


def _fills_a_table(event: Event, doubling: Doubling) -> bool:
    """Tell a scatter of rows to places that they may share. If it only adds up, it is a total like any other."""
    if not event.name.startswith(_SCATTERS):
        return False
    if doubling.gives_rows(event):
        return any(each.source and each.source.name.startswith("unique") for each in event.inputs[1:])
    if doubling.is_in_a_loop(event):
        table = _maker_of_target(event)
        return table is not None and not doubling.is_in_a_loop(table) and not doubling.gives_rows(table)
    return not event.reduces and any(doubling.has_rows(event, each, is_of_rows=False) for each in event.inputs)


def _maker_of_target(event: Event) -> Event | None:
    maker = event.inputs[0].source
    while maker is not None and writes_in_place(maker.name):
        maker = maker.inputs[0].source
    return maker

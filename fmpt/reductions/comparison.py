"""Compares trial runs, to find where rows meet, and whether padding is read.

The runs have one shape and one seed, so each row is computed as in the other runs, and rounding hides nothing.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor

from fmpt.reductions import rules
from fmpt.reductions.growth import Doubling
from fmpt.reductions.terms import Part
from fmpt.reductions.trace import Event, Sketch, Trace

_CANCELLING = {"sub", "add", "__rsub__"}
OF_FP32 = 1e-3  # the tolerance between runs of one shape. Rows that meet differ by tenths.
_EXACT = 3e-6  # to which the sketches of equal values agree
_NEARLY_NOTHING = 0.3  # of the input


def vanishing(trace: Trace, is_a_term: Callable[[Event], bool]) -> set[int]:
    """Find the sites where a difference is nearly 0, as one from a reference is at first."""
    found = set()
    for event in trace.events:
        is_a_difference = event.name in _CANCELLING and event.learns and not is_a_term(event)
        if is_a_difference and event.sketch and event.sketch.norm <= _NEARLY_NOTHING * _norm_of_input(event):
            found.add(event.site.number)
    return found


def meeting(
    apart: Sequence[Trace],
    together: Sequence[Trace],
    doubling: Doubling,
    is_compared: Callable[[Event], bool],
    ends: Collection[int],
    tolerance: float,
) -> list[Event]:
    """Find the calls whose results do not add up over rows, in the order of the first run `together`.

    The runs `apart` have the rows (a, a) and (b, b). Those `together` have (a, b), and perhaps (b, a). Once their paths
    have parted, a run may compute more for a row and mask it later. From there on only the sites in `ends` count.
    """
    traces = [*apart, *together]
    on_one_path = _before_parting(traces)
    events = []
    errors = []
    for site, visits in together[0].by_site.items():
        sketched = [event for event in visits if event.sketch]
        is_comparable = site in ends or visits[-1] in on_one_path
        has_all_visits = all(len(trace.by_site.get(site, ())) == len(visits) for trace in traces)
        if sketched and is_comparable and has_all_visits and all(map(is_compared, sketched)):
            events.append(sketched[0])
            weighted = [(sketch, len(together) / 2) for sketch in _sketches(apart, site)]
            weighted += [(sketch, -1.0) for sketch in _sketches(together, site)]
            errors.append(_error(sketched[0], weighted, doubling.keeps_width(sketched[0])))
    if not errors:
        return []
    by_event = dict(zip(events, torch.stack([error.float().cpu() for error in errors]).tolist(), strict=True))
    logits = {each.source for event in together[0].events if event.name in rules.LOSSES for each in event.inputs}
    at_the_ends = [error for event, error in by_event.items() if event.site.number in ends or event in logits]
    if at_the_ends and not any(error > _EXACT for error in at_the_ends):
        return []  # whatever differs on the way is overwritten or masked
    found = []
    rounding = _EXACT
    for event, error in by_event.items():
        # A loss function adds no rounding of its own, and labels of other rows may change its sum only a little.
        is_a_jump = event.name in rules.LOSSES and error > 10 * rounding
        is_a_jump |= event.is_fp32 and rounding == _EXACT and error > OF_FP32
        if error > tolerance or is_a_jump:
            found.append(event)
        rounding = max(rounding, error)
    return found


def unrepeatable(first: Trace, again: Trace) -> set[int]:
    """Find the sites whose results differ between two runs on the same rows: they draw from an unknown source."""
    found = set()
    for site in first.by_site:
        norms = [[float(sketch.norm) for sketch in _sketches([trace], site)] for trace in (first, again)]
        if len(norms[0]) != len(norms[1]) or any(abs(a - b) > _EXACT * a for a, b in zip(*norms, strict=True)):
            found.add(site)
    return found


def with_other_sizes(apart: Sequence[Trace], together: Trace) -> list[Event]:
    """Find the means whose counts do not add up, as over rows that are cut to the longest."""
    found = []
    for site, (event, *later) in together.by_site.items():
        role = together.roles.by_place.get((site, 0))
        twins = [trace.by_site[site][0] for trace in apart if len(trace.by_site.get(site, ())) == 1]
        is_a_mean = event.name == "mean" and role is not None and role.splits
        if is_a_mean and not later and len(twins) == 2 and sum(_count(twin) for twin in twins) != 2 * _count(event):
            found.append(event)
    return found


def _count(mean: Event) -> int:
    return mean.inputs[0].size // max(torch.Size(mean.shapes[0]).numel(), 1)


def with_other_numbers(traces: Sequence[Trace], is_a_term: Callable[[Event], bool]) -> list[Event]:
    """Find the terms with a constant that differs between the runs: Python has computed it from the rows."""
    found = []
    for site, visits in traces[0].by_site.items():
        for event in filter(is_a_term, visits):
            role = traces[-1].roles.by_place.get((site, event.visit))
            known = [operand.position for operand in role.operands] if role else []
            twins = [
                trace.by_site[site][event.visit] for trace in traces if len(trace.by_site.get(site, ())) == len(visits)
            ]
            if len({_floats_of(twin, known) for twin in twins}) > 1:
                found.append(event)
    return found


def _floats_of(event: Event, known: list[int]) -> tuple[str, ...]:
    numbers = [each for each in event.inputs if each.shape is None and each.is_float and each.position not in known]
    return tuple(f"{each.value:.5g}" for each in numbers)


def behind(trace: Trace, kinds: Iterable[str]) -> set[int]:
    """Find the sites from which the results of these `kinds`, or the buffers, are computed."""
    found = {event for event in trace.events if event.name in kinds or event.writes_a_buffer}
    for event in reversed(trace.events):
        if event in found:
            found.update(each.source for each in event.inputs if each.source)
            found.update(event.hidden_sources)
    return {event.site.number for event in found}


def reads_padding(padded: Trace, trimmed: Trace, tolerance: float) -> bool:
    """Tell whether a row gives other totals, or other values at its own positions, once its padding is cut."""
    for key, part in padded.ledger.parts.items():
        if key in trimmed.ledger.parts and _differ(_as_tensor(part), _as_tensor(trimmed.ledger.parts[key]), tolerance):
            return True
    matters = behind(padded, ["loss"])
    for site, visits in padded.by_site.items():
        others = trimmed.by_site.get(site, [])
        if site not in matters or len(others) != len(visits):
            continue
        for event, other in zip(visits, others, strict=True):
            if event.by_position is None or other.by_position is None:
                continue
            if _differ(event.by_position, other.by_position, tolerance):
                return True
    return False


def _before_parting(traces: Sequence[Trace]) -> set[Event]:
    """Give all events up to the first call in which the runs differ in site, shape, or a whole number."""
    found: set[Event] = set()
    for events in zip(*(trace.events for trace in traces), strict=False):
        if len(set(map(_path_of, events))) > 1:
            break
        found.update(events)
    return found


def _path_of(event: Event) -> tuple:
    numbers = [each.value for each in event.inputs if not each.is_float and event.of_weights]
    return event.site.number, *event.shapes, *numbers


def _sketches(traces: Sequence[Trace], site: int) -> list[Sketch]:
    return [event.sketch for trace in traces for event in trace.by_site.get(site, []) if event.sketch]


def _error(event: Event, weighted: list[tuple[Sketch, float]], keeps_width: bool) -> Tensor:
    """Give the weighted sum of the sketches, which should be 0, as a share of their size."""
    is_by_feature = keeps_width and len(event.shapes[0]) > 1 and len({len(each.sums) for each, _ in weighted}) == 1
    sums = [sketch.sums if is_by_feature else sketch.sums.sum() for sketch, _ in weighted]
    of_sums = torch.stack([each * weight for each, (_, weight) in zip(sums, weighted, strict=True)]).sum(0).norm()
    squares = torch.stack([sketch.norm.square() * weight for sketch, weight in weighted])
    size = squares.abs().sum() / 2
    scale = size.sqrt() + 0.01 * torch.stack(sums).norm()  # the sum of many equal values has its own rounding
    if event.name in rules.LOSSES:  # it may be the rounding of a difference
        return of_sums / (scale + 0.1 * _norm_of_input(event))
    if not event.shapes[0]:
        return of_sums / scale
    return torch.maximum(of_sums / scale, squares.sum().abs() / size)


def _norm_of_input(event: Event) -> float:
    norms = [float(each.source.sketch.norm) for each in event.inputs if each.source and each.source.sketch]
    return max(norms, default=0.0)


def _as_tensor(part: Part) -> Tensor:
    if isinstance(part.value, Tensor):
        return part.value.detach()
    return torch.tensor(round(part.value))


def _differ(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Compare the positions that both have."""
    if first.ndim != second.ndim:
        return False
    common = tuple(map(slice, map(min, first.shape, second.shape)))
    first = first[common]
    second = second[common]
    if not first.is_floating_point():
        return not torch.equal(first, second)
    return bool((first - second).norm() > tolerance * first.norm())

"""Compares a trial run on some rows with one on the same rows twice. What doubles has to do with the rows."""

import math

from fmpt.model.blocks import OUTSIDE
from fmpt.reductions.roles import CURVES, SELECTIONS, Operand, Place
from fmpt.reductions.trace import Event, Input, Trace

_NEARLY = 0.03  # of a tensor's value, which rounding may change between two shapes


class Doubling:
    """Answers questions about the events of the run on the doubled rows."""

    def __init__(self, once: Trace, twice: Trace) -> None:
        self._once = once
        self._twice = twice

    def is_in_a_loop(self, event: Event) -> bool:
        """Tell whether the loss reaches this site once for each row, or the like."""
        number = event.site.number
        return len(self._once.by_site.get(number, ())) != len(self._twice.by_site.get(number, ()))

    def has_rows(self, event: Event, input: Input, is_of_rows: bool) -> bool:
        """Tell whether an input has values for each row. `is_of_rows` says that it was computed from some that had."""
        twin = self._twin_input(event, input)
        if input.shape is None:
            return False
        return twin is None or twin.size != input.size or not input.size

    def gives_rows(self, event: Event) -> bool:
        """Tell whether the result has values for each row."""
        twin = self._twin(event)
        return twin is None or _sizes(twin) != _sizes(event) or 0 in _sizes(event)

    def lacks_rows(self) -> bool:
        """Tell whether a result is empty or is left out for lack of rows, as one row's pairs or spread are."""
        for event in self._twice.events:
            twin = self._twin(event)
            if twin is None and event.block == OUTSIDE and event.reduces and event.is_float:
                return True
            is_sliced = event.name == "__getitem__" and not any(each.shape for each in event.inputs[1:])
            if twin is not None and event.of_weights and is_sliced and 0 in _sizes(twin):
                return True
        return False

    def row_dimensions(self, event: Event) -> set[int]:
        """Give the dimensions of a call's first input that double with the rows."""
        first = event.inputs[0]
        twin = self._twin_input(event, first)
        if twin is None or not twin.shape or not first.shape or len(twin.shape) != len(first.shape):
            return set()
        return {at for at, size in enumerate(first.shape) if size == 2 * twin.shape[at] > 0}

    def has_the_same_bounds(self, event: Event) -> bool:
        """Tell whether an index picks the same places from twice the rows."""
        twin = self._twin(event)
        return twin is not None and twin.bounds == event.bounds

    def is_empty(self, event: Event) -> bool:
        """Tell whether a call has read a 0, or has reduced no values."""
        if event.shapes:
            return any(not each.size for each in event.inputs)
        return event.value == 0

    def between_all_rows(self) -> list[Event]:
        """List the calls that compute something for every two rows."""
        found = []
        for event in self._twice.events:
            twin = self._twin(event)
            if twin is None or not twin.shapes or not event.shapes or event.block != OUTSIDE:
                continue
            doubled = [size == 2 * once > 0 for once, size in zip(twin.shapes[0], event.shapes[0], strict=False)]
            if event.is_float and event.of_weights and sum(doubled) > 1:
                found.append(event)
        return found

    def is_rows_by_rows(self, event: Event, unit: int) -> bool:
        """Tell whether a result has a place for every two rows, of which the first run had `unit`."""
        twin = self._twin(event)
        if twin is None or not twin.shapes:
            return False
        return list(zip(twin.shapes[0], event.shapes[0], strict=False)).count((unit, 2 * unit)) > 1

    def takes_more_tensors(self, event: Event) -> bool:
        """Tell whether a call is given a list that grows with the rows."""
        twin = self._twin(event)
        return twin is not None and len(event.inputs) > len(twin.inputs)

    def keeps_width(self, event: Event) -> bool:
        """Tell whether the last dimension of a site's results is not that of the rows."""
        number = event.site.number
        visits = [*self._once.by_site.get(number, []), *self._twice.by_site.get(number, [])]
        return len({each.shapes[0][-1:] for each in visits if each.shapes}) == 1

    def stays(self, event: Event) -> bool:
        """Tell whether a result of one number is the same for twice the rows."""
        twin = self._twin(event)
        if twin is None or not twin.value or event.value is None:
            return False
        return math.isclose(event.value, twin.value, rel_tol=1e-3)

    def growth(self, event: Event, input: Input, reads: list[Event], divides_a_sum: bool) -> Operand | None:
        """Say how an input of one value grows with the rows. `reads` have given the host the values of terms."""
        twin = self._twin_input(event, input)
        if twin is None or twin.value is None or input.value is None or twin.size != 1:
            return None
        once = twin.value
        twice = input.value
        if not math.isfinite(once + twice):
            return None
        if input.shape is not None:
            if once and math.isclose(twice, 2 * once, rel_tol=_NEARLY):
                return Operand(input.position)
            if twice and not event.learns and math.isclose(2 * twice, once, rel_tol=1e-6):
                return Operand(input.position, "reciprocal")
            return None
        for curve, (_, inverse) in CURVES.items():
            try:
                sums = float(inverse(once)), float(inverse(twice))
            except (ArithmeticError, ValueError, TypeError):
                continue
            link = next((read.place for read in reversed(reads) if self._has_read(read, *sums)), None)
            offset = _offset(*sums)
            # A count may equal one that was read by chance, so it is added up as it is.
            if offset == 0 or (offset is not None and curve in ("same", "reciprocal")):
                selection = link or self._selection_of(sums[1] - offset, event)
                return Operand(input.position, curve, offset, size_of=selection)
            if link is not None and once != round(once):
                return Operand(input.position, curve, read_at=link)
        return None

    def changes(self, event: Event, input: Input) -> bool:
        """Tell whether a number is clearly another for twice the rows."""
        twin = self._twin_input(event, input)
        if twin is None or twin.value is None or input.value is None or input.shape is not None:
            return False
        return abs(twin.value - input.value) > 0.2 * max(abs(twin.value), abs(input.value), 1e-2)

    def _selection_of(self, count: float, before: Event) -> Place | None:
        """Find the last selection before a call that has `count` members, and whose size the loss may know."""
        for event in reversed(self._twice.events[: self._twice.events.index(before)]):
            is_by_a_mask = any(each.shape and not each.is_float for each in event.inputs)
            if event.name not in SELECTIONS or not is_by_a_mask or not event.shapes or not event.is_measured:
                continue
            if round(count) in (*event.shapes[0][:1], _sizes(event)[0]):
                return event.place
        return None

    def _has_read(self, read: Event, once: float, twice: float) -> bool:
        twin = self._twin(read)
        if twin is None or not twin.value or read.value is None:
            return False
        return math.isclose(once, twin.value, rel_tol=1e-12) and math.isclose(twice, read.value, rel_tol=1e-12)

    def _twin(self, event: Event) -> Event | None:
        twins = self._once.by_site.get(event.site.number)
        if not twins:
            return None
        return twins[0 if self.is_in_a_loop(event) else event.visit]

    def _twin_input(self, event: Event, input: Input) -> Input | None:
        twin = self._twin(event)
        if twin is None or len(twin.inputs) != len(event.inputs):
            return None
        return next((each for each in twin.inputs if each.position == input.position), None)


class OneLook(Doubling):
    """Answers from one run, where the rows cannot be doubled. Only a reduction to one number is over rows."""

    def __init__(self, only: Trace) -> None:
        super().__init__(only, only)

    def has_rows(self, event: Event, input: Input, is_of_rows: bool) -> bool:
        """Take all that follows from the batch, and is more than one number, to have rows."""
        is_unknown = input.source is None and not input.is_weight
        return bool(input.shape) and (is_of_rows or (is_unknown and event.reduces))

    def gives_rows(self, event: Event) -> bool:
        """Tell whether the result is more than one number."""
        return any(event.shapes)

    def stays(self, event: Event) -> bool:
        """Nothing shows that."""
        return False

    def growth(self, event: Event, input: Input, reads: list[Event], divides_a_sum: bool) -> Operand | None:
        """Take a whole number by which a sum is divided for its count."""
        if divides_a_sum and input.shape is None and input.value is not None and input.value == round(input.value):
            return Operand(input.position)
        return None


def _sizes(event: Event) -> list[int]:
    return [math.prod(shape) for shape in event.shapes]


def _offset(once: float, twice: float) -> float | None:
    """Give the offset of a number that is a sum over rows plus a small constant: an epsilon, or 1 more or less."""
    offset = 2 * once - twice
    if not math.isfinite(offset) or math.isclose(once, twice, rel_tol=0.2):
        return None
    if abs(offset) < 1e-9 * abs(twice):
        return 0.0
    if math.isclose(abs(offset), 1, rel_tol=1e-6) or abs(offset) < 1e-3 * abs(twice):
        return float(f"{offset:.3g}")
    return None

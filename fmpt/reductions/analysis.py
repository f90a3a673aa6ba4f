"""Gives each call in a trial run its role, by following the totals from where they are taken to where they end."""

from collections.abc import Collection
from dataclasses import dataclass, field

from fmpt.model.blocks import OUTSIDE
from fmpt.reductions import batch_norm, rules
from fmpt.reductions.growth import Doubling
from fmpt.reductions.meeting import loops_over_values
from fmpt.reductions.piece import GATHER, WATCHED
from fmpt.reductions.roles import EVERY_TIME, SELECTIONS, Deciding, Operand, Place, Role, Roles, Use
from fmpt.reductions.trace import FUNCTION, Event, Input, Trace

RESULTS = "loss", "aux"
_DIVISIONS = {"div", "true_divide", "divide"}
_ARITHMETIC = _DIVISIONS | {"add", "sub", "mul", "multiply", "pow", "__rsub__", "__rdiv__", "__rtruediv__", "__rpow__"}
_COMBINING = {"stack", "cat", "where", "maximum", "minimum", "max", "min", "__setitem__", "copy", "lerp"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "__eq__"}
_COMBINING |= {*_COMPARISONS, "__and__", "__or__"}
_TAKE_A_SIZE = {"arange", "zeros", "ones", "empty", "full", "rand", "randn", "randperm", "randint", "eye", "tensor"}
_NEED_THE_GRAPH = {FUNCTION, "grad", "backward", "all_reduce", "broadcast", "reduce"}
_EXTREMES = {"max", "min", "amax", "amin", "any", "all"}
_LARGEST_CONSTANT = 1 << 12  # values that a term may keep


@dataclass
class Finding:
    """What is known of one event."""

    role: Role = field(default_factory=Role)
    sources: list[Event] = field(default_factory=list)  # of the terms that it uses
    is_term: bool = False
    is_sum: bool = False  # a term that nothing has divided yet
    has_a_sum: bool = False  # and not only maxima
    is_of_rows: bool = False  # computed from single rows, and not through a total
    is_of_gather: bool = False
    is_mixed: bool = False  # computed from something in which rows have met
    is_opaque: bool = False  # a term with a mean in it whose count cannot be seen
    level: int = 0
    depth: int = 0


class Analysis:
    """The roles in one trace. `mixing` has sites at which rows meet. `is_staged` says that blocks are far apart."""

    def __init__(
        self, trace: Trace, doubling: Doubling, is_staged: bool, deciding: Deciding, mixing: Collection[int] = ()
    ) -> None:
        self._trace = trace
        self._doubling = doubling
        self._mixing = mixing
        self._deciding = deciding
        in_blocks = [at for at, event in enumerate(trace.events) if event.block != OUTSIDE]
        self._after_the_model = set(trace.events[max(in_blocks, default=0) :])
        self._settling: set[Event] = set()
        self._follow()
        if is_staged:
            self._settling = self._crossing()
            self._follow()
        self._live = self._find_live()

    def roles(self) -> Roles:
        """Sum up what was found."""
        by_place: dict[Place, Role] = {}
        acting = []
        for event, found in self.findings.items():
            if event in self._live and found.role.acts:
                acting.append(event)
                by_place.setdefault(self._place(event), found.role)
            elif any(each.source in self._live and self._is_term(each) for each in event.inputs):
                by_place.setdefault(self._place(event), found.role._replace(splits=False, use=Use.LOCAL, operands=()))
        needing = [event for event in acting if self._needs_totals(event)]
        loss = self.findings[next(event for event in self._trace.events if event.name == "loss")]
        decisions = [event for event in needing if event.name == "__bool__"]
        has_sizes = any(operand.size_of for role in by_place.values() for operand in role.operands)
        watched = {*WATCHED, *(event.name for event in acting)}
        return Roles(
            by_place,
            sites=frozenset(event.site.number for event in self._trace.events if event.name in watched),
            names=frozenset(event.name for event in acting) | (SELECTIONS if has_sizes else set()),
            blocks=frozenset(event.block for event in acting) - {OUTSIDE},
            levels=max((self._level(event, decisions) for event in needing), default=0),
            loss_levels=loss.level + bool(decisions),
            depth=self._depth(needing),
            gathers=any(event.name == GATHER for event in acting),
            decides=bool(decisions),
            loops_over_values=loops_over_values(self._trace),
            is_opaque=loss.is_opaque or (loss.is_of_rows and not loss.role.acts),
            is_compiled=any(event.site.is_compiled for event in acting),
            is_recomputed=any(event.site.is_recomputed for event in needing),
        )

    def is_a_term(self, event: Event) -> bool:
        """Tell whether the event at the same place as this one gives a term."""
        return event.place in self._terms

    def ends_of_rows(self) -> set[int]:
        """Give the sites whose results go straight into a total, or are results themselves."""
        found = set()
        for event in self._live:
            if event.name in rules.LOSSES or event.name in RESULTS:
                found.add(event.site.number)
            elif self.findings[event].role.splits:
                found.update(each.source.site.number for each in event.inputs if each.source)
        return found

    def _follow(self) -> None:
        self.findings: dict[Event, Finding] = {}
        self.unexplained: list[Event] = []  # calls with a number that depends on the rows in an unknown way
        self._reads: list[Event] = []
        self._mixes_gathered = False
        for event in self._trace.events:
            self.findings[event] = self._find(event)
        self._terms = {event.place for event, found in self.findings.items() if found.is_term}

    def _find(self, event: Event) -> Finding:
        """Give a call its role, from what its inputs are."""
        read = [each for each in event.inputs if each.is_read]
        terms = list(filter(self._is_term, read))
        rest = [each for each in read if each not in terms]
        with_rows = [each for each in rest if self._doubling.has_rows(event, each, self._of(each).is_of_rows)]
        others = [each for each in rest if each not in with_rows]
        is_by_row = bool(with_rows) or self._doubling.is_in_a_loop(event)

        grown = self._grown(event, others, is_by_row, has_terms=bool(terms))
        use = self._use(event, terms, grown, is_by_row)
        if use == Use.LOCAL:
            grown = []
        found = self._inherited(event, terms, grown, use)
        splits = self._splits(event, read, with_rows, found)
        is_a_read = bool(terms) and not event.shapes and event.value is not None and not is_by_row
        settles = event in self._settling or (splits and event.writes_a_buffer)
        was_empty = (splits or is_a_read) and event.name != "item" and self._doubling.is_empty(event)
        found.role = Role(splits, use, tuple(grown), settles, was_empty)
        self._advance(event, found)

        if is_a_read:
            self._reads.append(event)
        if event.name == "grad" and terms and any(each.shape is not None for each in others):
            self.unexplained.append(event)  # it gives a sum over this piece's rows, which is no term
        self._mixes_gathered |= bool(with_rows) and event.learns and any(self._of(each).is_of_gather for each in read)
        return found

    def _advance(self, event: Event, found: Finding) -> None:
        """Add to a finding what follows from the call's own role."""
        role = found.role
        found.level += role.splits
        if role.use == Use.WHOLE and event.name != "grad" and event.learns:
            found.depth += any(source.learns for source in found.sources)
        if event.name == GATHER:
            found.is_of_gather = True
            found.is_of_rows = False
        elif event.name == batch_norm.NAME:
            found.depth += role.splits and any(each.source and each.source.learns for each in event.inputs[:1])
        elif role.splits or role.use == Use.RECORD:
            found.is_term = not role.settles
            found.is_sum |= role.splits and event.name == "sum"
            found.has_a_sum |= role.splits and event.name not in _EXTREMES
            found.is_of_rows = False

    def _inherited(self, event: Event, terms: list[Input], grown: list[Operand], use: Use) -> Finding:
        """Start a finding from those of the inputs."""
        found = Finding(is_of_rows=event.name in ("batch", FUNCTION), is_mixed=event.site.number in self._mixing)
        positions = {operand.position for operand in grown}
        reads = {operand.read_at for operand in grown if operand.read_at}
        if use != Use.LOCAL:
            found.sources = [each.source for each in terms if each.source]
            found.sources += [read for read in self._reads if read.place in reads]
        for each in event.inputs:
            before = self._of(each)
            if not each.is_read or (each in terms and use == Use.LOCAL and event.shapes):
                continue
            found.is_of_rows |= before.is_of_rows
            found.is_of_gather |= before.is_of_gather
            found.is_mixed |= before.is_mixed
            found.is_sum |= before.is_sum and use == Use.RECORD and _plain_name(event) not in _DIVISIONS
            found.has_a_sum |= before.has_a_sum and use == Use.RECORD
            found.is_opaque |= use == Use.RECORD and before.is_opaque
            found.is_opaque |= use == Use.RECORD and before.is_of_rows and each.position not in positions
            found.level = max(found.level, before.level + (each.position in positions))
            found.depth = max(found.depth, before.depth)
        for source in found.sources:
            found.level = max(found.level, self.findings[source].level)
        return found

    def _grown(self, event: Event, others: list[Input], is_by_row: bool, has_terms: bool) -> list[Operand]:
        """Find the inputs that depend on the rows without being terms: counts, and sums that a loop has made."""
        is_arithmetic = _plain_name(event) in _ARITHMETIC and (event.is_float or event.writes_a_buffer or has_terms)
        is_arithmetic |= event.name in _COMPARISONS and has_terms and not is_by_row
        is_result = event.name in RESULTS
        if self._doubling.is_in_a_loop(event) and event.visit:
            return list(self.findings[self._trace.by_site[event.site.number][0]].role.operands)
        found = []
        for each in others:
            if each.shape is None and not (is_arithmetic or is_result):
                continue
            if each.shape is not None and (self._doubling.is_in_a_loop(event) or (is_by_row and not is_arithmetic)):
                continue
            divides_a_sum = _plain_name(event) in _DIVISIONS and self._of(event.inputs[0]).is_sum
            if operand := self._doubling.growth(event, each, self._reads, divides_a_sum):
                found.append(operand)
            elif event.of_weights and self._doubling.changes(event, each):
                self.unexplained.append(event)
        return found

    def _use(self, event: Event, terms: list[Input], grown: list[Operand], is_by_row: bool) -> Use:
        if event.name == GATHER:
            return Use.LOCAL
        if event.name == "__bool__" and terms and not is_by_row and self._takes_the_total(event, terms[0]):
            return Use.WHOLE
        if event.name == "grad" and not all(self._of(each).is_sum for each in terms):
            return Use.WHOLE
        if not (terms or grown) or not event.shapes or event.name in _NEED_THE_GRAPH:
            return Use.LOCAL
        if event.name in RESULTS:
            return Use.RECORD
        name = _plain_name(event)
        if event.writes_a_buffer or event.name == "buffer":
            return Use.WHOLE
        is_float = any(each.is_float for each in terms) or (name in _ARITHMETIC and event.is_float)
        if is_by_row or self._doubling.gives_rows(event):
            return Use.WHOLE if is_float else Use.LOCAL
        is_first = 0 in [each.position for each in terms] + [each.position for each in grown]
        if not is_float and name not in _ARITHMETIC | _COMBINING and (not is_first or name in _TAKE_A_SIZE):
            return Use.LOCAL
        constants = [each for each in event.inputs if each not in terms and name not in ("to", "type_as")]
        if any(each.size > _LARGEST_CONSTANT for each in constants):
            return Use.WHOLE
        return Use.RECORD

    def _takes_the_total(self, branch: Event, term: Input) -> bool:
        """Pieces may well choose their own way to build a mask. Where they agree on a maximum, so does the whole."""
        if branch.block != OUTSIDE or self._deciding != Deciding.ON_COUNTS:
            return branch.block == OUTSIDE and self._deciding == Deciding.ALWAYS
        return branch in self._after_the_model and self._of(term).has_a_sum and not branch.of_weights

    def _splits(self, event: Event, read: list[Input], with_rows: list[Input], found: Finding) -> bool:
        if event.name in (GATHER, batch_norm.NAME):
            return event.name == GATHER or event.reduces
        if not event.reduces or self._doubling.is_in_a_loop(event) or self._doubling.gives_rows(event):
            return False
        if event.name == "sum" and event.learns and not found.level and self._doubling.stays(event):
            return False  # its terms were divided by a count that cannot be seen
        if event.shapes != [()]:
            return bool(with_rows) and not found.is_mixed  # where rows meet, dimension 0 may well be time
        # Rows that were picked at random may be as many in both runs.
        return bool(with_rows) or any(each.shape and self._of(each).is_of_rows for each in read)

    def _crossing(self) -> set[Event]:
        """Find the terms that are used in another block than their own."""
        found = set()
        for event in self._find_live():
            for source in self.findings[event].sources:
                if source.block != event.block and source.shapes:
                    found.add(source)
        return found

    def _find_live(self) -> set[Event]:
        """Find the events that matter. A total that only steers the model, as its experts' counts do, does not."""
        is_the_users = {event for event in self._trace.events if self._is_the_users(event)}
        live = {read for read in self._reads if read in is_the_users and read.name != "item"}
        live |= {event for event in is_the_users if event.name == "__bool__"}  # pieces may branch differently
        for event in reversed(self._trace.events):
            found = self.findings[event]
            is_read = event in live and not event.shapes
            is_an_end = event.name in RESULTS or self._needs_totals(event) or self._follows_an_item(event)
            if is_an_end or (event in live and found.role.acts):
                live.add(event)
                live.update(found.sources)
            if is_read:
                live.update(each.source for each in event.inputs if each.source and self._is_term(each))
        return live

    def _is_the_users(self, event: Event) -> bool:
        """Tell a call in the loss's own code from one with which a model prepares its inputs."""
        return event.block == OUTSIDE and (event in self._after_the_model or not event.site.is_in_a_module)

    def _follows_an_item(self, event: Event) -> bool:
        """Tell whether this makes the tensor of a `Read`. Other pieces may do more with it than these rows have."""
        is_of_a_read = event.name == "reshape" and event.shapes == [()] and self.findings[event].is_term
        return is_of_a_read and self._is_the_users(event)

    def _needs_totals(self, event: Event) -> bool:
        role = self.findings[event].role
        return role.use == Use.WHOLE or role.settles or (role.splits and event.name in (GATHER, batch_norm.NAME))

    def _level(self, event: Event, decisions: list[Event]) -> int:
        """What follows a branch is known one pass after the totals that choose it."""
        return self.findings[event].level + (bool(decisions) and event.name != "__bool__")

    def _depth(self, needing: list[Event]) -> int:
        depth = max((self.findings[event].depth for event in needing), default=0)
        if not depth and not self._mixes_gathered:
            return 0
        # All totals then get their gradients in one way, and these may come before the others.
        return depth + any(event.name == GATHER or event in self._settling for event in needing)

    def _place(self, event: Event) -> Place:
        if self._doubling.is_in_a_loop(event):
            return event.site.number, EVERY_TIME
        return event.site.number, event.visit

    def _of(self, input: Input) -> Finding:
        if input.source is None:
            return _UNKNOWN
        return self.findings[input.source]

    def _is_term(self, input: Input) -> bool:
        return self._of(input).is_term


_UNKNOWN = Finding()


def _plain_name(event: Event) -> str:
    """Give the name of the function, or of its form that does not write in place."""
    if event.name.startswith("__i") and event.name.endswith("__"):
        return event.name[3:-2]
    if event.name.endswith("__"):
        return event.name
    return event.name.rstrip("_")

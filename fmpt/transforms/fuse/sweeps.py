"""Runs jobs over the logits a chunk at a time, in forward and in backward.

A job's backward only leaves a note with each head that it has read. The head then serves all its notes in one sweep,
so its gradient costs the same however many jobs there were.
"""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt._compat import backward_number, is_fake
from fmpt.runtime import repeats
from fmpt.runtime.functions import keeps_none
from fmpt.runtime.scopes import autocast, grad_mode
from fmpt.transforms.fuse.chunks import Chunker, Gradients, Head
from fmpt.transforms.fuse.formula import Formula

Grads = Sequence[Tensor | None]
Places = slice | Tensor  # among a job's rows
_MOST_KEPT = 1 << 26  # logits of one head


class Projection:
    """One call of a head, with what the jobs that read its logits share."""

    def __init__(self, head: Head, may_keep_all: bool) -> None:
        self.head = head
        self._may_keep_all = may_keep_all
        self.pulls: list[_Pull] = []
        self.normalisers: dict[tuple, Tensor] = {}  # by scale and cap: each row's log-sum-exp, or NaN
        self._kept: Tensor | None = None
        self._slots: Tensor | None = None  # each row's place among those kept, or -1

    def logits(self, chunker: Chunker, rows: Tensor) -> Tensor:
        """Make the logits of these rows, or copy them if they were kept."""
        if self._kept is None or self._slots is None or (self._slots[rows] < 0).any():
            return chunker.logits(rows)
        return torch.index_select(self._kept, 0, self._slots[rows], out=chunker.memory[: len(rows)])

    def make_room(self, rows: Tensor, has_a_backward: bool) -> bool:
        """Get ready to keep these rows, if they are few. A GPU would have to wait to look them up.

        They serve the job's own backward, or else the loss that a head which learns is yet to get.
        """
        head = self.head
        if not has_a_backward and not head.inputs[0].requires_grad:
            return False
        count = len(head.inputs[0])
        if not rows.is_cpu or is_fake(rows) or head.factors is not None or self._kept is not None:
            return False
        most = count if self._may_keep_all else count // 3
        if not 0 < len(rows) <= min(most, _MOST_KEPT // head.width):
            return False
        self._kept = head.buffer(len(rows))
        self._slots = rows.new_full([count], -1)
        return True

    def keep(self, rows: Tensor, span: slice, logits: Tensor) -> None:
        """Keep one chunk of the rows that room was made for."""
        assert self._kept is not None and self._slots is not None
        self._kept[span] = logits
        self._slots[rows[span]] = torch.arange(span.start, span.stop, device=rows.device)

    def forget(self) -> None:
        """Let go of the kept logits."""
        self._kept = None
        self._slots = None


class Shared:
    """A projection, and the tensor through which its jobs reach its node in the graph."""

    def __init__(self, formula: Formula) -> None:
        self.operands = formula.operands  # so that their ids stay theirs
        self.projection = Projection(Head.of(formula), formula.is_worth_keeping)
        self.link: Tensor | None = None

    @classmethod
    def of(cls, formula: Formula) -> "Shared":
        """Give the one that all formulas over these operands have."""
        learns = formula.learns or formula.inputs[0].requires_grad
        key = learns, *map(id, formula.operands)
        if key not in formula.projections:
            with grad_mode(learns), autocast(formula.rows.device, torch.float32):
                formula.projections[key] = cls(formula)
        return formula.projections[key]

    def linked(self) -> Tensor:
        """Give the link, which is made when a job first needs it."""
        if self.link is None:
            self.link = _Head.apply(self.projection, *self.projection.head.operands)
        return self.link


class Source(NamedTuple):
    """The logits that a job reads."""

    shared: Shared
    rows: Tensor  # of the head, for each of the job's own
    learns: bool

    def is_like(self, other: "Source") -> bool:
        """Tell whether both have the same values."""
        if self.shared is not other.shared:
            return False
        return self.rows is other.rows or (not is_fake(self.rows) and torch.equal(self.rows, other.rows))


class Job(abc.ABC):
    """Turns each row of some logits into a few numbers."""

    sources: list[Source]
    operands: list[Tensor]  # other tensors that it reads, with a row for each of its own, or the same for all
    outputs: int

    @abc.abstractmethod
    def values(self, span: slice, logits: list[Tensor]) -> list[Tensor]:
        """Give each output for a chunk, from that of each source."""

    @abc.abstractmethod
    def differentiate(self, places: Places, logits: list[Tensor], grads: Grads, at: int) -> None:
        """Overwrite one source's logits by their gradient. `grads` are those of the outputs, for these places."""

    def known(self) -> list[Tensor]:
        """Give the outputs if they follow from what other jobs have found, and else nothing."""
        return []

    def of_operands(self, span: slice, logits: list[Tensor], grads: Grads, totals: Grads) -> None:
        """Add a chunk's share to the gradient of each operand that has one in `totals`."""
        raise NotImplementedError


def swept(jobs: Sequence[Job]) -> list[Tensor]:
    """Give the outputs of jobs over the same rows, with their gradients. Each chunk is made once for all."""
    sources = [source for job in jobs for source in job.sources]
    learns = torch.is_grad_enabled()
    links = [source.shared.linked() for source in sources if source.learns and learns]
    operands = [operand for job in jobs for operand in job.operands]
    with autocast(sources[0].rows.device, torch.float32):
        return list(_Jobs.apply(jobs, bool(links), *operands, *links))


class _Reader:
    """Makes the chunks of some sources, once for those that are alike."""

    def __init__(self, sources: Sequence[Source], rows: int) -> None:
        self.distinct: list[Source] = []
        self.numbers = []
        for source in sources:
            alike = [at for at, other in enumerate(self.distinct) if source.is_like(other)]
            self.numbers.append(alike[0] if alike else len(self.distinct))
            if not alike:
                self.distinct.append(source)
        self.chunkers = [Chunker(source.shared.projection.head, rows) for source in self.distinct]

    def read(self, places: Places) -> list[Tensor]:
        """Give each source's logits at these places."""
        found = []
        for source, chunker in zip(self.distinct, self.chunkers, strict=True):
            found.append(source.shared.projection.logits(chunker, source.rows[places]))
        return [found[number] for number in self.numbers]


def _spans_of(source: Source) -> list[slice]:
    """Where there is no row, one empty chunk gives the outputs their form."""
    return source.shared.projection.head.spans(len(source.rows)) or [slice(0, 0)]


def _at(grads: Grads, places: Places) -> Grads:
    return [None if grad is None else grad[places] for grad in grads]


class _Jobs(torch.autograd.Function):
    """Gives the outputs of some jobs."""

    @staticmethod
    def forward(ctx: Any, jobs: Sequence[Job], learns: bool, *operands_and_links: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.jobs = jobs
        if len(jobs) == 1 and (known := jobs[0].known()):
            return tuple(known)
        sources = [source for job in jobs for source in job.sources]
        spans = _spans_of(sources[0])
        reader = _Reader(sources, spans[0].stop)
        keeps = [source.shared.projection.make_room(source.rows, learns) for source in sources]
        chunks = []
        for span in repeats.alike(spans):
            logits = reader.read(span)
            for source, is_kept, chunk in zip(sources, keeps, logits, strict=True):
                if is_kept:
                    source.shared.projection.keep(source.rows, span, chunk)
            outputs = []
            for job in jobs:
                outputs += job.values(span, logits[: len(job.sources)])
                logits = logits[len(job.sources) :]
            chunks.append(outputs)
        if len(chunks) < len(spans):  # `fmpt.plan` has traced only two
            return tuple(output.new_empty(spans[-1].stop, *output.shape[1:]) for output in chunks[0])
        return tuple(map(torch.cat, zip(*chunks, strict=True)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        needs = ctx.needs_input_grad[2:]
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        of_operands: list[Tensor | None] = []
        for job in ctx.jobs:
            own = grads[: job.outputs]
            grads = grads[job.outputs :]
            with autocast(given[0].device, torch.float32):
                of_operands += _of_operands(job, own, needs[len(of_operands) :])
            _leave_notes(job, own)
        links = len(needs) - len(of_operands)
        return None, None, *of_operands, *[given[0].new_zeros((), dtype=torch.float32)] * links


def _of_operands(job: Job, grads: Grads, needs: Sequence[bool]) -> Grads:
    """Give the gradients of a job's own operands, which takes a sweep of its own."""
    totals: list[Tensor | None] = [None] * len(job.operands)
    if not any(needs[: len(totals)]) or all(grad is None for grad in grads):
        return totals
    for at, operand in enumerate(job.operands):
        if needs[at]:
            totals[at] = torch.zeros_like(operand)
    spans = _spans_of(job.sources[0])
    reader = _Reader(job.sources, spans[0].stop)
    for span in repeats.alike(spans):
        job.of_operands(span, reader.read(span), _at(grads, span), totals)
    return totals


class _Pull(NamedTuple):
    """A job's note for a head: the gradient of its outputs."""

    job: Job
    at: int  # the source that is this head
    grads: Grads
    places: Tensor  # of the job's rows that have a gradient
    backward: int  # an earlier one may have ended before it came to the head

    @property
    def rows(self) -> Tensor:
        """The head's rows at those places."""
        return self.job.sources[self.at].rows[self.places]


def _leave_notes(job: Job, grads: Grads) -> None:
    """Rows whose gradient is 0 are left out, on the CPU, where finding them costs no wait."""
    given = [grad for grad in grads if grad is not None]
    if not given:
        return
    places = torch.arange(len(given[0]), device=given[0].device)
    if places.is_cpu and not is_fake(places):
        places = places[torch.cat(given, 1).any(1)]
    for at, source in enumerate(job.sources):
        if source.learns:
            source.shared.projection.pulls.append(_Pull(job, at, grads, places, backward_number()))


@keeps_none
class _Head(torch.autograd.Function):
    """Stands between a head's operands and its jobs, so that its backward runs after all of theirs."""

    @staticmethod
    def forward(ctx: Any, projection: Projection, *operands: Tensor | None) -> Tensor:
        ctx.projection = projection
        return projection.head.inputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        projection = ctx.projection
        pulls = [pull for pull in projection.pulls if pull.backward == backward_number()]
        projection.pulls = []
        if not pulls:
            return (None,) * len(ctx.needs_input_grad)
        with autocast(grad.device, torch.float32):
            found = _served(projection, pulls, ctx.needs_input_grad[1:])
        projection.forget()
        return None, *found


def _served(projection: Projection, pulls: list[_Pull], needs: tuple[bool, ...]) -> Grads:
    """Make the logits again, and give the operands' gradients."""
    if is_fake(pulls[0].places):  # `fmpt.plan` cannot merge rows, and the sweep for one job costs about the same
        pulls = [max(pulls, key=lambda pull: len(pull.places))]
    head = projection.head
    rows = pulls[0].rows
    if len(pulls) > 1:
        rows = torch.cat([pull.rows for pull in pulls]).unique()
    spans = head.spans(len(rows))
    chunker = Chunker(head, spans[0].stop if spans else 0)
    gradients = Gradients(chunker, needs, len(spans))
    for span in repeats.alike(spans):
        grad = projection.logits(chunker, rows[span])
        if len(pulls) == 1:
            _differentiate(pulls[0], pulls[0].places[span], grad)
        else:
            grad = _summed(head, pulls, rows[span], grad)
        gradients.add(rows[span], grad)
    return gradients.result()


def _summed(head: Head, pulls: list[_Pull], rows: Tensor, logits: Tensor) -> Tensor:
    """Add up all jobs' gradients for one chunk, whose `rows` are in order."""
    total = head.buffer(len(rows)).zero_()
    for pull in pulls:
        own = pull.rows
        is_inside = (own >= rows[0]) & (own <= rows[-1])
        within = torch.searchsorted(rows, own[is_inside])
        if len(within):
            grad = head.buffer(len(within))
            torch.index_select(logits, 0, within, out=grad)
            _differentiate(pull, pull.places[is_inside], grad)
            total.index_add_(0, within, grad)
    return total


def _differentiate(pull: _Pull, places: Tensor, logits: Tensor) -> None:
    others = list(pull.job.sources)
    del others[pull.at]
    given = _Reader(others, len(places)).read(places)
    given.insert(pull.at, logits)
    pull.job.differentiate(places, given, _at(pull.grads, places), pull.at)

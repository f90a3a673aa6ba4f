"""Expert parallelism's one collective: rows travel to the ranks that hold their experts, and results come back.

Each rank brings a request or none, and serves those of its whole group, whatever they are for. It keeps nothing for a
later backward, whose request brings the rows again. So ranks may be at different layers, in different passes or done.

A dispatch has two votes, after it has allocated and after it has computed. If a rank has failed, it is called off.
"""

import functools
import itertools
import pickle
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fmpt._compat import outside_function_modes
from fmpt.ops.stored import Stored
from fmpt.runtime.interrupts import Forced
from fmpt.runtime.pool import Pool
from fmpt.runtime.scopes import grad_mode, profiled, without_autocast
from fmpt.sharding.collectives.all_gather import all_gather_into
from fmpt.sharding.collectives.expert_sums import ExpertSums
from fmpt.sharding.comm.connections import Disconnected
from fmpt.sharding.comm.mesh import EXPERT
from fmpt.sharding.comm.sequencer import DISPATCH, Op, Sequencer
from fmpt.sharding.comm.vote import PeerFailed
from fmpt.sharding.layout import split
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import Bucket, Layout, ParamInfo

Form = tuple[int, torch.dtype]  # of a tensor of rows: its width and its dtype


class Held(Protocol):
    """One rank's parts of some weights, flat, each by its number."""

    def read(self, number: int, span: slice) -> Tensor:
        """Give some of a weight's elements."""

    def gradient(self, number: int) -> Tensor | None:
        """Give the memory to add a weight's gradient to, if it takes one."""


class Task(Protocol):
    """What a rank does with the rows for its experts. It is sent as a pickle, and equal ones share their products.

    `counts` says how many rows each of the rank's experts has. The rows are in that order.
    """

    def forward(self, held: Held, counts: Sequence[int], *rows: Tensor) -> list[Tensor]:
        """Give the results for each row."""

    def backward(self, held: Held, counts: Sequence[int], *rows: Tensor) -> list[Tensor]:
        """Give the gradients of the inputs, given those and then the result's gradient. Add up the weights'."""


class Job(NamedTuple):
    """What a request asks for, apart from its rows."""

    task: Task
    model: int  # the number of the state in the call
    weights: tuple[int, ...]  # their indices in its layout, by their numbers in the task
    inputs: tuple[Form, ...]
    results: tuple[Form, ...]
    is_backward: bool = False
    learning: tuple[int, ...] = ()  # the indices of the weights that take a gradient
    discards: int = 0  # for `ExpertSums`


class _Request(NamedTuple):
    job: Job
    counts: Sequence[Sequence[int]]  # of rows, for each expert of each rank
    inputs: Sequence[Tensor]
    results: Sequence[Tensor]
    answered: list[bool]


class _Use(NamedTuple):
    """A unit of experts that some rank has asked for."""

    model: int
    unit: int
    is_borrowed: bool  # by a stage that does not hold it
    discards: int  # or -1 if it takes no gradient


class Dispatcher:
    """Carries out the dispatches of one call."""

    def __init__(self, models: Sequence[Flat], sequencer: Sequencer, pool: Pool) -> None:
        self.models = models
        self.pool = pool
        self.fetched: set[str] = set()  # the names of the weights that have travelled
        self._sequencer = sequencer
        self._sums: Callable[[], ExpertSums | None] = lambda: None
        self._request: _Request | None = None
        self._was_called_off = False  # for this rank's own error, which the sequencer would follow with a dummy
        mesh = models[0].layout.mesh
        self.group = mesh.of_experts.group(EXPERT)
        self.voters = self.group  # the ranks that the same collectives need
        spans_stages = sequencer.world.size > mesh.ranks // mesh.stages
        if spans_stages or any(_are_sharded(model.layout) for model in models):
            self.voters = sequencer.world

    @property
    def sums(self) -> ExpertSums | None:
        """Where gradients are added up. Without it, as in a rehearsal, they are not computed."""
        return self._sums()

    @sums.setter
    def sums(self, sums: ExpertSums) -> None:
        self._sums = weakref.ref(sums)  # a graph that outlives the call refers to this object

    def run(
        self, job: Job, counts: Sequence[Sequence[int]], inputs: Sequence[Tensor], is_usual: bool = True
    ) -> list[Tensor]:
        """Have each rank do `job` on its `counts` of the rows. A later call will expect one that `is_usual`."""
        self._sequencer.require_open()
        layout = self.models[job.model].layout
        job = self._for_these_sums(job, layout)
        results = _blank(job.results, len(inputs[0]), layout.device)
        if not len(inputs[0]):
            return results
        request = self._request = _Request(job, counts, [each.contiguous() for each in inputs], results, [])
        try:
            self._sequencer.need(DISPATCH)
        finally:
            self._request = None
        if not request.answered:
            raise PeerFailed("another rank failed")
        if is_usual:
            self._sequencer.used.append(DISPATCH)
        return results

    def fetch(self, model: int, weight: ParamInfo, span: slice | None = None) -> Tensor:
        """Give a weight with all its experts, for a use that cannot be sent to them.

        With a `span`, which lies in one rank's part, give only those elements, flat.
        """
        self._sequencer.require_open()
        layout = self.models[model].layout
        bucket = layout.buckets[weight.bucket]
        counts = self._one_for_each_holder(bucket)
        task = _Elements(0, weight.numel)
        if span is not None:
            part, start = divmod(span.start, weight.numel)
            task = _Elements(start, start + span.stop - span.start)
            if bucket.home is None:
                counts = [[int(rank == part)] for rank in range(self.group.size)]
        job = Job(task, model, (weight.index,), ((1, torch.uint8),), ((task.stop - task.start, bucket.dtype),))
        self.fetched.add(weight.name)
        with outside_function_modes():
            tickets = torch.zeros(sum(map(sum, counts)), 1, dtype=torch.uint8, device=layout.device)
            (parts,) = self.run(job, counts, [tickets])
            if span is not None:
                return parts.view(-1)
            parts = parts.view(-1, *weight.local_shape)
            shape = bucket.blank_of(weight).shape
            return split.assemble(shape, weight.expert_split, lambda cell: parts[cell[split.EXPERTS]])

    def hand_over(self, weights: Sequence[ParamInfo], grads: Sequence[Tensor]) -> None:
        """Send the gradients of such weights to the ranks that hold their parts."""
        for weight, grad in zip(weights, grads, strict=True):
            bucket = self.models[0].layout.buckets[weight.bucket]
            cuts = weight.expert_split
            parts = torch.stack([split.take(grad, cuts, cell).reshape(-1) for cell in split.owners(cuts)])
            indices = (weight.index,)
            job = Job(_Elements(0, weight.numel), 0, indices, ((weight.numel, grad.dtype),), (), True, indices)
            self.run(job, self._one_for_each_holder(bucket), [parts])

    def start(self, op: Op) -> None:
        """Carry out one dispatch, to its end."""
        request = self._request
        self._request = None
        device = self.models[0].layout.device
        with outside_function_modes(), grad_mode(False), without_autocast(device), profiled("dispatch"):
            error = _Dispatch(self, request).carry_out(has_failed=False)
        if error is not None:
            self._was_called_off = True
            raise error

    def issue_dummy(self, op: Op) -> None:
        """Tell the others that this rank has failed."""
        if not self._was_called_off:
            _Dispatch(self, None).carry_out(has_failed=True)
        self._was_called_off = False

    def drop(self) -> None:
        """Do nothing: each dispatch ends before anything else begins, so none is in flight."""

    def _for_these_sums(self, job: Job, layout: Layout) -> Job:
        """A gradient counts on the stage that holds its weight."""
        sums = self.sums
        if sums is None or not layout.on_this_stage(layout.buckets[layout.weights[job.weights[0]].bucket]):
            return job._replace(learning=())
        for index in job.learning:
            sums.used[index] = True
        return job._replace(discards=sums.discards)

    def _one_for_each_holder(self, bucket: Bucket) -> list[list[int]]:
        return [[int(bucket.home in (None, rank))] for rank in range(self.group.size)]


def _are_sharded(layout: Layout) -> bool:
    return "grads" in layout.sharded and layout.mesh.of_experts.shards > 1


def _blank(forms: Iterable[Form], rows: int, device: torch.device) -> list[Tensor]:
    return [torch.empty(rows, width, dtype=dtype, device=device) for width, dtype in forms]


class _Elements(NamedTuple):
    """The task of a request for a weight itself. Each row is these elements of a rank's part."""

    start: int
    stop: int

    def forward(self, held: Held, counts: Sequence[int], *rows: Tensor) -> list[Tensor]:
        return [held.read(0, slice(self.start, self.stop)).expand(sum(counts), -1)]

    def backward(self, held: Held, counts: Sequence[int], *rows: Tensor) -> list[Tensor]:
        total = held.gradient(0)
        if total is not None:
            for grad in rows[0]:
                total.add_(grad)
        return []


class _Client(NamedTuple):
    """A rank that has rows for this one's experts."""

    job: Job
    counts: Sequence[int]
    inputs: list[Tensor]
    results: list[Tensor]


class _Dispatch:
    """One dispatch, on one rank."""

    def __init__(self, dispatcher: Dispatcher, request: _Request | None) -> None:
        self._dispatcher = dispatcher
        self._group = dispatcher.group
        self._device = dispatcher.models[0].layout.device
        self._request = request
        self._asked: dict[int, tuple[Job, Sequence[int]]] = {}  # by the rank that asks
        self._clients: dict[int, _Client] = {}
        self._uses: list[_Use] = []
        self._gathered: dict[tuple[int, int], Stored] = {}  # by model and bucket
        self._terms: dict[int, Tensor] = {}  # by bucket

    def carry_out(self, has_failed: bool) -> BaseException | None:
        """Go through both halves, unless a rank fails. Gives this rank's own error."""
        if not self._hear_the_requests():
            return None
        for prepare in (self._before_the_work, self._after_the_work):
            error = None
            sends: list[Callable[[], object]] = []
            try:
                if not has_failed:
                    sends = prepare()
            except (Disconnected, Forced):
                raise
            except BaseException as own:
                error = own
            if self._dispatcher.voters.anywhere(has_failed or error is not None):
                return error
            for send in sends:
                send()
        if self._request is not None:
            self._request.answered.append(True)
        return None

    def _hear_the_requests(self) -> bool:
        """Tell each rank of its group what this one wants of it. Gives whether any rank wants anything."""
        notes = [b""] * self._group.size
        if self._request is not None:
            notes = [pickle.dumps((self._request.job, counts)) for counts in self._request.counts]
        for rank, note in enumerate(self._group.trade_bytes(notes)):
            if note:
                self._asked[rank] = pickle.loads(note)
        uses = [self._use_of(job, index) for job, _ in self._asked.values() for index in job.weights]
        if self._dispatcher.voters is not self._group:
            uses = list(itertools.starmap(_Use, self._dispatcher.voters.union(set(uses))))
        self._uses = sorted(set(uses))
        return bool(uses)

    def _use_of(self, job: Job, index: int) -> _Use:
        layout = self._dispatcher.models[job.model].layout
        bucket = layout.buckets[layout.weights[index].bucket]
        return _Use(job.model, bucket.unit, not layout.on_this_stage(bucket), job.discards if job.learning else -1)

    def _before_the_work(self) -> list[Callable[[], object]]:
        """Make room for the rows, and for the weights that are sharded or on another stage."""
        for rank, (job, counts) in self._asked.items():
            if any(counts):
                self._clients[rank] = _Client(job, counts, _blank(job.inputs, sum(counts), self._device), [])
        incoming = self._by_client(lambda client: client.inputs)
        sends = [self._group.all_to_all(self._by_server("inputs"), incoming, self._device)]
        borrowed = {(use.model, use.unit) for use in self._uses if use.is_borrowed}
        for model, unit in dict.fromkeys((use.model, use.unit) for use in self._uses):
            sends += self._all_gathers(model, unit, across_stages=(model, unit) in borrowed)
        return sends

    def _all_gathers(self, model: int, unit: int, across_stages: bool) -> list[Callable[[], object]]:
        params = self._dispatcher.models[model]
        layout = params.layout
        sends: list[Callable[[], object]] = []
        for bucket in layout.units[unit]:
            is_sharded = layout.holds(bucket) and layout.parts(bucket, "params") > 1
            if bucket.home in (None, self._group.rank) and (across_stages or is_sharded):
                whole = bucket.form(bucket.size, self._device).make(self._dispatcher.pool.brief)
                self._gathered[model, bucket.index] = whole
                sends.append(functools.partial(_all_gather, whole, params, bucket, across_stages))
        return sends

    def _after_the_work(self) -> list[Callable[[], object]]:
        """Do each job, and get ready to send the results back and the gradients to their shards."""
        apart = self._open_the_sums()
        by_job: dict[Job, list[_Client]] = {}
        for client in self._clients.values():
            by_job.setdefault(client.job, []).append(client)
        for job, clients in by_job.items():
            self._serve(job, clients)
        self._gathered.clear()
        outgoing = self._by_client(lambda client: client.results)
        sends = [self._group.all_to_all(outgoing, self._by_server("results"), self._device)]
        sums = self._dispatcher.sums
        if sums is not None:
            sends += [sums.adding(bucket, self._terms[bucket.index]) for bucket in apart]
        return sends

    def _open_the_sums(self) -> list[Bucket]:
        """Get a term for each bucket that takes gradients. Gives those whose terms are apart from their sums."""
        sums = self._dispatcher.sums
        discards = max(use.discards for use in self._uses)
        if sums is None or not sums.accepts(discards):
            return []
        layout = sums.layout
        buckets = []
        for unit in dict.fromkeys(use.unit for use in self._uses if use.discards == discards):
            buckets += [bucket for bucket in layout.units[unit] if bucket.trainable and layout.holds(bucket)]
        self._terms = {bucket.index: sums.term(bucket) for bucket in buckets}
        return list(filter(sums.has_terms_apart, buckets))

    def _serve(self, job: Job, clients: list[_Client]) -> None:
        """Put the clients' rows in the order of the experts, so that each expert multiplies once."""
        by_expert = list(zip(*(client.counts for client in clients), strict=True))
        inputs = []
        for tensors in zip(*(client.inputs for client in clients), strict=True):
            pieces = [rows.split(list(client.counts)) for rows, client in zip(tensors, clients, strict=True)]
            inputs.append(torch.cat(list(itertools.chain.from_iterable(zip(*pieces, strict=True)))))
        for client in clients:
            client.inputs.clear()
        work = job.task.backward if job.is_backward else job.task.forward
        for result in work(self._held_for(job), list(map(sum, by_expert)), *inputs):
            parts = result.split(list(itertools.chain.from_iterable(by_expert)))
            for at, client in enumerate(clients):
                client.results.append(torch.cat(parts[at :: len(clients)]))

    def _held_for(self, job: Job) -> "_Own":
        params = self._dispatcher.models[job.model]
        sums = self._dispatcher.sums
        weights = [params.layout.weights[index] for index in job.weights]
        stored = {}
        terms = {}
        for weight in weights:
            stored[weight.bucket] = self._gathered.get((job.model, weight.bucket), params.stored[weight.bucket])
            if weight.index in job.learning and sums is not None and sums.accepts(job.discards):
                terms[weight.index] = weight.within(self._terms[weight.bucket]).view(-1)
        return _Own(params.layout, weights, stored, terms)

    def _by_client(self, tensors: Callable[[_Client], list[Tensor]]) -> list[list[Tensor]]:
        return [tensors(self._clients[rank]) if rank in self._clients else [] for rank in range(self._group.size)]

    def _by_server(self, field: str) -> list[Sequence[Tensor]]:
        """Cut the inputs or the results of this rank's request into the rows of each rank."""
        if self._request is None:
            return [()] * self._group.size
        sizes = list(map(sum, self._request.counts))
        pieces = [tensor.split(sizes) for tensor in getattr(self._request, field)]
        return [[each[rank] for each in pieces if size] for rank, size in enumerate(sizes)]


def _all_gather(whole: Stored, params: Flat, bucket: Bucket, across_stages: bool) -> None:
    for wait in all_gather_into(whole, params, bucket, across_stages):
        wait()


class _Own(NamedTuple):
    """What this rank holds of a job's weights."""

    layout: Layout
    weights: list[ParamInfo]
    stored: dict[int, Stored]  # whole buckets
    terms: dict[int, Tensor]  # by the index of the weight

    def read(self, number: int, span: slice) -> Tensor:
        weight = self.weights[number]
        return self.layout.buckets[weight.bucket].read(self.stored[weight.bucket], weight, span)

    def gradient(self, number: int) -> Tensor | None:
        return self.terms.get(self.weights[number].index)

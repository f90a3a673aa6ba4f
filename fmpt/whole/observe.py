"""Answers a cut's questions by trial runs.

Some rows A, and then A twice, show what grows with the rows. With other rows B, whatever is computed for each row by
itself adds up alike over (A, B) and over half of (A, A) and (B, B). Where it does not, rows meet.
"""

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fmpt.model.blocks import OUTSIDE
from fmpt.reductions import comparison, grouping, meeting, rules
from fmpt.reductions.analysis import Analysis
from fmpt.reductions.dimensions import BY_ORDER
from fmpt.reductions.growth import Doubling, OneLook
from fmpt.reductions.replay import writes_in_place
from fmpt.reductions.roles import Deciding, Roles
from fmpt.reductions.trace import Event, Trace
from fmpt.runtime import exhaustion
from fmpt.runtime.batch import checksum, extent, shapes, weigh
from fmpt.runtime.rows import Uncuttable, join, rows, take
from fmpt.runtime.tf32 import without_tf32
from fmpt.sharding.comm.vote import Vote
from fmpt.state import layout_of, template_of
from fmpt.step.passes import Job, run_passes
from fmpt.whole.cutter import LOOPS_OVER_VALUES, buffers_of_rows
from fmpt.whole.lessons import differing_buffers, lesson_of
from fmpt.whole.observed import ANY_SIZE, INDEPENDENT, Observed
from fmpt.whole.rehearsal import Rehearsal
from fmpt.whole.samples import Sample, shortened, two_runs_of_rows, with_doubled_counts
from fmpt.whole.trials import Failed, Trial, Trials

# Between runs of one shape, in fp32 and in 16 bits.
_OF_ROWS = comparison.OF_FP32, 0.1
_OF_PADDING = 2e-5, 0.05  # between a row and the same row with less padding
# These pick values by their rank among all rows. Other calls that go by order, such as cumsum, mostly run along time.
_RANKING = {"median", "nanmedian", "quantile", "nanquantile", "mode", "kthvalue", "topk"}
_RANKING |= {"sort", "argsort", "argmax", "argmin"}


class _Rows(NamedTuple):
    """The batches of one experiment. Each is None on a rank that has no rows for it."""

    a: Any = None
    aa: Any = None
    ab: Any = None
    ba: Any = None
    bb: Any = None


class _Runs(NamedTuple):
    apart: list[Trial]  # on (A, A) and (B, B)
    together: list[Trial]  # on (A, B), and perhaps (B, A)

    @property
    def are_on_one_path(self) -> bool:
        """Whether all have made the same calls."""
        return len({tuple(trial.trace.by_site) for trial in (*self.apart, *self.together)}) == 1


class Experiment:
    """One rank's part in answering one question. All ranks make the same runs, and then learn what any has found."""

    def __init__(self, job: Job, observed: Observed, sample: Sample | None, fills_zeros: bool = False) -> None:
        self._job = job
        self._fills_zeros = fills_zeros
        self._observed = observed
        self._layout = layout_of(job.plan.states[0])
        self._world = self._layout.mesh.world
        self._begin(sample)

    def _begin(self, sample: Sample | None) -> None:
        self._sample = sample
        self._trials = Trials(self._job, self._observed.differentiates, self._fills_zeros)
        self._trials.decided = sample.decided if sample else {}
        self._lesson = Observed()
        self._analysis: Analysis | None = None

    def on_rows(self, is_last_resort: bool) -> Observed:
        """Find the roles in the loss, and whether runs of the sample's `unit` rows have anything to do with each other.

        With `is_last_resort` the roles are found in any case, and an error of the loss on the sample itself is raised.
        Rows that run out of memory are tried again with fewer positions.
        """
        given = self._sample
        lack: Exception | None = None
        while True:
            try:
                return self._compare_rows(is_last_resort, is_shortened=lack is not None)
            except Failed:  # for being shortened
                break
            except Exception as error:
                if not exhaustion.is_out_of_memory(error):
                    raise
                exhaustion.free_frames(error)
                lack = error
            shorter = self._alone(self._shorter)
            if not self._world.anywhere(shorter is not None):
                break
            self._begin(shorter or self._sample)
        assert lack is not None
        self._begin(given)
        return self._without_room(lack, is_last_resort)

    def _shorter(self) -> Sample | None:
        assert self._sample is not None
        batch = shortened(self._sample.batch)
        if batch is None:
            return None
        return self._sample._replace(batch=batch)

    def _without_room(self, lack: Exception, is_last_resort: bool) -> Observed:
        """A lack of memory shows nothing of the rows. Where only the roles are needed, one look will do for now."""
        sample = self._sample
        if self._world.anywhere(sample is not None and not (is_last_resort or sample.is_the_users)):
            with Vote(self._world, self._job.call):
                raise lack
        if sample is not None:
            self._lesson = Observed(doubtful=frozenset([sample.kind]))
        self._look_once()
        return self._learnt()

    def _compare_rows(self, is_last_resort: bool, is_shortened: bool) -> Observed:
        batches, obstacle = self._alone(self._batches) or (_Rows(), "")
        runs = 0
        try:
            if self._world.anywhere(bool(obstacle)):
                raise Failed(obstacle or "another rank's batch cannot be cut")
            once = self._trials.run(batches.a)
            runs = 1
            twice = self._trials.run(batches.aa)
            runs = 2
            self._compare(batches, once, twice, is_last_resort)
        except Failed as failure:
            if is_shortened:
                raise
            if self._world.anywhere(self._trials.roles.decides):
                return Observed(deciding=Deciding.NEVER)
            if runs == 1 and self._sample and self._sample.is_a_piece:  # it takes one piece, and is not meant for two
                self._say(INDEPENDENT)
            else:
                self._say(f"the loss fails on a part of them ({failure})")
            if is_last_resort:
                self._look_once()
        return self._learnt()

    def on_padding(self) -> Observed:
        """Find whether the loss reads the padding that the `rearrange` hooks cut."""
        padded, trimmed = self._alone(self._most_padded) or (None, None)
        self._trials.roles = self._observed.roles
        self._trials.keeps_positions = True
        try:
            with without_tf32:  # its rounding differs by shape, and would hide a small effect
                before = self._trials.run(padded)
                after = self._trials.run(trimmed)
            reason = self._alone(lambda: self._why_padding_matters(before, after))
        except Failed as failure:
            reason = f"the loss fails without it ({failure})"
        if self._sample:
            self._lesson = Observed(padding={(self._sample.kind,): reason or INDEPENDENT})
        return self._learnt()

    def on_backward(self, follow: Callable[[Job], Job]) -> Observed:
        """Find whether backward adds a gradient by itself: then it gives one even where it starts from 0."""
        plan = self._job.plan
        plan = plan._replace(microbatches=plan.microbatches[:1], most=1, key=(plan.key, Experiment))
        job = self._job._replace(plan=plan, backward=None, rehearsal=functools.partial(Rehearsal, seed=0))
        passes = run_passes(follow(job))
        return replace(self._observed, has_tried_backward=True, adds_a_gradient=passes.vote.any("reached"))

    def _batches(self) -> tuple[_Rows, str]:
        assert self._sample is not None
        try:
            a, b = two_runs_of_rows(self._sample.batch, self._sample.unit, self._job.recipe.weight)
            pairs = [join(pair) for pair in ([a, a], [a, b], [b, a], [b, b])]
        except Uncuttable as error:
            return _Rows(), error.cause
        if self._sample.is_the_users:
            pairs = [with_doubled_counts(pair, self._sample.batch) for pair in pairs]
        return _Rows(a, *pairs), ""

    def _compare(self, batches: _Rows, once: Trial | None, twice: Trial | None, is_last_resort: bool) -> None:
        """Rows that meet only in totals are independent, so all runs get the totals of the first."""
        trials = self._trials
        doubling = Doubling(once.trace, twice.trace) if once and twice else None
        self._alone(lambda: self._analyse(twice, doubling))
        together = [trials.run(batches.ab)]
        if together[0]:
            trials.totals.add(together[0].trace.ledger.parts.values())  # which allocates nothing
        if self._world.anywhere(bool(trials.roles.levels or trials.nudged)):
            twice = trials.run(batches.aa)
        apart = [twice, trials.run(batches.bb)]
        if self._world.anywhere(any(trial and trial.has_drawn for trial in apart)):
            together.append(trials.run(batches.ba))  # then each row has had the random numbers of each place
        runs = _Runs(list(filter(None, apart)), list(filter(None, together)))
        uneven = self._alone(lambda: doubling and self._what_does_not_add_up(runs, doubling))
        again = trials.run(batches.bb) if self._world.anywhere(bool(uneven)) else None
        if uneven and again:
            noisy = comparison.unrepeatable(runs.apart[1].trace, again.trace)
            uneven = [event for event in uneven if event.site.number not in noisy]
        self._alone(lambda: self._judge(batches, runs, uneven, doubling, is_last_resort))

    def _what_does_not_add_up(self, runs: _Runs, doubling: Doubling) -> list[Event]:
        assert self._analysis is not None
        apart = [trial.trace for trial in runs.apart]
        together = [trial.trace for trial in runs.together]
        tolerance = _OF_ROWS[self._layout.policy.dtype != torch.float32]
        is_compared = functools.partial(self._is_compared, doubling)
        found = comparison.meeting(apart, together, doubling, is_compared, self._analysis.ends_of_rows(), tolerance)
        if len(together) == 1:  # else rows may be picked at random
            found += comparison.with_other_sizes(apart, together[0])
        return found + comparison.with_other_numbers([*apart, *together], self._analysis.is_a_term)

    def _analyse(self, twice: Trial | None, doubling: Doubling | None) -> None:
        if twice is None or doubling is None:
            return
        self._first = twice.trace
        self._analysis = self._analysed(doubling)
        self._trials.roles = self._analysis.roles()
        self._trials.nudged = comparison.vanishing(twice.trace, self._analysis.is_a_term)

    def _analysed(self, doubling: Doubling, mixing: Collection[int] = ()) -> Analysis:
        is_staged = bool(self._layout.placed_blocks)
        return Analysis(self._first, doubling, is_staged, Deciding(self._observed.deciding), mixing)

    def _judge(
        self, batches: _Rows, runs: _Runs, uneven: list[Event], doubling: Doubling | None, is_last_resort: bool
    ) -> None:
        """Say whether the rows are independent, and keep the roles if these rows were fit to show them."""
        assert self._sample is not None and self._analysis is not None and doubling is not None
        kind = self._sample.kind
        suspects = [*uneven, *self._analysis.unexplained, *meeting.by_their_kind(self._first, doubling)]
        suspects += grouping.by_their_shapes(self._first, self._sample.unit, doubling)
        traces = self._first, runs.apart[-1].trace, runs.together[0].trace
        suspects += grouping.by_their_keys(*traces, doubling, self._analysis)
        if self._sample.unit > 1:  # where sums would show little of it
            suspects += doubling.between_all_rows()
        matters = comparison.behind(runs.together[0].trace, ["loss", "buffer"])
        only_logged = comparison.behind(runs.together[0].trace, ["aux"]) - matters
        in_the_loss = [event for event in suspects if event.site.number in matters]
        in_aux = [event for event in suspects if event.site.number in only_logged]
        if not runs.are_on_one_path:  # a value may stand in for a mean over none of these rows
            in_aux = [event for event in in_aux if event.name != "aux"]
        row_buffers = differing_buffers([*runs.apart, *runs.together])
        reason = _reason(in_the_loss, row_buffers, runs.together[0].trace)
        is_too_short = self._sample.unit == 1 and doubling.lacks_rows()
        self._note_meetings(in_the_loss, in_aux, doubling, loss_keeps_rows_apart=not (reason or is_too_short))
        if in_aux and not reason:
            reason = f"rows meet in {in_aux[0].where}, for a value in aux"
        # Longer runs would show less, so they are tried only for a loss that has no value on single rows.
        if is_too_short:
            reason = reason or "one row takes another path than two"
        elif reason:
            self._lesson.units[kind, ANY_SIZE] = reason
        self._say(reason)
        has_equal_rows = rows(self._sample.batch) > 1 and checksum([batches.aa]) == checksum([batches.bb])
        if has_equal_rows or math.isnan(self._first.loss):
            self._lesson = replace(self._lesson, doubtful=frozenset([kind]))
        if reason and self._sample.unit == 1 and not is_last_resort:
            return

        roles = self._trials.roles
        if in_the_loss:
            roles = self._analysed(doubling, {event.site.number for event in suspects}).roles()
        self._understand(roles, runs.together[0], batches.ab, row_buffers)

    def _note_meetings(
        self, in_the_loss: list[Event], in_aux: list[Event], doubling: Doubling, loss_keeps_rows_apart: bool
    ) -> None:
        """Note what the user's own pieces cannot give. Pairs and negatives are meant to stay inside those."""
        assert self._sample is not None
        for event in in_aux:
            if loss_keeps_rows_apart or _ranks_rows(event, doubling):
                self._lesson = replace(self._lesson, needs_all_rows_in_aux=event.where)
                break
        if not in_the_loss:
            return
        first = in_the_loss[0]
        if _ranks_rows(first, doubling):
            self._lesson = replace(self._lesson, needs_all_rows_in_the_loss=first.where)
        if self._sample.is_the_users and first.name in BY_ORDER:
            self._lesson = self._lesson.noting(
                f"Each of your batches and microbatches takes {first.where} along its own dimension 0. For all of a "
                "step's rows, give it fmpt.gather(x)."
            )

    def _is_compared(self, doubling: Doubling, event: Event) -> bool:
        """Totals need not add up, nor a loop's sums so far. `weight=` answers for a mean whose count cannot be seen."""
        assert self._analysis is not None
        if event.name in rules.LOSSES:
            return True
        if event.shapes == [()] and (self._job.recipe.weight or doubling.is_in_a_loop(event)):
            return False
        if writes_in_place(event.name):  # such as one expert's rows, into the output of all
            return False
        return not self._analysis.is_a_term(event)

    def _look_once(self) -> None:
        """Find the roles from one run on the sample as it is."""
        trials = self._trials = Trials(self._job, self._trials.differentiates, self._fills_zeros)
        batch = self._sample.batch if self._sample else None
        try:
            first = trials.run(batch)
            self._alone(lambda: self._analyse(first, first and OneLook(first.trace)))
            trials.nudged = ()
            second = trials.run(batch)
        except Failed as failure:
            raise failure.__cause__ or failure from None
        self._alone(lambda: self._understand_at_once(second, batch))

    def _understand_at_once(self, trial: Trial | None, batch: Any) -> None:
        """Without totals that reach them, buffers that change are taken to get single rows."""
        assert trial is not None
        roles = self._trials.roles
        self._understand(roles, trial, batch, frozenset(() if roles.levels else trial.buffers))

    def _understand(self, roles: Roles, trial: Trial, batch: Any, row_buffers: frozenset[str]) -> None:
        assert self._sample is not None
        (weight,) = weigh(self._job.recipe.weight, [batch])
        lesson = lesson_of(trial, extent([batch]), weight, row_buffers)
        self._lesson = self._lesson.merged(replace(lesson, roles=roles, understood=frozenset([self._sample.kind])))

    def _most_padded(self) -> tuple[Any, Any]:
        """Find the row, or else the piece, that loses the most to the hooks."""
        assert self._sample is not None
        pieces = self._sample.batch
        index = template_of(self._job.plan.states[0]).index
        if self._sample.unit:
            pieces = [take(piece, at, at + 1) for piece in pieces for at in range(rows(piece))]
        pairs = [(piece, self._job.recipe.rearrange(index, [piece])[0]) for piece in pieces]
        shrinking = [pair for pair in pairs if _share_kept(*pair) < 1] or pairs
        # A row that keeps a few tokens shows more than one that is all padding.
        return min(shrinking, key=lambda pair: abs(_share_kept(*pair) - 0.3))

    def _why_padding_matters(self, before: Trial | None, after: Trial | None) -> str:
        tolerance = _OF_PADDING[self._layout.policy.dtype != torch.float32]
        if before and after and comparison.reads_padding(before.trace, after.trace, tolerance):
            return "the model or the loss reads it"
        return INDEPENDENT

    def _say(self, reason: str) -> None:
        if self._sample is not None:
            self._lesson.units[self._sample.kind, self._sample.unit] = reason

    def _alone(self, work: Callable[[], Any]) -> Any:
        """Do this rank's own work, if it has a sample. If that raises, all ranks do."""
        with Vote(self._world, self._job.call):
            if self._sample is not None:
                return work()
        return None

    def _learnt(self) -> Observed:
        lesson = replace(self._lesson, differentiates=self._trials.differentiates)
        return self._observed.with_all_ranks(lesson, self._world)


def _ranks_rows(event: Event, doubling: Doubling) -> bool:
    """A matrix of all rows against all has negatives that are meant to be the piece's. A block's layers are its own."""
    return event.name in _RANKING and event.block == OUTSIDE and len(doubling.row_dimensions(event)) == 1


def _share_kept(padded: Any, trimmed: Any) -> float:
    """Give the share of its values that the leaf keeps which loses the most."""
    pairs = zip(shapes(padded), shapes(trimmed), strict=True)
    return min((math.prod(after) / max(math.prod(before), 1) for before, after in pairs), default=1)


def _reason(meetings: list[Event], row_buffers: frozenset[str], together: Trace) -> str:
    """Say why rows must stay together, if they must."""
    if meetings:
        return f"rows meet in {meetings[0].where}"
    if row_buffers:
        return buffers_of_rows(row_buffers)
    if together.has_looped:
        return LOOPS_OVER_VALUES
    if together.counts_rows:
        return "an embedding scales its gradient by how often each token occurs"
    return INDEPENDENT

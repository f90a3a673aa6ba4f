"""Runs as many passes over a batch as it takes to get the whole batch's result, which is usually one.

A step is pure, so whatever shows that an attempt was not right leads to another.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fmpt.errors import RankError, StartAgain, printable
from fmpt.reductions.addends import add_up
from fmpt.reductions.roles import Deciding
from fmpt.reductions.sources import EarlierPasses
from fmpt.reductions.tally import Tally
from fmpt.runtime.rows import rows
from fmpt.sharding.comm.mesh import DATA
from fmpt.sharding.comm.vote import is_echo, or_hang_up
from fmpt.state import State, layout_of
from fmpt.step.cuts import Question
from fmpt.step.microbatches import BatchPlan, plan_batch
from fmpt.step.passes import Job, Passes, run_passes
from fmpt.step.recipe import Recipe
from fmpt.step.transform import Split
from fmpt.whole.cutter import LOOPS_OVER_VALUES, ObservingCutter, Share
from fmpt.whole.observe import Experiment
from fmpt.whole.observed import Observed
from fmpt.whole.pieces import Pieces, Way
from fmpt.whole.rehearsal import Rehearsal
from fmpt.whole.samples import Sample
from fmpt.whole.trials import NeedsItsWeights, says_nothing_of_the_rows
from fmpt.whole.verdict import Verdict

_NOTHING_YET = Observed()
_RAGGED = "the shape of a statistic depends on the rows, as that of bincount without minlength does"
_BRANCHES = "the loss is another function for some rows than for others, as after `if len(x)`"


class _NotDry(Exception):
    """The loss cannot do without what the model computes."""


class Attempts:
    """One call's batch. `make_job` gives the job for a plan, whose passes are to be the last."""

    def __init__(
        self, recipe: Recipe, call: str, state: State, batch: Any, args: tuple, training: bool, share: Share
    ) -> None:
        self._layout = layout_of(state)
        self._cutter = ObservingCutter(recipe, batch, args, self._layout, training, share)
        self._recipe = recipe
        self.call = call
        self._args = args
        self._training = training
        self._state = state
        self._key = Observed, training
        self._observed: Observed = recipe.observed(state).get(self._key, _NOTHING_YET)

    @property
    def observed(self) -> Observed:
        """What is known of the loss so far."""
        return self._observed

    def go_on_with(self, recipe: Recipe, refine: Split | None) -> None:
        """Have the next `run` use another recipe, and `refine` each of its pieces. What has been observed stays."""
        self._recipe = self._cutter.recipe = recipe
        self._cutter.refine = refine

    def run(self, make_job: Callable[[BatchPlan], Job]) -> Passes:
        """Cut the batch, answer what that asks, and run the passes."""
        while True:
            self._cutter.observed = self._observed
            plan = plan_batch(self._recipe, self.call, self._state, self._args, self._training, self._cutter)
            passes = None
            with contextlib.suppress(StartAgain):
                if plan.question == Question.GRADIENT:
                    make_job(plan)  # that trial is as large as a microbatch, so whoever sizes those must see them
                if plan.question:
                    self._answer(plan)
                else:
                    passes = self._attempt(make_job(plan))
            if passes is not None:
                self._keep_what_was_observed()
                return passes

    def _job(self, plan: BatchPlan) -> Job:
        return Job(self._recipe, self.call, plan, self._training)

    def _answer(self, plan: BatchPlan) -> None:
        with contextlib.suppress(NeedsItsWeights):
            self._experiment(plan, fills_zeros=True)
            return
        self._experiment(plan, fills_zeros=False)

    def _experiment(self, plan: BatchPlan, fills_zeros: bool) -> None:
        experiment = Experiment(self._job(plan), self._observed, self._cutter.samples.get(plan.question), fills_zeros)
        if plan.question == Question.PADDING:
            self._observed = experiment.on_padding()
        elif plan.question == Question.GRADIENT:
            self._observed = experiment.on_backward(lambda job: self._on(job, self._nothing_known(), may_guess=False))
        else:
            self._observed = experiment.on_rows(is_last_resort=plan.question == Question.ROLES)

    def _attempt(self, job: Job) -> Passes | None:
        """Run the passes. Gives None if they have shown something that calls for another plan."""
        if not job.plan.cut.is_followed:
            passes = run_passes(job)
            if passes.vote.any("functions") and not self._observed.has_functions:
                self._observed = replace(self._observed, has_functions=True)
                if self._layout.policy.dtype == torch.float16:
                    return None
            return passes

        observed = self._observed
        needs_totals = observed.needs_totals and job.backward is not None
        try:
            passes = self._with_other_ranks(job, needs_totals) or self._after_earlier_passes(job, needs_totals)
        except Exception as error:  # on all ranks. If the loss is at fault, it will raise again.
            if says_nothing_of_the_rows(error):
                raise
            if isinstance(error, _NotDry):
                self._observed = replace(observed, needs_the_model=True)
            elif observed.roles.decides:
                self._observed = Observed(deciding=Deciding.NEVER)
            else:
                raise
            return None
        self._observed = self._learnt_from(job, passes, needs_totals)
        return passes if self._observed is observed else None

    def _learnt_from(self, job: Job, passes: Passes, had_totals: bool) -> Observed:
        """Give what has been observed, with whatever has kept these passes from being right."""
        observed = self._observed
        verdict = Verdict.of(passes.vote)
        if verdict.is_unseen:
            return self._look_again(job, passes, verdict)
        if observed.deciding == Deciding.ON_COUNTS and not (verdict.has_one_path and verdict.has_one_loss):
            self._observed = replace(observed, deciding=Deciding.ALWAYS, has_compared_pieces=True)
            return self._look_again(job, passes, verdict)
        if not verdict.has_alike_results and not observed.has_compared_pieces:
            self._observed = replace(observed, has_compared_pieces=True)
            return self._look_again(job, passes, verdict)
        if not verdict.has_the_gradient and not had_totals and job.backward is not None:
            return replace(observed, needs_totals=True)
        if not verdict.has_the_gradient and not observed.needs_the_model:
            return replace(observed, needs_the_model=True)
        if observed.why_whole:  # these are the user's own pieces
            return observed
        if not verdict.has_the_gradient:
            return replace(observed, why_whole=_RAGGED)
        if verdict.has_looped:
            return replace(observed, why_whole=LOOPS_OVER_VALUES)
        if not verdict.has_one_loss and job.backward is not None:
            by_rank = self._layout.mesh.world.all_gather_object(_pieces_of(passes).addends)
            if not add_up([addends for of_one_rank in by_rank for addends in of_one_rank]):
                return replace(observed, why_whole=_BRANCHES)
        return observed

    def _with_other_ranks(self, job: Job, needs_totals: bool) -> Passes | None:
        """With one piece on each rank, all-reduce each total where it is needed. All must take one path."""
        if not job.plan.fewest == job.plan.most == 1 or not (needs_totals or self._observed.roles.levels):
            return None
        try:
            passes = run_passes(self._on(job, None, may_guess=True))
        except RankError as error:
            if is_echo(error):
                raise
            return None
        verdict = Verdict.of(passes.vote)
        if needs_totals and not verdict.has_the_gradient and not verdict.is_unseen:
            return None
        return passes

    def _after_earlier_passes(self, job: Job, needs_totals: bool) -> Passes:
        """Find the totals in forward passes, one level in each. Then find their gradients likewise, from the last."""
        roles = self._observed.roles
        has_backward = job.backward is not None
        forward_only = job._replace(backward=None)
        values = Tally(self._layout.device)
        may_guess = True
        for _ in range(max(roles.levels, roles.loss_levels if needs_totals else 0)):
            passes = self._for_totals(forward_only, values)
            verdict = Verdict.of(passes.vote)
            values = self._summed(_pieces_of(passes).results.tally, verdict.has_alike_forms)
            may_guess = verdict.has_one_loss or not needs_totals
        gradients = None
        for _ in range(roles.depth if has_backward else 0):
            earlier = EarlierPasses(values, gradients)
            run_passes(
                self._on(forward_only._replace(rehearsal=functools.partial(Rehearsal, seed=1)), earlier, may_guess)
            )
            gradients = self._summed(earlier.seen, are_alike=False)
        return run_passes(self._on(job, EarlierPasses(values, gradients), may_guess))

    def _for_totals(self, job: Job, values: Tally) -> Passes:
        """Run the forward passes: without the model's arithmetic, if no total that is needed depends on it."""
        if self._observed.needs_the_model or self._layout.placed_blocks:
            return run_passes(self._on(job, EarlierPasses(values), may_guess=False, is_for_totals=True))
        try:
            return run_passes(self._on(job, EarlierPasses(values), may_guess=False, is_for_totals=True, is_dry=True))
        except Exception as error:  # on all ranks. If the loss is at fault, it will raise again.
            if says_nothing_of_the_rows(error):
                raise
            raise _NotDry from error

    def _look_again(self, job: Job, passes: Passes, verdict: Verdict) -> Observed:
        """Try the loss on the pieces that have taken new paths, or else on those that have ended differently.

        A path may depend on the weights, so they stay as they are.
        """
        pieces = _pieces_of(passes)
        mesh = self._layout.mesh
        numbers = list(pieces.unseen)[:1]
        if not verdict.is_unseen:
            numbers = list({signature: number for number, signature in pieces.signatures.items()}.values())[:2]
        wanted = mesh.world.union((mesh.data_rank, number) for number in numbers)
        by_rank: dict[int, list[int]] = {}
        for data_rank, number in wanted:
            by_rank.setdefault(data_rank, []).append(number)
        batches = {microbatch.number: microbatch.batch for microbatch in job.plan.microbatches}
        own = by_rank.get(mesh.data_rank, [])
        job = self._job(job.plan)
        for at in range(max(map(len, by_rank.values()), default=0)):
            of_rows = of_roles = None
            if at < len(own):
                kind = self._cutter.kind_of_piece(batches[own[at]])
                of_rows = Sample(kind, batches[own[at]], 1, decided=pieces.decided[own[at]])
                of_roles = of_rows._replace(unit=rows(of_rows.batch), is_a_piece=True)
            if verdict.is_unseen:
                self._observed = Experiment(job, self._observed, of_rows).on_rows(is_last_resort=False)
            self._observed = Experiment(job, self._observed, of_roles).on_rows(is_last_resort=True)
        seen = pieces.unseen.get(numbers[0], ()) if numbers else ()
        if not self._observed.understood:  # it has started afresh
            return self._observed
        return self._observed.with_all_ranks(Observed(roles=self._observed.roles.with_places(seen)), mesh.world)

    def _on(self, job: Job, earlier: EarlierPasses | None, may_guess: bool, **more: bool) -> Job:
        """Give the job that follows the loss with these totals."""
        way = Way(self._observed, earlier, may_guess, **more)
        key = job.plan.key, earlier is None, job.backward is None, job.rehearsal is None, way.is_dry
        return job._replace(plan=job.plan._replace(key=key), pieces=functools.partial(Pieces, way))

    def _nothing_known(self) -> EarlierPasses:
        return EarlierPasses(Tally(self._layout.device))

    def _summed(self, tally: Tally, are_alike: bool) -> Tally:
        mesh = self._layout.mesh
        or_hang_up(mesh.world, lambda: tally.sum_over(mesh.group(*DATA), are_alike))
        return tally

    def _keep_what_was_observed(self) -> None:
        """A call that raises keeps nothing, since its batch may have been at fault."""
        known = self._recipe.observed(self._state)
        before = known.get(self._key, _NOTHING_YET)
        observed = self._observed.without_doubts()
        for note in self._cutter.notes:
            observed = observed.noting(note)
        self._recipe.shards.reads_gpus = False
        if observed is before:
            return
        known[self._key] = self._recipe.last_observed[self._key[1]] = observed
        for note in sorted(observed.notes - before.notes):
            warnings.warn(printable(note), stacklevel=11)


def _pieces_of(passes: Passes) -> Pieces:
    """Give the pieces of passes that have followed the loss."""
    assert isinstance(passes.pieces, Pieces)
    return passes.pieces

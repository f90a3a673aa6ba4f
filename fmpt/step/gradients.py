"""The first half of a step: adds up the gradients of batches, and then sums them over the ranks."""

import functools
import math
from typing import Any

import torch

from fmpt.errors import LossError
from fmpt.runtime.scalars import as_number_on_cpu, as_tensor, negated, reciprocal
from fmpt.runtime.scopes import profiled
from fmpt.sharding.collectives import totals
from fmpt.sharding.collectives.reduce import Reducer
from fmpt.state import State
from fmpt.step.grads import Effects, Grads
from fmpt.step.microbatches import BatchPlan
from fmpt.step.passes import Accumulation, Job, TrainingPasses
from fmpt.step.recipe import Recipe
from fmpt.step.transaction import StepTransaction


class Accumulator:
    """Adds up the gradients of batches, as `.backward()` does. `finish` gives their weighted mean.

    A step adds one batch. A front end adds one for each of its backward passes, and says by what `divisor` it would
    have divided each loss. That keeps 16-bit gradients in range.
    """

    def __init__(self, recipe: Recipe, divisor: float = 1) -> None:
        self.recipe = recipe
        self.divisor = divisor
        self._has_begun = False  # the passes of the latest batch
        self._clear()

    def _clear(self) -> None:
        self.batches = 0  # that have been added, and weigh something
        self._weight = 0.0
        self._batches = self.recipe.batches(self.recipe, training=True)
        self._unit = 0.0  # the weight of a microbatch whose backward starts from the loss scale
        self._reducer: Reducer | None = None  # with the sums so far
        self._last: TrainingPasses | None = None

    def add(self, transaction: StepTransaction, state: State, batch: Any, args: tuple, last: bool = True) -> None:
        """Run forward and backward on each microbatch of `batch`. `last` says that `finish` follows."""
        make_job = functools.partial(self._job, transaction, last)
        self._has_begun = False
        try:
            passes = self._batches.run(transaction.call, state, batch, args, make_job)
        except BaseException as error:
            # The ranks have stopped at different places, and have freed their sums to follow each other.
            if self._has_begun and self._reducer is not None and transaction.group.size > 1:
                error.add_note("The gradients of this step's earlier batches were dropped too. Start the step again.")
                self._clear()
            raise
        assert isinstance(passes, TrainingPasses)
        plan = passes.plan
        if plan.weight and not passes.vote.any("reached"):
            raise LossError(
                "The loss depends on no trainable weight. Compute it from the model that loss_fn receives, and do not "
                "detach it, rebuild it with torch.tensor, or run under torch.no_grad."
            )

        self._reducer = passes.reducer
        if last:
            self._last = passes
        self._unit = self._unit or plan.weight * self.divisor
        self._weight += plan.weight
        self.batches += plan.weight > 0

    def _job(self, transaction: StepTransaction, last: bool, plan: BatchPlan) -> Job:
        self._has_begun = True
        transaction.expect_update(plan.states[0])
        accumulation = Accumulation(self._unit or plan.weight * self.divisor, last, self._reducer)
        plan = plan._replace(key=(plan.key, last, self._reducer is None))
        return Job(self.recipe, transaction.call, plan, training=True, accumulation=accumulation)

    def finish(self, transaction: StepTransaction) -> Grads:
        """Complete the sums over the ranks, and take their norm. The loss and aux are those of the last batch."""
        passes = self._last
        assert passes is not None
        self._last = self._reducer = None
        layout = passes.layout
        batches = self._batches
        with profiled("reduce"):
            passes.reducer.complete(passes.sums)
            passes.buffers.broadcast()
            batches.share(passes.state)

        summing = totals.Totals(layout, batches.size + 1 + len(layout.trained), transaction.pending_collectives)
        with profiled("norm"):
            own = totals.squares(passes.sums), passes.reducer.local.used_flags()
            values, (squares, used) = summing.add_up(batches.values(), own)
        loss, aux, correction = batches.read(values)

        # The sums are the gradient times the loss scale and the number of data ranks.
        factor = reciprocal(as_number_on_cpu(passes.state.scaler.scale) * layout.mesh.data_ranks)
        squares = as_number_on_cpu(squares)
        finite = squares < math.inf
        skipped = negated(finite) if self._weight else True
        if correction is not None:  # it is not finite where the loss has divided by a count of 0
            skipped = skipped | negated(abs(as_number_on_cpu(correction)) < math.inf)
            factor = factor * as_number_on_cpu(correction.nan_to_num(0, 0, 0))
        grads = Grads(
            _sums=passes.sums,
            factor=as_tensor(factor, torch.float32, layout.device),
            norm=as_tensor(squares**0.5 * abs(factor), torch.float32, layout.device),
            used=used,
            finite=as_tensor(finite, torch.bool, layout.device),
            skipped=as_tensor(skipped, torch.bool, layout.device),
            lr=self.recipe.updater(passes.state).learning_rate(passes.state),
            loss=loss,
            weight=as_tensor(float(batches.counted), torch.float32, layout.device),
            aux=aux,
            _effects=Effects(passes.buffers.by_name, passes.call.edits),
        )
        if self._weight in (0, self._unit):
            return grads
        return grads.times(self._unit / self._weight)

"""The first half of a step: adds up the gradients of batches, and then sums them over the ranks."""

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
from fmpt.step.metrics import Evaluation, means
from fmpt.step.microbatches import plan_batch
from fmpt.step.passes import Accumulation, Job, TrainingPasses, run_passes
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
        self._clear()

    def _clear(self) -> None:
        self.batches = 0  # that have been added, and weigh something
        self._weight = 0.0
        self._unit = 0.0  # the weight of a microbatch whose backward starts from the loss scale
        self._reducer: Reducer | None = None  # with the sums so far
        self._last: TrainingPasses | None = None

    def add(self, transaction: StepTransaction, state: State, batch: Any, args: tuple, last: bool = True) -> None:
        """Run forward and backward on each microbatch of `batch`. `last` says that `finish` follows."""
        plan = plan_batch(self.recipe, transaction.call, state, batch, args, training=True)
        transaction.expect_update(plan.states[0])

        accumulation = Accumulation(self._unit or plan.weight * self.divisor, last, self._reducer)
        plan = plan._replace(key=(plan.key, last, self._reducer is None))
        try:
            passes = run_passes(Job(self.recipe, transaction.call, plan, training=True, accumulation=accumulation))
        except BaseException as error:
            # The ranks have stopped at different places, and have freed their sums to follow each other.
            if self._reducer is not None and transaction.group.size > 1:
                error.add_note("The gradients of this step's earlier batches were dropped too. Start the step again.")
                self._clear()
            raise
        assert isinstance(passes, TrainingPasses)
        with profiled("reduce"):
            passes.reducer.settle()
        if plan.weight and not passes.reached:
            raise LossError(
                "The loss depends on no trainable weight. Compute it from the model that loss_fn receives, and do not "
                "detach it, rebuild it with torch.tensor, or run under torch.no_grad."
            )

        self._reducer = passes.reducer
        if last:
            self._last = passes
        self._unit = accumulation.unit
        self._weight += plan.weight
        self.batches += plan.weight > 0

    def finish(self, transaction: StepTransaction) -> Grads:
        """Complete the sums over the ranks, and take their norm. The loss and aux are those of the last batch."""
        passes = self._last
        assert passes is not None
        self._last = self._reducer = None
        layout = passes.layout
        with profiled("reduce"):
            passes.reducer.complete(passes.sums)
            passes.buffers.broadcast()

        summing = totals.Totals(layout, passes.means.size + 1 + len(layout.trained), transaction.pending_collectives)
        with profiled("norm"):
            own = totals.squares(passes.sums), passes.reducer.local.used_flags()
            values, (squares, used) = summing.add_up(passes.means.values(), own)
        loss, aux = means(values, passes.means.paths)

        # The sums are the gradient times the loss scale and the number of data ranks.
        factor = reciprocal(as_number_on_cpu(passes.state.scaler.scale) * layout.mesh.data_ranks)
        squares = as_number_on_cpu(squares)
        finite = squares < math.inf
        skipped = negated(finite) if self._weight else True
        grads = Grads(
            _sums=passes.sums,
            factor=as_tensor(factor, torch.float32, layout.device),
            norm=as_tensor(squares**0.5 * factor, torch.float32, layout.device),
            used=used,
            finite=as_tensor(finite, torch.bool, layout.device),
            skipped=as_tensor(skipped, torch.bool, layout.device),
            lr=self.recipe.updater(passes.state).learning_rate(passes.state),
            loss=loss,
            weight=as_tensor(float(self._weight), torch.float32, layout.device),
            aux=aux,
            _effects=Effects(passes.buffers.by_name, passes.call.edits),
        )
        if self._weight in (0, self._unit):
            return grads
        return grads.times(self._unit / self._weight)


def evaluate(recipe: Recipe, transaction: StepTransaction, state: State, batch: Any, *args: Any) -> Evaluation:
    """Run the forward passes alone, in eval mode, and average their results over the ranks."""
    plan = plan_batch(recipe, transaction.call, state, batch, args, training=False)
    passes = run_passes(Job(recipe, transaction.call, plan, training=False))
    summing = totals.Totals(passes.layout, passes.means.size, transaction.pending_collectives)
    values, _ = summing.add_up(passes.means.values())
    loss, aux = means(values, passes.means.paths)
    return Evaluation(loss, loss.new_full((), plan.weight), aux)

"""The loss and aux in eval mode, of one batch or of all that a validation has."""

import functools
from typing import Any

from fmpt.sharding.collectives import totals
from fmpt.state import State, layout_of
from fmpt.step.metrics import Evaluation
from fmpt.step.passes import Job
from fmpt.step.recipe import Recipe
from fmpt.step.transaction import StepTransaction


class Evaluator:
    """Runs the forward passes alone. With `has_many_batches`, each batch is a piece of the one that all make."""

    def __init__(self, recipe: Recipe, state: State, has_many_batches: bool = False) -> None:
        self._recipe = recipe
        self._state = state
        self._batches = recipe.batches(recipe, training=False, has_many=has_many_batches)

    def add(self, transaction: StepTransaction, batch: Any, args: tuple) -> None:
        """Run one batch."""
        make_job = functools.partial(Job, self._recipe, transaction.call, training=False)
        self._batches.run(transaction.call, self._state, batch, args, make_job)

    def finish(self, transaction: StepTransaction) -> Evaluation:
        """Give the results of all ranks' rows."""
        batches = self._batches
        batches.share(self._state)
        summing = totals.Totals(layout_of(self._state), batches.size, transaction.pending_collectives)
        values, _ = summing.add_up(batches.values())
        loss, aux, _ = batches.read(values)
        return Evaluation(loss, loss.new_full((), batches.counted), aux)

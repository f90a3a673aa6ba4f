"""The loss and aux in eval mode, of one batch or of all that a validation has."""

from typing import Any

from fmpt.sharding.collectives import totals
from fmpt.state import State, layout_of
from fmpt.step.metrics import Evaluation
from fmpt.step.passes import Job
from fmpt.step.recipe import Recipe
from fmpt.step.transaction import StepTransaction
from fmpt.step.whole.passes import WholeBatch
from fmpt.step.whole.scores import Scores


class Evaluator:
    """Runs the forward passes alone. With `has_many_batches`, each batch is a piece of the one that all make."""

    def __init__(self, recipe: Recipe, state: State, has_many_batches: bool = False) -> None:
        self._recipe = recipe
        self._state = state
        self._has_many_batches = has_many_batches
        self._scores = Scores(layout_of(state))

    def add(self, transaction: StepTransaction, batch: Any, args: tuple) -> None:
        """Run one batch."""
        recipe = self._recipe
        whole = WholeBatch(recipe, transaction.call, self._state, batch, args, False, self._has_many_batches)
        self._scores.add(whole.run(lambda plan: Job(recipe, transaction.call, plan, training=False)))

    def finish(self, transaction: StepTransaction) -> Evaluation:
        """Give the results of all ranks' rows."""
        scores = self._scores
        scores.share()
        summing = totals.Totals(scores.layout, scores.size, transaction.pending_collectives)
        values, _ = summing.add_up(scores.values())
        loss, aux, _ = scores.read(values)
        return Evaluation(loss, loss.new_full((), scores.counted), aux)

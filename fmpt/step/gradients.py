"""The first half of a step: adds up the gradients of microbatches, and then sums them over the ranks."""

import math
from collections import deque
from typing import Any

import torch

from fmpt.errors import LossError
from fmpt.runtime.scalars import as_number_on_cpu, as_tensor, negated, reciprocal
from fmpt.runtime.scopes import profiled
from fmpt.sharding.collectives import totals
from fmpt.sharding.comm.vote import DummyCollective
from fmpt.state import State
from fmpt.step.batches import Batches
from fmpt.step.grads import Effects, Grads
from fmpt.step.microbatches import BatchPlan
from fmpt.step.passes import Job, TrainingPasses
from fmpt.step.recipe import Recipe
from fmpt.step.transaction import StepTransaction


def gradients_of(recipe: Recipe, transaction: StepTransaction, state: State, batch: Any, *args: Any) -> Grads:
    """Run forward and backward on each microbatch of `batch`, between two votes, and sum the gradients."""

    def make_job(plan: BatchPlan) -> Job:
        transaction.expect_update(plan.states[0])
        return Job(recipe, transaction.call, plan, training=True, backward=TrainingPasses)

    batches = recipe.batches(recipe, training=True)
    passes = batches.run(transaction.call, state, batch, args, make_job)
    assert isinstance(passes, TrainingPasses)
    require_a_gradient(passes)
    return summed(passes, batches, transaction.pending_collectives)


def require_a_gradient(passes: TrainingPasses) -> None:
    """Refuse a loss whose backward has reached no weight on any rank."""
    if passes.plan.weight and not passes.vote.any("reached"):
        raise LossError(
            "The loss depends on no trainable weight. Compute it from the model that loss_fn receives, and do not "
            "detach it, rebuild it with torch.tensor, or run under torch.no_grad."
        )


def summed(passes: TrainingPasses, batches: Batches, pending_collectives: deque[DummyCollective]) -> Grads:
    """Complete the sums over the ranks, and take their norm."""
    layout = passes.layout
    with profiled("reduce"):
        passes.reducer.complete(passes.sums)
        passes.buffers.broadcast()
        batches.share(passes.state)

    summing = totals.Totals(layout, batches.size + 1 + len(layout.trained), pending_collectives)
    with profiled("norm"):
        own = totals.squares(passes.sums), passes.reducer.local.used_flags()
        values, (squares, used) = summing.add_up(batches.values(), own)
    loss, aux, correction = batches.read(values)

    # The sums are the gradient times the loss scale and the number of ranks that have added to them.
    factor = reciprocal(as_number_on_cpu(passes.state.scaler.scale) * layout.mesh.summed_ranks)
    squares = as_number_on_cpu(squares)
    finite = squares < math.inf
    skipped = negated(finite) if batches.counted else True
    if correction is not None:  # it is not finite where the loss has divided by a count of 0
        skipped = skipped | negated(abs(as_number_on_cpu(correction)) < math.inf)
        factor = factor * as_number_on_cpu(correction.nan_to_num(0, 0, 0))
    return Grads(
        _sums=passes.sums,
        factor=as_tensor(factor, torch.float32, layout.device),
        norm=as_tensor(squares**0.5 * abs(factor), torch.float32, layout.device),
        used=used,
        finite=as_tensor(finite, torch.bool, layout.device),
        skipped=as_tensor(skipped, torch.bool, layout.device),
        lr=passes.recipe.updater(passes.state).learning_rate(passes.state),
        loss=loss,
        weight=as_tensor(float(batches.counted), torch.float32, layout.device),
        aux=aux,
        _effects=Effects(passes.buffers.by_name, passes.call.edits),
    )

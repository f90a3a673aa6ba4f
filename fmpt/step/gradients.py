"""The plain `gradients` hook: the passes over each microbatch, and then the sums over the ranks."""

import functools
import math
from typing import Any

import torch

from fmpt.errors import LossError
from fmpt.runtime.scalars import as_number_on_cpu, as_tensor, negated, reciprocal
from fmpt.runtime.scopes import profiled
from fmpt.sharding.collectives import totals
from fmpt.state import State
from fmpt.step.grads import Effects, Grads
from fmpt.step.metrics import Evaluation, means
from fmpt.step.microbatches import agree
from fmpt.step.passes import Passes, Schedule, TrainingPasses
from fmpt.step.recipe import Recipe
from fmpt.step.transaction import StepTransaction
from fmpt.step.update import learning_rate
from fmpt.step.window import Window
from fmpt.transforms.pipeline import trace


def gradients(recipe: Recipe, transaction: StepTransaction, state: State, batch: Any, *args: Any) -> Grads:
    plan = agree(recipe, transaction.call, state, batch, args, training=True)
    transaction.expect_update(plan.states[0])
    make = functools.partial(TrainingPasses, recipe, transaction.call, plan)
    return _finished(trace.run(recipe, transaction.call, plan, True, make), transaction, plan.weight)


def in_window(
    recipe: Recipe, transaction: StepTransaction, window: Window, state: State, batch: Any, *args: Any
) -> Grads | None:
    """One call of a window. The last gives the gradient of them all, with its own loss."""
    plan = agree(recipe, transaction.call, state, batch, args, training=True)
    window.add(plan.weight)
    plan = plan._replace(key=(plan.key, window.is_open, window.spans_calls))
    passes = TrainingPasses(recipe, transaction.call, plan, Schedule(), window)
    passes.run()
    if not window.is_open:
        grads = _finished(passes, transaction, window.weight)
        return grads.times(window.unit / window.weight) if window.weight not in (0, window.unit) else grads
    _require_reached(passes)
    passes.reducer.pause()
    window.reducer = passes.reducer
    return None


def _require_reached(passes: Passes) -> None:
    if passes.plan.weight and not passes.reached:
        raise LossError(
            "The loss depends on no trainable weight. Compute it from the model that loss_fn receives, and do not "
            "detach it, rebuild it with torch.tensor, or run under torch.no_grad."
        )


def _finished(passes: TrainingPasses, transaction: StepTransaction, weight: float) -> Grads:
    with profiled("reduce"):
        passes.reducer.complete(passes.sums)
        passes.buffers.broadcast()

    state, layout = passes.state, passes.layout
    summing = totals.Totals(layout, passes.means.size + 1 + len(layout.trained), transaction.pending_collectives)
    _require_reached(passes)
    with profiled("norm"):
        own = totals.squares(passes.sums), passes.reducer.local.used_flags()
        values, (squares, used) = summing.add_up(passes.means.values(), own)

    # The sums are the gradient times the loss scale and the number of data ranks.
    factor = reciprocal(as_number_on_cpu(state.scaler.scale) * layout.mesh.data_ranks)
    squares = as_number_on_cpu(squares)
    finite = squares < math.inf
    skipped = negated(finite) if weight else True
    loss, aux = means(values, passes.means.paths)
    return Grads(
        passes.sums,
        as_tensor(factor, torch.float32, layout.device),
        as_tensor(squares**0.5 * factor, torch.float32, layout.device),
        used,
        as_tensor(finite, torch.bool, layout.device),
        as_tensor(skipped, torch.bool, layout.device),
        learning_rate(passes.recipe, state),
        loss,
        as_tensor(float(weight), torch.float32, layout.device),
        aux,
        Effects(passes.buffers.by_name, passes.call.edits),
    )


def evaluate(recipe: Recipe, transaction: StepTransaction, state: State, batch: Any, *args: Any) -> Evaluation:
    """The forward passes alone, in eval mode."""
    plan = agree(recipe, transaction.call, state, batch, args, training=False)
    make = functools.partial(Passes, recipe, transaction.call, plan, training=False)
    passes = trace.run(recipe, transaction.call, plan, False, make)
    summing = totals.Totals(passes.layout, passes.means.size, transaction.pending_collectives)
    values, _ = summing.add_up(passes.means.values())
    loss, aux = means(values, passes.means.paths)
    return Evaluation(loss, loss.new_full((), plan.weight), aux)

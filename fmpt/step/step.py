"""The step: from a state and a batch to the next state, in two halves.

The first three functions show a whole step from top to bottom, and docs/architecture.md follows them.
"""

import functools
import os
from collections.abc import Iterable
from typing import Any

from fmpt.errors import require_kind
from fmpt.optim import Optimizer
from fmpt.optim.schedules import describe
from fmpt.report import Report, Reported
from fmpt.runtime import interrupts
from fmpt.runtime.scopes import profiled
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of, ready
from fmpt.step import health, recover, update
from fmpt.step.batches import Batches
from fmpt.step.evaluation import Evaluator
from fmpt.step.gradients import gradients_of
from fmpt.step.grads import Grads, belonging_to, require_fitting, require_grads_of, scale_of
from fmpt.step.init import Trainable, init
from fmpt.step.metrics import Evaluation, Metrics
from fmpt.step.recipe import Recipe
from fmpt.step.transaction import StepTransaction
from fmpt.step.transform import QuietTransform, Transform, notes_of, remarks_of, wrap


def run_step(recipe: Recipe, state: State, batch: Any, args: tuple) -> tuple[State, Metrics]:
    """Take one step. Leaving the transaction is the third vote: all ranks have a new state, or all raise."""
    with StepTransaction("step", state, recipe.donate, updates=True) as transaction:
        state = ready(state)
        grads = take_gradients(recipe, transaction, state, batch, args)
        new, metrics = apply_gradients(recipe, transaction, state, grads)
    return transaction.output(new), metrics


def take_gradients(recipe: Recipe, transaction: StepTransaction, state: State, batch: Any, args: tuple) -> Grads:
    """Take the gradient of the whole batch's loss, through the `gradients` hooks. This is the first half."""
    plain = functools.partial(gradients_of, recipe, transaction)
    if not recipe.gradients_hooks:
        return plain(state, batch, *args)
    grads = wrap(recipe.gradients_hooks, plain)(state, batch, *args)
    return update.at_own_rate(recipe, state, require_fitting(state, grads))


def apply_gradients(recipe: Recipe, transaction: StepTransaction, state: State, grads: Grads) -> tuple[State, Metrics]:
    """Make the next state from a gradient. This is the second half."""
    with profiled("update"):
        health.check(state, grads)
        adjusted = update.skipped_unless_finite(recipe.adjust(state, grads))
        metrics = Metrics(
            grads.loss, grads.weight, grads.norm, scale_of(state, grads), adjusted.skipped, grads.lr, grads.aux
        )
        new = update.run_optimizer(recipe, transaction, state, adjusted)
        new = update.with_effects(state, new, adjusted)
        new = recipe.finish(new, adjusted)
        health.send_counters(new)
        recipe.pool.end_step()
    return new, metrics


class Step(Reported):
    """A training step, made by `fmpt.build_step`. Call it as `state, metrics = step(state, batch)`."""

    def __init__(self, *settings: Any) -> None:
        self._recipe = Recipe(*settings)

    def __call__(self, state: State, batch: Any, *args: Any) -> tuple[State, Metrics]:
        """Train on one batch. `args` go to `loss_fn` after it. Collective."""
        with recover.surviving_an_interrupt(state), interrupts.held():
            return run_step(self._recipe, state, batch, args)

    @interrupts.uninterrupted
    def gradients(self, state: State, batch: Any, *args: Any) -> Grads:
        """Take the gradient of the whole batch's loss: a step's first half. `state` is never donated. Collective."""
        with StepTransaction("step.gradients", state) as transaction:
            grads = take_gradients(self._recipe, transaction, ready(state), batch, args)
            return belonging_to(state, grads)

    def update(self, state: State, grads: Grads) -> tuple[State, Metrics]:
        """Apply `grads`, which were taken at `state`: a step's second half. Collective."""
        recipe = self._recipe
        with recover.surviving_an_interrupt(state), interrupts.held():
            with StepTransaction("step.update", state, recipe.donate, updates=True) as transaction:
                current = ready(state)
                with Vote(layout_of(current).mesh.world, "step.update") as vote:
                    require_grads_of(state, grads)
                    recipe.fitted(current)
                    recipe.require_trainable(current)
                    grads = update.at_own_rate(recipe, current, grads)
                    vote.same = recipe.text
                transaction.expect_update(current)
                new, metrics = apply_gradients(recipe, transaction, current, grads)
            return transaction.output(new), metrics

    @interrupts.uninterrupted
    def evaluate(self, state: State, batch: Any, *args: Any) -> Evaluation:
        """Give the loss and aux of all ranks' rows, in eval mode and without gradients. Collective."""
        with StepTransaction("step.evaluate", state) as transaction:
            evaluator = Evaluator(self._recipe, state)
            evaluator.add(transaction, batch, args)
            return evaluator.finish(transaction)

    @interrupts.uninterrupted
    def init(
        self,
        model: Any,
        *,
        seed: int | None = None,
        weights: str | os.PathLike | None = None,
        trainable: Trainable = None,
    ) -> State:
        """Make the first state for `model`, a module or a pytree of tensors. Given a state, lay it out for this step.

        `seed` keys dropout, and the initialisers of a model on the meta device; it defaults to torch's own seed.
        `weights` is a safetensors file or a Hugging Face folder. `trainable` overrides `requires_grad`: it is a
        function of a weight's name, or patterns of names. Collective.
        """
        return init(self._recipe, model, seed, weights, trainable)

    @property
    def data_rank(self) -> int:
        """Which part of the data this rank reads. The ranks of a group under `tp`, `pp` or `cp` read the same."""
        return self._recipe.mesh().data_rank

    @property
    def data_ranks(self) -> int:
        """How many different parts of the data the ranks read."""
        return self._recipe.mesh().data_ranks

    def shard(self, batch: Any) -> Any:
        """Give this rank's rows of a batch that all ranks have alike, or of each piece of a `Microbatches`."""
        return self._recipe.shards.own_rows(batch, self._recipe.mesh())

    def _report(self) -> Report:
        recipe = self._recipe
        rows = []
        for transform in recipe.transforms:
            if isinstance(transform, QuietTransform):
                continue
            settings = repr(transform).removeprefix(transform.name)[1:-1]
            rows.append((transform.name, settings or "on"))
        rows.append(("optimizer", repr(recipe.optimizer)))
        if recipe.weight:
            rows.append(("weight", describe(recipe.weight)))
        rows.append(("donate", str(recipe.donate)))
        notes = [*recipe.batches.remarks(recipe), *recipe.remarks.values()]
        notes += [*remarks_of(recipe.transforms), *notes_of(recipe.transforms)]
        return Report(f"Step of {describe(recipe.loss_fn)}", rows=rows, notes=notes)

    def __reduce__(self) -> tuple:
        recipe = self._recipe
        return Step, (recipe.loss_fn, recipe.transforms, recipe.optimizer, recipe.weight, recipe.donate, recipe.batches)


def recipe_of(step: Step) -> Recipe:
    """Give what a step is made of."""
    require_kind("step", step, Step, "what fmpt.build_step returns")
    return step._recipe


def variant(step: Step, more: Iterable[Transform] = (), optimizer: Optimizer | None = None) -> Step:
    """Make the same step with `more` transforms, and without donating."""
    recipe = recipe_of(step)
    transforms = [*recipe.transforms, *more]
    return Step(recipe.loss_fn, transforms, optimizer or recipe.optimizer, recipe.weight, False, recipe.batches)


def with_batches(step: Step, batches: type[Batches]) -> Step:
    """Make the same step with another way to run its batches."""
    recipe = recipe_of(step)
    return Step(recipe.loss_fn, recipe.transforms, recipe.optimizer, recipe.weight, recipe.donate, batches)

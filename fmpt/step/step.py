"""The step: a pure function of a state and a batch, in two halves. docs/architecture.md follows it from here."""

import functools
import os
from collections.abc import Iterable
from typing import Any

from fmpt.errors import require_kind
from fmpt.optim import Optimizer
from fmpt.optim.schedules import describe
from fmpt.report import Report, Reported
from fmpt.runtime import interrupts
from fmpt.runtime.batch import Microbatches, cut
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of, ready
from fmpt.step import gradients, recover, update
from fmpt.step.grads import Grads, belonging_to, require_fitting, require_grads_of
from fmpt.step.init import Trainable, init
from fmpt.step.metrics import Evaluation, Metrics
from fmpt.step.recipe import Recipe
from fmpt.step.transaction import StepTransaction
from fmpt.step.transform import Transform, notes_of, wrap


class Step(Reported):
    """Made by `fmpt.build_step`. Call it as `state, metrics = step(state, batch)`."""

    def __init__(self, *settings: Any) -> None:
        self._recipe = Recipe(*settings)

    def __call__(self, state: State, batch: Any, *args: Any) -> tuple[State, Metrics]:
        with recover.surviving_an_interrupt(state), interrupts.held():
            return self._step(state, batch, args)

    def _step(self, state: State, batch: Any, args: tuple) -> tuple[State, Metrics]:
        with StepTransaction("step", state, self._recipe.donate, updates=True) as transaction:
            state = ready(state)
            grads = self._gradients(transaction, state, batch, args)
            new, metrics = update.update(self._recipe, transaction, state, grads)
        return transaction.output(new), metrics

    @interrupts.uninterrupted
    def gradients(self, state: State, batch: Any, *args: Any) -> Grads:
        """The first half of a step: the gradient of the whole batch's loss. `state` is never donated. Collective."""
        with StepTransaction("step.gradients", state) as transaction:
            return belonging_to(state, self._gradients(transaction, ready(state), batch, args))

    def update(self, state: State, grads: Grads) -> tuple[State, Metrics]:
        """The second half of a step, with `grads` that were taken at `state`. Collective."""
        with recover.surviving_an_interrupt(state), interrupts.held():
            return self._update(state, grads)

    def _update(self, state: State, grads: Grads) -> tuple[State, Metrics]:
        with StepTransaction("step.update", state, self._recipe.donate, updates=True) as transaction:
            given, state = state, ready(state)
            with Vote(layout_of(state).mesh.world, "step.update") as vote:
                require_grads_of(given, grads)
                self._recipe.fitted(state)
                self._recipe.require_trainable(state)
                grads = update.at_own_rate(self._recipe, state, grads)
                vote.same = self._recipe.text
            transaction.expect_update(state)
            new, metrics = update.update(self._recipe, transaction, state, grads)
        return transaction.output(new), metrics

    @interrupts.uninterrupted
    def evaluate(self, state: State, batch: Any, *args: Any) -> Evaluation:
        """The weighted loss and aux over all ranks' rows, in eval mode and without gradients. Collective."""
        with StepTransaction("step.evaluate", state) as transaction:
            return gradients.evaluate(self._recipe, transaction, state, batch, *args)

    @interrupts.uninterrupted
    def init(
        self,
        model: Any,
        *,
        seed: int | None = None,
        weights: str | os.PathLike | None = None,
        trainable: Trainable = None,
    ) -> State:
        """The first state for `model`: a module or a pytree of tensors. Given a state, lay it out for this step.

        `seed` keys dropout, and the initialisers of a model on the meta device; it defaults to torch's own seed.
        `weights` is a safetensors file or a Hugging Face folder. `trainable` overrides `requires_grad`: it is a
        function of a weight's name, or patterns of names. Collective.
        """
        return init(self._recipe, model, seed, weights, trainable)

    @property
    def data_rank(self) -> int:
        """Which part of the data this rank reads. Ranks of one tensor-parallel group or pipeline read the same."""
        return self._recipe.mesh().data_rank

    @property
    def data_ranks(self) -> int:
        """How many different parts of the data the ranks read."""
        return self._recipe.mesh().data_ranks

    def shard(self, batch: Any) -> Any:
        """This rank's rows of a whole batch, or of each piece of a `Microbatches`."""
        if isinstance(batch, Microbatches):
            return Microbatches(map(self.shard, batch))
        mesh = self._recipe.mesh()
        return cut(batch, mesh.data_ranks, [mesh.data_rank])[0]

    def _gradients(self, transaction: StepTransaction, state: State, batch: Any, args: tuple) -> Grads:
        recipe = self._recipe
        if not recipe.gradients_hooks:
            return gradients.gradients(recipe, transaction, state, batch, *args)
        hook = wrap(recipe.gradients_hooks, functools.partial(gradients.gradients, recipe, transaction))
        return update.at_own_rate(recipe, state, require_fitting(state, hook(state, batch, *args)))

    def _report(self) -> Report:
        recipe, rows = self._recipe, []
        for transform in recipe.transforms:
            settings = repr(transform).removeprefix(transform.name)[1:-1]
            rows.append((transform.name, settings or "on"))
        rows.append(("optimizer", repr(recipe.optimizer)))
        rows.append(("weight", describe(recipe.weight) if recipe.weight else "rows"))
        rows.append(("donate", str(recipe.donate)))
        return Report(f"Step of {describe(recipe.loss_fn)}", rows=rows, notes=notes_of(recipe.transforms))

    def __reduce__(self) -> tuple:
        recipe = self._recipe
        return Step, (recipe.loss_fn, recipe.transforms, recipe.optimizer, recipe.weight, recipe.donate)


def recipe_of(step: Step) -> Recipe:
    require_kind("step", step, Step, "what fmpt.build_step returns")
    return step._recipe


def variant(step: Step, more: Iterable[Transform] = (), optimizer: Optimizer | None = None) -> Step:
    """The same step with `more` transforms, and without donating."""
    recipe = recipe_of(step)
    return Step(recipe.loss_fn, [*recipe.transforms, *more], optimizer or recipe.optimizer, recipe.weight, False)

"""This rank's passes over its microbatches, up to the vote in which all ranks say that they are done."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import backward
from fmpt.errors import LossError
from fmpt.model.binding import refuse_absolute_offsets
from fmpt.model.blocks import blocks_through
from fmpt.model.criteria import criteria_on
from fmpt.model.guards import refuse_in_graph
from fmpt.runtime import interrupts, rng
from fmpt.runtime.batch import for_loss
from fmpt.runtime.scopes import NOTHING, autocast, grad_mode, profiled
from fmpt.sharding.collectives import expected, totals
from fmpt.sharding.collectives.expected import Collectives
from fmpt.sharding.collectives.reduce import Reducer
from fmpt.sharding.comm.sequencer import Kind, Op
from fmpt.sharding.comm.vote import digest
from fmpt.sharding.layout.flat import Flat
from fmpt.state import layout_of, template_of
from fmpt.step import attention
from fmpt.step.call import Call
from fmpt.step.metrics import Means
from fmpt.step.microbatches import BatchPlan, Microbatch
from fmpt.step.recipe import Recipe
from fmpt.step.window import Window


class Schedule:
    """The plain order of the passes: each microbatch goes forward and backward through the whole model in turn."""

    def collectives(self, passes: "Passes", recorded: Sequence[Op] | None) -> Collectives:
        plan, params = passes.plan, [state.params for state in passes.plan.states]
        order = recorded or expected.expected_collectives(
            [each.layout for each in params], plan.most, passes.has_backward
        )
        if not passes.reduces:
            order = [op for op in order if op.kind != Kind.REDUCE]
        world = passes.layout.mesh.world
        return Collectives(world, params, passes.recipe.pool, plan.dummy_buffer, order, recorded is not None)

    def run(self, passes: "Passes") -> None:
        for microbatch in passes.plan.microbatches:
            passes.backward_from_loss(microbatch, passes.loss(microbatch, *passes.forward(microbatch)))
            passes.collectives.end_microbatch()

    def buffers(self, passes: "Passes") -> Any:
        return totals.SharedBuffers(passes.layout, passes.call.buffers)


class Passes:
    """Forward alone. `training` is the model's mode."""

    has_backward = False
    reduces = True  # False where gradients stay on this rank until a later call
    seed_generators: Callable[[int], None]  # while it runs

    def __init__(self, recipe: Recipe, name: str, plan: BatchPlan, schedule: Schedule, training: bool) -> None:
        self.recipe, self.plan, self.schedule = recipe, plan, schedule
        self.state, self.layout = plan.states[0], layout_of(plan.states[0])
        self.means, self.reached = Means(self.layout.device), False
        self.collectives = schedule.collectives(self, recipe.orders.get(plan.key))
        self.call = Call(name, plan.states, plan.args, recipe.model_hooks, self.collectives, recipe.pool, training)
        self.call.microbatch_counts = plan.fewest, plan.most
        self._args: list[Any] = []

    def run(self) -> None:
        """Afterwards, `reached` says whether any rank's backward has reached a weight."""
        with grad_mode(self.call.training):
            result = self.call.run(self._run_bound, self._numbers)
        if self.layout.mesh.ranks > 1:
            self.collectives.record(self.recipe.orders, self.plan.key)
            if not result.agreed("aux"):
                self.means.paths = self.layout.mesh.world.union(self.means.paths)
        self.reached = result.any("reached")

    def forward(self, microbatch: Microbatch) -> tuple[Tensor, Any]:
        (model, _, binding), layout = self.call.bound[0], self.layout
        self.call.microbatch, self.call.seed = microbatch.number, self._seed(microbatch)
        self.seed_generators(rng.derive(self.state.rng.item(), layout.mesh.data_rank, microbatch.number))
        batch = for_loss(microbatch.batch, layout.device)
        try:
            with profiled("forward"), autocast(layout.device, layout.policy.dtype):
                return self.recipe.forward(model, batch, *self._args)
        except LossError:
            binding.refuse_changes()  # a loss_fn that returns nothing has often called backward
            raise

    def loss(self, microbatch: Microbatch, loss: Tensor, aux: Any) -> Tensor:
        """Counts what forward has given."""
        self.means.add(loss, aux, microbatch.weight / self.plan.weight)
        return loss

    def backward_from_loss(self, microbatch: Microbatch, loss: Tensor) -> None:
        """Straight after that microbatch's forward."""
        roots = {loss if loss.dtype == torch.float32 else loss.float(): self.call.seed} if loss.requires_grad else {}
        self.backward(microbatch, roots)

    def backward(self, microbatch: Microbatch, roots: dict[Tensor, Tensor]) -> None:
        """`roots` has each tensor to start from, with its gradient."""

    def _run_bound(self) -> None:
        recipe, plan, copy = self.recipe, self.plan, self.call.bound[0].copy
        blocks = {name: copy.module(name) for name in recipe.fitted(self.state).blocks}
        self._args = self.call.arguments(plan.args)
        with (
            copy.random_numbers() as self.seed_generators,
            blocks_through(blocks, recipe.block),
            criteria_on(self.layout.device, [recipe.loss_fn, *plan.args]),
            attention.for_any_shape if recipe.changes_shapes else NOTHING,
            interrupts.let_through(),
        ):
            self.schedule.run(self)
        self._args = []

    def _seed(self, microbatch: Microbatch) -> Tensor:
        """As under DDP, a rank's gradients have the size of a mean's, and the sum over ranks is divided later."""
        times = microbatch.weight / self._unit() * self.layout.mesh.data_ranks
        return self.state.scaler.scale if times == 1 else self.state.scaler.scale * times

    def _unit(self) -> float:
        return self.plan.weight

    def _reached_a_weight(self) -> bool:
        return False

    def _numbers(self) -> dict[str, float]:
        if self.layout.mesh.ranks == 1:
            return {"reached": self._reached_a_weight()}
        return {"reached": self._reached_a_weight(), "aux": digest(repr(self.means.paths))}


class TrainingPasses(Passes):
    has_backward = True

    def __init__(
        self, recipe: Recipe, name: str, plan: BatchPlan, schedule: Schedule, window: Window | None = None
    ) -> None:
        self.window, self.is_last = window, window is None or not window.is_open
        count = max(plan.most, 2) if window and window.spans_calls else plan.most
        self.reduces = self.is_last or expected.reduces_each_microbatch(layout_of(plan.states[0]), count)
        super().__init__(recipe, name, plan, schedule, training=True)
        sequencer = self.collectives.sequencer
        self.reducer = Reducer(self.layout, recipe.reduce, sequencer, recipe.pool, plan.dummy_buffer, count)
        if window and window.reducer:
            self.reducer.go_on_from(window.reducer)

    def backward(self, microbatch: Microbatch, roots: dict[Tensor, Tensor]) -> None:
        _, copy, binding = self.call.bound[0]
        self.call.microbatch = microbatch.number
        if self.recipe.forward not in copy.checked:
            for root in roots:
                refuse_in_graph(root, template_of(self.state).originals)
                refuse_absolute_offsets(root, binding)
            binding.refuse_accumulation_hooks()
            copy.checked.add(self.recipe.forward)
        for bound in self.call.bound:
            bound.binding.refuse_changes()
        self.reducer.begin(self.is_last and microbatch is self.plan.microbatches[-1])
        if roots:
            with profiled("backward"):
                binding.collector.during(lambda: backward(tuple(roots), tuple(roots.values())), self.reducer.take)
        self.reducer.flush()

    def _run_bound(self) -> None:
        super()._run_bound()
        if self.is_last and not self.plan.microbatches:  # earlier calls may have left gradients here
            self.reducer.begin(last=True)
            self.reducer.flush()

    def _unit(self) -> float:
        return self.window.unit if self.window else self.plan.weight

    def _reached_a_weight(self) -> bool:
        return any(self.reducer.local.used)

    def _numbers(self) -> dict[str, float]:
        """Also allocates all that the collectives after the vote need, so that a lack of memory shows in the vote."""
        if self.is_last:
            self.sums = Flat(self.layout, "master", self.reducer.sums())
            self.buffers = self.schedule.buffers(self)
        return super()._numbers()

"""This rank's forward and backward passes, up to the vote in which all ranks say that they are done."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fmpt._compat import backward
from fmpt.errors import ConfigError, LossError
from fmpt.model.binding import refuse_absolute_offsets
from fmpt.model.blocks import blocks_through, run_block
from fmpt.model.collector import Take
from fmpt.model.criteria import criteria_on
from fmpt.model.guards import nodes_behind, refuse_in_graph
from fmpt.model.outsiders import Outsiders
from fmpt.model.recompute import recomputed
from fmpt.runtime import interrupts, rng
from fmpt.runtime.batch import for_loss
from fmpt.runtime.functions import is_of_a_library
from fmpt.runtime.scopes import Scope, both, grad_mode, profiled
from fmpt.sharding.collectives.expected import Collectives, expected_collectives, without_reductions
from fmpt.sharding.collectives.reduce import Reducer
from fmpt.sharding.collectives.totals import Buffers, SharedBuffers
from fmpt.sharding.comm.group import VoteResult
from fmpt.sharding.comm.sequencer import Op
from fmpt.sharding.comm.vote import digest
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import ParamInfo
from fmpt.state import layout_of, template_of
from fmpt.step.call import Call
from fmpt.step.metrics import Means
from fmpt.step.microbatches import BatchPlan, Microbatch
from fmpt.step.recipe import Recipe
from fmpt.step.transform import wrap


class Schedule:
    """The order of the passes, with the collectives and the buffers that follow from it.

    In this plain one, each microbatch goes forward and backward through the whole model in turn.
    """

    def collectives(self, passes: "Passes", recorded: Sequence[Op] | None) -> Collectives:
        """Make the call's collectives. `recorded` is the order that an earlier call of this kind needed."""
        plan = passes.plan
        params = [state.params for state in plan.states]
        order = recorded or self.expected(passes)
        if not passes.reduces:
            order = without_reductions(order)
        world = passes.layout.mesh.world
        return Collectives(world, params, passes.recipe.pool, plan.dummy_buffer, order, recorded is not None)

    def expected(self, passes: "Passes") -> list[Op]:
        """List the collectives that the layouts lead us to expect."""
        layouts = list(map(layout_of, passes.plan.states))
        return expected_collectives(layouts, passes.plan.most, passes.has_backward)

    def run(self, passes: "Passes") -> None:
        """Run this rank's microbatches."""
        for microbatch in passes.plan.microbatches:
            self._run_one(passes, microbatch)
            passes.collectives.end_microbatch()

    def buffers(self, passes: "Passes") -> Buffers:
        """Say which rank's buffers the new state gets: those of the first that has rows."""
        return SharedBuffers(passes.layout, passes.call.buffers, passes.layout.mesh.batch_leaders[passes.plan.first])

    def _run_one(self, passes: "Passes", microbatch: Microbatch) -> None:
        loss, aux = passes.forward(microbatch)
        passes.count(microbatch, loss, aux)
        del aux  # it may hold activations that backward would free
        passes.backward_from_loss(microbatch, loss)


class Averaged:
    """Takes each microbatch's loss as it is, for its share of the weight. That is right for a batch in one piece.

    `fmpt/whole/` has the subclasses that follow a loss's reductions.
    """

    def __init__(self, passes: "Passes") -> None:
        self.passes = weakref.proxy(passes)  # a cycle would keep the gradients alive

    def around_blocks(self, hooks: Scope) -> Scope:
        """Give the scope of all passes, from the one in which blocks go through their `hooks`."""
        return hooks

    def forward(self, microbatch: Microbatch, run: Callable[[Any], tuple[Tensor, Any]]) -> tuple[Tensor, Any]:
        """Call `run(batch)`. Gives the loss for backward to start from, and aux."""
        return run(for_loss(microbatch.batch, self.passes.layout.device))

    def count(self, microbatch: Microbatch) -> None:
        """Note that this rank has the microbatch's results."""

    def release(self, microbatch: Microbatch) -> None:
        """Note that the microbatch's passes have ended."""

    def numbers(self) -> dict[str, float]:
        """Give what this rank brings to the second vote."""
        return {}


class Job(NamedTuple):
    """One run of the passes, as the `schedule` hook sees it."""

    recipe: Recipe
    call: str
    plan: BatchPlan
    training: bool  # the model's mode
    backward: Callable[["Job"], "TrainingPasses"] | None = None  # makes the passes; without it, only forward runs
    schedule: Schedule = Schedule()
    pieces: Callable[["Passes"], Averaged] = Averaged
    rehearsal: Callable[["Job"], "Passes"] | None = None  # makes passes with a backward of their own, to no update
    is_last: bool = True  # of an update's calls


def run_passes(job: Job) -> "Passes":
    """Run a job through the `schedule` hooks. Gives the passes that have ended."""
    if not job.recipe.schedule_hooks:
        return run_as_scheduled(job)
    ended: list[Passes] = []  # of the runs like the job's own. A hook may add forward passes, or retry after an error.

    def plain(given: Job) -> Passes:
        if ended and given.backward is not None:  # its gradients would be added to those of the first
            raise _not_once()
        passes = run_as_scheduled(given)
        if given.backward is job.backward:
            ended.append(passes)
        return passes

    passes = wrap(job.recipe.schedule_hooks, plain)(job)
    if passes not in ended:
        raise _not_once()
    return passes


def _not_once() -> ConfigError:
    return ConfigError(
        "A schedule hook must return what inner(job) gives, and run backward only once. To take several gradients, "
        "use the gradients hook."
    )


def run_as_scheduled(job: Job) -> "Passes":
    """Run a job on its own schedule, past the hooks."""
    if job.backward is not None:
        passes: Passes = job.backward(job)
    elif job.rehearsal is not None:
        passes = job.rehearsal(job)
    else:
        passes = Passes(job)
    passes.run()
    return passes


class Passes:
    """The forward passes of a job. Its schedule calls `forward`, `count` and `backward` in its own order."""

    has_backward = False
    reduces = True  # False where no gradient is to leave this rank
    seed_generators: Callable[[int], None]  # while it runs
    vote: VoteResult  # the second, once it has run

    def __init__(self, job: Job) -> None:
        self.recipe = recipe = job.recipe
        self.plan = plan = job.plan
        self.schedule = job.schedule
        self.state = plan.states[0]
        self.layout = layout_of(self.state)
        self.means = Means(self.layout.device)
        self.outsiders: Outsiders = recipe.fitted(self.state).observed.setdefault(Outsiders, Outsiders())
        self.collectives = job.schedule.collectives(self, recipe.orders.get(plan.key))
        self.call = Call(
            job.call, plan.states, plan.args, recipe.model_hooks, self.collectives, recipe.pool, job.training
        )
        self.call.microbatch_counts = plan.fewest, plan.most
        self._args: list[Any] = []
        self._has_functions = False  # of a library, in the graph
        self._unit = plan.weight
        self.pieces = job.pieces(self)

    def run(self) -> None:
        """Bind the states, run the schedule, and hold the second vote."""
        with grad_mode(self.call.training):
            self.vote = self.call.run(self._run_bound, self._numbers)
        if self.layout.mesh.ranks == 1:
            return
        self.collectives.record(self.recipe.orders, self.plan.key)
        if not self.vote.agreed("aux"):
            self.means.paths = self.layout.mesh.world.union(self.means.paths)

    def forward(self, microbatch: Microbatch) -> tuple[Tensor, Any]:
        """Run the loss on one microbatch, with its own random numbers. Gives the loss and aux."""
        own = self.call.bound[0]
        self.call.microbatch = microbatch.number
        self.call.seed = self._backward_seed(microbatch) if self.has_backward else None
        self.seed_generators(rng.derive(self.state.rng.item(), self.layout.mesh.data_rank, microbatch.number))
        try:
            return self.pieces.forward(microbatch, self._run_loss)
        except LossError:
            own.binding.refuse_changes()  # a loss_fn that returns nothing has often called backward
            raise

    def count(self, microbatch: Microbatch, loss: Tensor, aux: Any) -> None:
        """Add what forward has given to the whole batch's means."""
        self.means.add(loss, aux, microbatch.weight / self.plan.weight)
        self.pieces.count(microbatch)

    def backward_from_loss(self, microbatch: Microbatch, loss: Tensor) -> None:
        """Run a microbatch's backward, straight after its forward."""
        roots = {}
        if loss.requires_grad:
            roots[loss.float()] = self.call.seed
        self.backward(microbatch, roots)

    def backward(self, microbatch: Microbatch, roots: dict[Tensor, Tensor]) -> None:
        """Run a microbatch's backward, if the job has one. `roots` has each tensor to start from, with its gradient."""
        self.call.microbatch = microbatch.number
        if self.has_backward:
            self.check_the_graph_once(roots)
        self.refuse_changes()
        self._backward(microbatch, roots)
        self.pieces.release(microbatch)

    def run_backward(self, roots: dict[Tensor, Tensor], take: Take) -> None:
        """Run autograd, and give each parameter's gradient to `take`."""
        bound = self.call.bound[0]
        if self.call.gradient_readers:
            take = functools.partial(_to_each, [*self.call.gradient_readers, take])
        with profiled("backward"), self.outsiders.without_gradients(roots, bound):
            bound.binding.collector.during(lambda: backward(tuple(roots), tuple(roots.values())), take)

    def _backward(self, microbatch: Microbatch, roots: dict[Tensor, Tensor]) -> None:
        pass

    def check_the_graph_once(self, roots: dict[Tensor, Tensor]) -> None:
        """Refuse what no step can differentiate. The walk is slow, so each loss and working copy gets one."""
        _, runnable, binding = self.call.bound[0]
        if self.recipe.forward in runnable.checked:
            return
        for root in roots:
            refuse_in_graph(root, template_of(self.state).originals)
            refuse_absolute_offsets(root, binding)
            self._has_functions |= any(map(is_of_a_library, nodes_behind(root)))
        binding.refuse_accumulation_hooks()
        runnable.checked.add(self.recipe.forward)

    def refuse_changes(self) -> None:
        """Refuse, before a backward, what forward has done to the weights."""
        if self.call.training:
            for bound in self.call.bound:
                bound.binding.refuse_changes()

    def _run_loss(self, batch: Any) -> tuple[Tensor, Any]:
        with profiled("forward"), self.call.forward_scope():
            return self.recipe.forward(self.call.bound[0].model, batch, *self._args)

    def _run_bound(self) -> None:
        if self.has_backward and not template_of(self.state).live:  # a front end may have another optimizer for them
            self.outsiders.begin(self.recipe.loss_fn, self.plan.args)
        runnable = self.call.bound[0].runnable
        blocks = {name: runnable.module(name) for name in self.recipe.fitted(self.state).blocks}
        recomputing = {name: runnable.module(name) for name in self.plan.recomputed}
        self._args = self.call.arguments(self.plan.args)
        with (
            runnable.random_numbers() as self.seed_generators,
            self.pieces.around_blocks(both(blocks_through(blocks, self.recipe.block), self.call.block_scope())),
            blocks_through(recomputing, functools.partial(recomputed, run_block)),
            criteria_on(self.layout.device, [self.recipe.loss_fn, *self.plan.args]),
            interrupts.let_through(),
        ):
            self.schedule.run(self)
        self._args = []

    def _backward_seed(self, microbatch: Microbatch) -> Tensor:
        """As under DDP, a rank's gradients have the size of a mean's, and the sum over ranks is divided later."""
        times = microbatch.weight / self._unit * self.layout.mesh.data_ranks
        if times == 1:
            return self.state.scaler.scale
        return self.state.scaler.scale * times

    def _numbers(self) -> dict[str, float]:
        """What this rank brings to the second vote."""
        aux = digest(repr(self.means.paths))
        return {"reached": False, "functions": self._has_functions, "aux": aux, **self.pieces.numbers()}


def _to_each(takers: list[Take], weights: Sequence[ParamInfo], grads: Sequence[Tensor]) -> None:
    for take in takers:
        take(weights, grads)


class TrainingPasses(Passes):
    """Forward and backward. Each gradient goes to the `reducer` as soon as autograd has made it."""

    has_backward = True
    sums: Flat  # they are right once the reducer has completed them
    buffers: Buffers

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.call.takes_gradients = bool(self.plan.microbatches)
        self.reducer = self.new_reducer()

    @property
    def terms(self) -> int:
        """The most terms that a rank adds to a sum. All that matters is whether there are several."""
        return self.plan.most

    def new_reducer(self) -> Reducer:
        """Make a reducer with no gradients, which serves this call from now on."""
        recipe = self.recipe
        buffers = recipe.pool, self.plan.dummy_buffer
        return Reducer(self.layout, recipe.reduce, self.collectives, *buffers, self.terms, recipe.has_a_users_reduce)

    def run(self) -> None:
        """Also wait for the reductions that are in flight."""
        super().run()
        with profiled("reduce"):
            self.reducer.settle()

    def close_sums(self) -> None:
        """Allocate all that the collectives after a vote need, so that a lack of memory shows in that vote."""
        self.sums = Flat(self.layout, "master", self.reducer.sums())
        self.buffers = self.schedule.buffers(self)

    def _backward(self, microbatch: Microbatch, roots: dict[Tensor, Tensor]) -> None:
        """Also starts to reduce each bucket that it fills."""
        self.reducer.begin(last=microbatch is self.plan.microbatches[-1])
        if roots:
            self.run_backward(roots, self.reducer.take)
        self.reducer.flush()

    def _numbers(self) -> dict[str, float]:
        return super()._numbers() | {"reached": self._end()}

    def _end(self) -> bool:
        """Get ready for the second vote. Tells whether any weight has had a gradient."""
        self.close_sums()
        return any(self.reducer.local.used)

"""One training call of an attached model. The script runs the forward passes, and says when backward runs."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fmpt.attached.backward import handled_by, run_backward
from fmpt.attached.stages import require_one_loss
from fmpt.attached.unsummed import Unsummed
from fmpt.errors import ConfigError, LossError
from fmpt.model.collector import Take
from fmpt.model.guards import nodes_behind
from fmpt.runtime import exhaustion
from fmpt.runtime.scopes import NOTHING, Scope, grad_mode, without_autocast
from fmpt.sharding.collectives.expected import reduces_each_microbatch
from fmpt.sharding.comm.devices import as_current
from fmpt.sharding.comm.group import VoteResult
from fmpt.sharding.comm.sequencer import MEET, Op
from fmpt.sharding.comm.vote import digest, or_hang_up
from fmpt.state import layout_of
from fmpt.step.cuts import Cutter
from fmpt.step.gradients import summed
from fmpt.step.metrics import Means
from fmpt.step.microbatches import Microbatch, plan_batch
from fmpt.step.passes import Job, Passes, Schedule, TrainingPasses, run_passes
from fmpt.step.recipe import Recipe

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

NO_LOSS = torch.zeros(())  # what a function gives that has run its own backward


def run_script(
    holder: "Holder",
    recipe: Recipe,
    call: str,
    function: Callable[[Any], Any],
    batch: Any,
    last: bool,
    divisor: float | None,
) -> "ScriptPasses":
    """Call `function` on each microbatch of `batch`, between two votes.

    It gives a loss, which is divided by `divisor`. Without one, it runs backward itself and gives `NO_LOSS`.
    """
    gradients = holder.gradients
    had_gradients = gradients.has_unsummed
    state = holder.state
    with as_current(layout_of(state).device):
        plan = plan_batch(recipe, call, state, (function, *holder.companions()), True, Cutter(recipe, batch))
        plan = plan._replace(key=(plan.key, last, had_gradients))
        make_passes = functools.partial(ScriptPasses, holder, batch, last, divisor)
        try:
            passes = run_passes(Job(recipe, call, plan, True, make_passes, _AsTheScriptSays(), is_last=last))
        except BaseException as error:
            if not exhaustion.is_shared(error):  # else another try follows
                gradients.drop_after_an_error(error, had_gradients)
            raise
        finally:
            holder.passes = None
    assert isinstance(passes, ScriptPasses)
    return passes


class _AsTheScriptSays(Schedule):
    def expected(self, passes: Any) -> list[Op]:
        """Expect one forward and one backward, and then the vote before the sums, if they are due."""
        order = super().expected(passes)
        if passes.is_last and passes.layout.mesh.ranks > 1:
            order.append(MEET)
        return order

    def run(self, passes: Passes) -> None:
        """Run the script's function."""
        assert isinstance(passes, ScriptPasses)
        passes.run_microbatches()


class ScriptPasses(TrainingPasses):
    """Passes that add to the holder's gradients. With `is_last`, each backward ends with the sums over the ranks."""

    def __init__(self, holder: "Holder", batch: Any, is_last: bool, divisor: float | None, job: Job) -> None:
        self.holder = holder
        self.is_last = is_last
        self._divisor = divisor
        gradients = holder.gradients
        self._is_one_of_several = gradients.has_unsummed or not is_last
        layout = layout_of(job.plan.states[0])
        self.reduces = is_last or reduces_each_microbatch(layout, microbatches=2)
        super().__init__(job)
        if gradients.unsummed is not None and gradients.has_unsummed:
            self.reducer.go_on_from(gradients.unsummed.reducer)
            gradients.unsummed.reducer = self.reducer
        else:
            gradients.unsummed = None
        self._microbatches = self.plan.microbatches
        if divisor is None and not self._microbatches:  # it weighs nothing, but the script has more to do than backward
            self._microbatches = [Microbatch(0, batch, 0.0, 0.0)]
        self._microbatch = Microbatch(0, None, 0.0, 0.0)  # that is running
        self._counted_in: Unsummed | None = None
        self.has_run_backward = False
        self._has_summed = False
        self._has_reached_a_weight = False
        self._tries = holder.retries.running
        if self._tries is not None:
            self._tries.sequencer = self.collectives.sequencer
        holder.passes = self

    @property
    def terms(self) -> int:
        """Other calls add terms to the same sums."""
        return max(self.plan.most, 2 * self._is_one_of_several)

    def run_microbatches(self) -> None:
        """Call the script's function on each microbatch."""
        unsummed = self._unsummed()
        unsummed.has_terms |= len(self.plan.microbatches) < self.plan.most  # other ranks run backward without this one
        for microbatch in self._microbatches:
            self._microbatch = microbatch
            self._run_microbatch()
            self.collectives.end_microbatch()
        if self.is_last and not self._has_summed:
            self.sum_over_ranks()

    def count(self, microbatch: Microbatch, loss: Tensor, aux: Any) -> None:
        """Add a loss to the means. Every stage has it, and one counts."""
        if self.layout.mesh.stage == 0:
            super().count(microbatch, loss, aux)

    def sum_over_ranks(self) -> None:
        """Complete the sums so far, and hand them to the holder's gradients. Collective."""
        gradients = self.holder.gradients
        unsummed = self._unsummed()
        with grad_mode(False), without_autocast(self.layout.device):
            self.reducer.begin(last=True)
            self.reducer.flush()
            self.call.buffers = self.call.current_buffers()
            self.close_sums()
            vote = self._meet(reached=any(self.reducer.local.used), **gradients.numbers())
            self.reducer.settle()
            or_hang_up(self.layout.mesh.world, functools.partial(self._hand_over, unsummed, vote))
        del self.sums
        self.reducer = self.new_reducer()
        self.means = Means(self.layout.device)
        self._has_summed = True

    def follow(self) -> None:
        """Go on from the holder's newest state, whose loss scale may differ."""
        self.state = self.holder.stored
        self.call.seed = self._backward_seed(self._microbatch)

    def _run_microbatch(self) -> None:
        with handled_by(self._backward_of_the_script):
            loss, aux = self.forward(self._microbatch)
        if self._divisor is None:
            if loss is not NO_LOSS:
                raise ConfigError("A forward hook changed the loss, but backward has run. Use attached.backward.")
            if not self.has_run_backward:
                self._refuse_an_unseen_backward()
            return
        self.count(self._microbatch, loss, aux)
        del aux  # it may hold activations that backward would free
        if loss.requires_grad:
            self._run_backward([loss.float() / self._divisor], torch.autograd.backward)

    def _refuse_an_unseen_backward(self) -> None:
        binding = self.call.bound[0].binding
        if any(binding.leaf(weight).grad is not None for weight in self.layout.trained):
            raise LossError(
                "A backward ran that fmpt did not see, in another thread or through a name imported from "
                "torch.autograd. Call loss.backward() in the thread of attached.run."
            )

    def _backward_of_the_script(self, roots: list[Tensor], backward: Callable[[list[Tensor]], None]) -> None:
        if not self._microbatch.weight:
            self._end_backward()
            return
        self._unsummed()
        if roots[0].numel() == 1:
            self.count(self._microbatch, roots[0].reshape(()), None)
        self._run_backward(roots, backward)

    def _backward_seed(self, microbatch: Microbatch) -> Tensor:
        if not microbatch.weight:
            return self.state.scaler.scale
        return super()._backward_seed(microbatch)

    def _run_backward(self, roots: list[Tensor], backward: Callable[[list[Tensor]], None]) -> None:
        self._unsummed()
        self.holder.live.prepared().show_writes(roots)
        self.check_the_graph_once(dict.fromkeys(roots, self.call.seed))
        self.refuse_changes()
        if self.collectives.lockstep is not None:
            require_one_loss(self.collectives.lockstep, self.layout, roots)
        self.reducer.begin(last=self.is_last and self._microbatch is self.plan.microbatches[-1])
        take: Take = self.reducer.take
        in_a_try: Scope = NOTHING
        if self._tries is not None:
            take = self._tries.without_what_was_added(take)
            in_a_try = self._tries.in_backward(functools.partial(self._other_leaves, roots))
        with in_a_try, self._scaled(roots) as scaled:
            run_backward(self.holder, functools.partial(backward, scaled), take, self.state.scaler.scale)
        self.reducer.flush()
        self._has_reached_a_weight |= any(self.reducer.local.used) or bool(self.holder.gradients.local)
        self._end_backward()

    def _end_backward(self) -> None:
        self.has_run_backward = True
        self._unsummed().has_terms = True
        if self.is_last and self.plan.most == 1:
            self.sum_over_ranks()

    @contextlib.contextmanager
    def _scaled(self, roots: list[Tensor]) -> Iterator[list[Tensor]]:
        """Multiply the roots by the loss scale, and take it off the gradients of tensors that are not the model's."""
        if self.layout.policy.loss_scale == 1 and self.call.seed is self.state.scaler.scale:
            yield roots
            return
        with contextlib.ExitStack() as stack:
            if self.layout.policy.loss_scale != 1:
                for leaf in self._other_leaves(roots):
                    stack.callback(leaf.register_hook(self._unscaled).remove)
            with torch.enable_grad():
                scaled = [root.float() * self.call.seed for root in roots]
            yield scaled

    def _unscaled(self, grad: Tensor | None) -> Tensor | None:
        if grad is None:  # as an autograd Function may give
            return None
        return grad / self.state.scaler.scale

    def _other_leaves(self, roots: list[Tensor]) -> list[Tensor]:
        """Any step may be the first to reach one, so each graph is walked."""
        own: set[int] = set()
        for binding in self.holder.live.prepared().bindings():
            for weight in binding.layout.weights:
                own.update(map(id, binding.parts_of(weight)))
        found = {}
        for root in roots:
            for node in nodes_behind(root):
                leaf = getattr(node, "variable", None)
                if leaf is not None and id(leaf) not in own and not hasattr(leaf, "fmpt_name"):
                    found[id(leaf)] = leaf
        return list(found.values())

    def _unsummed(self) -> Unsummed:
        """Give the sums that this batch goes into. The script may have zeroed or completed those that it began with."""
        gradients = self.holder.gradients
        if gradients.unsummed is None:
            gradients.unsummed = Unsummed(self.recipe, self.reducer)
        if self._counted_in is not gradients.unsummed:
            self._counted_in = gradients.unsummed
            self._unit = gradients.unsummed.count(self)
            self.call.seed = self._backward_seed(self._microbatch)
        return gradients.unsummed

    def _meet(self, **numbers: float) -> VoteResult:
        world = self.layout.mesh.world
        if world.size == 1:
            return world.all_reduce_host(**numbers)
        vote = self.collectives.sequencer.meet("backward", aux=digest(repr(self.means.paths)), **numbers)
        if not vote.agreed("aux"):
            self.means.paths = world.union(self.means.paths)
        return vote

    def _hand_over(self, unsummed: Unsummed, vote: VoteResult) -> None:
        grads = None
        if vote.any("reached"):
            grads = unsummed.weighted(summed(self, unsummed.batches, deque()))
        else:
            self.buffers.broadcast()
        if self.layout.mesh.ranks > 1:
            self.holder.weights.put_buffers(self.buffers.by_name)  # those of one rank, as under DDP
        self.holder.gradients.add_summed(grads, vote)

    def _end(self) -> bool:
        return self._has_reached_a_weight

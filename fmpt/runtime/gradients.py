"""The plain `gradients` stage: forward and backward over each microbatch, and the sums over the ranks."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import backward
from fmpt.errors import LossError
from fmpt.model.blocks import blocks_through
from fmpt.model.originals import refuse_in_graph
from fmpt.precision.scopes import autocast, grad_mode
from fmpt.runtime import rng
from fmpt.runtime.batch import for_loss
from fmpt.runtime.call import Call
from fmpt.runtime.grads import Effects, Grads
from fmpt.runtime.metrics import Evaluation, Means, means
from fmpt.runtime.placement import criteria_on
from fmpt.runtime.profiling import profiled
from fmpt.runtime.recipe import Recipe
from fmpt.runtime.scalars import as_number_on_cpu, as_tensor, negated, reciprocal
from fmpt.runtime.transaction import StepTransaction
from fmpt.runtime.update import learning_rate
from fmpt.runtime.workload import Workload, agree
from fmpt.sharding import totals
from fmpt.sharding.collectives import Collectives
from fmpt.sharding.comm.agree import digest
from fmpt.sharding.comm.orders import path_digest
from fmpt.sharding.flat import Flat
from fmpt.sharding.zero import predict
from fmpt.sharding.zero.reduce import Reducer
from fmpt.state import State, layout_of, template_of

_REACHED, _AUX, _PATH = range(3)  # the places of the numbers in the vote after the passes


def gradients(recipe: Recipe, transaction: StepTransaction, state: State, batch: Any, *args: Any) -> Grads:
    workload = agree(recipe, transaction.call, state, batch, args, training=True)
    transaction.expect_update(workload.states[0])
    passes = _TrainingPasses(recipe, transaction.call, workload)
    reached = passes.run()
    with profiled("reduce"):
        passes.reducer.complete(passes.sums)
        passes.buffers.broadcast()

    state, layout = workload.states[0], passes.layout
    summing = totals.Totals(layout, passes.means.size + 1 + len(layout.trained), transaction.debts)
    if workload.weight and not reached:
        raise LossError(
            "The loss depends on no trainable weight. Compute it from the model that loss_fn receives, and do not "
            "detach it, rebuild it with torch.tensor, or run under torch.no_grad."
        )
    with profiled("norm"):
        own = totals.squares(passes.sums), passes.reducer.local.used_flags()
        values, (squares, used) = summing.add_up(passes.means.values(), own)

    # The sums are the gradient times the loss scale and the number of data ranks.
    factor = reciprocal(as_number_on_cpu(state.scaler.scale) * layout.mesh.data_ranks)
    squares = as_number_on_cpu(squares)
    finite = squares < math.inf
    skipped = negated(finite) if workload.weight else True
    loss, aux = means(values, passes.means.paths)
    return Grads(
        passes.sums,
        as_tensor(factor, torch.float32, layout.device),
        as_tensor(squares**0.5 * factor, torch.float32, layout.device),
        used,
        as_tensor(finite, torch.bool, layout.device),
        as_tensor(skipped, torch.bool, layout.device),
        learning_rate(recipe, state),
        loss,
        as_tensor(float(workload.weight), torch.float32, layout.device),
        aux,
        Effects(passes.buffers.by_name, passes.call.edits),
    )


def evaluate(recipe: Recipe, transaction: StepTransaction, state: State, batch: Any, *args: Any) -> Evaluation:
    """The forward passes alone, in eval mode."""
    workload = agree(recipe, transaction.call, state, batch, args, training=False)
    passes = _Passes(recipe, transaction.call, workload)
    passes.run()
    summing = totals.Totals(passes.layout, passes.means.size, transaction.debts)
    values, _ = summing.add_up(passes.means.values())
    loss, aux = means(values, passes.means.paths)
    return Evaluation(loss, loss.new_full((), workload.weight), aux)


class _Passes:
    """This rank's microbatches, up to the vote in which all ranks say that they are done."""

    training = False

    def __init__(self, recipe: Recipe, name: str, workload: Workload) -> None:
        self.recipe, self.workload = recipe, workload
        self.state, self.layout = workload.states[0], layout_of(workload.states[0])
        self.means = Means(self.layout.device)
        self._learnt = recipe.orders.get(workload.key)
        params = [state.params for state in workload.states]
        needs = self._learnt or predict.needs([each.layout for each in params], workload.most, self.training)
        self.collectives = Collectives(
            self.layout.mesh.world, params, recipe.pool, workload.spare, needs, self._learnt is not None
        )
        self.call = Call(
            name, workload.states, workload.args, recipe.model_stages, self.collectives, recipe.pool, self.training
        )
        self.call.microbatch_counts = workload.fewest, workload.most

    def run(self) -> bool:
        """Gives whether any rank's backward reached a weight."""
        with grad_mode(self.training):
            tally = self.call.run(self._each_microbatch, self._numbers)
        if self.layout.mesh.ranks > 1:
            self.collectives.teach(self.recipe.orders, self.workload.key, one_path=tally.agreed(_PATH))
            if not tally.agreed(_AUX):
                everyones = itertools.chain(*self.layout.mesh.world.share(self.means.paths))
                self.means.paths = list(dict.fromkeys(map(tuple, everyones)))
        return bool(tally.most[_REACHED])

    def _each_microbatch(self) -> None:
        recipe, workload, layout, call = self.recipe, self.workload, self.layout, self.call
        model, copy, _ = call.bound[0]
        args, key = call.arguments(workload.args), self.state.rng.item()
        blocks = {name: copy.module(name) for name in recipe.fitted(self.state).blocks}
        with (
            rng.borrowed(layout.device) as seed,
            blocks_through(blocks, recipe.block),
            criteria_on(layout.device, [recipe.loss_fn, *workload.args]),
        ):
            for microbatch in workload.microbatches:
                call.microbatch, share = microbatch.number, microbatch.weight / workload.weight
                seed(rng.derive(key, layout.mesh.data_rank, microbatch.number))
                loss, aux = self._forward(model, for_loss(microbatch.batch, layout.device), args)
                self.means.add(loss, aux, share)
                self._backward(loss, share, last=microbatch is workload.microbatches[-1])
                del loss, aux
                self.collectives.end_microbatch()

    def _forward(self, model: Any, microbatch: Any, args: list[Any]) -> tuple[Tensor, Any]:
        try:
            with profiled("forward"), autocast(self.layout.device, self.layout.policy.dtype):
                return self.recipe.forward(model, microbatch, *args)
        except LossError:
            self.call.bound[0].binding.refuse_changes()  # a loss_fn that returns nothing has often called backward
            raise

    def _backward(self, loss: Tensor, share: float, last: bool) -> None:
        pass

    def _reached_a_weight(self) -> bool:
        return False

    def _numbers(self) -> Sequence[float]:
        reached = self._reached_a_weight()
        if self.layout.mesh.ranks == 1:
            return [reached]
        return [reached, digest(repr(self.means.paths)), path_digest(self.collectives.sequencer.used)]


class _TrainingPasses(_Passes):
    training = True

    def __init__(self, recipe: Recipe, name: str, workload: Workload) -> None:
        super().__init__(recipe, name, workload)
        sequencer = self.collectives.sequencer
        self.reducer = Reducer(self.layout, recipe.reduce, sequencer, recipe.pool, workload.spare, workload.most)

    def _backward(self, loss: Tensor, share: float, last: bool) -> None:
        _, copy, binding = self.call.bound[0]
        if self.recipe.forward not in copy.checked:
            refuse_in_graph(loss, template_of(self.state).originals)
            copy.checked.add(self.recipe.forward)
        for bound in self.call.bound:
            bound.binding.refuse_changes()
        self.reducer.begin(last)
        if loss.requires_grad:
            # As under DDP, a rank's gradients have the size of a mean's, and the sum over ranks is divided later.
            times = share * self.layout.mesh.data_ranks
            seed = self.state.scaler.scale if times == 1 else self.state.scaler.scale * times
            binding.take = self.reducer.take
            with profiled("backward"):
                backward(loss if loss.dtype == torch.float32 else loss.float(), seed)
            binding.take = None
            binding.hand_over(self.reducer.local.add_together)
        self.reducer.flush()

    def _reached_a_weight(self) -> bool:
        return any(self.reducer.local.used)

    def _numbers(self) -> Sequence[float]:
        """Also allocates all that the collectives after the vote need, so that a lack of memory shows in the vote."""
        self.sums = Flat(self.layout, "master", self.reducer.sums())
        self.buffers = totals.SharedBuffers(self.layout, self.call.buffers)
        return super()._numbers()

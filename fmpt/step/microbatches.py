"""The first vote of a call: each rank cuts and weighs its batch, and learns what all the others have."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from fmpt.ops import kernels
from fmpt.runtime.batch import Extent, extent, weigh
from fmpt.runtime.scopes import profiled
from fmpt.sharding.collectives import expected
from fmpt.sharding.comm.order import DummyBuffer
from fmpt.sharding.comm.vote import RowCheck, Vote, digest
from fmpt.state import State, layout_of, ready, template_of
from fmpt.step.call import other_states
from fmpt.step.cuts import Cut, Cutter, Question
from fmpt.step.recipe import Recipe
from fmpt.step.shards import differing_batches


class Microbatch(NamedTuple):
    """One piece of this rank's batch."""

    number: int
    batch: Any
    weight: float  # which sets its share of the batch
    counted: float  # by `weight=`, which the other need not be where the loss's own counts are seen


class BatchPlan(NamedTuple):
    """What a call is to compute, once the ranks have agreed on it."""

    states: list[State]  # the call's own, then those among `args`
    args: tuple
    microbatches: list[Microbatch]  # those of this rank that weigh something
    weight: float  # of the whole batch
    counted: float
    extent: Extent
    fewest: int  # microbatches that any rank has
    most: int
    first: int  # the first data rank that has any
    key: Hashable  # equal for calls that should make the same collectives
    dummy_buffer: DummyBuffer
    cut: Cut
    question: Question  # the first that any rank needs answered

    @property
    def recomputed(self) -> Sequence[str]:
        """The blocks that run again in backward, because the batch could not be cut."""
        return self.cut.recomputed


def plan_batch(recipe: Recipe, call: str, state: State, args: tuple, training: bool, cutter: Cutter) -> BatchPlan:
    """Have a batch cut into microbatches, and agree with all ranks on their count and their total weight."""
    states = [ready(state), *other_states(state, args)]
    layouts = list(map(layout_of, states))
    mesh = layouts[0].mesh
    with profiled("agree"), Vote(mesh.world, call) as vote:
        recipe.fitted(states[0])
        if training:
            recipe.require_trainable(states[0])
            kernels(layouts[0].device)  # loading them can fail on one rank
        cut = cutter.cut(template_of(state).index)
        counted = weigh(recipe.weight, cut.pieces)
        weights = weigh(None, cut.pieces) if recipe.weight and cut.counts_are_seen else counted
        microbatches = []
        for number, (piece, weight) in enumerate(zip(cut.pieces, weights, strict=True)):
            if weight:
                microbatches.append(Microbatch(number, piece, weight, counted[number]))
        own = extent(cut.pieces) if cut.is_followed else Extent(0, 0)
        dummy_buffer = expected.dummy_buffer(layouts)
        rows = RowCheck(mesh, [list(cut.pieces), weights], args)
        sums = {"weight": sum(weights), "counted": sum(counted), **own._asdict()}
        if mesh.ranks > 1:
            vote.same = "\n".join([recipe.text, *(layout.text for layout in layouts)])
        vote.submit(
            **(sums if mesh.is_batch_leader else dict.fromkeys(sums, 0)),
            microbatches=len(microbatches),
            first=mesh.data_rank if microbatches else mesh.data_ranks,
            question=cut.question,
            origin=cut.origin,
            orders=recipe.orders.balance(mesh),
            alike=rows.balance,
            shapes=rows.shapes,
        )

    result = vote.result
    rows.require_alike(result.sum("alike"))
    if result.min("origin") and not result.agreed("origin"):
        raise differing_batches()
    if result.sum("orders"):
        recipe.orders.forget()
    weight = result.sum("weight")
    fewest = int(result.min("microbatches"))
    most = int(result.max("microbatches"))
    question = Question(int(result.max("question")))
    if not result.sum("counted"):
        microbatches = []
        weight = fewest = most = 0
        question = Question.NONE
    key = training, digest(vote.same), fewest, most, result.sum("shapes")
    return BatchPlan(
        states=states,
        args=args,
        microbatches=microbatches,
        weight=weight,
        counted=result.sum("counted"),
        extent=Extent(result.sum("rows"), result.sum("values")),
        fewest=fewest,
        most=most,
        first=int(result.min("first")) % mesh.data_ranks,
        key=key,
        dummy_buffer=dummy_buffer,
        cut=cut,
        question=question,
    )

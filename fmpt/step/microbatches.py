"""The first vote of a call: each rank cuts and weighs its batch, and learns what all the others have."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from fmpt.ops import kernels
from fmpt.runtime.batch import weigh
from fmpt.runtime.scopes import profiled
from fmpt.sharding.collectives import expected
from fmpt.sharding.comm.order import DummyBuffer
from fmpt.sharding.comm.vote import RowCheck, Vote, digest
from fmpt.state import State, layout_of, ready, template_of
from fmpt.step.call import other_states
from fmpt.step.recipe import Recipe


class Microbatch(NamedTuple):
    """One piece of this rank's batch."""

    number: int
    batch: Any
    weight: float


class BatchPlan(NamedTuple):
    """What a call is to compute, once the ranks have agreed on it."""

    states: list[State]  # the call's own, then those among `args`
    args: tuple
    microbatches: list[Microbatch]  # those of this rank that weigh something
    weight: float  # of the whole batch
    fewest: int  # microbatches that any rank has
    most: int
    key: Hashable  # equal for calls that should make the same collectives
    dummy_buffer: DummyBuffer


def plan_batch(recipe: Recipe, call: str, state: State, batch: Any, args: tuple, training: bool) -> BatchPlan:
    """Cut `batch` into microbatches, and agree with all ranks on their count and their total weight."""
    states = [ready(state), *other_states(state, args)]
    layouts = list(map(layout_of, states))
    mesh = layouts[0].mesh
    with profiled("agree"), Vote(mesh.world, call) as vote:
        recipe.fitted(states[0])
        if training:
            recipe.require_trainable(states[0])
            kernels(layouts[0].device)  # loading them can fail on one rank
        pieces = recipe.microbatches(template_of(state).index, batch)
        weights = weigh(recipe.weight, pieces)
        microbatches = [Microbatch(at, pieces[at], weight) for at, weight in enumerate(weights) if weight]
        if recipe.weight is None and len(pieces) * mesh.data_ranks > 1:
            recipe.labels.look_at(pieces)
        dummy_buffer = expected.dummy_buffer(layouts)
        count = len(microbatches)
        if mesh.ranks == 1:
            return BatchPlan(states, args, microbatches, sum(weights), count, count, None, dummy_buffer)

        rows = RowCheck(mesh, [list(pieces), weights], args)
        vote.same = "\n".join([recipe.text, *(layout.text for layout in layouts)])
        vote.submit(
            weight=sum(weights) if mesh.is_batch_leader else 0,
            microbatches=count,
            orders=recipe.orders.balance(mesh),
            rows=rows.balance,
            shapes=rows.shapes,
        )

    result = vote.result
    rows.require_alike(result.sum("rows"))
    if result.sum("orders"):
        recipe.orders.forget()
    fewest = int(result.min("microbatches"))
    most = int(result.max("microbatches"))
    key = training, digest(vote.same), fewest, most, result.sum("shapes")
    return BatchPlan(states, args, microbatches, result.sum("weight"), fewest, most, key, dummy_buffer)

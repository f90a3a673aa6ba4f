"""The first vote of a call: each rank checks and cuts its batch, and learns what all the others have."""

import re
from collections.abc import Hashable
from typing import Any, NamedTuple

from fmpt.errors import StateError
from fmpt.ops import kernels
from fmpt.runtime import batch as batches
from fmpt.runtime.scopes import profiled
from fmpt.sharding.collectives import expected
from fmpt.sharding.comm.mesh import STAGE
from fmpt.sharding.comm.order import DummyBuffer
from fmpt.sharding.comm.vote import RowCheck, Vote, digest
from fmpt.state import State, layout_of, ready, template_of
from fmpt.step.call import other_states
from fmpt.step.recipe import Recipe


class Microbatch(NamedTuple):
    number: int
    batch: Any
    weight: float


class BatchPlan(NamedTuple):
    states: list[State]  # the call's own, then those among `args`
    args: tuple
    microbatches: list[Microbatch]  # those of this rank that weigh something
    weight: float  # of the whole batch
    fewest: int  # microbatches that any rank has
    most: int
    key: Hashable  # equal for calls that should make the same collectives
    dummy_buffer: DummyBuffer
    is_new: bool = False  # whether a pipeline has yet to be traced on some rank's kind of batch


def agree(recipe: Recipe, call: str, state: State, batch: Any, args: tuple, training: bool) -> BatchPlan:
    states = [ready(state), *other_states(state, args)]
    layouts = list(map(layout_of, states))
    mesh = layouts[0].mesh
    with profiled("agree"), Vote(mesh.world, call) as vote:
        fitted = recipe.fitted(states[0])
        if any(layout.mesh.stages > 1 for layout in layouts[1:]):
            raise StateError(
                "A state among the arguments is laid out as a pipeline, and only the one being stepped can be. Make it "
                "with a step that has neither pp, tp nor zero=3."
            )
        if training:
            recipe.require_trainable(states[0])
            kernels(layouts[0].device)  # loading them can fail on one rank
        pieces = recipe.microbatches(template_of(state).index, batch)
        weights = batches.weigh(recipe.weight, pieces)
        microbatches = [Microbatch(at, pieces[at], weight) for at, weight in enumerate(weights) if weight]
        if recipe.weight is None and len(pieces) * mesh.data_ranks > 1:
            recipe.labels.look_at(pieces)
        dummy_buffer = expected.dummy_buffer(layouts)
        if mesh.ranks == 1:
            return BatchPlan(
                states, args, microbatches, sum(weights), len(microbatches), len(microbatches), 0, dummy_buffer
            )

        rows = RowCheck(mesh, [list(pieces), weights], args)
        own_weight = sum(weights) if mesh.is_batch_leader else 0
        vote.same = "\n".join([recipe.text, *(layout.text for layout in layouts)])
        orders = mesh.balance(recipe.orders.version, *STAGE)
        is_new = mesh.stages > 1 and kind_of(microbatches, args) not in {None, *fitted.routes[training].traced}
        vote.submit(
            weight=own_weight,
            microbatches=len(microbatches),
            orders=orders,
            rows=rows.balance,
            shapes=rows.shapes,
            is_new=is_new,
        )

    result = vote.result
    rows.require_alike(result.sum("rows"))
    if result.sum("orders"):
        recipe.orders.forget()
    fewest, most = int(result.min("microbatches")), int(result.max("microbatches"))
    key = training, digest(vote.same), fewest, most, result.sum("shapes")
    return BatchPlan(
        states, args, microbatches, result.sum("weight"), fewest, most, key, dummy_buffer, result.any("is_new")
    )


def kind_of(microbatches: list[Microbatch], args: tuple) -> Hashable:
    """Equal for calls that should take one path. It has the batch's keys and flags, and which arguments are zero."""
    if not microbatches:
        return None
    leaves = batches.leaves(microbatches[0].batch)
    keys = frozenset((re.sub(r"\[\d+\]", "", path), leaf is True, leaf is None) for path, leaf in leaves)
    return keys, *(bool(arg) if isinstance(arg, int | float | None) else True for arg in args)

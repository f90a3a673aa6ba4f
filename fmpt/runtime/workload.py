"""The first vote of a call: each rank checks and cuts its batch, and learns what all the others have."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from fmpt.ops import kernels
from fmpt.runtime import batch as batches
from fmpt.runtime.call import other_states
from fmpt.runtime.profiling import profiled
from fmpt.runtime.recipe import Recipe
from fmpt.sharding.comm.agree import Agreement, digest
from fmpt.sharding.comm.spare import Spare
from fmpt.sharding.tensor.rows import RowCheck
from fmpt.sharding.zero import predict
from fmpt.state import State, layout_of, ready

_WEIGHT, _COUNT, _ORDERS, _ROWS, _SHAPES = range(5)  # the places of the vote's numbers


class Microbatch(NamedTuple):
    number: int
    batch: Any
    weight: float


class Workload(NamedTuple):
    states: list[State]  # the call's own, then those among `args`
    args: tuple
    microbatches: list[Microbatch]  # those of this rank that weigh something
    weight: float  # of the whole batch
    fewest: int  # microbatches that any rank has
    most: int
    key: Hashable  # equal for calls that should make the same collectives
    spare: Spare


def agree(recipe: Recipe, call: str, state: State, batch: Any, args: tuple, training: bool) -> Workload:
    states = [ready(state), *other_states(state, args)]
    layouts = list(map(layout_of, states))
    mesh = layouts[0].mesh
    with profiled("agree"), Agreement(mesh.world, call) as agreement:
        recipe.fitted(states[0])
        if training:
            recipe.require_trainable(states[0])
            kernels(layouts[0].device)  # loading them can fail on one rank
        pieces = batch if isinstance(batch, batches.Microbatches) else recipe.split(batch)
        weights = batches.weigh(recipe.weight, pieces)
        microbatches = [Microbatch(at, pieces[at], weight) for at, weight in enumerate(weights) if weight]
        if recipe.weight is None and len(pieces) * mesh.data_ranks > 1:
            recipe.labels.look_at(pieces)
        spare = predict.spare(layouts)
        if mesh.ranks == 1:
            return Workload(states, args, microbatches, sum(weights), len(microbatches), len(microbatches), 0, spare)

        rows = RowCheck(mesh, [list(pieces), weights], args)
        own_weight = sum(weights) if mesh.leads_grid else 0
        agreement.same = "\n".join([recipe.text, *(layout.text for layout in layouts)])
        agreement.numbers = [own_weight, len(microbatches), recipe.orders.version, rows.balance, rows.shapes]

    tally = agreement.tally
    rows.require_alike(tally.total[_ROWS])
    if not tally.agreed(_ORDERS):
        recipe.orders.forget()
    fewest, most = int(tally.least[_COUNT]), int(tally.most[_COUNT])
    key = training, digest(agreement.same), fewest, most, tally.total[_SHAPES]
    return Workload(states, args, microbatches, tally.total[_WEIGHT], fewest, most, key, spare)

"""The order in which a stage runs its passes, and the collectives that it should need in each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fmpt.sharding.comm.sequencer import DONE, Op
from fmpt.sharding.layout import Layout
from fmpt.sharding.mesh import Mesh
from fmpt.sharding.zero import predict


class Turn(NamedTuple):
    is_forward: bool
    slot: int  # the place of its microbatch


def one_forward_one_backward(mesh: Mesh, slots: int) -> Iterator[Turn]:
    """A stage is never more microbatches ahead of its backward than there are stages after it."""
    lead = mesh.stages - 1 - mesh.stage
    for slot in range(slots + lead):
        if slot < slots:
            yield Turn(True, slot)
        if slot >= lead:
            yield Turn(False, slot - lead)


def votes_after_each(layout: Layout) -> bool:
    """Where turns have collectives, a stage's ranks keep in step. One that ran ahead would block its neighbour."""
    return layout.mesh.tp > 1 or "grads" in layout.sharded


def needs(layouts: Sequence[Layout], slots: int, has_backward: bool) -> list[Op]:
    layout = layouts[0]
    gathers, mesh = "params" in layout.sharded, layout.mesh
    visits = [v for v in layout.visits if v.stage <= mesh.stage and any(map(layout.holds, layout.units[v.unit]))]
    there = predict.forward(layouts, visits) if gathers else []
    back = predict.backward(layout, visits, kept=0) if has_backward else []
    ops = predict.vectors(layouts) if gathers else []
    for turn in one_forward_one_backward(mesh, slots):
        if turn.is_forward:
            ops += there
        elif turn.slot == slots - 1 or predict.reduces_each_microbatch(layout, slots):
            ops += back
        if votes_after_each(layout):
            ops.append(DONE)
    return ops

"""What a layout alone says of a call's collectives: each unit in the model's order, and then in reverse."""

from collections.abc import Sequence

from fmpt.sharding.comm.sequencer import Kind, Op
from fmpt.sharding.comm.spare import Spare
from fmpt.sharding.layout import Layout
from fmpt.sharding.zero.gather import KEPT


def needs(layouts: Sequence[Layout], microbatches: int, training: bool) -> list[Op]:
    """The gathers and reductions of a call in which a rank has at most so many `microbatches`."""
    layout = layouts[0]
    if layout.mesh.ranks == 1:
        return []
    if not training:
        return vectors(layouts) + _forward(layouts) * microbatches
    rounds = microbatches if reduces_each_microbatch(layout, microbatches) else 1
    return vectors(layouts) + (_forward(layouts) + _backward(layout)) * rounds


def reduces_each_microbatch(layout: Layout, microbatches: int) -> bool:
    """Otherwise a rank adds up its microbatches first, for which it must hold the whole gradient."""
    return microbatches == 1 or "grads" in layout.sharded


def vectors(layouts: Sequence[Layout]) -> list[Op]:
    """The gathers with which a call starts."""
    return [Op(Kind.GATHER, model, 0) for model, layout in enumerate(layouts) if "params" in layout.sharded]


def _forward(layouts: Sequence[Layout]) -> list[Op]:
    """Nothing is predicted when other models are sharded too, since they may be called in any order."""
    own, *others = layouts
    if "params" not in own.sharded or any("params" in other.sharded for other in others):
        return []
    return [Op(Kind.GATHER, 0, unit) for unit, _ in own.visits]


def _backward(layout: Layout) -> list[Op]:
    """A unit's gradients are complete when backward leaves the place where forward first met it."""
    if layout.mesh.data_ranks == 1:
        return []
    ops = []
    first_visits = {unit: at for at, (unit, _) in reversed(list(enumerate(layout.visits)))}
    for at, (unit, read) in reversed(list(enumerate(layout.visits))):
        still_here = at >= len(layout.visits) - KEPT
        if read and "params" in layout.sharded and not still_here:
            ops.append(Op(Kind.GATHER, 0, unit))
        if first_visits[unit] == at:
            ops += _reductions(layout, unit)
    return ops + _reductions(layout, 0)


def _reductions(layout: Layout, unit: int) -> list[Op]:
    return [Op(Kind.REDUCE, 0, bucket.index) for bucket in reversed(layout.units.get(unit, ())) if bucket.trainable]


def spare(layouts: Sequence[Layout]) -> Spare:
    """Room for the largest gather or reduction. Make it before the vote that starts the call."""
    sizes = [0]
    for layout in layouts:
        if "params" in layout.sharded:
            sizes += [bucket.size * bucket.dtype.itemsize for bucket in layout.buckets]
    if layouts[0].mesh.data_ranks > 1:
        sizes += [bucket.size * 4 for bucket in layouts[0].trainable]
    return Spare(max(sizes), layouts[0].device)

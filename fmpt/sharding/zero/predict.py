"""What a layout alone says of a call's collectives: each unit in the model's order, and then in reverse."""

from collections.abc import Sequence

from fmpt.sharding.comm.sequencer import Kind, Op
from fmpt.sharding.layout import Layout
from fmpt.sharding.zero.gather import KEPT


def vectors(layouts: Sequence[Layout]) -> list[Op]:
    """The gathers with which a call starts."""
    return [Op(Kind.GATHER, model, 0) for model, layout in enumerate(layouts) if "params" in layout.sharded]


def forward(layouts: Sequence[Layout]) -> list[Op]:
    """Nothing is predicted when other models are sharded too, since they may be called in any order."""
    own, *others = layouts
    if "params" not in own.sharded or any("params" in other.sharded for other in others):
        return []
    return [Op(Kind.GATHER, 0, unit) for unit, _ in own.visits]


def backward(layout: Layout) -> list[Op]:
    """A unit's gradients are complete when backward leaves the place where forward first met it."""
    if layout.place.data_ranks == 1:
        return []
    needs = []
    first_visits = {unit: at for at, (unit, _) in reversed(list(enumerate(layout.visits)))}
    for at, (unit, read) in reversed(list(enumerate(layout.visits))):
        still_here = at >= len(layout.visits) - KEPT
        if read and "params" in layout.sharded and not still_here:
            needs.append(Op(Kind.GATHER, 0, unit))
        if first_visits[unit] == at:
            needs += _reductions(layout, unit)
    return needs + _reductions(layout, 0)


def _reductions(layout: Layout, unit: int) -> list[Op]:
    return [Op(Kind.REDUCE, 0, bucket.index) for bucket in reversed(layout.units.get(unit, ())) if bucket.trainable]


def largest_message(layouts: Sequence[Layout]) -> int:
    """In bytes, of all gathers and reductions."""
    sizes = [0]
    for layout in layouts:
        if "params" in layout.sharded:
            sizes += [bucket.size * bucket.dtype.itemsize for bucket in layout.buckets]
    if layouts[0].place.data_ranks > 1:
        sizes += [bucket.size * 4 for bucket in layouts[0].trainable]
    return max(sizes)

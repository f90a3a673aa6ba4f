"""Reads whole values of some weights, with one all-gather for each bucket."""

from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from torch import Tensor

from fmpt.ops.stored import decoded
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import ParamInfo
from fmpt.state import layout_of

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder


def full_tensors(source: Flat, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield the whole values of those `names` that are trained. They may be views. Collective if they are spread."""
    for bucket in source.layout.trainable:
        if not any(name in names for name in bucket.names):
            continue
        wholes: Iterable[tuple[ParamInfo, Tensor]] = source.full_tensors(bucket)
        if not source.layout.is_spread:  # which is quicker
            values = decoded(source.stored[bucket.index])
            wholes = [(weight, weight.within(values)) for weight in bucket.weights]
        for weight, full in wholes:
            if weight.name in names:
                yield weight.name, full


def meet_if_spread(holder: "Holder", what: str) -> None:
    """Have the ranks meet, if whole values need more than one of them."""
    if layout_of(holder.stored).is_spread:
        with holder.meeting(what):
            pass

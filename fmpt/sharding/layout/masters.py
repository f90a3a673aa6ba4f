"""Masters beside their compute weights: the same memory in fp32 and at level 3, a correction if compact, or a copy."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from torch import Tensor

from fmpt.ops.stored import Encoded, Stored, unrounded
from fmpt.runtime import pool
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import Bucket, Layout


def own_part(layout: Layout, bucket: Bucket, params: Tensor) -> Tensor:
    """Give the part of this rank's `params` bucket that its masters stand for."""
    if layout.gathers_new_weights:
        return params[layout.span(bucket, "master")]
    return params


def over(params: Flat, separate: Callable[[Bucket], Stored]) -> Flat:
    """Make masters that rest on `params` where they can. `separate` gives the memory that they need besides."""
    layout = params.layout
    masters = []
    for bucket, whole in zip(layout.trainable, params.stored, strict=False):
        master: Stored = own_part(layout, bucket, cast(Tensor, unrounded(whole)))
        if not layout.master_is_view(bucket):
            own = separate(bucket)
            if isinstance(own, Encoded):
                own = replace(own, base=master)  # type: ignore[arg-type]
            master = own
        masters.append(master)
    return Flat(layout, "master", masters)


def blank_params(layout: Layout, frozen: Flat | None = None) -> Flat:
    """Make zeroed compute weights. If others are given, the `frozen` ones are shared with those."""
    forms = layout.forms("params")
    shared: tuple[Stored, ...] = ()
    if frozen is not None:
        forms = forms[: len(layout.trainable)]
        shared = frozen.stored[len(layout.trainable) :]
    made = [form.make(pool.zeros) for form in forms]
    return Flat(layout, "params", [*made, *shared])


def blank(layout: Layout, frozen: Flat | None = None) -> tuple[Flat, Flat]:
    """Make zeroed masters and compute weights. Fill the masters, then call `publish`."""
    params = blank_params(layout, frozen)
    forms = layout.forms("master")
    return over(params, lambda bucket: forms[bucket.index].make(pool.zeros)), params


def round_into(params: Flat, master: Flat, bucket: Bucket) -> None:
    """Write one bucket of this rank's masters into its compute weights, unless they rest on those."""
    values = master.stored[bucket.index]
    if isinstance(values, Tensor) and not params.layout.rounds_when_read(bucket):
        own_part(params.layout, bucket, params.stored[bucket.index]).copy_(values)


def publish(master: Flat, params: Flat) -> None:
    """Write the masters into the compute weights, while building a state. Collective at ZeRO levels 1 and 2."""
    layout = master.layout
    for bucket in layout.updated:
        round_into(params, master, bucket)
        if layout.gathers_new_weights:
            layout.shards_of(bucket).all_gather_into(params.stored[bucket.index])()

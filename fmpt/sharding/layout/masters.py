"""Masters beside their compute weights: a view of them in fp32, a correction to them if compact, or else a copy."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from fmpt.ops.stored import Encoded, Stored
from fmpt.runtime import pool
from fmpt.sharding.comm.mesh import SHARD
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import Bucket, Layout


def own_part(layout: Layout, bucket: Bucket, params: Tensor) -> Tensor:
    """The part of this rank's `params` bucket that its masters stand for."""
    if layout.gathers_new_weights:
        return params[layout.span(bucket, "master")]
    return params


def over(params: Flat, separate: Callable[[Bucket], Stored]) -> Flat:
    """Masters that rest on `params` where they can. `separate` gives the memory that they need besides."""
    layout, masters = params.layout, []
    for bucket, whole in zip(layout.trainable, params.stored, strict=False):
        master: Stored = own_part(layout, bucket, whole)
        if not layout.master_is_view(bucket):
            own = separate(bucket)
            master = replace(own, base=master) if isinstance(own, Encoded) else own  # type: ignore[arg-type]
        masters.append(master)
    return Flat(layout, "master", masters)


def blank_params(layout: Layout, frozen: Flat | None = None) -> Flat:
    """Zeroed compute weights. If others are given, the `frozen` ones are shared with those."""
    forms = layout.forms("params")
    made = len(forms) if frozen is None else len(layout.trainable)
    kept = () if frozen is None else frozen.stored[made:]
    return Flat(layout, "params", [*(form.make(pool.zeros) for form in forms[:made]), *kept])


def blank(layout: Layout, frozen: Flat | None = None) -> tuple[Flat, Flat]:
    """Zeroed masters, and those compute weights. Fill the masters, then call `publish`."""
    params, forms = blank_params(layout, frozen), layout.forms("master")
    return over(params, lambda bucket: forms[bucket.index].make(pool.zeros)), params


def round_into(params: Flat, master: Flat, bucket: Bucket) -> None:
    """Write one bucket of this rank's masters into its compute weights, unless they rest on those."""
    values = master.stored[bucket.index]
    if isinstance(values, Tensor):
        own_part(params.layout, bucket, params.stored[bucket.index]).copy_(values)


def publish(master: Flat, params: Flat) -> None:
    """While building a state: write the masters into the compute weights. Collective at ZeRO levels 1 and 2."""
    layout = master.layout
    for bucket in layout.updated:
        round_into(params, master, bucket)
        if layout.gathers_new_weights:
            layout.mesh.group(SHARD).all_gather_into(params.stored[bucket.index])()

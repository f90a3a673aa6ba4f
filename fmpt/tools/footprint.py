"""The bytes that a layout makes one rank hold, besides activations."""

import itertools
import math
from collections import Counter

from fmpt.optim import slots
from fmpt.runtime.pool import KEPT
from fmpt.sharding.comm.group import FEW
from fmpt.sharding.layout import Layout
from fmpt.sharding.zero.predict import travels_narrow


class Slots:
    """What an optimizer keeps."""

    def __init__(self, by_weight: slots.SlotsByWeight) -> None:
        self.by_weight = by_weight
        whole = (slot for own in slots.wholes(by_weight).values() for slot in own.values())
        self.on_every_rank = sum(math.prod(slot.shape or ()) * slot.dtype.itemsize for slot in whole)


def held(layout: Layout, kept: Slots) -> tuple[int, int]:
    """On the device, and on the host. Gradient sums are whole below level 2, as with several microbatches."""
    params, shards = sum(form.nbytes for form in layout.forms("params")), layout.forms("master")
    grads = sum(4 * layout.size(bucket, "grads") for bucket in layout.trainable)
    forms = [form for form, bucket in zip(shards, layout.trainable, strict=True) if not layout.master_is_view(bucket)]
    movable = sum(form.nbytes for form in itertools.chain(forms, *slots.forms(layout, kept.by_weight).values()))
    movable += kept.on_every_rank
    return (params + grads, movable) if layout.policy.offload else (params + grads + movable, 0)


def in_flight(layout: Layout) -> int:
    """Scratch buffers. For each size of bucket a few are kept; of the huge ones, one is in use at a time."""
    ranks, eager, depth = layout.mesh.shards, "grads" in layout.sharded, layout.overlap
    narrow, own = travels_narrow(layout, microbatches=2), list(filter(layout.holds, layout.buckets))
    bins = Counter(b.size * (b.dtype.itemsize if narrow else 4) for b in layout.updated)
    gathered = Counter(b.form(b.size, layout.device).nbytes for b in own if "params" in layout.sharded)
    has_inboxes = ranks <= FEW and (narrow or layout.device.type == "cpu")
    buffers = [(size // ranks, (ranks - 1) * min(count, depth)) for size, count in bins.items() if has_inboxes]
    buffers += [(size, min(count - 1, 1 + depth)) for size, count in bins.items() if eager]
    buffers += [(size, min(count, 1 + depth)) for size, count in gathered.items()]
    expanded = [w.numel * b.dtype.itemsize for b in own if b.codec for w in b.weights]
    buffers += [(max(expanded), 1)] if expanded else []
    huge = [size * count for size, count in buffers if size > KEPT and count == 1]
    return sum(size * count for size, count in buffers) - sum(huge) + max(huge, default=0) * (len(huge) > 1)

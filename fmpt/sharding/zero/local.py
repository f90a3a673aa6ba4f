"""This rank's gradients before they are reduced: a flat buffer for each bucket, filled as autograd produces them."""

import torch
from torch import Tensor

from fmpt._compat import storage_users
from fmpt.ops import kernels
from fmpt.ops.copies import to_device
from fmpt.runtime.pool import Pool
from fmpt.sharding.layout import Bucket, Layout, Weight
from fmpt.sharding.packing import LARGEST


class LocalGradients:
    """Buffers are fp32 sums. If `narrow`, each takes one microbatch only, and so can be in the compute dtype.

    The gradients of a small bucket wait for each other, and go into its buffer in one launch.
    """

    def __init__(self, layout: Layout, pool: Pool, narrow: bool) -> None:
        self.layout, self.pool, self.narrow = layout, pool, narrow
        self.open: dict[int, Tensor] = {}  # by bucket, the oldest first
        self.filled: set[int] = set()  # the weights that have a value in an open buffer, or one that waits
        self.used = bytearray(len(layout.trained))
        self._kernels = kernels(layout.device)
        self._waiting: dict[int, dict[int, Tensor]] = {}  # by bucket, and then by weight
        self._packed: set[int] = set()  # open buffers that were written whole

    def dtype(self, bucket: Bucket) -> torch.dtype:
        return bucket.dtype if self.narrow else torch.float32

    def add(self, weight: Weight, grad: Tensor) -> None:
        bucket, first = self.layout.buckets[weight.bucket], weight.index not in self.filled
        self.used[weight.index] = True
        self.filled.add(weight.index)
        if bucket.index not in self.open:
            if weight.numel == bucket.size and grad.dtype == self.dtype(bucket) and _is_unshared(grad):
                self.open[bucket.index] = grad.view(-1)
                return
            self.open[bucket.index] = self.new(bucket)
        if len(bucket.weights) > 1 and (bucket.size <= LARGEST or not bucket.unit):
            self._add_later(bucket, weight, grad)
        elif first:
            self._slot(bucket, weight.offset, grad).copy_(grad.view(-1))
        else:
            self._add_to(self._slot(bucket, weight.offset, grad), grad)

    def settle(self) -> None:
        """After a backward: add the gradients that have waited for one that did not come."""
        for index in list(self._waiting):
            self._pack(self.layout.buckets[index])

    def used_flags(self) -> Tensor:
        return to_device(torch.frombuffer(self.used, dtype=torch.bool), self.layout.device)

    def new(self, bucket: Bucket) -> Tensor:
        return self.pool.empty(bucket.size, self.dtype(bucket), self.layout.device)

    def close(self, bucket: Bucket) -> Tensor:
        """Take out a bucket's buffer, with zeros wherever no gradient came."""
        if bucket.index not in self.open:
            return self.new(bucket).zero_()
        if bucket.index in self._waiting:
            self._pack(bucket)
        values = self.open.pop(bucket.index)
        if bucket.index not in self._packed:
            self._zero_the_rest(bucket, values)
        self._packed.discard(bucket.index)
        self.filled -= bucket.indices
        return values

    def drop(self) -> None:
        self.open.clear()
        self._waiting.clear()

    def _add_later(self, bucket: Bucket, weight: Weight, grad: Tensor) -> None:
        if weight.index in self._waiting.get(bucket.index, ()):
            self._pack(bucket)
        waiting = self._waiting.setdefault(bucket.index, {})
        waiting[weight.index] = grad
        if len(waiting) == len(bucket.weights):
            self._pack(bucket)

    def _pack(self, bucket: Bucket) -> None:
        indices, grads = zip(*sorted(self._waiting.pop(bucket.index).items()), strict=True)
        starts = [self.layout.weights[index].offset for index in indices]
        total, first = self.open[bucket.index], bucket.index not in self._packed
        self._packed.add(bucket.index)
        if first or total.dtype == torch.float32:
            self._kernels.pack(total, starts, grads, first)
            return
        for start, grad in zip(starts, grads, strict=True):
            self._add_to(self._slot(bucket, start, grad), grad)

    def _slot(self, bucket: Bucket, start: int, grad: Tensor) -> Tensor:
        return self.open[bucket.index][start : start + grad.numel()]

    def _add_to(self, slot: Tensor, grad: Tensor) -> None:
        if slot.dtype == torch.float32:
            self._kernels.add(slot, (grad,), False)
        else:
            slot.add_(grad.view(-1))

    def _zero_the_rest(self, bucket: Bucket, values: Tensor) -> None:
        for weight in bucket.weights:
            if weight.index not in self.filled:
                weight.within(values).zero_()
        for gap in bucket.gaps:
            values[gap].zero_()


def _is_unshared(grad: Tensor) -> bool:
    """Through a view, autograd may give a weight the very memory of another gradient."""
    return storage_users(grad.untyped_storage()) <= 2

"""This rank's gradients before they are reduced: a flat buffer for each bucket, filled as autograd produces them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fmpt._compat import storage_users
from fmpt.errors import ConfigError
from fmpt.ops import kernels
from fmpt.ops.copies import to_device
from fmpt.ops.operands import plain_memory
from fmpt.runtime.pool import Pool
from fmpt.sharding.layout.layout import Bucket, Layout, ParamInfo


class GradientBucket(NamedTuple):
    """One bucket of this rank's gradient, ready to be summed over the data ranks, as the `reduce` hook sees it."""

    names: tuple[str, ...]
    values: Tensor  # flat, padded with zeros, times the loss scale; fp32 or 16-bit
    scatter: bool = False  # whether each rank gets only its share of the sum

    def scattered(self) -> "GradientBucket":
        """Mark this bucket to be reduce-scattered, and not all-reduced."""
        return self._replace(scatter=True)

    def with_values(self, values: Tensor) -> "GradientBucket":
        """Give this bucket with other values, of the same shape and dtype and on the same device."""
        if (values.shape, values.dtype, values.device) != (self.values.shape, self.values.dtype, self.values.device):
            raise ConfigError("A reduce hook must keep the shape, dtype and device of a bucket's values.")
        return self._replace(values=plain_memory(values.detach()))


class LocalGradients:
    """This rank's gradients, in a buffer for each bucket that has had one.

    Buffers are fp32 sums. If `half`, each takes one microbatch only, and so can be in the compute dtype.
    """

    def __init__(self, layout: Layout, pool: Pool, half: bool) -> None:
        self.layout = layout
        self.pool = pool
        self.half = half
        self.open: dict[int, Tensor] = {}  # by bucket, the oldest first
        self.filled: set[int] = set()  # the weights that have a value in an open buffer
        self.used = bytearray(len(layout.trained))
        self.additions = [0] * len(layout.trained)  # how many gradients each weight has had
        self._kernels = kernels(layout.device)
        self._packed: set[int] = set()  # open buffers that were written whole

    def dtype(self, bucket: Bucket) -> torch.dtype:
        """Give the dtype of a bucket's buffer."""
        return bucket.dtype if self.half else torch.float32

    def add(self, weights: Sequence[ParamInfo], grads: Sequence[Tensor]) -> None:
        """Add gradients of one bucket, in one launch wherever all of its buffer is written or has been."""
        bucket = self.layout.buckets[weights[0].bucket]
        first = bucket.index not in self.open
        is_a_sum = bucket.index in self._packed and self.dtype(bucket) == torch.float32
        if len(weights) > 1 and (first or is_a_sum):
            values = self.new(bucket) if first else self.open[bucket.index]
            self._kernels.pack(values, [weight.offset for weight in weights], grads, first)
            self.open[bucket.index] = values
            self._packed.add(bucket.index)
            self._count(weights)
            return
        for weight, grad in zip(weights, grads, strict=True):
            self._add_one(bucket, weight, grad)
            self._count([weight])

    def _count(self, weights: Sequence[ParamInfo]) -> None:
        for weight in weights:
            self.used[weight.index] = True
            self.additions[weight.index] += 1
            self.filled.add(weight.index)

    def _add_one(self, bucket: Bucket, weight: ParamInfo, grad: Tensor) -> None:
        if bucket.index not in self.open:
            if weight.numel == bucket.size and grad.dtype == self.dtype(bucket) and _is_unshared(grad):
                self.open[bucket.index] = grad.view(-1)
                return
            self.open[bucket.index] = self.new(bucket)
        target = self.open[bucket.index][weight.offset : weight.offset + weight.numel]
        if weight.index not in self.filled:
            target.copy_(grad.view(-1))
        elif target.dtype == torch.float32:
            self._kernels.add(target, (grad,), False)
        else:
            target.add_(grad.view(-1))

    def used_flags(self) -> Tensor:
        """Give a flag for each trainable weight, on the device: whether it has had a gradient."""
        return to_device(torch.frombuffer(self.used, dtype=torch.bool), self.layout.device)

    def new(self, bucket: Bucket) -> Tensor:
        """Allocate an uninitialised buffer for a bucket."""
        return self.pool.empty(bucket.size, self.dtype(bucket), self.layout.device)

    def close(self, bucket: Bucket) -> Tensor:
        """Take out a bucket's buffer, with zeros wherever no gradient came."""
        if bucket.index not in self.open:
            return self.new(bucket).zero_()
        values = self.open.pop(bucket.index)
        if bucket.index not in self._packed:
            self._zero_the_rest(bucket, values)
        self._packed.discard(bucket.index)
        self.filled.difference_update(bucket.indices)
        return values

    def _zero_the_rest(self, bucket: Bucket, values: Tensor) -> None:
        for weight in bucket.weights:
            if weight.index not in self.filled:
                weight.within(values).zero_()
        for gap in bucket.gaps:
            values[gap].zero_()


def _is_unshared(grad: Tensor) -> bool:
    """Tell whether `grad` alone uses its memory. Through a view, autograd may give two weights the very same."""
    return storage_users(grad.untyped_storage()) <= 2

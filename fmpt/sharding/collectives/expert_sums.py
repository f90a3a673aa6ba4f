"""The gradients of the experts that this rank holds. They grow whenever it serves any rank's backward.

So they are complete only when all ranks are done, and are summed over the ranks with the same experts then. Where
gradients are sharded, each dispatch reduce-scatters its own terms instead.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fmpt.runtime.pool import Pool
from fmpt.sharding.collectives.grad_buffers import GradientBucket
from fmpt.sharding.collectives.summa import ACROSS
from fmpt.sharding.comm.group import ALONE
from fmpt.sharding.comm.mesh import COLUMN
from fmpt.sharding.layout.layout import Bucket, Layout

Hook = Callable[[GradientBucket], GradientBucket]


class ExpertSums:
    """An fp32 sum for each spread bucket. `used` has the flag of each weight that this rank's backward has reached.

    `hook` is a user's, which sees each dispatch's term.

    A script may drop its gradients after it has served a rank that has dropped its own and gone on. So each term says
    how many `discards` its sender has made in this call, and the sums have only the terms with the most.
    """

    def __init__(self, layout: Layout, hook: Hook | None, pool: Pool, used: bytearray) -> None:
        self.layout = layout
        self.used = used
        self.discards = 0
        self.has_new_terms = False  # of a call that has not ended
        self._hook = hook
        self._pool = pool
        self._sums: dict[int, Tensor] = {}
        self._most_discards = 0

    def go_on_from(self, earlier: "ExpertSums") -> None:
        """Take over the sums of an earlier call."""
        self._sums = earlier._sums
        self.used = earlier.used

    def discard(self, used: bytearray) -> None:
        """Forget the terms from before this rank's script dropped its gradients."""
        self.used = used
        self.discards += 1
        self.accepts(self.discards)

    def accepts(self, discards: int) -> bool:
        """Tell whether a term with so many `discards` counts. If it has more than any before, those are dropped."""
        if discards > self._most_discards:
            self._most_discards = discards
            for total in self._sums.values():
                total.zero_()
        return discards == self._most_discards

    def drop(self) -> None:
        """Free the sums."""
        self._sums.clear()

    def has_terms_apart(self, bucket: Bucket) -> bool:
        """Tell whether a dispatch's gradients are not added straight into the bucket's sum."""
        return self._hook is not None or self._is_sharded(bucket)

    def term(self, bucket: Bucket) -> Tensor:
        """Give a whole bucket to add gradients to. If that is apart from the sum, `adding` must follow."""
        total = self._total(bucket)
        self.has_new_terms = True
        if self.has_terms_apart(bucket):
            return self._pool.brief(bucket.size, torch.float32, self.layout.device).zero_()
        return total

    def adding(self, bucket: Bucket, term: Tensor) -> Callable[[], None]:
        """Get ready to add a term to the sums, over the shards. Only the result sends, and it allocates nothing."""
        values = term if self._hook is None else self._hook(GradientBucket(bucket.names, term)).values
        shards = self.layout.shards_of(bucket) if self._is_sharded(bucket) else ALONE
        total = self._total(bucket)

        def send() -> None:
            shards.reduce_scatter(values)()
            total.add_(shards.piece(values))

        return send

    def sum(self, bucket: Bucket) -> Tensor:
        """Give the memory of the sum that this rank has masters for. It is right once `complete` has run."""
        total = self._total(bucket)
        if "master" in self.layout.sharded:
            return self.layout.own_share(bucket, total)
        return total

    def complete(self) -> None:
        """Add up over the shards, once all ranks are done."""
        for bucket in self.layout.updated:
            if not bucket.is_spread:
                continue
            total = self._sums[bucket.index]
            if not self._is_sharded(bucket):
                self._reduce(bucket, total)
            if is_shared_by_the_grid(self.layout, bucket):
                columns = self.layout.mesh.group(COLUMN)
                columns.all_reduce(total)()
                total.div_(columns.size)

    def _is_sharded(self, bucket: Bucket) -> bool:
        return self.layout.parts(bucket, "grads") > 1

    def _reduce(self, bucket: Bucket, total: Tensor) -> None:
        shards = self.layout.shards_of(bucket)
        if "master" in self.layout.sharded:
            shards.reduce_scatter(total)()
        else:
            shards.all_reduce(total)()

    def _total(self, bucket: Bucket) -> Tensor:
        if bucket.index not in self._sums:
            size = self.layout.size(bucket, "grads")
            self._sums[bucket.index] = self._pool.empty(size, torch.float32, self.layout.device).zero_()
        return self._sums[bucket.index]


def is_shared_by_the_grid(layout: Layout, bucket: Bucket) -> bool:
    """Tell whether a bucket is whole among split experts, as one factor of an adapter is. Its terms are averaged."""
    return ACROSS not in bucket.axes and any(ACROSS in other.axes for other in layout.units[bucket.unit])

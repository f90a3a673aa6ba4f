"""Sums gradients in fp32 over the data ranks, a bucket at a time, while backward goes on."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fmpt.ops import kernels
from fmpt.runtime.pool import Pool
from fmpt.sharding.collectives.expected import Collectives, reduces_each_microbatch, travels_in_half
from fmpt.sharding.collectives.expert_sums import ExpertSums
from fmpt.sharding.collectives.grad_buffers import GradientBucket, LocalGradients
from fmpt.sharding.comm.connections import Disconnected
from fmpt.sharding.comm.group import Allocate, Wait
from fmpt.sharding.comm.mesh import GRID, REPLICA, SHARD
from fmpt.sharding.comm.order import DummyBuffer
from fmpt.sharding.comm.sequencer import Kind, Op
from fmpt.sharding.comm.vote import or_hang_up
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import Bucket, Layout, ParamInfo

_OPEN_UNITS = 3  # unfinished units that may wait for a gradient before the oldest is sent anyway


class _InFlight(NamedTuple):
    wait: Wait
    sent: Tensor
    terms: list[Tensor]  # to be added into `target` once they have arrived
    target: Tensor
    first: bool


class Reducer:
    """Takes the gradients that backward produces, and reduces each bucket when it is ready.

    Where each microbatch is sent by itself and there are few ranks, gradients travel in the compute dtype. That is half
    the bytes, and the receiver adds them in fp32. Otherwise they are fp32, and the backend sums them. All that is among
    the shards. Replicas, and stages that share a weight, add up their sums once, at the end.
    `is_hooked` says that `hook` may look at the values, or change them.
    """

    def __init__(
        self,
        layout: Layout,
        hook: Callable[[GradientBucket], GradientBucket],
        collectives: Collectives,
        pool: Pool,
        dummy_buffer: DummyBuffer,
        microbatches: int,
        is_hooked: bool,
    ) -> None:
        self.layout = layout
        self.hook = hook
        self.sequencer = collectives.sequencer
        self.pool = pool
        self.dummy_buffer = dummy_buffer
        self.group = layout.mesh.group(SHARD)
        self.each_microbatch = reduces_each_microbatch(layout, microbatches)
        self.local = LocalGradients(layout, pool, half=travels_in_half(layout, microbatches))
        self._is_intact = True  # its buffers and sums hold every gradient that it has taken, and nothing else
        self._has_earlier_terms = False  # of other calls, which an error in this one should not cost
        self._unsent: dict[int, GradientBucket] = {}  # by bucket, while its reduction fails to start
        self._sending = False
        self._scatter = "master" in layout.sharded  # what the hook last chose, for a rank that can no longer ask it
        self._awaited: dict[int, set[int]] = {}  # by open bucket, the weights that this backward has not reached
        self._in_flight: deque[_InFlight] = deque()
        self._sums: dict[int, Tensor] = {}
        self._in_shares: set[int] = set()  # the buckets of which this rank has summed only its share
        self.experts = ExpertSums(layout, hook if is_hooked else None, pool, self.local.used)
        self._dispatcher = collectives.dispatcher
        if self._dispatcher:
            self._dispatcher.sums = self.experts
        if self.group.size > 1:
            self.sequencer.handlers[Kind.REDUCE] = self

    @property
    def is_intact(self) -> bool:
        """Whether it is known which gradients the buffers and sums hold. An expert's come from several ranks."""
        return self._is_intact and not self.experts.has_new_terms

    def settle(self) -> None:
        """Wait for the reductions that are in flight, at the end of a batch."""
        self.experts.has_new_terms = False
        if self.group.size > 1:
            or_hang_up(self.layout.mesh.world, lambda: self._settle(0))

    def go_on_from(self, earlier: "Reducer") -> None:
        """Take over the buffers and the sums of an `earlier` reducer, to add further batches to them."""
        self.local = earlier.local
        self._sums = earlier._sums
        self._in_shares = earlier._in_shares
        self._scatter = earlier._scatter
        self.experts.go_on_from(earlier.experts)
        self._has_earlier_terms = True

    def discard(self) -> None:
        """Forget all gradients so far. It needs no other rank."""
        self.settle()
        self.local = LocalGradients(self.layout, self.pool, self.local.half)
        self._sums = {}
        self._in_shares = set()
        self.experts.discard(self.local.used)

    def begin(self, last: bool) -> None:
        """Get ready for one microbatch's backward."""
        self._sending = self.group.size > 1 and (self.each_microbatch or last)

    def take(self, weights: Sequence[ParamInfo], grads: Sequence[Tensor]) -> None:
        """Take gradients of one bucket, and send what is then ready."""
        bucket = self.layout.buckets[weights[0].bucket]
        if bucket.is_spread:
            assert self._dispatcher is not None
            self._dispatcher.hand_over(weights, grads)
            return
        if not self._sending:
            self.local.add(weights, grads)
            return
        indices = [weight.index for weight in weights]
        # A second gradient, as reentrant checkpointing gives, is grouped alike whether or not the first has left yet.
        if self._is_full(bucket.index) or (self.each_microbatch and not self.local.filled.isdisjoint(indices)):
            self.sequencer.need(Op(Kind.REDUCE, 0, bucket.index))
        self.local.add(weights, grads)
        if bucket.index not in self._awaited:
            self._awaited[bucket.index] = set(bucket.indices)
        self._awaited[bucket.index].difference_update(indices)
        self._send_ready()

    def flush(self) -> None:
        """Send whatever is still open after a backward."""
        if not self._sending:
            return
        self._awaited = {index: set() for index in self.local.open}
        while self.local.open:
            self.sequencer.need(Op(Kind.REDUCE, 0, self._next_open()))

    def sums(self) -> list[Tensor]:
        """Give the sums after the last backward, laid out like the masters. They are right once `complete` has run."""
        return list(map(self._sum, self.layout.trainable))

    def _sum(self, bucket: Bucket) -> Tensor:
        if bucket.is_spread:
            return self.experts.sum(bucket)
        if self.group.size == 1 and self.layout.on_this_stage(bucket):
            self._is_intact = False
            return self.hook(GradientBucket(bucket.names, self.local.close(bucket))).values
        if bucket.index not in self._sums:
            self._sums[bucket.index] = self._new_sum(bucket).zero_()
        return self._held(bucket, self._sums[bucket.index])

    def complete(self, sums: Flat) -> None:
        """Finish the sums, once no rank has more to send and all has settled.

        It allocates nothing. A rank that fails even so disconnects.
        """
        if self.layout.mesh.ranks > 1:
            or_hang_up(self.layout.mesh.world, lambda: self._complete(sums))

    def _complete(self, sums: Flat) -> None:
        if "master" not in self.layout.sharded:
            waits = [self.group.all_gather_into(self._sums[index]) for index in sorted(self._in_shares)]
            for wait in waits:
                wait()
        mesh = self.layout.mesh
        totals = sums.buckets
        self.experts.complete()
        waits = []
        for bucket in self.layout.updated:
            waits.append(self.layout.mesh_of(bucket).group(REPLICA).all_reduce(totals[bucket.index]))
        for wait in waits:
            wait()
        for bucket in self.layout.trainable:
            if len(bucket.stages) > 1:
                holders = mesh.among(bucket.stages, "gradients")
                if holders and self.layout.holds(bucket):
                    holders.all_reduce(totals[bucket.index])()
        # A grid's copies of a weight get one gradient, so that kernels which are not deterministic cannot part them.
        for bucket in self.layout.updated:
            for at, axis in enumerate(GRID):
                if at not in bucket.axes:
                    mesh.group(axis).broadcast(totals[bucket.index])

    def start(self, op: Op) -> None:
        """Start to reduce one bucket. Its terms are added in when it settles."""
        bucket = self.layout.buckets[op.target]
        if not self.layout.on_this_stage(bucket):  # stages in lockstep have one order of collectives
            return
        self._settle(self.layout.overlap - 1)
        ready = self._ready(op)
        values = ready.values
        self._scatter = ready.scatter
        first = bucket.index not in self._sums
        in_place = first and values.dtype == torch.float32 and "grads" not in self.layout.sharded
        total = values if in_place else self._sums.get(bucket.index)
        if total is None:
            total = self._new_sum(bucket)
        wait, terms = self._send(bucket, values, lambda size: self.pool.brief(size, values.dtype, values.device))
        del self._unsent[bucket.index]
        self._sums[bucket.index] = total
        if self._sums_whole(bucket):
            target = self._held(bucket, self._sums[bucket.index])
            if len(target) < bucket.size:
                terms = self._own_pieces(bucket, terms)
        else:
            target = self.layout.own_share(bucket, self._sums[bucket.index])
            self._in_shares.add(bucket.index)
        terms = [term for term in terms if term.data_ptr() != target.data_ptr()]
        self._in_flight.append(_InFlight(wait, values, terms, target, first and not in_place))

    def issue_dummy(self, op: Op) -> None:
        """Join the reduction of one bucket with worthless values. To save earlier calls' terms, it takes real ones."""
        if self._has_earlier_terms and self.is_intact and self._has_started(op):
            self._settle(0)
            return
        self._is_intact = False
        bucket = self.layout.buckets[op.target]
        if not self.layout.on_this_stage(bucket):
            return
        dtype = self.local.dtype(bucket)
        values = self.dummy_buffer.take(bucket.size, dtype)
        wait, _ = self._send(bucket, values, lambda size: self.dummy_buffer.take(size, dtype))
        wait()

    def drop(self) -> None:
        """Wait for the reductions that are in flight, and free all buffers unless they hold earlier calls' terms."""
        if self._has_earlier_terms and self.is_intact:
            self._settle(0)
            return
        self._is_intact = False
        self._unsent.clear()
        self.experts.drop()
        while self._in_flight:
            self._in_flight.popleft().wait()
        self.local.open.clear()
        self._sums.clear()

    def _has_started(self, op: Op) -> bool:
        try:
            self.start(op)
        except Disconnected:
            raise
        except Exception:  # nothing was sent
            self._is_intact = False
            self.drop()
            return False
        return True

    def _ready(self, op: Op) -> GradientBucket:
        """Give what the hook makes of this rank's term. It is kept until it has been sent."""
        if op.target not in self._unsent:
            values = self._outgoing(op)
            with self._holding_a_term():
                self._unsent[op.target] = self.hook(GradientBucket(self.layout.buckets[op.target].names, values))
        return self._unsent[op.target]

    def _outgoing(self, op: Op) -> Tensor:
        """Give this rank's term for `op`, which is zeros if it has none ready.

        A sum over microbatches is sent only when it is finished, so that the order cannot change its rounding.
        """
        bucket = self.layout.buckets[op.target]
        if bucket.index not in self.local.open or not (self.each_microbatch or self._is_full(bucket.index)):
            return self.local.new(bucket).zero_()
        self._awaited.pop(bucket.index, None)
        self.sequencer.used.append(op)
        return self.local.close(bucket)

    def _backend_sums(self, bucket: Bucket) -> bool:
        """Sending terms to be added here pays only where that halves the bytes, or beats gloo's collectives."""
        return self.local.dtype(bucket) == torch.float32 and not self.group.direct

    def _sums_whole(self, bucket: Bucket) -> bool:
        """Whether one collective gives each rank the whole sum. Two ranks send least by swapping whole buckets."""
        return not self._scatter and (self._backend_sums(bucket) or self.group.size == 2)

    def _send(self, bucket: Bucket, values: Tensor, empty: Allocate) -> tuple[Wait, list[Tensor]]:
        """Start a reduction. Gives the terms that this rank is to add."""
        if self._backend_sums(bucket):
            if self._sums_whole(bucket):
                return self.group.all_reduce(values), [values]
            return self.group.reduce_scatter(values), [self.group.piece(values)]
        if self._sums_whole(bucket):
            return self.group.exchange(values, empty)
        return self.group.scatter(values, empty)

    def _own_pieces(self, bucket: Bucket, terms: list[Tensor]) -> list[Tensor]:
        """Give this rank's piece of each whole term. One tensor may hold several, end to end."""
        pieces: list[Tensor] = []
        for several in terms:
            pieces += map(self.group.piece, several.split(bucket.size))
        return pieces

    def _settle(self, most: int) -> None:
        """Add in what has been sent, until at most `most` reductions are in flight."""
        while len(self._in_flight) > most:
            reduction = self._in_flight.popleft()
            reduction.wait()
            if reduction.terms:
                with self._holding_a_term():
                    kernels(self.layout.device).add(reduction.target, reduction.terms, reduction.first)

    @contextlib.contextmanager
    def _holding_a_term(self) -> Iterator[None]:
        """Open a scope in which an error loses a term of the sums."""
        try:
            yield
        except BaseException:
            self._is_intact = False
            raise

    def _new_sum(self, bucket: Bucket) -> Tensor:
        return self.pool.empty(self.layout.size(bucket, "master"), torch.float32, self.layout.device)

    def _held(self, bucket: Bucket, total: Tensor) -> Tensor:
        """Give the part of a sum for which this rank has masters."""
        if "master" in self.layout.sharded:
            return self.layout.own_share(bucket, total)
        return total

    def _is_full(self, index: int) -> bool:
        return self._awaited.get(index) == set()

    def _next_open(self) -> int:
        """Give the open bucket that comes first in the order, or else in backward."""
        for op in self.sequencer.ahead:
            if op.kind == Kind.REDUCE and op.target in self.local.open:
                return op.target
        return max(self.local.open)

    def _send_ready(self) -> None:
        while self.local.open:
            ahead = self.sequencer.ahead
            if ahead and ahead[0].kind == Kind.REDUCE and self._is_full(ahead[0].target):
                self.sequencer.start_early(ahead[0])
            elif self.each_microbatch and self._is_crowded():
                self.sequencer.need(Op(Kind.REDUCE, 0, next(iter(self.local.open))))
            else:
                return

    def _is_crowded(self) -> bool:
        units = {self.layout.buckets[index].unit for index in self.local.open}
        return len(units - {0}) > _OPEN_UNITS

"""Sums gradients in fp32 over the data ranks, a bucket at a time, while backward goes on."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from fmpt.ops import kernels
from fmpt.ops.pool import Pool
from fmpt.sharding.comm.group import FEW, Allocate, Wait
from fmpt.sharding.comm.sequencer import Kind, Op, Sequencer
from fmpt.sharding.comm.spare import Spare
from fmpt.sharding.layout import Bucket, Layout, Weight
from fmpt.sharding.zero.bins import Bins

_OPEN_UNITS = 3  # unfinished units that may wait for a gradient before the oldest is sent anyway


class _InFlight(NamedTuple):
    wait: Wait
    sent: Tensor
    terms: list[Tensor]  # to be added into `target` once they have arrived
    target: Tensor
    first: bool


class Reducer:
    """With `each_microbatch`, bins are sent in every microbatch, and the whole gradient is never held.

    They are then in the compute dtype if there are few ranks: half the bytes travel, and the receiver adds them in
    fp32. Otherwise bins are fp32, and the backend's own reduction sums them.
    """

    def __init__(self, layout: Layout, sequencer: Sequencer, pool: Pool, spare: Spare, each_microbatch: bool) -> None:
        self.layout, self.sequencer, self.pool, self.spare = layout, sequencer, pool, spare
        self.group, self.each_microbatch = layout.groups.data, each_microbatch
        self.bins = Bins(layout, pool, narrow=each_microbatch and self.group.size <= FEW)
        self._sending = False
        self._awaited: dict[int, set[int]] = {}  # by open bin, the weights that this backward has not reached
        self._in_flight: deque[_InFlight] = deque()
        self._sums: dict[int, Tensor] = {}

    def begin(self, last: bool) -> None:
        """Get ready for one microbatch's backward."""
        self._sending = self.group.size > 1 and (self.each_microbatch or last)

    def take(self, weight: Weight, grad: Tensor) -> None:
        if not self._sending:
            self.bins.add(weight, grad)
            return
        # A second gradient, as reentrant checkpointing gives, is grouped alike whether or not the first has left yet.
        if self._is_full(weight.bucket) or (self.each_microbatch and weight.index in self.bins.filled):
            self.sequencer.need(Op(Kind.REDUCE, 0, weight.bucket))
        self.bins.add(weight, grad)
        if weight.bucket not in self._awaited:
            self._awaited[weight.bucket] = {member.index for member in self.layout.buckets[weight.bucket].weights}
        self._awaited[weight.bucket].discard(weight.index)
        self._send_ready()

    def flush(self) -> None:
        """After a backward: send whatever is still open."""
        if not self._sending:
            return
        self._awaited = {index: set() for index in self.bins.open}
        while self.bins.open:
            self.sequencer.need(Op(Kind.REDUCE, 0, self._next_open()))

    def sums(self) -> list[Tensor]:
        """After the last backward: the sums, laid out like the masters. They are whole once `complete` has run."""
        if self.group.size == 1:
            return [self.bins.close(bucket) for bucket in self.layout.trainable]
        for bucket in self.layout.trainable:
            if bucket.index not in self._sums:
                self._sums[bucket.index] = self._new_sum(bucket).zero_()
        sums = [self._sums[bucket.index] for bucket in self.layout.trainable]
        if "master" in self.layout.sharded:
            return [self._own_piece(bucket, total) for bucket, total in zip(self.layout.trainable, sums, strict=True)]
        return sums

    def complete(self) -> None:
        """Once no rank has more to send: add in what is in flight, and gather what was summed in pieces."""
        self._settle(0)
        if "master" in self.layout.sharded:
            return
        in_pieces = [index for index in sorted(self._sums) if not self._sums_whole(self.layout.buckets[index])]
        for wait in [self.group.gather(self._sums[index]) for index in in_pieces]:
            wait()

    def play(self, op: Op) -> None:
        bucket = self.layout.buckets[op.target]
        self._settle(self.layout.overlap - 1)
        # A sum over microbatches is sent only when it is finished, so that the order cannot change its rounding.
        if bucket.index in self.bins.open and (self.each_microbatch or self._is_full(bucket.index)):
            values = self.bins.close(bucket)
            self._awaited.pop(bucket.index, None)
            self.sequencer.used.append(op)
        else:
            values = self.bins.new(bucket).zero_()
        first = bucket.index not in self._sums
        in_place = first and values.dtype == torch.float32 and "grads" not in self.layout.sharded
        if first:
            self._sums[bucket.index] = values if in_place else self._new_sum(bucket)
        total = self._sums[bucket.index]
        target = total if self._sums_whole(bucket) else self._own_piece(bucket, total)
        wait, terms = self._send(bucket, values, lambda size: self.pool.brief(size, values.dtype, values.device))
        terms = [term for term in terms if term.data_ptr() != target.data_ptr()]
        self._in_flight.append(_InFlight(wait, values, terms, target, first and not in_place))

    def stand_in(self, op: Op) -> None:
        bucket = self.layout.buckets[op.target]
        dtype = self.bins.dtype(bucket)
        wait, _ = self._send(bucket, self.spare.take(bucket.size, dtype), lambda size: self.spare.take(size, dtype))
        wait()

    def drop(self) -> None:
        while self._in_flight:
            self._in_flight.popleft().wait()
        self.bins.open.clear()
        self._sums.clear()

    def _backend_sums(self, bucket: Bucket) -> bool:
        """Sending terms to be added here pays only where that halves the bytes, or beats gloo's collectives."""
        return self.bins.dtype(bucket) == torch.float32 and not self.group.direct

    def _sums_whole(self, bucket: Bucket) -> bool:
        """Whether one collective gives each rank the whole sum. Two ranks send least by swapping whole bins."""
        return "master" not in self.layout.sharded and (self._backend_sums(bucket) or self.group.size == 2)

    def _send(self, bucket: Bucket, values: Tensor, empty: Allocate) -> tuple[Wait, list[Tensor]]:
        """Start a reduction. Gives the terms that this rank is to add."""
        if self._backend_sums(bucket):
            if self._sums_whole(bucket):
                return self.group.all_reduce(values), [values]
            return self.group.reduce_scatter(values), [self.group.piece(values)]
        if self._sums_whole(bucket):
            return self.group.exchange(values, empty)
        return self.group.scatter(values, empty)

    def _settle(self, most: int) -> None:
        """Add in what has been sent, until at most `most` reductions are in flight."""
        while len(self._in_flight) > most:
            reduction = self._in_flight.popleft()
            reduction.wait()
            if reduction.terms:
                kernels(self.layout.device).add(reduction.target, reduction.terms, reduction.first)

    def _new_sum(self, bucket: Bucket) -> Tensor:
        span = self.layout.span(bucket, "master")
        return self.pool.empty(span.stop - span.start, torch.float32, self.layout.device)

    def _own_piece(self, bucket: Bucket, total: Tensor) -> Tensor:
        return self.group.piece(total) if len(total) == bucket.size else total

    def _is_full(self, index: int) -> bool:
        return self._awaited.get(index) == set()

    def _next_open(self) -> int:
        """The open bin that comes first in the order, or else in backward."""
        for op in self.sequencer.ahead:
            if op.kind == Kind.REDUCE and op.target in self.bins.open:
                return op.target
        return max(self.bins.open)

    def _send_ready(self) -> None:
        while self.bins.open:
            ahead = self.sequencer.ahead
            if ahead and ahead[0].kind == Kind.REDUCE and self._is_full(ahead[0].target):
                self.sequencer.start_early(ahead[0])
            elif self.each_microbatch and self._is_crowded():
                self.sequencer.need(Op(Kind.REDUCE, 0, next(iter(self.bins.open))))
            else:
                return

    def _is_crowded(self) -> bool:
        units = {self.layout.buckets[index].unit for index in self.bins.open}
        return len(units - {0}) > _OPEN_UNITS

"""Sums gradients in fp32, over microbatches and data ranks, as autograd produces them."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from fmpt.ops import kernels
from fmpt.ops.pool import Pool
from fmpt.sharding.group import Wait
from fmpt.sharding.layout import Bucket, Layout, Weight
from fmpt.sharding.tape import REDUCE, Op, Tape

_OPEN_UNITS = 3  # unfinished units that may wait for a gradient before the oldest is sent anyway
_IN_FLIGHT = 1  # reductions that may still be travelling when backward goes on


class Reducer:
    """Gradients land in a whole-bucket *bin*, and a bin is sent when it is full.

    When `eager`, a bin takes one microbatch and is in the compute dtype. Half the bytes travel, the receiver adds them
    in fp32, and the whole gradient is never held. With one data rank there is nothing to add, so the bin is the sum.
    Otherwise bins are fp32 sums, sent in the last microbatch.
    """

    def __init__(self, layout: Layout, pool: Pool, tape: Tape, eager: bool) -> None:
        self.layout, self.pool, self.tape, self.eager = layout, pool, tape, eager
        self.group = layout.groups.data
        self.used = bytearray(len(layout.trained))
        self._kernels = kernels(layout.device)
        self._bins: dict[int, Tensor] = {}
        self._filled: set[int] = set()  # weights that have a value in an open bin
        self._packed: set[int] = set()  # open bins that were written whole
        self._awaited: dict[int, set[int]] = {}  # by bucket, the weights that this backward has not reached
        self._sending = False
        self._in_flight: deque[tuple[int, Wait, list[Tensor], Tensor]] = deque()
        self._sums: dict[int, Tensor] = {}
        # Two ranks that both need the whole sum send least by swapping whole bins.
        self._swap = self.group.size == 2 and "master" not in layout.sharded
        tape.players[REDUCE, 0] = self._send

    def begin(self, last: bool) -> None:
        """Get ready for one microbatch's backward."""
        self._sending = self.group.size > 1 and (self.eager or last)
        self._awaited.clear()

    def take(self, weight: Weight, grad: Tensor) -> None:
        bucket = self.layout.buckets[weight.bucket]
        self.used[weight.index] = True
        if bucket.index not in self._bins and weight.numel == bucket.size and grad.dtype == self._dtype(bucket):
            self._bins[bucket.index] = grad.view(-1)
        else:
            if bucket.index not in self._bins:
                self._bins[bucket.index] = self._new_bin(bucket)
            slot = self._bins[bucket.index][weight.offset : weight.offset + weight.numel]
            first = weight.index not in self._filled
            if slot.dtype == torch.float32:
                self._kernels.add(slot, (grad,), first)
            else:
                (slot.copy_ if first else slot.add_)(grad.view(-1))
        self._filled.add(weight.index)
        if self._sending:
            if bucket.index not in self._awaited:
                self._awaited[bucket.index] = {member.index for member in bucket.weights}
            self._awaited[bucket.index].discard(weight.index)
            self._send_ready()

    def take_together(self, bucket: Bucket, weights: Sequence[Weight], grads: Sequence[Tensor]) -> None:
        """After a backward: all the gradients that it gave one bucket, in one pass."""
        first = bucket.index not in self._bins
        if first:
            self._bins[bucket.index] = self._new_bin(bucket)
            self._packed.add(bucket.index)
        starts = []
        for weight in weights:
            starts.append(weight.offset)
            self.used[weight.index] = True
        self._kernels.pack(self._bins[bucket.index], starts, grads, first)

    def flush(self) -> None:
        """After a backward: send whatever is still open."""
        while self._sending and self._bins:
            self.tape.need(Op(REDUCE, 0, max(self._bins)))

    def settle(self, most: int = 0) -> None:
        """Add in what has been sent, until at most `most` reductions are in flight."""
        while len(self._in_flight) > most:
            index, wait, pieces, sent = self._in_flight.popleft()
            wait()
            first = index not in self._sums
            if first and sent.dtype == torch.float32 and "grads" not in self.layout.sharded:
                self._sums[index], first = sent, False  # this rank's own piece is in place already
                del pieces[self.group.rank]
            elif first:
                size = len(pieces[0]) if "master" in self.layout.sharded else len(sent)
                self._sums[index] = self.pool.empty(size, torch.float32, sent.device)
            self._kernels.add(self._target(index, len(pieces[0])), pieces, first)

    def sums(self) -> list[Tensor]:
        """Once the tape has ended: the sums over all data ranks, laid out like the masters."""
        buckets = self.layout.trainable
        if self.group.size == 1:
            return [self._close(bucket) for bucket in buckets]
        if "master" in self.layout.sharded:
            return [self._target(bucket.index, bucket.size // self.group.size) for bucket in buckets]
        for wait in [] if self._swap else [self.group.gather(self._sums[bucket.index]) for bucket in buckets]:
            wait()
        return [self._sums[bucket.index] for bucket in buckets]

    def _target(self, index: int, size: int) -> Tensor:
        total = self._sums[index]
        return total if len(total) == size else self.group.piece(total)

    def _dtype(self, bucket: Bucket) -> torch.dtype:
        return bucket.dtype if self.eager else torch.float32

    def _new_bin(self, bucket: Bucket) -> Tensor:
        return self.pool.empty(bucket.size, self._dtype(bucket), self.layout.device)

    def _close(self, bucket: Bucket) -> Tensor:
        if bucket.index in self._packed:
            self._packed.remove(bucket.index)
            return self._bins.pop(bucket.index)
        values = self._bins.pop(bucket.index) if bucket.index in self._bins else self._new_bin(bucket)
        for weight in bucket.weights:
            if weight.index not in self._filled:
                weight.within(values).zero_()
            self._filled.discard(weight.index)
        for gap in bucket.gaps:
            values[gap].zero_()
        self._awaited.pop(bucket.index, None)
        return values

    def _send_ready(self) -> None:
        while self._bins:
            upcoming = next((op for op in self.tape.ahead if op.kind == REDUCE), None)
            crowded = self.eager and len({self.layout.buckets[i].unit for i in self._bins} - {0}) > _OPEN_UNITS
            if upcoming and (crowded or self._awaited.get(upcoming.target) == set()):
                self.tape.need(upcoming)
            elif crowded:
                self.tape.need(Op(REDUCE, 0, next(iter(self._bins))))
            else:
                return

    def _send(self, index: int) -> None:
        self.settle(_IN_FLIGHT - 1)
        values = self._close(self.layout.buckets[index])
        send = self.group.exchange if self._swap else self.group.scatter
        wait, pieces = send(values, lambda size: self.pool.brief(size, values.dtype, values.device))
        self._in_flight.append((index, wait, pieces, values))

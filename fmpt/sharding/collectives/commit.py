"""The collectives of one update, which a rank that fails on the way to it must join all the same.

The first is a sum on the device, which no host waits for, of the ranks that have failed. If any has, the update is void
everywhere, so even a donated state survives. The all-gathers of the new weights follow, where the layout needs them.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from fmpt.runtime.scalars import as_number_on_cpu, as_tensor
from fmpt.sharding.comm.group import Wait
from fmpt.sharding.comm.vote import DummyCollective
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import Bucket


class Commit:
    """The collectives of one update. Once it is made, this rank must join them, if only with a dummy.

    `params` are those of the state before the update.
    """

    def __init__(self, params: Flat, pending_collectives: deque[DummyCollective]) -> None:
        self.layout = params.layout
        self._params = params
        self._pending_collectives = pending_collectives
        self._failures: Tensor | None = None
        self._begun = False
        self._unpublished: deque[Bucket] = deque()
        if self.layout.gathers_new_weights:
            self._unpublished.extend(self.layout.updated)
        self._waits: list[Wait] = []
        pending_collectives.append(self._issue_dummy)

    def begin(self, params: Flat) -> Any:
        """Give a flag that tells whether every rank has come this far. From here on `params` are written."""
        everyone = True
        if self.layout.mesh.ranks > 1:
            self._failures = self._count_failures(0)
            everyone = as_number_on_cpu(self._failures) == 0
        self._params = params
        self._begun = True
        return everyone

    def publish_next(self) -> None:
        """Start to all-gather the next bucket, of which this rank has written its part."""
        if self._unpublished:
            bucket = self._unpublished[0]
            self._waits.append(self.layout.shards_of(bucket).all_gather_into(self._params.stored[bucket.index]))
            self._unpublished.popleft()

    def end(self) -> None:
        """All-gather the buckets that are left, and wait for all."""
        self._pending_collectives.pop()
        self._publish_the_rest()

    def wrote(self) -> bool:
        """Tell, after an error, whether any value may have changed. On a GPU this waits for the device."""
        return self._begun and not self._failures

    def _count_failures(self, own: int) -> Tensor:
        return self.layout.mesh.world.sum(as_tensor(own, torch.int64, self.layout.device))

    def _publish_the_rest(self) -> None:
        while self._unpublished:
            self.publish_next()
        while self._waits:
            self._waits.pop()()

    def _issue_dummy(self) -> None:
        if self._failures is None:
            self._failures = self._count_failures(1)
            if self._failures == self.layout.mesh.ranks:
                return
        self._publish_the_rest()  # if the update is void, these are the old weights, written over themselves

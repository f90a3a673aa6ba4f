"""The small results that all ranks share after the passes: sums of squares, means, and the buffers of rank 0."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from fmpt.ops import kernels
from fmpt.sharding.comm.vote import DummyCollective
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import Layout


def squares(sums: Flat) -> Tensor:
    """Give this rank's part of the sum of squares. Over all ranks, each value counts once."""
    layout = sums.layout
    parts = []
    for bucket, total in zip(layout.trainable, sums.buckets, strict=True):
        if layout.is_primary_copy(bucket):
            parts.append(layout.own_share(bucket, total))
    return _sum_of_squares(parts, layout.device)


def squares_by_weight(sums: Flat) -> Tensor:
    """Give this rank's part of each trainable weight's sum of squares."""
    layout = sums.layout
    found = []
    for weight in layout.trained:
        bucket = layout.buckets[weight.bucket]
        part = sums.read(weight, layout.share(bucket))
        parts = []
        if layout.is_primary_copy(bucket) and len(part):
            parts.append(part)
        found.append(_sum_of_squares(parts, layout.device))
    return torch.stack(found)


def _sum_of_squares(parts: list[Tensor], device: torch.device) -> Tensor:
    if not parts:
        return torch.zeros((), dtype=torch.float64, device=device)
    return kernels(device).squares(parts)


class Totals:
    """One sum of `size` numbers over all ranks. Once it is made, this rank must join it, if only with a dummy."""

    def __init__(self, layout: Layout, size: int, pending_collectives: deque[DummyCollective]) -> None:
        self.layout = layout
        self.size = size
        self.pending_collectives = pending_collectives
        if layout.mesh.ranks > 1:
            pending_collectives.appendleft(self._issue_dummy)

    def add_up(self, means: list[Tensor], others: Sequence[Tensor] = ()) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Sum over the ranks. `means` are alike within a team, and count once for it. `others` count on every rank."""
        mesh = self.layout.mesh
        if mesh.ranks == 1:
            return means, others
        own = torch.stack([mean.double() for mean in means])
        if not mesh.leads_team:
            own.zero_()
        parts = [own] + [other.reshape(-1) for other in others]
        total = mesh.world.sum(torch.cat(parts))
        self.pending_collectives.popleft()
        first, *rest = total.split([len(part) for part in parts])
        summed = [new.view_as(old).to(old.dtype) for new, old in zip(rest, others, strict=True)]
        return list(first), summed

    def _issue_dummy(self) -> None:
        self.layout.mesh.world.sum(torch.zeros(self.size, dtype=torch.float64, device=self.layout.device))


class Buffers(Protocol):
    """A model's buffers on their way to all ranks."""

    @property
    def by_name(self) -> dict[str, Tensor]:
        """Give the buffers, which are right once `broadcast` has run."""

    def broadcast(self) -> None:
        """Send and receive them, without allocating anything."""


class SharedBuffers:
    """Gives every rank the buffers of rank `root`, in one message for each dtype. `broadcast` allocates nothing."""

    def __init__(self, layout: Layout, buffers: dict[str, Tensor], root: int = 0) -> None:
        self.layout = layout
        self.by_name = dict(buffers)
        self._root = root
        self._messages: list[Tensor] = []
        if layout.mesh.ranks == 1:
            return
        for dtype in dict.fromkeys(buffer.dtype for buffer in buffers.values()):
            alike = {name: buffer for name, buffer in buffers.items() if buffer.dtype == dtype}
            message = torch.cat([buffer.reshape(-1) for buffer in alike.values()])
            parts = message.split([buffer.numel() for buffer in alike.values()])
            for (name, buffer), part in zip(alike.items(), parts, strict=True):
                self.by_name[name] = part.view(buffer.shape)
            self._messages.append(message)

    def broadcast(self) -> None:
        """Send the root's buffers, or receive them."""
        for message in self._messages:
            self.layout.mesh.world.broadcast(message, self._root)

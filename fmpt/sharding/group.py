"""Collectives over one group of ranks. A group of one rank has the same interface and sends nothing."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fmpt.errors import RankError

Wait = Callable[[], Any]  # blocks until a collective has ended, and keeps its tensors alive until then
_FEW = 8  # up to this many ranks, direct sends have lower latency than gloo's collectives
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass(frozen=True)
class Group:
    """`host` carries votes, which must not wait for the device. `device` carries tensors.

    On the CPU both are one gloo group, and `direct` is set: sends between pairs of ranks replace gloo's own
    collectives, which are slower and copy more. Messages with different tags may pass each other.
    """

    rank: int = 0
    size: int = 1
    host: Any = None
    device: Any = None
    direct: bool = True
    tag: int = 0

    @cached_property
    def beside(self) -> "Group":
        """The same ranks, with messages that may pass this group's."""
        return replace(self, tag=self.tag + 2)

    def poll(self, numbers: Sequence[float]) -> Callable[[], list[list[float]]]:
        """Start to tell every rank these numbers. The result has one row a rank."""
        if self.size == 1:
            return lambda: [list(numbers)]
        rows = torch.tensor([numbers] * self.size, dtype=torch.float64, device="cpu")
        if self.size <= _FEW:
            pieces = rows.unbind()
            wait = self._swap(self.host, self.tag + 1, [pieces[self.rank]] * self.size, pieces)
        else:
            wait = _start(lambda: [_all_gather(rows.view(-1), rows[0].clone(), self.host, async_op=True)], rows)
        return lambda: (wait(), rows.tolist())[1]

    def share(self, value: Any) -> list[Any]:
        """Every rank's `value`, which travels as JSON."""
        data = bytearray(json.dumps(value).encode())
        if self.size == 1:
            return [json.loads(data)]
        pieces = [torch.empty(int(n), dtype=torch.uint8, device="cpu") for (n,) in self.poll([len(data)])()]
        pieces[self.rank] = torch.frombuffer(data, dtype=torch.uint8)
        self._swap(self.host, self.tag + 1, [pieces[self.rank]] * self.size, pieces)()
        return [json.loads(piece.numpy().tobytes()) for piece in pieces]

    def piece(self, whole: Tensor) -> Tensor:
        """This rank's equal part of a flat tensor."""
        return whole if self.size == 1 else whole.view(self.size, -1)[self.rank]

    def gather(self, whole: Tensor, mine: Tensor | None = None) -> Wait:
        """Start to fill the flat `whole` with every rank's piece. By default this rank's is in place already."""
        own = self.piece(whole)
        if not self.direct:
            source = own if mine is None else mine
            return _start(lambda: [_all_gather(whole, source, self.device, async_op=True)], whole, source)
        if mine is not None:
            own.copy_(mine)
        return self._swap(self.device, self.tag, [own] * self.size, whole.view(self.size, -1).unbind())

    def scatter(self, whole: Tensor, empty: Callable[[int], Tensor]) -> tuple[Wait, list[Tensor]]:
        """Start to send each rank its piece of `whole`. Gives the pieces that arrive here, in rank order.

        This is a reduce-scatter that leaves the sum to the caller, so 16-bit values travel and are added in fp32.
        """
        if not self.direct:
            inbox = empty(len(whole))
            wait = _start(lambda: [dist.all_to_all_single(inbox, whole, group=self.device, async_op=True)], whole)
            return wait, list(inbox.view(self.size, -1))
        outgoing = whole.view(self.size, -1).unbind()
        incoming = [piece if peer == self.rank else empty(len(piece)) for peer, piece in enumerate(outgoing)]
        return self._swap(self.device, self.tag, outgoing, incoming), incoming

    def exchange(self, mine: Tensor, empty: Callable[[int], Tensor]) -> tuple[Wait, list[Tensor]]:
        """Start to send all of the flat `mine` to every rank. Gives every rank's, in rank order."""
        if not self.direct:
            inbox = empty(self.size * len(mine))
            return self.gather(inbox, mine), list(inbox.view(self.size, -1))
        incoming = [mine if peer == self.rank else empty(len(mine)) for peer in range(self.size)]
        return self._swap(self.device, self.tag, [mine] * self.size, incoming), incoming

    def sum(self, values: Tensor, root: int | None = None) -> Tensor:
        """The sum over ranks, with the same bits on each. With a `root`, only that rank's result is the sum."""
        if self.size == 1 or not values.numel():
            return values
        if self.direct and root is None and (self.size == 2 or (self.size <= _FEW and values.numel() <= 1 << 16)):
            wait, pieces = self.exchange(values.contiguous().view(-1), values.new_empty)
            wait()
            return (pieces[0] + pieces[1] if self.size == 2 else torch.stack(pieces).sum(0)).view(values.shape)
        total = values.clone(memory_format=torch.contiguous_format)
        if root is None:
            _start(lambda: [dist.all_reduce(total, group=self.device, async_op=True)])()
        else:
            _start(lambda: [dist.reduce(total, group=self.device, group_dst=root, async_op=True)])()
        return total

    def broadcast(self, values: Tensor, root: int = 0) -> None:
        """Overwrite the contiguous `values` with those of rank `root`."""
        if self.size == 1 or not values.numel():
            return
        data = values.view(-1).view(torch.uint8)
        if not self.direct or self.size > _FEW:
            _start(lambda: [dist.broadcast(data, group=self.device, group_src=root, async_op=True)])()
        elif self.rank == root:
            _start(lambda: [self.device.send([data], peer, self.tag) for peer in range(self.size) if peer != root])()
        else:
            _start(lambda: [self.device.recv([data], root, self.tag)])()

    def _swap(self, group: Any, tag: int, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> Wait:
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        return _start(
            lambda: (
                [group.recv([incoming[peer]], peer, tag) for peer in peers]
                + [group.send([outgoing[peer]], peer, tag) for peer in peers]
            )
        )


def _start(post: Callable[[], list[Any]], *held: Tensor) -> Wait:
    works = _guarded(post)
    alive = list(held)

    def wait() -> None:
        while works:  # waiting twice for a gloo send would hang
            _guarded(works.pop().wait)
        alive.clear()

    return wait


class Disconnected(RankError):
    """A peer is gone, so nothing more can be agreed with it."""


def _guarded(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except RuntimeError as error:
        raise Disconnected(
            "Another rank exited, was killed or stopped answering; its own output has the cause. If its loader ended "
            f"early, give all ranks the same number of batches or use fmpt.fit. ({str(error)[:200]})"
        ) from error

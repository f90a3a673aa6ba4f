"""Collectives over one group of ranks. A group of one rank has the same interface and sends nothing.

Each method allocates all that it needs before it sends. So one that runs out of memory has sent nothing.
"""

import itertools
import json
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fmpt._compat import all_gather, reduce_scatter

WIDTH = 19  # every vote has this many numbers, so that ranks in different calls can still tell each other so
_MESSAGE = struct.Struct(f"{3 * WIDTH}d")
Wait = Callable[[], Any]  # blocks until a collective has ended, and keeps its tensors alive until then
Allocate = Callable[[int], Tensor]  # gives that many uninitialised values
# Up to about one machine's ranks, a message between each pair is fastest. Beyond, rings and trees send fewer.
FEW = 8
_SMALL = 1 << 16
NOTE = 1 << 12  # bytes in the first message of `send_object`
_SLIP = 1 << 10  # and in that of `trade_bytes`
_TENSORS, _VOTES, _ANNOUNCEMENTS = range(3)
TAGS = 3


class _Reduced(NamedTuple):
    """A vote as it travels: each number's minimum, maximum and sum so far. Its size does not grow with the ranks."""

    minima: Sequence[float]
    maxima: Sequence[float]
    sums: Sequence[float]

    def merged(self, other: "_Reduced") -> "_Reduced":
        """Combine the votes of two sets of ranks."""
        minima = list(map(min, self.minima, other.minima))
        maxima = list(map(max, self.maxima, other.maxima))
        return _Reduced(minima, maxima, list(map(add, self.sums, other.sums)))

    def message(self) -> Tensor:
        """Pack this into a tensor to send."""
        data = _MESSAGE.pack(*self.minima, *self.maxima, *self.sums)
        return torch.frombuffer(bytearray(data), dtype=torch.float64)

    @classmethod
    def read(cls, message: Tensor) -> "_Reduced":
        """Unpack a `message`."""
        values = message.tolist()
        return cls(values[:WIDTH], values[WIDTH : 2 * WIDTH], values[2 * WIDTH :])


class VoteResult:
    """What the ranks gave in a vote, by the name of each number."""

    def __init__(self, names: Iterable[str], reduced: _Reduced) -> None:
        self._names = list(names)
        self._reduced = reduced

    def min(self, name: str) -> float:
        """Give the least that any rank gave."""
        return self._reduced.minima[self._names.index(name)]

    def max(self, name: str) -> float:
        """Give the most that any rank gave."""
        return self._reduced.maxima[self._names.index(name)]

    def sum(self, name: str) -> float:
        """Give the sum over the ranks."""
        return self._reduced.sums[self._names.index(name)]

    def any(self, name: str) -> bool:
        """Tell whether any rank set this flag."""
        return self.max(name) > 0

    def agreed(self, name: str) -> bool:
        """Tell whether all ranks gave the same."""
        return self.min(name) == self.max(name)


@dataclass(frozen=True)
class Group:
    """Some ranks, and the collectives among them.

    `host` carries votes, which must not wait for the device. `device` carries tensors. On the CPU both are one gloo
    group. If it has few ranks, `direct` is set: sends between pairs of ranks replace gloo's own collectives, which are
    slower and copy more. Messages with different tags may pass each other.
    """

    rank: int = 0
    size: int = 1
    connections: Any = None
    host: Any = None
    device: Any = None
    direct: bool = True
    tag: int = 0

    def all_reduce_host(self, **numbers: float) -> VoteResult:
        """Hold a vote on the hosts. All ranks must name their numbers in one order, and all get the same bits."""
        values = list(numbers.values())
        if self.size == 1:
            return VoteResult(numbers, _Reduced(values, values, values))
        self.connections.votes += 1
        values += [0] * (WIDTH - len(values))
        return VoteResult(numbers, self._by_recursive_doubling(_Reduced(values, values, values)))

    def anywhere(self, flag: bool) -> bool:
        """Tell, by a vote on the hosts, whether any rank has this flag set."""
        return self.all_reduce_host(flag=flag).any("flag")

    def announce(self, *own: float) -> Callable[[], list[list[float]]]:
        """Start to tell each rank some numbers, directly. Unlike a vote it needs no relay, so the caller may go on."""
        numbers = torch.tensor([own] * self.size, dtype=torch.float64, device="cpu")
        pieces = numbers.unbind()
        wait = self._swap(self.host, _ANNOUNCEMENTS, [pieces[self.rank]] * self.size, pieces)

        def result() -> list[list[float]]:
            wait()
            return numbers.tolist()

        return result

    def all_gather_object(self, value: Any) -> list[Any]:
        """Give every rank's `value`, which travels as JSON. Its cost grows with the ranks, so a step does without."""
        return list(map(json.loads, self.all_gather_bytes(json.dumps(value).encode())))

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        """Give every rank's `data`. Their lengths may differ, so the ranks first vote on the longest."""
        if self.size == 1:
            return [data]
        message = len(data).to_bytes(8) + data
        longest = int(self.all_reduce_host(length=len(message)).max("length"))
        mine = _on_the_host(message.ljust(longest))
        everyones = _host_memory(self.size * longest, torch.uint8).view(self.size, longest)
        self._start(lambda: [all_gather(everyones.view(-1), mine, self.host)])()
        gathered = []
        for row in everyones.numpy():
            length = int.from_bytes(row[:8].tobytes())
            gathered.append(row[8 : 8 + length].tobytes())
        return gathered

    def trade_bytes(self, outgoing: Sequence[bytes]) -> list[bytes]:
        """Send each rank's host its own data, and give what each has sent. Short data takes one message."""
        messages = [(len(data).to_bytes(8) + data).ljust(_SLIP) for data in outgoing]
        heads = [_host_memory(_SLIP, torch.uint8) for _ in outgoing]
        self._swap(self.host, _ANNOUNCEMENTS, [_on_the_host(message[:_SLIP]) for message in messages], heads)()
        arrived = [head.numpy().tobytes() for head in heads]
        sizes = [8 + int.from_bytes(head[:8]) for head in arrived]
        peers = self._peers()
        inboxes = {peer: _host_memory(sizes[peer] - _SLIP, torch.uint8) for peer in peers if sizes[peer] > _SLIP}
        outboxes = {peer: _on_the_host(messages[peer][_SLIP:]) for peer in peers if len(messages[peer]) > _SLIP}

        def post() -> list[Any]:
            tag = self.tag + _ANNOUNCEMENTS
            receives = [self.host.recv([inbox], peer, tag) for peer, inbox in inboxes.items()]
            return receives + [self.host.send([outbox], peer, tag) for peer, outbox in outboxes.items()]

        self._start(post)()
        for peer, inbox in inboxes.items():
            arrived[peer] += inbox.numpy().tobytes()
        found = [message[8:size] for message, size in zip(arrived, sizes, strict=True)]
        found[self.rank] = outgoing[self.rank]
        return found

    def union(self, values: Iterable[Any]) -> list[Any]:
        """Give all ranks' `values`, each once, in the order of the ranks. A list among them arrives as a tuple."""
        found = []
        for of_one_rank in self.all_gather_object(list(values)):
            for value in of_one_rank:
                if isinstance(value, list):
                    value = tuple(value)
                found.append(value)
        return list(dict.fromkeys(found))

    def piece(self, whole: Tensor) -> Tensor:
        """Give this rank's equal part of a flat tensor."""
        if self.size == 1:
            return whole
        return whole.view(self.size, -1)[self.rank]

    def all_gather_into(self, whole: Tensor, mine: Tensor | None = None) -> Wait:
        """Start to fill the flat `whole` with every rank's piece. By default this rank's is in place already."""
        if not self.direct:
            target = whole.view(torch.uint8)  # NCCL has no int16
            if mine is None:
                source = self.piece(target)
            else:
                source = mine.view(torch.uint8)
            return self._start(lambda: [all_gather(target, source, self.device)], target, source)
        own = self.piece(whole)
        if mine is not None:
            own.copy_(mine)
        return self._swap(self.device, _TENSORS, [own] * self.size, whole.view(self.size, -1).unbind())

    def scatter(self, whole: Tensor, empty: Allocate) -> tuple[Wait, list[Tensor]]:
        """Start a reduce-scatter that leaves the sum to the caller, so that 16 bits travel and fp32 is added.

        Gives the terms of this rank's piece. One tensor may hold several terms, end to end.
        """
        if self.direct:
            outgoing = whole.view(self.size, -1).unbind()
            incoming = self._inboxes(outgoing[self.rank], empty)
            terms = [incoming[rank] for rank in (self.rank, *self._peers())]
            return self._swap(self.device, _TENSORS, outgoing, incoming), terms
        inbox = empty(len(whole))
        wait = self._start(lambda: [dist.all_to_all_single(inbox, whole, group=self.device, async_op=True)], whole)
        return wait, [inbox]

    def exchange(self, mine: Tensor, empty: Allocate) -> tuple[Wait, list[Tensor]]:
        """Start to send all of the flat `mine` to every rank. Gives every rank's in rank order, perhaps end to end."""
        if self.direct:
            incoming = self._inboxes(mine, empty)
            return self._swap(self.device, _TENSORS, [mine] * self.size, incoming), incoming
        inbox = empty(self.size * len(mine))
        return self.all_gather_into(inbox, mine), [inbox]

    def all_to_all(
        self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[Tensor]], device: Any
    ) -> Wait:
        """Get ready to send each rank its contiguous tensors, and fill those from it. Only the result sends."""
        own = list(zip(incoming[self.rank], outgoing[self.rank], strict=True))
        outgoing = [() if rank == self.rank else tensors for rank, tensors in enumerate(outgoing)]
        incoming = [() if rank == self.rank else tensors for rank, tensors in enumerate(incoming)]
        sent = list(map(_total_bytes, outgoing))
        expected = list(map(_total_bytes, incoming))
        parts = list(map(_bytes, itertools.chain.from_iterable(outgoing)))
        outbox = torch.cat([torch.empty(0, dtype=torch.uint8, device=device), *parts])
        inbox = outbox.new_empty(sum(expected))
        targets = list(map(_bytes, itertools.chain.from_iterable(incoming)))

        def send() -> None:
            self._start(lambda: [dist.all_to_all_single(inbox, outbox, expected, sent, self.device, async_op=True)])()
            arrivals = inbox.split([len(target) for target in targets])
            for target, arrived in zip(targets, arrivals, strict=True):
                target.copy_(arrived)
            for target, source in own:
                _bytes(target).copy_(_bytes(source))

        return send

    def reduce_scatter(self, whole: Tensor) -> Wait:
        """Start to sum the flat `whole` over the ranks, into this rank's piece of it."""
        own = self.piece(whole)
        return self._start(lambda: [reduce_scatter(own, whole, self.device)], whole)

    def all_reduce(self, whole: Tensor) -> Wait:
        """Start to sum the contiguous `whole` over the ranks, in place."""
        return self._start(lambda: [dist.all_reduce(whole, group=self.device, async_op=True)], whole)

    def all_gather(self, values: Tensor) -> Tensor:
        """Give every rank's `values`, along a new first dimension."""
        stacked = values.new_empty((self.size, *values.shape))
        if stacked.numel():
            self.all_gather_into(stacked.view(-1), values.resolve_conj().resolve_neg().contiguous().view(-1))()
        return stacked

    def trade(self, values: Tensor) -> Tensor:
        """Send each rank its equal part of the contiguous `values`. Gives the parts from all ranks, in their places."""
        arrived = torch.empty_like(values)
        outgoing = _bytes(values)
        incoming = _bytes(arrived)
        if self.direct:
            self.piece(incoming).copy_(self.piece(outgoing))
            self._swap(self.device, _TENSORS, outgoing.chunk(self.size), incoming.chunk(self.size))()
        else:
            self._start(lambda: [dist.all_to_all_single(incoming, outgoing, group=self.device, async_op=True)])()
        return arrived

    def sum(self, values: Tensor, root: int | None = None) -> Tensor:
        """Sum over the ranks, with the same bits on each. With a `root`, only that rank's result is the sum."""
        if self.size == 1 or not values.numel():
            return values
        total = values.new_empty(values.shape)
        if root is not None:
            total.copy_(values)
            self._start(lambda: [dist.reduce(total, group=self.device, group_dst=root, async_op=True)])()
        elif self.direct and self.size == 2:
            wait, terms = self.exchange(values.contiguous().view(-1), lambda size: total.view(-1))
            wait()
            first, second = terms
            torch.add(first, second, out=total.view(-1))
        elif self.direct and values.numel() <= _SMALL:
            torch.sum(self.all_gather(values), 0, out=total)
        else:
            self.all_reduce(total.copy_(values))()
        return total

    def broadcast(self, values: Tensor, root: int = 0) -> None:
        """Overwrite the contiguous `values` with those of rank `root`."""
        if self.size == 1 or not values.numel():
            return
        data = _bytes(values)
        if not self.direct:
            self._start(lambda: [dist.broadcast(data, group=self.device, group_src=root, async_op=True)])()
        elif self.rank == root:
            self._start(lambda: [self.device.send([data], peer, self.tag) for peer in self._peers()])()
        else:
            self._start(lambda: [self.device.recv([data], root, self.tag)])()

    def send(self, values: Tensor) -> Wait:
        """Start to send the contiguous `values` to the other rank, in a group of two."""
        data = _bytes(values)
        return self._start(lambda: [dist.isend(data, group=self.device, group_dst=1 - self.rank)], data)

    def receive(self, values: Tensor) -> Wait:
        """Start to fill the contiguous `values` with what the other rank sends, in a group of two."""
        data = _bytes(values)
        return self._start(lambda: [dist.irecv(data, group=self.device, group_src=1 - self.rank)], data)

    def send_object(self, value: Any) -> Wait:
        """Start to send JSON to the other rank's host, in a group of two. A short text takes one message."""
        text = json.dumps(value).encode()
        message = len(text).to_bytes(8) + text
        data = _on_the_host(message.ljust(NOTE))
        parts = [part for part in data.tensor_split([NOTE]) if len(part)]
        return self._start(lambda: [self.host.send([part], 1 - self.rank, _ANNOUNCEMENTS) for part in parts], data)

    def recv_object(self) -> Any:
        """Wait for what the other rank gave to `send_object`."""
        message = self._recv_bytes(NOTE)
        size = 8 + int.from_bytes(message[:8])
        if size > NOTE:
            message += self._recv_bytes(size - NOTE)
        return json.loads(message[8:])

    def _recv_bytes(self, size: int) -> bytes:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        self._start(lambda: [self.host.recv([data], 1 - self.rank, _ANNOUNCEMENTS)])()
        return data.numpy().tobytes()

    def _peers(self) -> list[int]:
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def _inboxes(self, own: Tensor, empty: Allocate) -> list[Tensor]:
        inboxes = [empty(len(own)) for _ in self._peers()]
        inboxes.insert(self.rank, own)
        return inboxes

    def _by_recursive_doubling(self, reduced: _Reduced) -> _Reduced:
        """Reduce a vote over the ranks, in log2(size) rounds of one message."""
        core = 1 << (self.size.bit_length() - 1)  # the ranks beyond this power of two vote through a proxy
        if self.rank >= core:
            return self._trade(reduced, self.rank - core)
        has_client = self.rank + core < self.size
        if has_client:
            inbox = reduced.message()
            self._start(lambda: [self.host.recv([inbox], self.rank + core, self.tag + _VOTES)])()
            reduced = reduced.merged(_Reduced.read(inbox))
        for bit in range(core.bit_length() - 1):
            reduced = reduced.merged(self._trade(reduced, self.rank ^ (1 << bit)))
        if has_client:
            outbox = reduced.message()
            self._start(lambda: [self.host.send([outbox], self.rank + core, self.tag + _VOTES)])()
        return reduced

    def _trade(self, reduced: _Reduced, peer: int) -> _Reduced:
        mine = reduced.message()
        tag = self.tag + _VOTES
        theirs = _host_memory(mine.nbytes, mine.dtype)
        self._start(lambda: [self.host.recv([theirs], peer, tag), self.host.send([mine], peer, tag)])()
        return _Reduced.read(theirs)

    def _swap(self, group: Any, channel: int, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> Wait:
        def post() -> list[Any]:
            receives = [group.recv([incoming[peer]], peer, self.tag + channel) for peer in self._peers()]
            sends = [group.send([outgoing[peer]], peer, self.tag + channel) for peer in self._peers()]
            return receives + sends

        return self._start(post)

    def _start(self, post: Callable[[], list[Any]], *tensors: Tensor) -> Wait:
        """`post` lists its receives first: gloo never ends a send that it had begun when the connection closed."""
        if self.size == 1:
            return lambda: None
        works = self.connections.start(post)
        alive = list(tensors)

        def wait() -> None:
            while works:  # waiting twice for a gloo send would hang
                self.connections.wait(works.pop(0))
            alive.clear()

        return wait


def _host_memory(nbytes: int, dtype: torch.dtype) -> Tensor:
    """Allocate past torch, so that ranks can still tell each other when its allocator has failed."""
    return torch.frombuffer(bytearray(nbytes), dtype=dtype)


def _on_the_host(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _total_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


ALONE = Group()

"""The order of collectives that a call starts with: the one its layout expects, or one that an earlier call took."""

import itertools
import mmap
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from fmpt.sharding.comm.mesh import STAGE, Mesh
from fmpt.sharding.comm.sequencer import DONE, MEET, Kind, Op

_LEFT_OVER = 1 << 21  # bytes that a failed call may still hold, such as its losses so far
_MOST = 256  # orders kept. Under tensor parallelism each shape of batch has its own.


def prefetched(order: Sequence[Op], depth: int) -> list[Op]:
    """Move each all-gather in `order` forward by `depth` of them, so that it travels while others are used."""
    moved: list[Op] = []
    for are_votes, ops in itertools.groupby(order, DONE.__eq__):
        if are_votes:  # nothing moves past the vote that ends a part of the call
            moved += ops
        else:
            moved += _prefetched_part(list(ops), depth)
    return moved


def _prefetched_part(order: Sequence[Op], depth: int) -> list[Op]:
    gathers = (op for op in order if op.kind == Kind.GATHER)
    moved = list(itertools.islice(gathers, depth))
    for op in order:
        if op.kind == Kind.GATHER:
            moved += itertools.islice(gathers, 1)
        else:
            moved.append(op)
    return moved


def path_digest(used: Iterable[Op]) -> int:
    """Give a number that is equal on ranks that took one path.

    Tensor-parallel collectives may differ between grids, and are left out.
    """
    path = [(op.kind, op.model, op.target) for op in used if op.kind != Kind.SPLIT]
    return _short_hash(tuple(path))


class RecordedOrders:
    """What calls of each kind needed, where the layout could not predict it. All ranks record at the same points.

    An order that fails once is not recorded again, since a miss costs more than starting from the layout's. One that
    only lacked a meeting is: a call that has no use for a meeting passes it with one vote.
    """

    def __init__(self) -> None:
        self._orders: dict[Hashable, Sequence[Op] | None] = {}
        self.version = 0  # equal on ranks that have recorded the same

    def balance(self, mesh: Mesh) -> int:
        """Give a number that adds up to 0 over all ranks, if those that share an order have recorded the same."""
        return mesh.balance(self.version, *STAGE)

    def get(self, key: Hashable) -> Sequence[Op] | None:
        """Give the order for calls of this `key`, if one is recorded and has not failed."""
        return self._orders.get(key)

    def record(self, key: Hashable, used: Sequence[Op]) -> None:
        """Keep `used` as the order for `key`, unless that has had one with as many meetings. The oldest makes room."""
        if key in self._orders and not self.lacks_a_meeting(key, used):
            return
        if key not in self._orders and len(self._orders) == _MOST:
            del self._orders[next(iter(self._orders))]
        self._orders[key] = used
        self.version = _short_hash((self.version, key, path_digest(used)))

    def lacks_a_meeting(self, key: Hashable, used: Sequence[Op]) -> bool:
        """Tell whether `key` has an order, with fewer meetings than `used`."""
        order = self.get(key)
        return order is not None and order.count(MEET) < used.count(MEET)

    def distrust(self, key: Hashable) -> None:
        """Drop the order for `key`, and record no other for it."""
        self._orders[key] = None
        self.version = _short_hash((self.version, key))

    def forget(self) -> None:
        """Drop all orders."""
        self._orders.clear()
        self.version = 0


def _short_hash(value: Hashable) -> int:
    """Hash to few enough bits for a vote to add them up exactly."""
    return hash(value) % (1 << 32)


class DummyBuffer:
    """Memory for the dummy collectives of a rank that has failed, perhaps for lack of memory.

    Pages of host memory cost nothing until they are touched, so they are held. On a GPU that would be a waste. There
    the allocation only shows that the largest message fits, as it will again once a failed call has unwound.
    """

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes = nbytes
        self.device = device
        self._memory: Tensor | None = None
        if nbytes and device.type == "cpu":
            self._memory = torch.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype=torch.uint8)
        elif nbytes:
            torch.empty(nbytes + min(nbytes, _LEFT_OVER), dtype=torch.uint8, device=device)

    def take(self, size: int, dtype: torch.dtype) -> Tensor:
        """Give room for `size` values. Every buffer is the same memory, since no value matters."""
        if self._memory is None:
            self._memory = torch.zeros(self.nbytes, dtype=torch.uint8, device=self.device)
        return self._memory[: size * dtype.itemsize].view(dtype)

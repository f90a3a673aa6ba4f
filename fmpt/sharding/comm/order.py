"""The order that a call starts with: the layout's prediction, or what an earlier call turned out to need."""

import itertools
import mmap
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from fmpt.sharding.comm.mesh import STAGE, Mesh
from fmpt.sharding.comm.sequencer import DONE, Kind, Op

_MOST = 256  # orders kept. Under tensor parallelism each shape of batch has its own.


def prefetched(order: Sequence[Op], depth: int) -> list[Op]:
    """`order`, with each gather moved forward by `depth` gathers, so that it travels while earlier ones are used."""
    if DONE in order:
        parts = itertools.groupby(order, DONE.__eq__)
        return [op for are_votes, ops in parts for op in (ops if are_votes else prefetched(list(ops), depth))]
    gathers = (op for op in order if op.kind == Kind.GATHER)
    moved = list(itertools.islice(gathers, depth))
    for op in order:
        if op.kind == Kind.GATHER:
            moved += itertools.islice(gathers, 1)
        else:
            moved.append(op)
    return moved


def path_digest(used: Iterable[Op]) -> int:
    """Equal on ranks that took one path. Tensor-parallel collectives may differ between grids, and are left out."""
    return _short_hash(tuple(op[:3] for op in used if op.kind != Kind.SPLIT))


class RecordedOrders:
    """What calls of each kind needed, where the layout could not predict it. All ranks learn at the same moments.

    An order that fails once is not learnt again, since a miss costs more than starting from the layout's.
    """

    def __init__(self) -> None:
        self._orders: dict[Hashable, Sequence[Op] | None] = {}
        self.version = 0  # equal on ranks that have learnt the same

    def balance(self, mesh: Mesh) -> int:
        """Give a number that adds up to 0 over all ranks, if those that share an order have recorded the same."""
        return mesh.balance(self.version, *STAGE)

    def get(self, key: Hashable) -> Sequence[Op] | None:
        return self._orders.get(key)

    def record(self, key: Hashable, used: Sequence[Op]) -> None:
        if key in self._orders:
            return
        if len(self._orders) == _MOST:
            del self._orders[next(iter(self._orders))]
        self._orders[key] = used
        self.version = _short_hash((self.version, key, path_digest(used)))

    def distrust(self, key: Hashable) -> None:
        self._orders[key] = None
        self.version = _short_hash((self.version, key))

    def forget(self) -> None:
        self._orders.clear()
        self.version = 0


def _short_hash(value: Hashable) -> int:
    """Few enough bits for a vote to add them up exactly."""
    return hash(value) % (1 << 32)


class DummyBuffer:
    """Pages of host memory cost nothing until they are touched, so they are held. On a GPU that would be a waste.

    There the allocation only shows that the largest message fits, as it will again once a failed call has unwound.
    """

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes, self.device = nbytes, device
        self._memory: Tensor | None = None
        if nbytes and device.type == "cpu":
            self._memory = torch.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype=torch.uint8)
        elif nbytes:
            torch.empty(nbytes, dtype=torch.uint8, device=device)

    def take(self, size: int, dtype: torch.dtype) -> Tensor:
        """Every buffer is the same memory, since no value matters."""
        if self._memory is None:
            self._memory = torch.zeros(self.nbytes, dtype=torch.uint8, device=self.device)
        return self._memory[: size * dtype.itemsize].view(dtype)

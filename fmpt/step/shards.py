"""`step.shard`, and what a step remembers of it: that fmpt has cut these rows from a batch, and from which."""

import math
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fmpt.errors import BatchError
from fmpt.runtime.batch import Microbatches, checksum, shapes
from fmpt.runtime.rows import cut, rows
from fmpt.runtime.rows.leaves import leaves, map_leaves
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.vote import digest

_SAMPLED = 1 << 14  # values of each leaf that the ranks compare


class Origin(NamedTuple):
    """The batch that a shard was cut from."""

    mark: int  # above 0, and equal on ranks that had the same batch
    sizes: frozenset[int]  # of the ranks' shards, unless all rows went to one
    own_rows: int
    whole: Any = None


class Shards:
    """The shards that a step has given out."""

    def __init__(self) -> None:
        self.reads_gpus = True  # until a call has ended, since that makes the host wait
        self._origins = WeakIdKeyDictionary()  # by a shard's first tensor
        self._last: Origin | None = None

    def own_rows(self, batch: Any, mesh: Mesh) -> Any:
        """Give this rank's rows of a batch, or of each piece of a `Microbatches`."""
        if mesh.data_ranks == 1:
            return batch
        pieces = _pieces(batch)
        own = [cut(piece, mesh.data_ranks, [mesh.data_rank])[0] for piece in pieces]
        sizes = frozenset(size for piece in pieces for size in _sizes(rows(piece), mesh.data_ranks))
        self._last = Origin(self._mark(pieces), sizes, sum(map(rows, own)))
        if (tensor := _first_tensor(own)) is not None and tensor is not _first_tensor(pieces):
            self._origins[tensor] = self._last._replace(whole=pieces[0])
        if isinstance(batch, Microbatches):
            return Microbatches(own)
        return own[0]

    def origin(self, batch: Any) -> Origin | None:
        """Tell where a call's batch came from. One that was copied or moved on its way is known by its rows."""
        last = self._last
        self._last = None
        if last is None and not self._origins:
            return None
        pieces = _pieces(batch)
        tensor = _first_tensor(pieces)
        if tensor is not None and tensor in self._origins:
            return self._origins[tensor]
        if last is not None and last.own_rows == sum(map(rows, pieces)):
            return last
        return None

    def _mark(self, pieces: list[Any]) -> int:
        def sampled(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or leaf.is_sparse:
                return leaf
            if not leaf.is_cpu and not self.reads_gpus:
                return None
            stride = leaf.numel() // _SAMPLED + 1
            while math.gcd(stride, leaf.numel()) > 1 and leaf.numel():  # or it would meet the same places in each row
                stride += 1
            return leaf.reshape(-1)[::stride]

        return digest(repr((shapes(pieces), checksum([map_leaves(sampled, pieces)])))) + 1


def differing_batches() -> BatchError:
    """Make the error for ranks that have cut their shards from different batches."""
    return BatchError(
        "step.shard was given a different batch on each rank, so some rows would be trained on twice and others never. "
        "Give all ranks the same batches: seed the loader alike, with generator=torch.Generator().manual_seed(0). Or "
        "let each rank read its own rows, with a DistributedSampler, and pass those to the step without step.shard."
    )


def _pieces(batch: Any) -> list[Any]:
    return list(batch) if isinstance(batch, Microbatches) else [batch]


def _sizes(count: int, ranks: int) -> set[int]:
    return {count // ranks, math.ceil(count / ranks)} - {0, count}


def _first_tensor(pieces: list[Any]) -> Tensor | None:
    for _, leaf in leaves(pieces[:1]):
        if isinstance(leaf, Tensor) and leaf.ndim:
            return leaf
    return None

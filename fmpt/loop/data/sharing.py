"""How the ranks share a run's loader: whether they read different rows, and which random numbers each draws."""

import warnings
from typing import Any, NamedTuple

import torch
from torch.utils.data import DistributedSampler

from fmpt.loop.data.loaders import (
    DataPosition,
    can_be_tried,
    generator_states,
    has_examples,
    is_a_function,
    parts_of,
    source_of,
    undisturbed,
)
from fmpt.loop.data.reader import Reader, Streams
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.vote import Vote, digest


class Sharing(NamedTuple):
    """How this rank reads."""

    readers: int  # the ranks that read different rows
    streams: Streams


def sharing_of(loader: Any, shard: bool, mesh: Mesh) -> Sharing:
    """Find out how the ranks share a loader. Collective.

    Ranks with rows of their own augment them differently. Where a loader's order cannot be told from its augmentation,
    ranks draw alike if the user has seeded them alike.
    """
    if shard or mesh.data_ranks == 1:
        return Sharing(1, Streams())
    if is_a_function(loader):
        return Sharing(mesh.data_ranks, Streams(order=mesh.data_rank))
    with Vote(mesh.world, "fmpt.fit") as vote:
        is_divided = any(isinstance(part, DistributedSampler) and part.num_replicas > 1 for part in parts_of(loader))
        vote.submit(
            seed=digest(str(torch.initial_seed())), divided=is_divided, examples=has_examples(source_of(loader))
        )
    as_seeded = 0 if vote.result.agreed("seed") else mesh.data_rank
    own = mesh.data_rank + 1  # in stream 0, examples would draw from the numbers of the order
    is_divided = vote.result.any("divided")
    if not vote.result.min("examples"):
        return Sharing(mesh.data_ranks, Streams(as_seeded, own if is_divided else as_seeded))
    if is_divided or not _begin_alike(loader, mesh):
        return Sharing(mesh.data_ranks, Streams(0, own))
    warn_of_the_same_rows()
    return Sharing(1, Streams(as_seeded, as_seeded))


def first_position(key: int, loader: Any, shard: bool, mesh: Mesh) -> DataPosition:
    """Give where a new run begins. Ranks that must read the same batches all take rank 0's generators. Collective."""
    if mesh.ranks == 1 or (mesh.data_ranks > 1 and not shard):
        return DataPosition(key)
    with Vote(mesh.world, "fmpt.fit"):
        states = generator_states(loader) if mesh.rank == 0 else None
    return DataPosition(key, generators=mesh.world.all_gather_object(states)[0])


def warn_of_the_same_rows() -> None:
    """Say that the ranks duplicate each other's work."""
    warnings.warn(
        "Every rank reads the same rows, so the ranks add cost and no data. Pass shard=True, or give each its own with "
        "DistributedSampler(dataset, step.data_ranks, step.data_rank).",
        stacklevel=5,
    )


def first_checksum(loader: Any, position: DataPosition) -> int:
    """Give the checksum of the batch that the pass at `position` begins with if all ranks draw alike."""
    reader = Reader(loader, position, Streams())
    with undisturbed(loader):
        try:
            return reader.first_checksum()
        finally:
            reader.close()


def _begin_alike(loader: Any, mesh: Mesh) -> bool:
    with Vote(mesh.world, "fmpt.fit") as vote:
        vote.submit(checksum=first_checksum(loader, DataPosition(0)) if can_be_tried(loader) else 0)
    return vote.result.agreed("checksum") and bool(vote.result.max("checksum"))

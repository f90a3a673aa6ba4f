"""Serves what optimizers ask of the other ranks, for several weights at once: sums, and work on whole weights.

Each function takes the requests, allocates all that it needs, and gives a function that communicates. The ranks vote
between the two, so that none is left waiting for one that has failed.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt.runtime import rng
from fmpt.sharding.comm.mesh import REPLICA, STAGE, Mesh
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout import split
from fmpt.sharding.layout.shard import Piece, span_of


class Sum(NamedTuple):
    """A request for the sum of a tensor over all ranks."""

    term: Tensor  # this rank's

    def __repr__(self) -> str:
        return f"a sum of shape {list(self.term.shape)}"


class Argument(NamedTuple):
    """One tensor for the function of an `OnFullTensors`."""

    tensor: Tensor
    is_piece: bool  # else it is whole on every rank
    comes_back: bool


class OnFullTensors(NamedTuple):
    """A request to run `function` on whole tensors, of which this rank holds pieces."""

    piece: Piece
    function: Callable[..., Any]
    arguments: list[Argument]

    def __repr__(self) -> str:
        arguments = [(each.tensor.dtype, each.is_piece, each.comes_back) for each in self.arguments]
        return f"{self.piece.weight.name} whole, as {arguments}"


def add_up(mesh: Mesh, sums: Sequence[Sum]) -> Callable[[], list[Tensor]]:
    """Get ready to sum all terms over the ranks, in one message."""
    terms = [each.term for each in sums]
    if mesh.ranks == 1 or not terms:
        return lambda: terms
    message = torch.cat([term.view(-1) for term in terms])
    parts = message.split([term.numel() for term in terms])
    totals = [part.view_as(term) for part, term in zip(parts, terms, strict=True)]

    def communicate() -> list[Tensor]:
        mesh.world.all_reduce(message)()
        return totals

    return communicate


def run_on_full_tensors(mesh: Mesh, jobs: Sequence[OnFullTensors], call: str, key: int) -> Callable[[], None]:
    """Get ready to run each job on one rank. Pieces travel straight to it and back. `key` seeds what a job draws."""
    if not jobs:
        return lambda: None
    if mesh.ranks == 1:
        return functools.partial(_run_here, jobs, key)
    owners = _shared_out(jobs, mesh)
    own = []
    for job, owner in zip(jobs, owners, strict=True):
        if owner == mesh.rank:
            own.append(_Assembly(job, mesh))
    outgoing: list[list[Tensor]] = [[] for _ in range(mesh.ranks)]
    returning: list[list[Tensor]] = [[] for _ in range(mesh.ranks)]
    for job, owner in zip(jobs, owners, strict=True):
        for argument in job.arguments:
            values = job.piece.flat(argument.tensor) if argument.is_piece else argument.tensor
            if argument.is_piece and _sends(job.piece, mesh, _everyone(mesh)[owner]):
                outgoing[owner].append(values)
            if argument.comes_back:
                returning[owner].append(values)
    incoming = [_inboxes(own, sender) for sender in _everyone(mesh)]
    device = jobs[0].piece.layout.device
    there = mesh.world.all_to_all(outgoing, incoming, device)

    def communicate() -> None:
        there()
        with Vote(mesh.world, call):
            for job in own:
                job.run(key)
            results = [_results(own, receiver) for receiver in _everyone(mesh)]
            back = mesh.world.all_to_all(results, returning, device)
        back()

    return communicate


def _run_here(jobs: Sequence[OnFullTensors], key: int) -> None:
    for job in jobs:
        shape = job.piece.weight.shape
        full_tensors = []
        for argument in job.arguments:
            if argument.is_piece:
                full_tensors.append(argument.tensor.view(shape))
            else:
                full_tensors.append(argument.tensor)
        _call(job, full_tensors, key)


def _call(job: OnFullTensors, full_tensors: list[Tensor], key: int) -> None:
    with rng.borrowed(job.piece.layout.device) as seed:
        seed(rng.derive(key, job.piece.weight.name))
        job.function(*full_tensors)


class _Assembly:
    """A job on the rank that runs it."""

    def __init__(self, job: OnFullTensors, mesh: Mesh) -> None:
        self.job = job
        self.mesh = mesh
        self.weight = job.piece.weight
        self._parts: list[dict[split.Cell, Tensor]] = []  # for each argument, each grid cell's flattened part
        for argument in job.arguments:
            parts = {}
            if argument.is_piece:
                for cell in split.owners(self.weight.split):
                    parts[cell] = argument.tensor.new_empty(self.weight.numel)
            self._parts.append(parts)

    def inboxes(self, sender: Mesh) -> list[Tensor]:
        """Give the memory for the pieces that `sender` sends."""
        if not _sends(self.job.piece, sender, self.mesh):
            return []
        return [self._own_values(parts, sender) for parts in self._parts if parts]

    def run(self, key: int) -> None:
        """Put the whole tensors together, run the job on them, and cut them up again."""
        weight = self.weight
        full_tensors = []
        for argument, parts in zip(self.job.arguments, self._parts, strict=True):
            if parts:
                shaped = {cell: part.view(weight.local_shape) for cell, part in parts.items()}
                full_tensors.append(split.assemble(weight.shape, weight.split, shaped.__getitem__))
            else:
                full_tensors.append(argument.tensor)
        _call(self.job, full_tensors, key)
        if not weight.split:  # the whole tensors are views of the parts
            return
        for whole, parts in zip(full_tensors, self._parts, strict=True):
            for cell in parts:
                parts[cell] = split.take(whole, weight.split, cell).view(-1)

    def results(self, receiver: Mesh) -> list[Tensor]:
        """Give the values that go back to `receiver`."""
        found = []
        for argument, parts in zip(self.job.arguments, self._parts, strict=True):
            if not argument.comes_back:
                continue
            if parts:
                found.append(self._own_values(parts, receiver))
            else:
                found.append(argument.tensor)
        return found

    def _own_values(self, parts: dict[split.Cell, Tensor], mesh: Mesh) -> Tensor:
        cell = split.first_alike(self.weight.split, mesh.place)
        return parts[cell][span_of(self.job.piece.layout, self.weight, mesh)]


def _inboxes(jobs: Sequence[_Assembly], sender: Mesh) -> list[Tensor]:
    inboxes = []
    for job in jobs:
        inboxes += job.inboxes(sender)
    return inboxes


def _results(jobs: Sequence[_Assembly], receiver: Mesh) -> list[Tensor]:
    results = []
    for job in jobs:
        results += job.results(receiver)
    return results


def _sends(piece: Piece, sender: Mesh, owner: Mesh) -> bool:
    """Tell whether `sender` sends its piece.

    Of the ranks that hold the same values, the one in line with the owner does.
    """
    bucket = piece.layout.buckets[piece.weight.bucket]
    sender = piece.layout.mesh_of(bucket, sender)
    owner = piece.layout.mesh_of(bucket, owner)
    if (sender.stage, sender.index(REPLICA)) != (owner.stage, owner.index(REPLICA)):
        return False
    if "master" not in piece.layout.sharded and sender.shard != owner.shard:
        return False
    return all(axis in bucket.axes or sender.cell[axis] == owner.cell[axis] for axis in range(2))


def _shared_out(jobs: Sequence[OnFullTensors], mesh: Mesh) -> list[int]:
    """Choose each job's rank: the dearest job first, each to the idlest rank of a stage that holds it.

    A job costs a product of matrices.
    """
    costs = [job.piece.weight.size.numel() * min(job.piece.weight.shape, default=1) for job in jobs]
    loads = [0] * mesh.ranks
    owners = [0] * len(jobs)
    by_stage = mesh.members(*STAGE)
    for at in sorted(range(len(jobs)), key=costs.__getitem__, reverse=True):
        piece = jobs[at].piece
        stage = piece.layout.buckets[piece.weight.bucket].stages[0]
        owners[at] = min(by_stage[stage], key=loads.__getitem__)
        loads[owners[at]] += costs[at]
    return owners


@functools.cache
def _everyone(mesh: Mesh) -> list[Mesh]:
    """Give the mesh as each rank sees it."""
    return [replace(mesh, rank=rank) for rank in range(mesh.ranks)]

"""Serves what optimizers ask of the other ranks, for several weights at once: sums, and work on whole weights.

Each function takes the requests, allocates all that it needs, and gives a function that communicates. The ranks vote
between the two, so that none is left waiting for one that has failed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt.runtime import rng
from fmpt.sharding.comm.mesh import REPLICA, STAGE, Mesh
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout import split
from fmpt.sharding.layout.shard import Piece, span_of


class Sum(NamedTuple):
    term: Tensor  # this rank's

    def __repr__(self) -> str:
        return f"a sum of shape {list(self.term.shape)}"


class Argument(NamedTuple):
    tensor: Tensor
    is_piece: bool  # else it is whole on every rank
    comes_back: bool


class OnFullTensors(NamedTuple):
    piece: Piece
    function: Callable[..., Any]
    arguments: list[Argument]

    def __repr__(self) -> str:
        return f"{self.piece.weight.name} whole, as {[(each.tensor.dtype, *each[1:]) for each in self.arguments]}"


def add_up(mesh: Mesh, sums: Sequence[Sum]) -> Callable[[], list[Tensor]]:
    terms = [each.term for each in sums]
    if mesh.ranks == 1 or not terms:
        return lambda: terms
    message = torch.cat([term.view(-1) for term in terms])
    totals = [part.view_as(term) for part, term in zip(message.split([t.numel() for t in terms]), terms, strict=True)]

    def communicate() -> list[Tensor]:
        mesh.world.all_reduce(message)()
        return totals

    return communicate


def run_on_full_tensors(mesh: Mesh, jobs: Sequence[OnFullTensors], call: str, key: int) -> Callable[[], None]:
    """Each job runs on one rank. Pieces travel straight to it and back. `key` seeds what a job draws."""
    if not jobs:
        return lambda: None
    if mesh.ranks == 1:
        return functools.partial(_run_here, jobs, key)
    owners = _shared_out(jobs, mesh)
    own = [_Assembly(job, mesh) for job, owner in zip(jobs, owners, strict=True) if owner == mesh.rank]
    outgoing: list[list[Tensor]] = [[] for _ in range(mesh.ranks)]
    returning: list[list[Tensor]] = [[] for _ in range(mesh.ranks)]
    for job, owner in zip(jobs, owners, strict=True):
        for argument in job.arguments:
            values = job.piece.flat(argument.tensor) if argument.is_piece else argument.tensor
            if argument.is_piece and _sends(job.piece, mesh, _everyone(mesh)[owner]):
                outgoing[owner].append(values)
            if argument.comes_back:
                returning[owner].append(values)
    incoming = [[inbox for job in own for inbox in job.inboxes(other)] for other in _everyone(mesh)]
    device = jobs[0].piece.layout.device
    there = mesh.world.all_to_all(outgoing, incoming, device)

    def communicate() -> None:
        there()
        with Vote(mesh.world, call):
            for job in own:
                job.run(key)
            results = [[values for job in own for values in job.results(other)] for other in _everyone(mesh)]
            back = mesh.world.all_to_all(results, returning, device)
        back()

    return communicate


def _run_here(jobs: Sequence[OnFullTensors], key: int) -> None:
    for job in jobs:
        shape = job.piece.weight.shape
        _call(job, [each.tensor.view(shape) if each.is_piece else each.tensor for each in job.arguments], key)


def _call(job: OnFullTensors, full_tensors: list[Tensor], key: int) -> None:
    with rng.borrowed(job.piece.layout.device) as seed:
        seed(rng.derive(key, job.piece.weight.name))
        job.function(*full_tensors)


class _Assembly:
    """A job on the rank that runs it."""

    def __init__(self, job: OnFullTensors, mesh: Mesh) -> None:
        self.job, self.mesh, self.weight = job, mesh, job.piece.weight
        self._parts: list[dict[tuple[int, int], Tensor]] = []  # for each argument, each grid cell's flattened part
        for argument in job.arguments:
            cells = split.owners(self.weight.split) if argument.is_piece else ()
            self._parts.append({cell: argument.tensor.new_empty(self.weight.numel) for cell in cells})

    def inboxes(self, sender: Mesh) -> list[Tensor]:
        if not _sends(self.job.piece, sender, self.mesh):
            return []
        return [self._own_values(parts, sender) for parts in self._parts if parts]

    def run(self, key: int) -> None:
        weight, full_tensors = self.weight, []
        for argument, parts in zip(self.job.arguments, self._parts, strict=True):
            shaped = {cell: part.view(weight.local_shape) for cell, part in parts.items()}
            full_tensors.append(
                split.assemble(weight.shape, weight.split, shaped.__getitem__) if parts else argument.tensor
            )
        _call(self.job, full_tensors, key)
        for whole, parts in zip(full_tensors, self._parts, strict=True):
            for cell in parts if weight.split else ():
                parts[cell] = split.take(whole, weight.split, cell).view(-1)

    def results(self, receiver: Mesh) -> list[Tensor]:
        found = []
        for argument, parts in zip(self.job.arguments, self._parts, strict=True):
            if argument.comes_back:
                found.append(self._own_values(parts, receiver) if parts else argument.tensor)
        return found

    def _own_values(self, parts: dict[tuple[int, int], Tensor], mesh: Mesh) -> Tensor:
        axes = {cut.axis for cut in self.weight.split}
        row, column = (at * (axis in axes) for axis, at in enumerate(mesh.cell))
        return parts[row, column][span_of(self.job.piece.layout, self.weight, mesh)]


def _sends(piece: Piece, sender: Mesh, owner: Mesh) -> bool:
    """Of the ranks that hold the same values, the one in line with the owner sends them."""
    if (sender.stage, sender.index(REPLICA)) != (owner.stage, owner.index(REPLICA)):
        return False
    if "master" not in piece.layout.sharded and sender.shard != owner.shard:
        return False
    axes = piece.layout.buckets[piece.weight.bucket].axes
    return all(axis in axes or sender.cell[axis] == owner.cell[axis] for axis in range(2))


def _shared_out(jobs: Sequence[OnFullTensors], mesh: Mesh) -> list[int]:
    """The dearest job first, each to the idlest rank of a stage that holds it. A job costs a product of matrices."""
    costs = [job.piece.weight.size.numel() * min(job.piece.weight.shape, default=1) for job in jobs]
    loads, owners, by_stage = [0] * mesh.ranks, [0] * len(jobs), mesh.members(*STAGE)
    for at in sorted(range(len(jobs)), key=costs.__getitem__, reverse=True):
        piece = jobs[at].piece
        owners[at] = min(by_stage[piece.layout.buckets[piece.weight.bucket].stages[0]], key=loads.__getitem__)
        loads[owners[at]] += costs[at]
    return owners


@functools.cache
def _everyone(mesh: Mesh) -> list[Mesh]:
    """The mesh as each rank sees it."""
    return [Mesh(rank, mesh.shape) for rank in range(mesh.ranks)]

"""The ranks as a mesh with named axes, and the group of ranks along any of them."""

import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from einops import rearrange
from torch.distributed.device_mesh import DeviceMesh

from fmpt._compat import default_group_timeout, default_store
from fmpt.errors import MOST_RANKS, ConfigError, listing, require_count
from fmpt.sharding.comm.connections import Connections, join_torchrun
from fmpt.sharding.comm.devices import compute_device, settle_on_a_gpu
from fmpt.sharding.comm.group import ALONE, FEW, TAGS, Group
from fmpt.sharding.comm.network import choose_interface

# Where values are held. The slowest link should be the first axis.
AXES = PIPE, REPLICA, SHARD, EXPERT, ROW, COLUMN = "pipe", "replica", "shard", "expert", "row", "column"
# Gradients add up along these. ZeRO cuts along the second, and keeps copies along the first. The third has more than
# one rank only in `Mesh.of_experts`.
SUMMED = REPLICA, SHARD, EXPERT
GRID = ROW, COLUMN  # a grid in 1D has one row
STAGE = *SUMMED, *GRID  # the ranks that differ along these are at one stage

# What is read. The ranks along SUMMED are counted again, by their rows and then by their positions in those.
BATCH, CONTEXT = "batch", "context"
_AXES_OF_READING = PIPE, BATCH, CONTEXT, *GRID
DATA = (BATCH,)  # ranks along it read different rows
READERS = PIPE, CONTEXT, *GRID  # and along these the same
TEAM = CONTEXT, *GRID  # they run each block together
_GROUPS = [AXES, STAGE, READERS, TEAM, SUMMED, DATA, GRID, (CONTEXT,), *((axis,) for axis in AXES)]
_process_groups: "weakref.WeakKeyDictionary[Any, _ProcessGroups]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Mesh:
    """The sizes of the axes, and the rank from which they are seen."""

    rank: int = 0
    shape: tuple[int, int, int, int, int, int] = (1, 1, 1, 1, 1, 1)
    cp: int = 1  # ranks along CONTEXT
    ep: int = 1  # ranks along EXPERT in `of_experts`

    @classmethod
    def of(cls, ranks: int, rank: int = 0) -> "Mesh":
        """Make a mesh with all ranks along "shard". The other axes are then taken out of that one."""
        return cls(rank, (1, 1, ranks, 1, 1, 1))

    def with_grid(self, rows: int, columns: int) -> "Mesh":
        """Give this mesh with tensor-parallel grids of `rows` x `columns` ranks."""
        shards = self._shards_without("tp", rows * columns)
        return replace(self, shape=(self.stages, self.size(REPLICA), shards, 1, rows, columns))

    def with_stages(self, stages: int) -> "Mesh":
        """Give this mesh with so many stages."""
        shards = self._shards_without("pp", stages)
        return replace(self, shape=(stages, self.size(REPLICA), shards, 1, *self.grid))

    def with_shards(self, shards: int) -> "Mesh":
        """Give this mesh with so many shards, and with the other data ranks as replicas of them."""
        replicas = self._shards_without("within", shards)
        return replace(self, shape=(self.stages, replicas, shards, 1, *self.grid))

    def with_context(self, ranks: int) -> "Mesh":
        """Give this mesh with each row's positions spread over so many ranks. All values stay where they are."""
        self._shards_without("cp", ranks)
        return replace(self, cp=ranks)

    def with_experts(self, ranks: int) -> "Mesh":
        """Give this mesh with experts spread over so many consecutive data ranks. Other values stay where they are."""
        self._shards_without("ep", ranks)
        return replace(self, ep=ranks)

    @cached_property
    def of_experts(self) -> "Mesh":
        """The same ranks as they hold experts. Its shards and replicas are the ranks that have the same ones."""
        if self.ep == 1:
            return self
        if self.shards % self.ep and self.ep % self.shards:
            raise ConfigError(f"One of within={self.shards} and ep={self.ep} must divide the other. Change either.")
        shards = max(self.shards // self.ep, 1)
        replicas = self.summed_ranks // self.ep // shards
        return Mesh(self.rank, (self.stages, replicas, shards, self.ep, *self.grid))

    def _shards_without(self, setting: str, size: int) -> int:
        if self.shards % size == 0:
            return self.shards // size
        ranks = f"the {self.ranks} running rank(s)"
        each = self.ranks // self.shards
        if each > 1:
            ranks = f"the {self.shards} group(s) of {each} that tp and pp make of {ranks}"
        raise ConfigError(
            f"{setting}={size} does not divide {ranks}. Use {setting}={listing(divisors(self.shards))}, or start a "
            f"multiple of {size * each} ranks."
        )

    def size(self, *axes: str) -> int:
        """Count the ranks in one group along `axes`."""
        sizes = self._sizes(*axes)
        return math.prod(sizes[axis] for axis in axes)

    def index(self, axis: str) -> int:
        """Give this rank's place along an axis."""
        sizes = self._sizes(axis)
        later = list(sizes.values())[list(sizes).index(axis) + 1 :]
        return self.rank // math.prod(later) % sizes[axis]

    def members(self, *axes: str) -> list[list[int]]:
        """List each set of ranks that differ only along `axes`."""
        sizes = self._sizes(*axes)
        others = " ".join(axis for axis in sizes if axis not in axes)
        ranks: Any = np.arange(self.ranks).reshape(*sizes.values())
        return rearrange(ranks, f"{' '.join(sizes)} -> ({others}) ({' '.join(axes)})").tolist()

    def _sizes(self, *axes: str) -> dict[str, int]:
        """Give the sizes of all axes, counted in the way that has these `axes`."""
        if BATCH in axes or CONTEXT in axes:
            return self._sizes_of_reading
        return self._sizes_of_holding

    @cached_property
    def _sizes_of_holding(self) -> dict[str, int]:
        return dict(zip(AXES, self.shape, strict=True))

    @cached_property
    def _sizes_of_reading(self) -> dict[str, int]:
        sizes = self.stages, self.summed_ranks // self.cp, self.cp, *self.grid
        return dict(zip(_AXES_OF_READING, sizes, strict=True))

    def balance(self, mark: int, *axes: str) -> int:
        """Give a number that adds up to 0 over all ranks, if each group along `axes` has one 32-bit `mark`."""
        if any(map(self.index, axes)):
            return mark
        return (1 - self.size(*axes)) * mark  # the group's first rank cancels the others

    def group(self, *axes: str) -> Group:
        """Give this rank's group along `axes`. The first call for each shape of mesh is collective."""
        if self.ranks == 1:
            return ALONE
        return _made().groups(self)[axes]

    def among(self, stages: tuple[int, ...], purpose: str) -> Group | None:
        """Give the group of this rank and its counterparts at some `stages`, or None if it is at none of them.

        The first call is collective. Messages for different purposes never wait for each other, on NCCL either.
        """
        return _made().among(self, stages, purpose)

    def channels(self, stage: int) -> tuple[Group, Group] | None:
        """Give the groups for messages from `stage` to the next and back, if this rank is at either end."""
        down = self.among((stage, stage + 1), "forward")
        up = self.among((stage, stage + 1), "backward")
        if down and up:
            return down, up
        return None

    @property
    def world(self) -> Group:
        """The group of all ranks."""
        return self.group(*AXES)

    @cached_property
    def ranks(self) -> int:
        """The number of all ranks."""
        return self.size(*AXES)

    @cached_property
    def data_rank(self) -> int:
        """Which part of a batch this rank reads."""
        return self.index(BATCH)

    @cached_property
    def data_ranks(self) -> int:
        """The number of parts into which a batch is cut."""
        return self.size(*DATA)

    @cached_property
    def summed_ranks(self) -> int:
        """The number of ranks whose gradients are added up."""
        return self.size(*SUMMED)

    @cached_property
    def team(self) -> int:
        """The number of ranks that run each block together."""
        return self.size(*TEAM)

    @cached_property
    def shard(self) -> int:
        """Which shard of a bucket this rank holds under ZeRO."""
        return self.index(SHARD)

    @cached_property
    def shards(self) -> int:
        """The number of shards into which ZeRO cuts a bucket."""
        return self.size(SHARD)

    @cached_property
    def stage(self) -> int:
        """This rank's stage."""
        return self.index(PIPE)

    @cached_property
    def stages(self) -> int:
        """The number of stages."""
        return self.size(PIPE)

    @cached_property
    def tp(self) -> int:
        """The number of ranks in a tensor-parallel grid."""
        return self.size(*GRID)

    @cached_property
    def grid(self) -> tuple[int, int]:
        """The numbers of rows and of columns in a tensor-parallel grid."""
        return self.size(ROW), self.size(COLUMN)

    @cached_property
    def cell(self) -> tuple[int, int]:
        """This rank's row and column in its grid."""
        return self.index(ROW), self.index(COLUMN)

    @cached_property
    def place(self) -> tuple[int, int, int]:
        """This rank's `cell`, and then which experts it holds. A weight's `Cut` names its axis by its index here."""
        return *self.cell, self.of_experts.index(EXPERT)

    @cached_property
    def leads_grid(self) -> bool:
        """Whether this rank speaks for its grid, where all of the grid's ranks have the same to say."""
        return self.cell == (0, 0)

    @cached_property
    def leads_team(self) -> bool:
        """Whether this rank speaks for its team, all of whose ranks have the same loss."""
        return self.leads_grid and self.index(CONTEXT) == 0

    @cached_property
    def batch_leaders(self) -> list[int]:
        """For each data rank in order, one of the ranks that read its rows."""
        return self.members(*DATA)[0]

    @property
    def is_batch_leader(self) -> bool:
        """Whether this rank is the first of those that read its rows."""
        return self.leads_team and self.stage == 0


def join() -> Mesh:
    """Give the mesh of the default process group, which is set up first if torchrun started us."""
    join_torchrun()
    if not dist.is_initialized():
        return Mesh()
    return Mesh.of(dist.get_world_size(), dist.get_rank())


def divisors(*counts: int) -> list[int]:
    """List the sizes that divide all of `counts`."""
    greatest = math.gcd(*counts)
    return [size for size in range(1, greatest + 1) if greatest % size == 0]


def _dimensions(**sizes: int) -> dict[str, int]:
    """Give those of `sizes` that a `DeviceMesh` shows."""
    return {name: size for name, size in sizes.items() if size > 1 or name in ("dp", "tp")}


def mesh(dp: int | None = None, tp: int = 1, pp: int = 1, cp: int = 1, ep: int = 1) -> DeviceMesh:
    """Make a `DeviceMesh` of all ranks, with dimensions "pp", "dp", "ep", "cp" and "tp", in that order.

    It has "pp", "ep" and "cp" only where they are above 1. `dp` counts all data ranks, and defaults to what the others
    leave. The dimension "ep" is taken out of those.
    """
    require_count("tp", tp, most=MOST_RANKS)
    require_count("pp", pp, most=MOST_RANKS)
    require_count("cp", cp, most=MOST_RANKS)
    require_count("ep", ep, most=MOST_RANKS)
    if dp is not None:
        require_count("dp", dp)
    ours = join().with_grid(1, tp).with_stages(pp).with_context(cp)
    if ours.data_ranks % ep:
        raise ConfigError(
            f"ep={ep} does not divide the {ours.data_ranks} data rank(s). Use ep={listing(divisors(ours.data_ranks))}."
        )
    if dp is not None and dp != ours.data_ranks:
        given = " x ".join(f"{name}={size}" for name, size in _dimensions(pp=pp, dp=dp, cp=cp, tp=tp).items())
        raise ConfigError(f"{given} is not the {ours.ranks} running rank(s). Use dp={ours.data_ranks}.")
    sizes = _dimensions(pp=pp, dp=ours.data_ranks // ep, ep=ep, cp=cp, tp=tp)
    ours.group(*AXES)  # settles the network interface and the GPU, which torch's own groups need too
    alone: dict[str, Any] = {}
    if not dist.is_initialized():
        alone = {"_init_backend": False, "_rank": 0}
    ranks = torch.arange(ours.ranks, device="cpu").view(*sizes.values())
    return DeviceMesh(compute_device().type, ranks, mesh_dim_names=tuple(sizes), **alone)


def background_group(mesh: Mesh) -> Group:
    """Give a second group of all ranks, for the one thread beside training. The first call is collective."""
    if mesh.ranks == 1:
        return ALONE
    return _made().background(mesh)


class _ProcessGroups:
    """The groups made so far. Making one is a slow collective, so each lives as long as the default group."""

    def __init__(self) -> None:
        self._connections = Connections(default_group_timeout(compute_device()))
        self._by_shape: dict[Hashable, dict[tuple[str, ...], Group]] = {}
        self._by_members: dict[str, Group] = {}
        self._among: dict[Hashable, Group | None] = {}
        self._background: Group | None = None
        rank = dist.get_rank()
        ranks = dist.get_world_size()
        choose_interface(default_store(), rank, ranks)
        if compute_device().type == "cuda":
            settle_on_a_gpu(self._group([list(range(ranks))], rank))

    def groups(self, mesh: Mesh) -> dict[tuple[str, ...], Group]:
        """Give this rank's groups in `mesh`, by their axes."""
        key = mesh.shape, mesh.cp, mesh.ep
        if key not in self._by_shape:
            groups = {}
            for at, axes in enumerate(_GROUPS):
                group = self._group(mesh.members(*axes), mesh.rank)
                groups[axes] = replace(group, tag=TAGS * at)
            self._by_shape[key] = groups
            if mesh.stages > 1:
                _make_communicators(mesh)
            self.groups(mesh.of_experts)
        return self._by_shape[key]

    def among(self, mesh: Mesh, stages: tuple[int, ...], purpose: str) -> Group | None:
        """Give the group for `Mesh.among`."""
        key = mesh.shape, stages, purpose
        if key not in self._among:
            members = []
            for by_stage in mesh.members(PIPE):
                members.append([by_stage[stage] for stage in stages])
            self._among[key] = self._connect(members, mesh.rank)
        return self._among[key]

    def background(self, mesh: Mesh) -> Group:
        """Give the group for `background_group`, which has connections of its own."""
        if self._background is None:
            connections = Connections(self._connections.timeout)
            self._background = Group(mesh.rank, mesh.ranks, connections, connections.gloo(mesh.members(*AXES)))
        return self._background

    def _group(self, members: list[list[int]], rank: int) -> Group:
        if len(members[0]) == 1:
            return ALONE
        if repr(members) not in self._by_members:
            self._by_members[repr(members)] = cast(Group, self._connect(members, rank))
        return self._by_members[repr(members)]

    def _connect(self, members: list[list[int]], rank: int) -> Group | None:
        on_cpu = compute_device().type == "cpu"
        host = self._connections.gloo(members)
        device = host
        if not on_cpu:
            device = self._connections.nccl(members)
        for mine in members:
            if rank in mine:
                direct = on_cpu and len(mine) <= FEW
                return Group(mine.index(rank), len(mine), self._connections, host, device, direct)
        return None


def _make_communicators(mesh: Mesh) -> None:
    """Send one element in each group that the passes use, in the order of the stages.

    NCCL makes a communicator at a group's first message, and may wait for ever if a send is unmatched meanwhile.
    """
    element = torch.zeros(1, device=compute_device())
    for axes in (SUMMED, DATA, (CONTEXT,), (SHARD,), (EXPERT,), (ROW,), (COLUMN,)):
        mesh.group(*axes).all_reduce(element)()
    for stage in range(mesh.stages - 1):
        for sender, channel in enumerate(mesh.channels(stage) or ()):
            if channel.rank == sender:
                channel.send(element)()
            else:
                channel.receive(element)()
            element.item()  # on a GPU, only the stream has waited so far


def _made() -> _ProcessGroups:
    world = dist.group.WORLD
    if world not in _process_groups:
        _process_groups[world] = _ProcessGroups()
    return _process_groups[world]

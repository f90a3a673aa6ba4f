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

# Ranks along DATA read different rows, and those along READERS the same. The slowest link should be the first axis.
AXES = PIPE, REPLICA, SHARD, ROW, COLUMN = "pipe", "replica", "shard", "row", "column"
DATA = REPLICA, SHARD  # ZeRO cuts along the second, and keeps copies along the first
GRID = ROW, COLUMN  # a weight's `Cut` names its axis by its place here. A grid in 1D has one row.
STAGE = *DATA, *GRID  # the ranks that run one stage of the pipelines
READERS = PIPE, *GRID
_GROUPS = [AXES, STAGE, READERS, DATA, GRID, *((axis,) for axis in AXES)]
_process_groups: "weakref.WeakKeyDictionary[Any, _ProcessGroups]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Mesh:
    """As one rank sees it."""

    rank: int = 0
    shape: tuple[int, int, int, int, int] = (1, 1, 1, 1, 1)

    @classmethod
    def of(cls, ranks: int, rank: int = 0) -> "Mesh":
        """With all ranks along "shard". The other axes are then taken out of that one."""
        return cls(rank, (1, 1, ranks, 1, 1))

    def with_grid(self, rows: int, columns: int) -> "Mesh":
        return Mesh(self.rank, (*self.shape[:2], self._shards_without("tp", rows * columns), rows, columns))

    def with_stages(self, stages: int) -> "Mesh":
        return Mesh(self.rank, (stages, self.size(REPLICA), self._shards_without("pp", stages), *self.grid))

    def with_shards(self, shards: int) -> "Mesh":
        return Mesh(self.rank, (self.stages, self._shards_without("within", shards), shards, *self.grid))

    def _shards_without(self, setting: str, size: int) -> int:
        if self.shards % size == 0:
            return self.shards // size
        ranks, each = f"the {self.ranks} running rank(s)", self.ranks // self.shards
        if each > 1:
            ranks = f"the {self.shards} group(s) of {each} that tp and pp make of {ranks}"
        raise ConfigError(
            f"{setting}={size} does not divide {ranks}. Use {setting}={listing(divisors(self.shards))}, or start a "
            f"multiple of {size * each} ranks."
        )

    def size(self, *axes: str) -> int:
        return math.prod(self.shape[AXES.index(axis)] for axis in axes)

    def index(self, axis: str) -> int:
        """This rank's place along an axis."""
        at = AXES.index(axis)
        return self.rank // math.prod(self.shape[at + 1 :]) % self.shape[at]

    def members(self, *axes: str) -> list[list[int]]:
        """Each set of ranks that differ only along `axes`."""
        others = " ".join(axis for axis in AXES if axis not in axes)
        ranks: Any = np.arange(self.ranks).reshape(self.shape)
        return rearrange(ranks, f"{' '.join(AXES)} -> ({others}) ({' '.join(axes)})").tolist()

    def balance(self, mark: int, *axes: str) -> int:
        """A number that adds up to nothing over all ranks, if those of each such set have one 32-bit `mark`."""
        return mark if any(map(self.index, axes)) else (1 - self.size(*axes)) * mark

    def group(self, *axes: str) -> Group:
        """This rank's such set. The first call for each shape of mesh is collective."""
        if self.ranks == 1:
            return ALONE
        return _made().groups(self)[axes]

    def among(self, stages: tuple[int, ...], purpose: str) -> Group | None:
        """The ranks at some `stages` of this rank's pipeline, if it is one of them. The first call is collective.

        Messages for different purposes never wait for each other, on NCCL either.
        """
        return _made().among(self, stages, purpose)

    def channels(self, stage: int) -> tuple[Group, Group] | None:
        """The groups for messages from `stage` to the next and for those back, if this rank is at either end."""
        down, up = (self.among((stage, stage + 1), purpose) for purpose in ("forward", "backward"))
        return (down, up) if down and up else None

    @property
    def world(self) -> Group:
        return self.group(*AXES)

    @cached_property
    def ranks(self) -> int:
        return self.size(*AXES)

    @cached_property
    def data_rank(self) -> int:
        return self.index(REPLICA) * self.shards + self.index(SHARD)

    @cached_property
    def data_ranks(self) -> int:
        return self.size(*DATA)

    @cached_property
    def shard(self) -> int:
        return self.index(SHARD)

    @cached_property
    def shards(self) -> int:
        return self.size(SHARD)

    @cached_property
    def stage(self) -> int:
        return self.index(PIPE)

    @cached_property
    def stages(self) -> int:
        return self.size(PIPE)

    @cached_property
    def tp(self) -> int:
        return self.size(*GRID)

    @cached_property
    def grid(self) -> tuple[int, int]:
        return self.size(ROW), self.size(COLUMN)

    @cached_property
    def cell(self) -> tuple[int, int]:
        """This rank's row and column in its grid."""
        return self.index(ROW), self.index(COLUMN)

    @cached_property
    def leads_grid(self) -> bool:
        """Whether this rank speaks for its grid, where all of the grid's ranks have the same to say."""
        return self.cell == (0, 0)

    @cached_property
    def batch_leaders(self) -> list[int]:
        """For each data rank in order, one of the ranks that read its rows."""
        return self.members(*DATA)[0]

    @property
    def is_batch_leader(self) -> bool:
        return self.leads_grid and self.stage == 0


def join() -> Mesh:
    """The mesh of the default process group, which is set up first if torchrun started us."""
    join_torchrun()
    if not dist.is_initialized():
        return Mesh()
    return Mesh.of(dist.get_world_size(), dist.get_rank())


def divisors(*counts: int) -> list[int]:
    """The sizes that divide all of `counts`."""
    return [size for size in range(1, math.gcd(*counts) + 1) if math.gcd(*counts) % size == 0]


def mesh(dp: int | None = None, tp: int = 1, pp: int = 1) -> DeviceMesh:
    """A `DeviceMesh` of all ranks, with dimensions "dp" and "tp", and "pp" before them if there are several stages.

    `dp` defaults to what the others leave.
    """
    require_count("tp", tp, most=MOST_RANKS)
    require_count("pp", pp, most=MOST_RANKS)
    if dp is not None:
        require_count("dp", dp)
    ours = join().with_grid(1, tp).with_stages(pp)
    sizes = {"pp": pp} if pp > 1 else {}
    sizes |= {"dp": dp or ours.data_ranks, "tp": tp}
    if sizes["dp"] != ours.data_ranks:
        given = " x ".join(f"{name}={size}" for name, size in sizes.items())
        raise ConfigError(f"{given} is not the {ours.ranks} running rank(s). Use dp={ours.data_ranks}.")
    ours.group(*AXES)  # settles the network interface and the GPU, which torch's own groups need too
    alone: dict[str, Any] = {} if dist.is_initialized() else {"_init_backend": False, "_rank": 0}
    ranks = torch.arange(ours.ranks, device="cpu").view(*sizes.values())
    return DeviceMesh(compute_device().type, ranks, mesh_dim_names=tuple(sizes), **alone)


def background_group(mesh: Mesh) -> Group:
    """All ranks again, for the one thread that works beside training. The first call is collective."""
    if mesh.ranks == 1:
        return ALONE
    return _made().background(mesh)


class _ProcessGroups:
    """Making a process group is a slow collective, so each is kept for as long as the default group lives."""

    def __init__(self) -> None:
        self._connections = Connections(default_group_timeout(compute_device()))
        self._by_shape: dict[tuple[int, ...], dict[tuple[str, ...], Group]] = {}
        self._by_members: dict[str, Group] = {}
        self._among: dict[Hashable, Group | None] = {}
        self._background: Group | None = None
        rank, ranks = dist.get_rank(), dist.get_world_size()
        choose_interface(default_store(), rank, ranks)
        if compute_device().type == "cuda":
            settle_on_a_gpu(self._group([list(range(ranks))], rank))

    def groups(self, mesh: Mesh) -> dict[tuple[str, ...], Group]:
        if mesh.shape not in self._by_shape:
            self._by_shape[mesh.shape] = {
                axes: replace(self._group(mesh.members(*axes), mesh.rank), tag=TAGS * at)
                for at, axes in enumerate(_GROUPS)
            }
            if mesh.stages > 1:
                _make_communicators(mesh)
        return self._by_shape[mesh.shape]

    def among(self, mesh: Mesh, stages: tuple[int, ...], purpose: str) -> Group | None:
        key = mesh.shape, stages, purpose
        if key not in self._among:
            members = [[pipeline[stage] for stage in stages] for pipeline in mesh.members(PIPE)]
            self._among[key] = self._connect(members, mesh.rank)
        return self._among[key]

    def background(self, mesh: Mesh) -> Group:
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
        device = host if on_cpu else self._connections.nccl(members)
        for mine in members:
            if rank in mine:
                return Group(mine.index(rank), len(mine), self._connections, host, device, on_cpu and len(mine) <= FEW)
        return None


def _make_communicators(mesh: Mesh) -> None:
    """Send one element in each group that a pipeline's passes use, in the order of the stages.

    NCCL makes a communicator at a group's first message, and may wait for ever if a send is unmatched meanwhile.
    """
    element = torch.zeros(1, device=compute_device())
    for axes in (DATA, (SHARD,), (ROW,), (COLUMN,)):
        mesh.group(*axes).all_reduce(element)()
    for stage in range(mesh.stages - 1):
        for sender, channel in enumerate(mesh.channels(stage) or ()):
            post = channel.send if channel.rank == sender else channel.receive
            post(element)()
            element.item()  # on a GPU, only the stream has waited so far


def _made() -> _ProcessGroups:
    world = dist.group.WORLD
    if world not in _process_groups:
        _process_groups[world] = _ProcessGroups()
    return _process_groups[world]

"""The ranks as a mesh with named axes, and the group of ranks along any of them."""

import math
import weakref
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from einops import rearrange
from torch.distributed.device_mesh import DeviceMesh

from fmpt._compat import default_group_timeout
from fmpt.errors import ConfigError, listing, require_count
from fmpt.sharding.comm.connections import Connections
from fmpt.sharding.comm.group import ALONE, FEW, TAGS, Group
from fmpt.sharding.comm.startup import compute_device, join_torchrun

# Ranks along "data" read different rows. Those of a tensor-parallel grid, which are consecutive, read the same.
AXES = DATA, ROW, COLUMN = "data", "row", "column"
GRID = ROW, COLUMN  # a weight's `Cut` names its axis by its place here. A grid in 1D has one row.
_GROUPS = [AXES, (DATA,), GRID, (ROW,), (COLUMN,)]


@dataclass(frozen=True)
class Mesh:
    """As one rank sees it."""

    rank: int = 0
    shape: tuple[int, int, int] = (1, 1, 1)

    @classmethod
    def of(cls, ranks: int, rank: int = 0) -> "Mesh":
        """With all ranks along "data"."""
        return cls(rank, (ranks, 1, 1))

    def with_grid(self, rows: int, columns: int) -> "Mesh":
        check_divides(rows * columns, self.ranks)
        return Mesh(self.rank, (self.ranks // (rows * columns), rows, columns))

    def size(self, *axes: str) -> int:
        return math.prod(self.shape[AXES.index(axis)] for axis in axes)

    def index(self, axis: str) -> int:
        """This rank's place along an axis."""
        return int(np.unravel_index(self.rank, self.shape)[AXES.index(axis)])

    def members(self, *axes: str) -> list[list[int]]:
        """Each set of ranks that differ only along `axes`."""
        others = " ".join(axis for axis in AXES if axis not in axes)
        ranks: Any = np.arange(self.ranks).reshape(self.shape)
        return rearrange(ranks, f"{' '.join(AXES)} -> ({others}) ({' '.join(axes)})").tolist()

    def group(self, *axes: str) -> Group:
        """This rank's such set. The first call for each shape of mesh is collective."""
        if self.ranks == 1:
            return ALONE
        return _made().groups(self)[axes]

    @property
    def world(self) -> Group:
        return self.group(*AXES)

    @cached_property
    def ranks(self) -> int:
        return self.size(*AXES)

    @cached_property
    def data_rank(self) -> int:
        return self.index(DATA)

    @cached_property
    def data_ranks(self) -> int:
        return self.size(DATA)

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


def join() -> Mesh:
    """The mesh of the default process group, which is set up first if torchrun started us."""
    join_torchrun()
    if not dist.is_initialized():
        return Mesh()
    return Mesh.of(dist.get_world_size(), dist.get_rank())


def divisors(*counts: int) -> list[int]:
    """The sizes that divide all of `counts`."""
    return [size for size in range(1, math.gcd(*counts) + 1) if math.gcd(*counts) % size == 0]


def check_divides(tp: int, ranks: int) -> None:
    if ranks % tp:
        raise ConfigError(
            f"tp={tp} does not divide the {ranks} running rank(s). Use tp={listing(divisors(ranks))}, or start a "
            f"multiple of {tp} ranks."
        )


def mesh(dp: int | None = None, tp: int = 1) -> DeviceMesh:
    """A `DeviceMesh` of all ranks with dimensions "dp" and "tp". `dp` defaults to what `tp` leaves."""
    require_count("tp", tp)
    ours = join().with_grid(1, tp)
    if dp is not None and dp != ours.data_ranks:
        raise ConfigError(f"dp={dp} x tp={tp} is not the {ours.ranks} running rank(s). Use dp={ours.data_ranks}.")
    alone: dict[str, Any] = {} if dist.is_initialized() else {"_init_backend": False, "_rank": 0}
    ranks = torch.tensor(ours.members(*GRID), device="cpu")
    return DeviceMesh(compute_device().type, ranks, mesh_dim_names=("dp", "tp"), **alone)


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
        self._background: Group | None = None

    def groups(self, mesh: Mesh) -> dict[tuple[str, ...], Group]:
        if mesh.shape not in self._by_shape:
            self._by_shape[mesh.shape] = {
                axes: replace(self._group(mesh.members(*axes), mesh.rank), tag=TAGS * at)
                for at, axes in enumerate(_GROUPS)
            }
        return self._by_shape[mesh.shape]

    def background(self, mesh: Mesh) -> Group:
        if self._background is None:
            connections = Connections(self._connections.timeout)
            self._background = Group(mesh.rank, mesh.ranks, connections, connections.gloo(mesh.members(*AXES)))
        return self._background

    def _group(self, members: list[list[int]], rank: int) -> Group:
        mine = next(ranks for ranks in members if rank in ranks)
        if len(mine) == 1:
            return ALONE
        if repr(members) not in self._by_members:
            on_cpu = compute_device().type == "cpu"
            host = self._connections.gloo(members)
            device = host if on_cpu else self._connections.nccl(members)
            direct = on_cpu and len(mine) <= FEW
            self._by_members[repr(members)] = Group(
                mine.index(rank), len(mine), self._connections, host, device, direct
            )
        return self._by_members[repr(members)]


_process_groups: "weakref.WeakKeyDictionary[Any, _ProcessGroups]" = weakref.WeakKeyDictionary()


def _made() -> _ProcessGroups:
    world = dist.group.WORLD
    if world not in _process_groups:
        _process_groups[world] = _ProcessGroups()
    return _process_groups[world]

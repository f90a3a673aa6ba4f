"""This process's place among the ranks, and the groups that it belongs to."""

import math
import weakref
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fmpt._compat import default_group_timeout
from fmpt.errors import ConfigError, listing, require_count
from fmpt.sharding.comm.connections import Connections
from fmpt.sharding.comm.group import FEW, TAGS, Group
from fmpt.sharding.comm.startup import compute_device, join_torchrun


@dataclass(frozen=True)
class Place:
    """One rank of `ranks`. Consecutive ranks form a tensor-parallel `grid` of (rows, columns); 1D has one row."""

    rank: int = 0
    ranks: int = 1
    grid: tuple[int, int] = (1, 1)

    @cached_property
    def tp(self) -> int:
        return self.grid[0] * self.grid[1]

    @cached_property
    def data_rank(self) -> int:
        return self.rank // self.tp

    @cached_property
    def data_ranks(self) -> int:
        return self.ranks // self.tp

    @cached_property
    def cell(self) -> tuple[int, int]:
        """This rank's row and column in the grid."""
        return divmod(self.rank % self.tp, self.grid[1])


class Groups(NamedTuple):
    world: Group
    data: Group  # the ranks that hold the same cell of other grids
    tensor: Group  # this rank's grid
    axes: tuple[Group, Group]  # the ranks of the grid that differ from this one only in row, and only in column


def join() -> Place:
    """This rank's place in the default process group, which is set up first if torchrun started us."""
    join_torchrun()
    return Place(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Place()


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
    place = join()
    check_divides(tp, place.ranks)
    if dp is not None and dp * tp != place.ranks:
        raise ConfigError(f"dp={dp} x tp={tp} is not the {place.ranks} running rank(s). Use dp={place.ranks // tp}.")
    alone: dict[str, Any] = {} if dist.is_initialized() else {"_init_backend": False, "_rank": 0}
    ranks = torch.arange(place.ranks, device="cpu").view(-1, tp)
    return DeviceMesh(compute_device().type, ranks, mesh_dim_names=("dp", "tp"), **alone)


_ALONE = Groups(Group(), Group(), Group(), (Group(), Group()))
# Making a process group is a slow collective, so each is kept for as long as the default group lives.
_made: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def groups(place: Place) -> Groups:
    """The groups of `place`. The first call for each grid is collective."""
    if place.ranks == 1:
        return _ALONE
    made = _made.setdefault(dist.group.WORLD, {})
    if place.grid not in made:
        made.setdefault("connections", _new_connections())
        ranks = torch.arange(place.ranks, device="cpu").view(-1, *place.grid)
        cuts = [
            ranks.view(1, -1),
            ranks.view(-1, place.tp).T,
            ranks.view(-1, place.tp),
            ranks.transpose(1, 2).reshape(-1, place.grid[0]),
            ranks.view(-1, place.grid[1]),
        ]
        world, data, tensor, *axes = (
            replace(_group(cut.tolist(), place.rank, made), tag=TAGS * role) for role, cut in enumerate(cuts)
        )
        made[place.grid] = Groups(world, data, tensor, (axes[0], axes[1]))
    return made[place.grid]


def background_group(place: Place) -> Group:
    """All ranks again, for the one thread that works beside training. The first call is collective."""
    if place.ranks == 1:
        return Group()
    made = _made.setdefault(dist.group.WORLD, {})
    if "background" not in made:
        connections = _new_connections()
        made["background"] = Group(place.rank, place.ranks, connections, connections.gloo([list(range(place.ranks))]))
    return made["background"]


def _new_connections() -> Connections:
    return Connections(default_group_timeout(compute_device()))


def _group(members: list[list[int]], rank: int, made: dict[Any, Any]) -> Group:
    key = repr(members)
    if key not in made and len(members[0]) > 1:
        connections, on_cpu = made["connections"], compute_device().type == "cpu"
        host = connections.gloo(members)
        device = host if on_cpu else connections.nccl(members)
        mine = next(ranks for ranks in members if rank in ranks)
        made[key] = Group(mine.index(rank), len(mine), connections, host, device, direct=on_cpu and len(mine) <= FEW)
    return made.get(key, Group())

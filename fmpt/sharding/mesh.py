"""This process's place among the ranks, its device, and the groups that it belongs to."""

import atexit
import contextlib
import glob
import math
import os
import weakref
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fmpt.errors import ConfigError, listing, require_count
from fmpt.sharding.group import Group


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
    if not dist.is_initialized() and running_ranks() > 1 and "RANK" in os.environ:
        store, rank, ranks = next(dist.rendezvous("env://"))
        # torchrun keeps its store across restarts, and with it the addresses of ranks that have died.
        store = dist.PrefixStore(f"fmpt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        start_group(store, rank, ranks, int(os.environ.get("LOCAL_RANK", rank)))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return Place(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Place()


def running_ranks() -> int:
    """How many ranks there are, without joining them."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def start_group(store: Any, rank: int, ranks: int, local_rank: int) -> None:
    """Join a new default process group: NCCL with one GPU a rank, or gloo where there are none."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus and local_rank >= gpus:
        raise ConfigError(
            f"Local rank {local_rank} has no GPU: this machine has {gpus}. Start at most {gpus} ranks on it, or set "
            'CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )
    if gpus:
        torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl" if gpus else "gloo", store=store, rank=rank, world_size=ranks)


def compute_device() -> torch.device:
    """The current GPU if there is one and the process group can use it; else the CPU."""
    if torch.cuda.is_available() and (not dist.is_initialized() or "nccl" in dist.get_backend_config()):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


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
        ranks = torch.arange(place.ranks, device="cpu").view(-1, *place.grid)
        cuts = [
            ranks.view(1, -1),
            ranks.view(-1, place.tp).T,
            ranks.view(-1, place.tp),
            ranks.transpose(1, 2).reshape(-1, place.grid[0]),
            ranks.view(-1, place.grid[1]),
        ]
        world, data, tensor, *axes = (
            replace(_group(cut.tolist(), place.rank, made), tag=4 * role) for role, cut in enumerate(cuts)
        )
        made[place.grid] = Groups(world, data, tensor, (axes[0], axes[1]))
    return made[place.grid]


def background_group(place: Place) -> Group:
    """All ranks again, for the one thread that works beside training. The first call is collective."""
    if place.ranks == 1:
        return Group()
    made = _made.setdefault(dist.group.WORLD, {})
    if "background" not in made:
        made["background"] = Group(place.rank, place.ranks, _gloo_group([list(range(place.ranks))]))
    return made["background"]


def _group(members: list[list[int]], rank: int, made: dict[Any, Any]) -> Group:
    key = repr(members)
    if key not in made and len(members[0]) > 1:
        direct = compute_device().type == "cpu"
        host = _gloo_group(members)
        device = host if direct else dist.new_subgroups_by_enumeration(members, backend="nccl")[0]
        mine = next(ranks for ranks in members if rank in ranks)
        made[key] = Group(mine.index(rank), len(mine), host, device, direct)
    return made.get(key, Group())


def _gloo_group(members: list[list[int]]) -> Any:
    before = set(glob.glob("/proc/self/task/*"))
    group = dist.new_subgroups_by_enumeration(members, backend="gloo")[0]
    # gloo's event thread spins while another thread holds a connection's lock. If it wakes by preempting that very
    # thread, a whole time slice is lost. Under the batch policy it keeps its share of the CPU but does not preempt.
    for task in set(glob.glob("/proc/self/task/*")) - before:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(int(os.path.basename(task)), os.SCHED_BATCH, os.sched_param(0))
    return group

"""Which GPU is this rank's. CUDA has a current one for each thread, which is the first until something sets it."""

import contextlib
import os
import socket
import weakref
from typing import Any

import torch
import torch.distributed as dist

from fmpt.errors import ConfigError
from fmpt.sharding.comm.group import Group

_chosen: "weakref.WeakKeyDictionary[Any, torch.device]" = weakref.WeakKeyDictionary()  # by default process group


def compute_device() -> torch.device:
    """Give this rank's GPU, if there is one and the process group can use it; else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    world = dist.group.WORLD
    if world is None:
        return _current_gpu()
    if "nccl" not in dist.get_backend_config():
        return torch.device("cpu")
    return _chosen.get(world) or world.bound_device_id or _current_gpu()


def as_current(device: torch.device) -> contextlib.AbstractContextManager:
    """Make `device` this thread's current GPU for a scope. Triton launches there, and "cuda" stands for it."""
    if device.type == "cpu":
        return contextlib.nullcontext()
    return torch.cuda.device(device)


def take_gpu(local_rank: int) -> None:
    """Make the GPU of `local_rank` this thread's current one, or raise if the machine has too few."""
    gpus = torch.cuda.device_count()
    if local_rank >= gpus:
        raise ConfigError(
            f"Local rank {local_rank} has no GPU: this machine has {gpus}. Start at most {gpus} ranks on it, or "
            'set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )
    torch.cuda.set_device(local_rank)


def keep_current_gpu() -> None:
    """Have every thread of this rank use the GPU that is current in this one."""
    _chosen[dist.group.WORLD] = _current_gpu()


def settle_on_a_gpu(world: Group) -> None:
    """Give each rank its own GPU if all are on the first, where `init_process_group` leaves them. Collective."""
    index = compute_device().index
    machine = [socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")]
    indices, machines = zip(*world.all_gather_object([index, machine]), strict=True)
    if not any(indices) and 1 < machines.count(machine) <= torch.cuda.device_count():
        earlier_on_this_machine = machines[: world.rank].count(machine)
        index = int(os.environ.get("LOCAL_RANK", earlier_on_this_machine))
    torch.cuda.set_device(index)
    keep_current_gpu()


def _current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())

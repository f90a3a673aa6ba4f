"""Every private or version-dependent name of torch that fmpt uses, and why."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_gather(whole: Tensor, mine: Tensor, group: Any) -> Any:
    """Starts it. torch 2.13 renamed this collective and the next, and warns of the old names."""
    start = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return start(whole, mine, group=group, async_op=True)


def reduce_scatter(mine: Tensor, whole: Tensor, group: Any) -> Any:
    start = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return start(mine, whole, group=group, async_op=True)


def default_group_timeout(device: torch.device) -> timedelta:
    """What the user gave `init_process_group`. A new group does not inherit it, and no public call reads it."""
    return dist.distributed_c10d._get_default_group()._get_backend(device).options._timeout


def abort_process_groups() -> None:
    """Unlike `destroy_process_group`, this does not wait for the other ranks."""
    dist.distributed_c10d._abort_process_group()

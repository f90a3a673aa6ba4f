"""Notices that a sharded model is read over and over without gradients, as in generation, and finds room to hold it."""

import collections
import contextlib
import os
import traceback
from pathlib import Path

import psutil
import torch

from fmpt._compat import is_in_backward, is_inside_an_autograd_function
from fmpt.sharding.layout.layout import Layout

_SHARE = 0.5  # of the free memory that held weights may take. The rest is for the cache of keys and values.
_CGROUP = Path("/sys/fs/cgroup")


class Rereads:
    """Counts one model's all-gathers since it was last read for a gradient. It may be run `passes` times as it is."""

    def __init__(self, layout: Layout, passes: int) -> None:
        self._allowed = collections.Counter(visit.unit for visit in layout.visits * passes)
        self._gathers: collections.Counter[int] = collections.Counter()
        self._is_decided = False

    def calls_for_holding(self, unit: int) -> bool:
        """Count an all-gather of `unit` that is due, and tell whether to ask for the whole model instead."""
        if self._is_decided or is_for_a_gradient() or is_inside_an_autograd_function():
            return False
        self._gathers[unit] += 1
        read_again = self._gathers - self._allowed
        # One unit alone may be a weight that the model uses in two places.
        return len(read_again) > 1 or _is_generating()

    def decided(self) -> None:
        """Note that the ranks have voted. Whatever the answer was, they are not asked again."""
        self._is_decided = True

    def forget(self) -> None:
        """Start to count anew."""
        self._gathers.clear()
        self._is_decided = False


def is_for_a_gradient() -> bool:
    """Tell whether a weight that is read now is surely read for training."""
    return torch.is_grad_enabled() or is_in_backward()


def _is_generating() -> bool:
    """The usual name gives a generation away before its first forward, which saves that forward's all-gathers."""
    return any(frame.f_code.co_name == "generate" for frame, _ in traceback.walk_stack(None))


def has_room(layout: Layout, nbytes: int) -> bool:
    """Tell whether this rank can spare so much of its device's memory."""
    return nbytes <= _SHARE * free_memory(layout)


def free_memory(layout: Layout, device: torch.device | None = None) -> int:
    """Count the bytes that this rank could still allocate on a device, by default its own."""
    device = device or layout.device
    if device.type == "cpu":
        return _free_host_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", layout.mesh.ranks))
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def _free_host_memory() -> int:
    """A container's limit may be far below the machine's memory."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # there is no limit
        limit = int((_CGROUP / "memory.max").read_text())
        _, used = (_CGROUP / "memory.stat").read_text().split()[:2]  # anonymous memory, which cannot be reclaimed
        free = min(free, limit - int(used))
    return free

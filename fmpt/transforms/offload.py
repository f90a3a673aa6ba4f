"""Offload: masters and moments live in host memory, and the fused CPU kernel updates them."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fmpt.model.index import ModelIndex
from fmpt.ops.operands import Coefficients, Rule, Update
from fmpt.ops.stored import Encoded
from fmpt.sharding.layout.layout import HOST, Policy
from fmpt.step.transform import MakePolicy, Transform, Write
from fmpt.transforms import Depth


def offload() -> Transform:
    """Keep masters and moments in host memory. Copies to and from the GPU overlap the update."""

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        return inner(index, replace(policy, offload=True))

    def write(inner: Write, updates: Iterable[Update], rule: Rule, coefficients: Coefficients) -> Iterator[int]:
        shards = list(updates)
        down, up = _Lane(coefficients.factor.device), _Lane(coefficients.factor.device)
        staged: dict[int, Tensor] = {}

        def on_host() -> Iterator[Update]:
            arriving = _fetched(down, shards[0])
            for index in range(len(shards)):
                shard, arrived = arriving
                if index + 1 < len(shards):  # the next gradient travels while this shard is updated
                    arriving = _fetched(down, shards[index + 1])
                arrived.synchronize()
                assert shard.params is not None
                staged[index] = down.host_like(shard.params)
                yield shard._replace(params=staged[index], threads=_threads(coefficients.factor.device))

        for index in inner(on_host(), rule, Coefficients(*(column.to(HOST) for column in coefficients))):
            params = shards[index].params
            assert params is not None
            up.copy(params, staged.pop(index)).wait()
            yield index

    return Transform("offload", depth=Depth.OFFLOAD, layout=layout, write=write)


def _fetched(lane: "_Lane", shard: Update) -> tuple[Update, Any]:
    """Start to bring a shard's gradient to the host, and its compute weights too if its master is a correction."""
    master, *moments = shard.old
    if isinstance(master, Encoded) and master.base is not None:
        shard = shard._replace(old=(replace(master, base=lane.fetch(master.base)[0]), *moments))
    grad, arrived = lane.fetch(shard.grad)
    return shard._replace(grad=grad), arrived


def _threads(device: torch.device) -> int:
    """torchrun gives each rank one thread, which suits ranks that compute on a GPU but not this update.

    It takes the rank's share of the machine's cores, or as many threads as torch uses if that is more.
    """
    if device.type == "cpu" or "LOCAL_WORLD_SIZE" not in os.environ:
        return torch.get_num_threads()
    share = len(os.sched_getaffinity(0)) // int(os.environ["LOCAL_WORLD_SIZE"])
    return max(share, torch.get_num_threads())


class _Lane:
    """Copies on a side stream, after the work that is queued so far. With the CPU on both sides they are plain."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream())

    def host_like(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST, pin_memory=self.stream is not None)

    def fetch(self, tensor: Tensor) -> tuple[Tensor, Any]:
        copy = self.host_like(tensor)
        return copy, self.copy(copy, tensor)

    def copy(self, target: Tensor, source: Tensor) -> Any:
        """Gives an event: `synchronize` holds the host until the copy has ended, and `wait` the main stream."""
        with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
            target.copy_(source, non_blocking=True)
        return self.stream.record_event() if self.stream else torch.cpu.Event()

"""Offload: masters and moments live in host memory, and the fused CPU kernel updates them."""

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

    return Transform("offload", depth=Depth.OFFLOAD, layout=layout, write=_write)


def _write(inner: Write, updates: Iterable[Update], rule: Rule, coefficients: Coefficients) -> Iterator[int]:
    """Update each shard on the host, and copy its new parameters to the device."""
    shards = list(updates)
    device = coefficients.factor.device
    to_host = _CopyStream(device)
    to_device = _CopyStream(device)
    host_params: dict[int, Tensor] = {}

    def on_host() -> Iterator[Update]:
        prefetched = _prefetch(to_host, shards[0])
        for index in range(len(shards)):
            shard, arrived = prefetched
            if index + 1 < len(shards):  # the next gradient travels while this shard is updated
                prefetched = _prefetch(to_host, shards[index + 1])
            arrived.synchronize()
            assert shard.params is not None
            host_params[index] = to_host.host_like(shard.params)
            yield shard._replace(params=host_params[index], threads=_threads(device))

    host_coefficients = Coefficients._make(column.to(HOST) for column in coefficients)
    for index in inner(on_host(), rule, host_coefficients):
        params = shards[index].params
        assert params is not None
        to_device.copy(params, host_params.pop(index)).wait()
        yield index


def _prefetch(stream: "_CopyStream", shard: Update) -> tuple[Update, Any]:
    """Start to bring a shard's gradient to the host, and its compute weights too if its master is a correction."""
    master, *moments = shard.old
    if isinstance(master, Encoded) and master.base is not None:
        base, _ = stream.fetch(master.base)
        shard = shard._replace(old=(replace(master, base=base), *moments))
    grad, arrived = stream.fetch(shard.grad)
    return shard._replace(grad=grad), arrived


def _threads(device: torch.device) -> int:
    """Give the rank's share of the machine's cores, or as many threads as torch uses if that is more.

    torchrun gives each rank one thread, which suits ranks that compute on a GPU but not this update.
    """
    if device.type == "cpu" or "LOCAL_WORLD_SIZE" not in os.environ:
        return torch.get_num_threads()
    share = len(os.sched_getaffinity(0)) // int(os.environ["LOCAL_WORLD_SIZE"])
    return max(share, torch.get_num_threads())


class _CopyStream:
    """Copies on a side stream, after the work that is queued so far. With the CPU on both sides they are plain."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream())

    def host_like(self, tensor: Tensor) -> Tensor:
        """Allocate a host tensor of the same shape and dtype, pinned if there is a GPU."""
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST, pin_memory=self.stream is not None)

    def fetch(self, tensor: Tensor) -> tuple[Tensor, Any]:
        """Start to copy a tensor to the host. Give the copy and its event."""
        copy = self.host_like(tensor)
        return copy, self.copy(copy, tensor)

    def copy(self, target: Tensor, source: Tensor) -> Any:
        """Start a copy, and give its event: `synchronize` holds the host until it ends, and `wait` the main stream."""
        if not self.stream:
            target.copy_(source, non_blocking=True)
            return torch.cpu.Event()
        with torch.cuda.stream(self.stream):
            target.copy_(source, non_blocking=True)
        return self.stream.record_event()

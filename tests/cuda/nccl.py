"""An "nccl" on gloo, for ranks that share one device. It is stricter than gloo in the ways that NCCL is.

It takes only contiguous CUDA tensors. A result shows only once it has been waited for. Ranks that issue different
collectives stop, where NCCL would hang or give garbage.
"""

import contextlib
import functools
import os
import sys
import zlib
from typing import NamedTuple

import torch
import torch.distributed as dist

from tests import cuda

_COLLECTIVES = [
    *("all_gather_single", "all_gather_into_tensor", "reduce_scatter_single", "reduce_scatter_tensor"),
    *("all_to_all_single", "all_reduce", "reduce", "broadcast"),
]
_unobserved = cuda.simulated.unobserved if cuda.SIMULATED else contextlib.nullcontext


class Collective(NamedTuple):
    name: str
    size: int  # of its largest tensor
    dtype: torch.dtype
    in_flight: int  # collectives of its name that had not been waited for, with itself


log = []
_pending = []


class _Work:
    def __init__(self, name, output, result):
        self.name, self.output, self.result = name, output, result
        _pending.append(self)

    def wait(self):
        if self in _pending:
            _pending.remove(self)
            with _unobserved():
                self.output.data.copy_(self.result)


def _collective(name, real, *args, async_op=False, **kwargs):
    if not args[0].is_cuda:
        return real(*args, async_op=async_op, **kwargs)
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    assert all(tensor.is_cuda and tensor.is_contiguous() for tensor in tensors), "NCCL takes contiguous CUDA tensors"
    groups = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, dist.ProcessGroup)] or [dist.group.WORLD]
    name = name.removesuffix("_single").removesuffix("_tensor").removesuffix("_into")
    in_flight = 1 + sum(work.name == name for work in _pending)
    log.append(Collective(name, max(tensor.numel() for tensor in tensors), args[0].dtype, in_flight))
    is_uneven = any(isinstance(arg, list) for arg in args)  # gloo itself checks that such sizes match
    _require_alike(groups[0], (name, is_uneven or log[-1].size, args[0].dtype))
    with _unobserved():
        copies = [arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args]
    real(*copies, **kwargs)
    work = _Work(name, args[0], copies[0])
    return work if async_op else work.wait()


def _send(real, values, **kwargs):
    if values.is_cuda:
        log.append(Collective("send", values.numel(), values.dtype, 1))
    with _unobserved():
        return real(values.cpu(), **kwargs)


def _receive(real, values, **kwargs):
    if not values.is_cuda:
        return real(values, **kwargs)
    inbox = torch.empty(values.shape, dtype=values.dtype)
    real(inbox, **kwargs).wait()
    return _Work("receive", values, inbox)


def _require_alike(group, collective):
    mine, everyones = (
        torch.tensor([zlib.crc32(repr(collective).encode())]),
        torch.zeros(group.size(), dtype=torch.int64),
    )
    group._allgather_base(everyones, mine).wait()
    if not (everyones == mine).all():
        print(f"NCCL MISMATCH on rank {dist.get_rank()}, which issued {collective}", flush=True)
        os._exit(3)


def _on_gloo(real, *args, **kwargs):
    def swapped(value):
        return "gloo" if value == "nccl" else value

    return real(*map(swapped, args), **{key: swapped(value) for key, value in kwargs.items()})


def _gpus(real):
    """Enough for every rank when fmpt picks one. torch itself visits each GPU that it counts."""
    return 1024 if sys._getframe(1).f_code.co_name == "start_group" else real()


@functools.cache
def install():
    for name in ("init_process_group", "new_group", "new_subgroups_by_enumeration"):
        setattr(dist, name, functools.partial(_on_gloo, getattr(dist, name)))
    for name in filter(functools.partial(hasattr, dist), _COLLECTIVES):
        setattr(dist, name, functools.partial(_collective, name, getattr(dist, name)))
    dist.isend, dist.irecv = functools.partial(_send, dist.isend), functools.partial(_receive, dist.irecv)
    dist.get_backend_config = lambda *args: "cuda:nccl"
    torch.cuda.set_device = lambda device: None
    torch.cuda.device_count = functools.partial(_gpus, torch.cuda.device_count)

"""An "nccl" on gloo, for simulated devices and for ranks that share a GPU. It is strict in the ways that NCCL is.

It takes only contiguous CUDA tensors of NCCL's dtypes, and one rank a device. A result shows only once it has been
waited for, and what is being sent must not change until then. A send blocks until it is matched. A communicator is made
at a group's first message. Wherever NCCL might hang or give garbage, the rank says why and exits.
"""

import contextlib
import functools
import os
import sys
import types
import zlib
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

from tests import cuda
from tests.cuda import ddp

_COLLECTIVES = [
    *("all_gather_single", "all_gather_into_tensor", "reduce_scatter_single", "reduce_scatter_tensor"),
    *("all_to_all_single", "all_gather", "all_reduce", "reduce", "broadcast"),
]
_LACKING = torch.int16, torch.uint16, torch.uint32, torch.uint64
_unobserved = cuda.simulated.unobserved if cuda.SIMULATED else contextlib.nullcontext


class Collective(NamedTuple):
    name: str
    size: int  # of its largest tensor
    dtype: torch.dtype
    in_flight: int  # collectives of its name that had not been waited for, with itself


log = []
aborts = []  # for each group that was aborted, whether that was within one ncclGroupStart and ncclGroupEnd
_pending = []
_communicators = set()
_nccl = types.SimpleNamespace(is_grouping=False)


def _stop(cause):
    print(f"NCCL WOULD HANG on rank {dist.get_rank()}: {cause}", flush=True)
    os._exit(3)


class _Work:
    """`finish` runs when the work is waited for."""

    def __init__(self, name, finish, inputs=()):
        self.name, self.finish = name, finish
        self.inputs = [(tensor, _bytes_of(tensor)) for tensor in inputs]
        _pending.append(self)

    def wait(self):
        if self in _pending:
            _pending.remove(self)
            for tensor, before in self.inputs:
                assert torch.equal(_bytes_of(tensor), before), f"a tensor was changed while {self.name} was reading it"
            with _unobserved():
                self.finish()


def _bytes_of(tensor):
    with _unobserved():
        return tensor.detach().cpu().view(-1).view(torch.uint8)


def _use(group, kind, tensors):
    """torch has one communicator for a group's collectives, and another for each pair that sends."""
    for tensor in tensors:
        assert tensor.is_cuda and tensor.is_contiguous(), "NCCL takes contiguous CUDA tensors"
        if tensor.dtype in _LACKING:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
    if (group, kind, tensors[0].device) in _communicators:
        return
    if any(work.name == "send" for work in _pending):
        _stop("it makes a communicator while a send may be unmatched")
    devices = _of_all_ranks(group, tensors[0].device.index)
    if cuda.SIMULATED and len(set(devices)) < len(devices):
        raise dist.DistBackendError(f"Duplicate GPU detected: the ranks are on {devices}")
    _communicators.add((group, kind, tensors[0].device))


def _of_all_ranks(group, number):
    everyones = torch.zeros(group.size(), dtype=torch.int64)
    group._allgather_base(everyones, torch.tensor([number])).wait()
    return everyones.tolist()


def _collective(name, real, *args, async_op=False, **kwargs):
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    groups = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, dist.ProcessGroup)] or [dist.group.WORLD]
    if not tensors[0].is_cuda or dist.get_backend(groups[0]) == "fake":
        return real(*args, async_op=async_op, **kwargs)
    _use(groups[0], "collectives", tensors)
    name = name.removesuffix("_single").removesuffix("_tensor").removesuffix("_into")
    in_flight = 1 + sum(work.name == name for work in _pending)
    log.append(Collective(name, max(tensor.numel() for tensor in tensors), tensors[0].dtype, in_flight))
    is_uneven = any(isinstance(arg, list) for arg in args[1:])  # gloo itself checks that such sizes match
    form = name, is_uneven or log[-1].size, tensors[0].dtype
    if len(set(_of_all_ranks(groups[0], zlib.crc32(repr(form).encode())))) > 1:
        _stop(f"it issued {form}, and another rank something else")
    with _unobserved():
        copies = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().view(-1), args)  # NCCL only counts
    real(*copies, **kwargs)

    def finish():
        for output, result in zip(pytree.tree_leaves(args[0]), pytree.tree_leaves(copies[0]), strict=True):
            output.data.view(-1).copy_(result)

    work = _Work(name, finish, tensors[-1:])
    return work if async_op else work.wait()


def _send(real, values, **kwargs):
    if not values.is_cuda:
        return real(values, **kwargs)
    _use(kwargs["group"], "pair", [values])
    log.append(Collective("send", values.numel(), values.dtype, 1))
    with _unobserved():
        return _Work("send", real(values.cpu(), **kwargs).wait, [values])  # gloo's wait, too, ends at the match


def _receive(real, values, **kwargs):
    if not values.is_cuda:
        return real(values, **kwargs)
    _use(kwargs["group"], "pair", [values])
    inbox = torch.empty(values.shape, dtype=values.dtype)
    real(inbox, **kwargs).wait()
    return _Work("receive", lambda: values.data.copy_(inbox))


def _on_gloo(real, *args, **kwargs):
    def swapped(value):
        return "gloo" if value == "nccl" else value

    return real(*map(swapped, args), **{key: swapped(value) for key, value in kwargs.items()})


def _init_process_group(real, *args, device_id=None, **kwargs):
    _on_gloo(real, *args, **kwargs)
    dist.group.WORLD.bound_device_id = device_id


def _split_source(backend):
    """With a `device_id`, torch has each rank outside a new group join a split, which only NCCL's members do too."""

    def join_a_split(device):
        if backend == "gloo":
            _stop("it joins a split that the members of a gloo group never will")

    return types.SimpleNamespace(perform_nocolor_split=join_a_split)


def _new_groups(real, *args, **kwargs):
    source = _split_source(kwargs.get("backend"))
    with mock.patch.object(dist.distributed_c10d, "_get_split_source", lambda group: source):
        return _on_gloo(real, *args, **kwargs)


def _gpus(real):
    """Enough for every rank when fmpt picks one. torch itself visits each GPU that it counts."""
    return 1024 if sys._getframe(1).f_code.co_name == "take_gpu" else real()


@functools.cache
def install():
    dist.init_process_group = functools.partial(_init_process_group, dist.init_process_group)
    for name in ("new_group", "new_subgroups_by_enumeration"):
        setattr(dist, name, functools.partial(_new_groups, getattr(dist, name)))
    for name in filter(functools.partial(hasattr, dist), _COLLECTIVES):
        setattr(dist, name, functools.partial(_collective, name, getattr(dist, name)))
    dist.isend, dist.irecv = functools.partial(_send, dist.isend), functools.partial(_receive, dist.irecv)
    dist.get_backend_config = lambda *args: "cuda:nccl"
    dist.ProcessGroupGloo._group_start = lambda backend: setattr(_nccl, "is_grouping", True)
    dist.ProcessGroupGloo._group_end = lambda backend: setattr(_nccl, "is_grouping", False)
    dist.ProcessGroup.abort = lambda group: aborts.append(_nccl.is_grouping)
    if cuda.SIMULATED:
        ddp.install()
    else:
        torch.cuda.set_device = lambda device: None
        torch.cuda.device_count = functools.partial(_gpus, torch.cuda.device_count)

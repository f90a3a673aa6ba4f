"""DistributedDataParallel's sums on simulated devices, for the stock trainers that fmpt is compared with.

Its own reducer is in C++, and the CPU build of torch lacks the parts for CUDA.
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def _init(ddp, module, *args, **kwargs):
    torch.nn.Module.__init__(ddp)
    ddp.module, ddp.require_backward_grad_sync = module, True
    ddp.static_graph = True  # or Lightning asks the reducer whether it could be

    def average(weight):
        if ddp.require_backward_grad_sync:
            dist.all_reduce(weight.grad.div_(dist.get_world_size()))

    for weight in module.parameters():
        dist.broadcast(weight.data, src=0)
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(average)


def _broadcast_each(group, tensors, bucket_size, source):
    for tensor in tensors:
        dist.broadcast(tensor, src=source, group=group)


def install():
    dist._broadcast_coalesced = _broadcast_each
    DistributedDataParallel.__init__ = _init
    DistributedDataParallel.forward = lambda ddp, *args, **kwargs: ddp.module(*args, **kwargs)

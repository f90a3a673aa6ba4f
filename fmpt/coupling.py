"""`fmpt.gather`: every data rank's activations inside `loss_fn`, for losses that couple rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fmpt.call import current
from fmpt.errors import BatchError, LossError
from fmpt.sharding.grid import LinearMap


def gather(x: Tensor) -> Tensor:
    """The rows of `x` from all data ranks, in rank order, differentiably. Ranks may have different numbers of rows.

    With it a contrastive loss sees the whole batch, as on one process. It needs one microbatch on every rank.
    """
    call = current.get(None)
    if call is None:
        return x  # plain PyTorch, where the batch is whole already
    if not isinstance(x, Tensor) or not x.ndim:
        raise LossError("fmpt.gather takes a tensor with rows in dimension 0. Give a scalar one with x[None].")
    for rank, (_, pieces, *_) in enumerate(call.shares):
        if pieces != 1:
            raise BatchError(
                f"fmpt.gather needs one microbatch on every rank, and rank {rank} has {pieces:g}: rows of different "
                "microbatches never meet. Use accum=1, with remat=True to save memory, and give every rank rows."
            )
    group = call.layout.groups.data
    if group.size == 1 or call.world.size == 1:
        return x
    call.everyone.announce(("gather", x.shape[1:], x.dtype, x.requires_grad))
    counts = [int(count) for (count,) in group.poll([len(x)])()]

    def collect(mine: Tensor) -> Tensor:
        call.everyone.announce("collect")
        padded = F.pad(mine.reshape(-1), (0, (max(counts) - len(mine)) * mine.shape[1:].numel()))
        wait, pieces = group.exchange(padded.contiguous(), padded.new_empty)
        wait()
        return torch.cat([p.view(max(counts), *mine.shape[1:])[:n] for p, n in zip(pieces, counts, strict=True)])

    def hand_back(grad: Tensor) -> Tensor:
        call.everyone.announce("hand back")
        total = group.sum(grad.to(torch.promote_types(grad.dtype, torch.float32)))
        return total.split(counts)[group.rank].to(grad.dtype, copy=True)

    return LinearMap.apply(x, collect, hand_back)

"""`fmpt.gather`: the whole batch's activations inside `loss_fn`, for losses that couple rows."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fmpt._compat import without_function_mode
from fmpt.errors import BatchError, LossError
from fmpt.sharding.collectives.grid import LinearMap
from fmpt.sharding.comm.mesh import DATA
from fmpt.step.call import Call, current


def gather(x: Tensor) -> Tensor:
    """Give the rows of `x` from all data ranks and microbatches, in order, differentiably. Their counts may differ.

    With it a contrastive loss sees the whole batch, as on one process.
    """
    if not isinstance(x, Tensor) or not x.ndim:
        raise LossError("fmpt.gather takes a tensor x with rows in dimension 0. Give a scalar one with x[None].")
    call = current.get(None)
    if call is None:
        return x  # plain PyTorch, where the batch is whole already
    if call.piece is not None:
        with without_function_mode(call.piece):
            return call.piece.gathered(x, functools.partial(_across_ranks, call))
    for count in call.microbatch_counts:
        if count != 1:
            raise BatchError(
                f"Under a front end, fmpt.gather needs one microbatch on every rank, and a rank has {count}. Use "
                "accum=1, with remat=True to save memory, and give every rank rows."
            )
    return _across_ranks(call, x)


def _across_ranks(call: Call, x: Tensor) -> Tensor:
    if call.layout.mesh.data_ranks == 1 or call.collectives.world.size == 1:
        return x
    rows = _Rows(call)
    return LinearMap.apply(x, rows.all_gather, rows.reduce_scatter)


class _Rows:
    """The two directions of one gather."""

    def __init__(self, call: Call) -> None:
        self.sequencer = call.collectives.sequencer
        self.group = call.layout.mesh.group(*DATA)
        self.counts: list[int] = []  # of rows, by data rank

    def all_gather(self, mine: Tensor) -> Tensor:
        """Join all data ranks' rows. This is forward."""
        result = self.sequencer.meet(("collect", mine.shape[1:], mine.dtype, mine.requires_grad), rows=len(mine))
        self.counts = [len(mine)] * self.group.size
        if not result.agreed("rows"):
            self.counts = self.group.all_gather_object(len(mine))
        shape = max(self.counts), *mine.shape[1:]
        with self.sequencer.committed(_with_zeros(self.group.all_gather, mine, shape, mine.dtype)):
            padded = mine.new_zeros(shape)
            padded[: len(mine)] = mine
            everyones = self.group.all_gather(padded)
        return torch.cat([rows[:count] for rows, count in zip(everyones, self.counts, strict=True)])

    def reduce_scatter(self, grad: Tensor) -> Tensor:
        """Sum the gradient over the data ranks, and give that of this rank's rows. This is backward."""
        self.sequencer.meet(("hand back", grad.shape))
        sum_dtype = torch.promote_types(grad.dtype, torch.float32)
        with self.sequencer.committed(_with_zeros(self.group.sum, grad, grad.shape, sum_dtype)):
            total = self.group.sum(grad.to(sum_dtype))
        return total.split(self.counts)[self.group.rank].to(grad.dtype, copy=True)


def _with_zeros(collective: Callable[[Tensor], Tensor], like: Tensor, shape: tuple, dtype: torch.dtype) -> Callable:
    return lambda: collective(like.new_zeros(shape, dtype=dtype))

"""Makes a lookup in a 16-bit weight sum its gradient in fp32.

torch adds the gradients of a repeated index one by one in the weight's dtype, and in bf16 such a sum stops growing at
256 terms. Plain autocast never meets this, since its weights are fp32. The rules change no value in forward.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import FunctionalTensor, any_transform_is_on, view_base
from fmpt.precision.policy import Rule
from fmpt.runtime.functions import keeps_none
from fmpt.runtime.pool import KEPT, recycled


def wide_sums() -> dict[str, Rule]:
    rules: dict[str, Rule] = {"embedding": _rows, "embedding_bag": _bags, "embedding_bag.padding_idx": _bags}
    rules |= dict.fromkeys(["index.Tensor", "take", "gather", "index_select"], _elements)
    return {name: functools.partial(_if_narrow, rule) for name, rule in rules.items()}


def _if_narrow(rule: Rule, op: Any, table: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if table.dtype in (torch.float16, torch.bfloat16):
        return rule(op, table, *args, **kwargs)
    return op(table, *args, **kwargs)


def _learns(table: Tensor) -> bool:
    return table.requires_grad and torch.is_grad_enabled()


def _rows(op: Any, table: Tensor, ids: Tensor, padding: int = -1, by_count: bool = False, sparse: bool = False) -> Any:
    """An embedding. One place speaks for each id and collects the others' gradients, so the table is never widened."""
    if not _learns(table) or ids.is_nested:
        return op(table, ids, padding, by_count, sparse)
    flat = ids.reshape(-1)
    if isinstance(table, nn.Parameter) and table.is_cpu and table.nbytes > KEPT and not any_transform_is_on():
        rows = _LargeLookup.apply(table, flat, padding)
    else:
        rows = op(table, flat, padding)  # dense, as the step needs it
    flat = flat.long()
    speakers = flat.new_empty(table.shape[0]).scatter(0, flat, torch.arange(flat.shape[0], device=flat.device))
    return op(rows.float(), speakers[flat].view(ids.shape), -1, by_count).to(table.dtype)


@keeps_none
class _LargeLookup(torch.autograd.Function):
    """Its gradient is in recycled memory. Touching so many fresh pages can take a tenth of a step."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, padding: int) -> Tensor:
        ctx.shape, ctx.padding = table.shape, padding
        ctx.save_for_backward(ids)
        return torch.embedding(table, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        total = recycled(ctx.shape, grad).zero_().index_add_(0, ctx.saved_tensors[0], grad)
        if ctx.padding >= 0:
            total[ctx.padding] = 0
        return total, None, None


def _bags(
    op: Any,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_count: bool = False,
    mode: int = 0,
    sparse: bool = False,
    sample_weights: Tensor | None = None,
    *rest: Any,
) -> Any:
    """An embedding bag. Its gradient is dense, since the repeats in a sparse one are rounded before they are summed."""
    source = table.float() if _learns(table) else table
    if sample_weights is not None:
        sample_weights = sample_weights.to(source.dtype)
    sums, *others = op(source, ids, offsets, by_count, mode, False, sample_weights, *rest)
    return sums.to(table.dtype), *others


def _elements(op: Any, table: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Indexing. An activation is as narrow under plain autocast, so only a weight or a view of one is widened.

    The compiler hides which tensors are weights, but also fuses the cast away.
    """
    base = view_base(table)
    source = table if base is None else base
    if _learns(table) and (source.is_leaf or isinstance(table, FunctionalTensor)):
        return op(table.float(), *args, **kwargs).to(table.dtype)
    return op(table, *args, **kwargs)

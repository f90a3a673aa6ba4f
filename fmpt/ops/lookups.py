"""Makes a lookup in a 16-bit weight sum its gradient in fp32.

torch adds the gradients of a repeated index one by one in the weight's dtype, and in bf16 such a sum stops growing at
256 terms. Plain autocast never meets this, since its weights are fp32. The rules change no value in forward.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from fmpt.ops.rules import Rule


def wide_sums(kind: str) -> dict[str, Rule]:
    """The rules, which are the same for each kind of device."""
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
    rows = op(table, ids.reshape(-1), padding)  # dense, as the step needs it
    flat = ids.reshape(-1).long()
    speakers = flat.new_empty(table.shape[0]).scatter(0, flat, torch.arange(flat.shape[0], device=flat.device))
    return op(rows.float(), speakers[flat].view(ids.shape), -1, by_count).to(table.dtype)


def _bags(op: Any, table: Tensor, *args: Any) -> Any:
    """An embedding bag, which also wants its per-sample weights in the table's dtype."""
    source = table.float() if _learns(table) else table
    # The fifth argument asks for a sparse gradient, whose repeats would be rounded before they are summed.
    rest = [a.to(source.dtype) if isinstance(a, Tensor) and a.is_floating_point() else a for a in args[5:]]
    sums, *others = op(source, *args[:4], *([False, *rest] if args[4:] else []))
    return sums.to(table.dtype), *others


def _elements(op: Any, table: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Indexing. An activation is as narrow under plain autocast, so only a weight or a view of one is widened.

    The compiler hides which tensors are weights, but also fuses the cast away.
    """
    source = table if table._base is None else table._base
    if _learns(table) and (source.is_leaf or isinstance(table, FunctionalTensor)):
        return op(table.float(), *args, **kwargs).to(table.dtype)
    return op(table, *args, **kwargs)

"""Makes a lookup in a 16-bit weight sum its gradient in fp32.

torch adds the gradients of a repeated index one by one in the weight's dtype, and in bf16 such a sum stops growing at
256 terms. Plain autocast never meets this, since its weights are fp32. The rules are kernels on the autocast keys, as
in `autocast.py`, and change no value in forward.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

_aten = torch.ops.aten
_NARROW = (torch.float16, torch.bfloat16)
_KEYS = {"cpu": torch._C.DispatchKey.AutocastCPU, "cuda": torch._C.DispatchKey.AutocastCUDA}
_scopes: list[None] = []  # those of all threads, since on a GPU autograd recomputes in a thread of its own


@contextlib.contextmanager
def wide_sums(device: torch.device) -> Iterator[None]:
    """Within this, the rules hold wherever autocast is on."""
    _register(_KEYS[device.type])
    _scopes.append(None)
    try:
        yield
    finally:
        _scopes.pop()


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


@functools.cache
def _register(key: torch._C.DispatchKey) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    rules: dict[Callable[..., Any], list[Any]] = {
        _rows: [_aten.embedding.default],
        _bags: [_aten.embedding_bag.default, _aten.embedding_bag.padding_idx],
        _elements: [_aten.index.Tensor, _aten.take.default, _aten.gather.default, _aten.index_select.default],
    }
    for rule, ops in rules.items():
        for op in ops:
            library.impl(op, functools.partial(_run, key, rule, op), key.name, with_keyset=True)
    return library


def _run(key: torch._C.DispatchKey, rule: Callable[..., Any], op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if not _scopes or args[0].dtype not in _NARROW:
        return op.redispatch(keys.remove(key), *args, **kwargs)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        return rule(op, *args, **kwargs)

"""Gives a module real tensors in place of lazy weights, for code that cannot work with those, such as a compiled graph."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fmpt.sharding.lazy import Lazy


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Lazy) -> Tensor:
        return weight.values().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


@contextlib.contextmanager
def dense_weights(module: nn.Module) -> Iterator[None]:
    """What autograd saves of these tensors is a note to fetch them again, so they are still freed after forward."""
    slots = [(m._parameters, key, w) for m in module.modules() for key, w in m._parameters.items() if type(w) is Lazy]
    sources: dict[int, Lazy] = {}  # by the address of the bucket that a weight was found in

    def pack(tensor: Tensor) -> Any:
        weight = sources.get(tensor.untyped_storage().data_ptr()) if type(tensor) is Tensor else None
        if weight is None or weight.dtype != tensor.dtype:
            return tensor.detach()
        return weight, (tensor.shape, tensor.stride(), tensor.storage_offset())

    def unpack(saved: Any) -> Tensor:
        return saved if isinstance(saved, Tensor) else saved[0].fetch().as_strided(*saved[1])

    try:
        for owner, key, weight in slots:
            dense = owner[key] = _Dense.apply(weight)
            sources[dense.untyped_storage().data_ptr()] = weight
        # Under recomputation nothing is kept anyway, and our hooks would hide the recomputation's.
        hooked = slots and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack) if hooked else contextlib.nullcontext():
            yield
    finally:
        for owner, key, weight in slots:
            owner[key] = weight

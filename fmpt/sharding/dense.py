"""Makes a block fit for `torch.compile`, which can take neither lazy weights nor split ones."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fmpt.shadow import shadowed
from fmpt.sharding.tensor.layers import SplitWeight
from fmpt.sharding.zero.lazy import Lazy


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Lazy) -> Tensor:
        return weight.values().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


@contextlib.contextmanager
def dense_weights(module: nn.Module) -> Iterator[None]:
    """What autograd saves of these tensors is a note to fetch them again, so they are still freed after forward."""
    slots: list[tuple[Any, str, Any]]
    slots = [(m._parameters, key, w) for m in module.modules() for key, w in m._parameters.items() if type(w) is Lazy]
    sources: dict[int, Lazy] = {}  # by the address of the bucket that a weight was found in

    def pack(tensor: Tensor) -> Any:
        weight = sources.get(tensor.untyped_storage().data_ptr()) if type(tensor) is Tensor else None
        if weight is None or weight.dtype != tensor.dtype:
            return tensor.detach()
        return weight, (tensor.shape, tensor.stride(), tensor.storage_offset())

    def unpack(saved: Any) -> Tensor:
        return saved if isinstance(saved, Tensor) else saved[0].fetch().as_strided(*saved[1])

    with contextlib.ExitStack() as stack:
        for owner, key, weight in slots:
            stack.enter_context(shadowed(owner, {key: _Dense.apply(weight)}))
            sources[owner[key].untyped_storage().data_ptr()] = weight
        # Under recomputation nothing is kept anyway, and our hooks would hide the recomputation's.
        if slots and torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
        yield


@contextlib.contextmanager
def opaque_split_layers(module: nn.Module) -> Iterator[None]:
    """Keeps the compiler out of split layers, whose collectives wait for votes. It compiles what is between."""
    with contextlib.ExitStack() as stack:
        for layer in module.modules():
            if split := {key: weight for key, weight in layer._parameters.items() if isinstance(weight, SplitWeight)}:
                # As plain attributes they escape the compiler's scan of a module's parameters, which they would break.
                stack.enter_context(shadowed(layer._parameters, dict.fromkeys(split)))
                stack.enter_context(shadowed(vars(layer), {**split, "forward": torch.compiler.disable(layer.forward)}))
        yield

"""Makes a block fit for `torch.compile`, which cannot take lazy, split or copy-on-write weights as they are."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import own_parameters, raw_alias, saved_tensors_are_hooked, version
from fmpt.model.shadow import shadowed
from fmpt.sharding.tensor.layers import SplitWeight
from fmpt.sharding.zero.lazy import Lazy, changed_in_place


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, trusted: bool) -> Tensor:
        if isinstance(weight, Lazy):
            return weight.values().detach()
        return raw_alias(weight) if trusted else weight.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


@contextlib.contextmanager
def dense_weights(name: str, module: nn.Module, trusted: bool) -> Iterator[None]:
    """Compiled code asks for each weight's address, which would copy it each step. A `trusted` block is spared that.

    What autograd saves of a lazy weight is a note to fetch it again, so it is still freed after forward.
    """
    sources: dict[int, Lazy] = {}  # by the id of the storage of the bucket that a weight was found in

    def pack(tensor: Tensor) -> Any:
        weight = sources.get(id(tensor.untyped_storage())) if type(tensor) is Tensor else None
        if weight is None or weight.dtype != tensor.dtype:
            return tensor.detach()
        return weight, (tensor.shape, tensor.stride(), tensor.storage_offset())

    def unpack(saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        weight, geometry = saved
        return weight.fetch().as_strided(*geometry)

    dense: dict[str, Tensor] = {}
    with contextlib.ExitStack() as stack:
        for prefix, layer in module.named_modules(prefix=name):
            for key, weight in own_parameters(layer).items():
                if type(weight) in (nn.Parameter, Lazy):
                    values = dense[f"{prefix}.{key}"] = _Dense.apply(weight, trusted)
                    stack.enter_context(shadowed(own_parameters(layer), {key: values}))
                if type(weight) is Lazy:
                    sources[id(values.untyped_storage())] = weight
        # Under recomputation nothing is kept anyway, and our hooks would hide the recomputation's.
        if sources and not saved_tensors_are_hooked():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
        versions = list(map(version, dense.values()))
        yield
    for (weight_name, values), before in zip(dense.items(), versions, strict=True):
        if version(values) != before:
            raise changed_in_place(weight_name)


@contextlib.contextmanager
def opaque_split_layers(module: nn.Module) -> Iterator[None]:
    """Keeps the compiler out of split layers, whose collectives wait for their turn. It compiles what is between."""
    with contextlib.ExitStack() as stack:
        for layer in module.modules():
            split = {key: weight for key, weight in own_parameters(layer).items() if isinstance(weight, SplitWeight)}
            if split:
                # As plain attributes they escape the compiler's scan of a module's parameters, which they would break.
                stack.enter_context(shadowed(own_parameters(layer), dict.fromkeys(split)))
                stack.enter_context(shadowed(vars(layer), {**split, "forward": torch.compiler.disable(layer.forward)}))
        yield

"""The methods and properties of a tensor that read none of its values, for tensors that only stand for another."""

from typing import Any

SHAPE = frozenset({"shape", "ndim", "size", "dim", "numel", "nelement", "__len__"})
KIND = frozenset({"dtype", "is_floating_point", "is_complex", "layout", "is_sparse", "is_nested", "requires_grad"})
PLACE = frozenset({"device", "get_device", "is_cuda", "is_cpu", "is_meta"})
ITEM_SIZE = frozenset({"element_size", "itemsize"})
# Every such tensor knows these by itself.
METADATA = SHAPE | KIND | PLACE | ITEM_SIZE | {"__hash__"}

# Only some do: those that have the real tensor's strides, or its place in the autograd graph.
STRIDES = frozenset({"stride", "is_contiguous"})
AUTOGRAD = frozenset({"is_leaf", "grad", "grad_fn", "retains_grad", "requires_grad_"})
GRADIENT_HOOKS = frozenset({"register_hook", "register_post_accumulate_grad_hook", "retain_grad"})


def name_of(function: Any) -> str:
    """Name the method, or the property that is being read, in a call of `__torch_function__`."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "")
    return name

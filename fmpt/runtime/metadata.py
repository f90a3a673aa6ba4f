"""The methods and properties of a tensor that read none of its values, for tensors that only stand for another."""

from typing import Any

from torch import Tensor

from fmpt._compat import pytree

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

_READ_NO_VALUES = METADATA | STRIDES | GRADIENT_HOOKS | {"requires_grad_", "__repr__", "__set__"}
_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}  # the properties that give values
_FORM_OF_ANOTHER = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


def name_of(function: Any) -> str:
    """Name the method, or the property that is being read, in a call of `__torch_function__`."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "")
    return name


def reads_no_values(function: Any) -> bool:
    """Tell whether a function of torch reads the values of none of its arguments."""
    name = getattr(function, "__name__", "")
    return name in _READ_NO_VALUES or (name == "__get__" and name_of(function) not in _VIEWS)


def operands(function: Any, args: tuple, kwargs: dict) -> list[Tensor]:
    """List the tensors whose values a function of torch reads."""
    if reads_no_values(function):
        return []
    name = name_of(function)
    if name in _FORM_OF_ANOTHER:
        args = args[:1]
        kwargs = {}
    elif name.endswith("_like") or name.startswith("new"):
        args = args[1:]
    return [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]

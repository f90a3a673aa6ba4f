"""transformers' attention functions: eager, flash, flex and the user's own. A layer looks its one up in each call."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

Function = Callable[..., Any]
SINKS = "s_aux"  # an option with a value for each head


@contextlib.contextmanager
def wrapping(wrap: Callable[[Function], Function]) -> Iterator[None]:
    """Have layers get `wrap(function)` for any function but the one that calls torch's own attention."""
    interface: Any = getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", None)
    plain = getattr(interface, "get_interface", None)
    if plain is None:  # before version 5, a layer names its eager function itself
        yield
        return

    def get_interface(self: Any, implementation: str, default: Function) -> Function:
        function = plain(self, implementation, default)
        if implementation == "sdpa":
            return function
        return wrap(function)

    interface.get_interface = get_interface
    try:
        yield
    finally:
        interface.get_interface = plain


def parts_of(args: tuple, kwargs: dict) -> tuple[nn.Module, Tensor, Tensor, Tensor, Any, dict[str, Any]] | None:
    """Give the module, queries, keys, values, mask and options of a call, or None if it has another form."""
    options = dict(kwargs)
    if len(args) == 4:
        args = *args, options.pop("attention_mask", None)
    if len(args) != 5 or not isinstance(args[0], nn.Module):
        return None
    if not all(isinstance(operand, Tensor) and operand.ndim == 4 for operand in args[1:4]):
        return None
    return *args, options


def takes_any_heads(module: nn.Module) -> bool:
    """Tell whether a layer's function is a fused kernel, which learns all that it needs from its arguments."""
    implementation = str(getattr(getattr(module, "config", None), "_attn_implementation", ""))
    return "flash" in implementation or "flex" in implementation

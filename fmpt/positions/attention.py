"""A module's calls of attention, which is where its positions may meet, and a mode that takes them over."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fmpt._compat import function_modes, never_compiled, without_function_mode
from fmpt.model.huggingface import attention_functions
from fmpt.runtime.scopes import ProcessWide

_OF_TORCH = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"


class Attention(NamedTuple):
    """One call of torch's `scaled_dot_product_attention`, or of one of transformers' other attention functions.

    Queries, keys and values have the shape (..., heads, positions, width).
    """

    function: Callable[..., Any]
    module: nn.Module | None  # which transformers' functions take first
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]

    @classmethod
    def of_torch(cls, args: tuple, kwargs: dict) -> "Attention":
        """Read the arguments of `scaled_dot_product_attention`."""
        named = dict(zip(_OF_TORCH, args, strict=False)) | kwargs
        operands = named.pop("query"), named.pop("key"), named.pop("value"), named.pop("attn_mask", None)
        return cls(F.scaled_dot_product_attention, None, *operands, named)

    @property
    def is_by_head(self) -> bool:
        """Whether its operands are plain tensors of the shape (rows, heads, positions, width)."""
        operands = self.query, self.key, self.value
        if not all(type(each) is Tensor and each.ndim == 4 and not each.is_nested for each in operands):
            return False
        if isinstance(self.mask, Tensor) and type(self.mask) is not Tensor:  # such as `causal_lower_right`
            return False
        return self.key.shape[1] == self.value.shape[1] and self.query.shape[1] % self.key.shape[1] == 0

    @property
    def drops_out(self) -> bool:
        """Whether it draws random numbers."""
        if self.module is None:
            return bool(self.options.get("dropout_p"))
        return self.module.training and bool(self.options.get("dropout"))

    def run(self) -> tuple[Tensor, Any]:
        """Give the result, with its dimensions in the queries' order, and the weights if the function gives them."""
        if self.module is None:
            return self.function(self.query, self.key, self.value, self.mask, **self.options), None
        result, weights = self.function(self.module, self.query, self.key, self.value, self.mask, **self.options)
        return result.transpose(1, 2), weights


class OnAttention(TorchFunctionMode):
    """Gives each call of attention to `attend`. That of transformers' own functions comes only inside `intercepted`."""

    def attend(self, call: Attention) -> tuple[Tensor, Any]:
        """Give what `call.run` would."""
        raise NotImplementedError

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            return _attend_with_torch(self, args, kwargs)
        return function(*args, **kwargs)


class OnWholeRows(TorchFunctionMode):
    """A mode that takes attention over, and must be given all positions' queries."""


@never_compiled
def _attend_with_torch(mode: OnAttention, args: tuple, kwargs: dict) -> Tensor:
    result, _ = mode.attend(Attention.of_torch(args, kwargs))
    return result


@never_compiled
def _attend_with(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    modes = [mode for mode in function_modes() if isinstance(mode, OnAttention)]
    parts = attention_functions.parts_of(args, kwargs)
    if not modes or parts is None:
        return function(*args, **kwargs)
    with without_function_mode(modes[-1]):
        result, weights = modes[-1].attend(Attention(function, *parts))
    return result.transpose(1, 2).contiguous(), weights


@functools.cache
def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_attend_with, function)


intercepted = ProcessWide(lambda: attention_functions.wrapping(_wrapped))

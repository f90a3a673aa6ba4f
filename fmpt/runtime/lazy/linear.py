"""`linear` on a lazy weight as one autograd node, where torch's own would come back to Python for five operators."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fmpt._compat import any_transform_is_on, direct_apply, forward_mode_is_on, saved_tensors_are_hooked, view_base
from fmpt.runtime.functions import keeps_none

_PLAIN = Tensor, nn.Parameter


def linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    """Give the product, or None for a use that is left to torch.

    One such is a recomputation, which torch ends before a block's last product, and would not before this node's.
    """
    if type(input) not in _PLAIN or input.layout != torch.strided or input.is_nested or weight.ndim != 2:
        return None
    if bias is not None and (type(bias) not in _PLAIN or bias.shape != weight.shape[:1]):
        return None
    if saved_tensors_are_hooked() or any_transform_is_on() or forward_mode_is_on():
        return None
    dtype = weight.dtype
    kind = "cuda" if input.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        if dtype != torch.get_autocast_dtype(kind):
            return None
        input = _autocast(input, dtype)
        if bias is not None:
            bias = _autocast(bias, dtype)
    return _apply(input, weight, bias, weight.values_for_a_kernel())  # fetched here, in the caller's grad mode


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype or tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return tensor
    return tensor.to(dtype)


@keeps_none
class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Any, bias: Tensor | None, values: Tensor) -> Tensor:
        """Compute the product, and save the weight without its memory."""
        _, needs_weight, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(input if needs_weight else None, weight)
        product = F.linear(input, values, bias)
        if view_base(product) is None:
            return product
        return product.data  # autograd refuses writes to a view made here

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        """Compute the gradients that are needed. Only the input's fetches the weight again."""
        input, weight = ctx.saved_tensors
        needs_input, needs_weight, needs_bias, _ = ctx.needs_input_grad
        of_input = of_weight = of_bias = None
        if grad.is_sparse:
            grad = grad.to_dense()
        if needs_input and torch.is_grad_enabled():  # this backward is itself differentiated
            of_input = grad.matmul(weight)
        elif needs_input:
            of_input = grad.matmul(weight.values_for_a_kernel())
        if needs_weight:
            of_weight = _rows(grad).t().mm(_rows(input))
        if needs_bias:
            of_bias = _rows(grad).sum(0)
        return of_input, of_weight, of_bias, None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


_apply = direct_apply(_Linear)

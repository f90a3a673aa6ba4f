"""The packed row's attention as one operator, so that a compiled block stays one graph for all batches.

The operator finds its tokens by a *ticket*, which is a tensor and so never makes the compiler start again.
"""

import functools
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import with_autograd
from fmpt.transforms.unpad.attention import attend_to_rows
from fmpt.transforms.unpad.tokens import Tokens

_numbers = itertools.count()
_tokens: "weakref.WeakValueDictionary[int, Tokens]" = weakref.WeakValueDictionary()


def ticket_for(tokens: Tokens) -> Tensor:
    """Give a ticket that is good for as long as the tokens live."""
    number = next(_numbers)
    _tokens[number] = tokens
    return torch.tensor([number], device="cpu")


def attend_by_ticket(
    ticket: Tensor, operands: list[Tensor], mask: Tensor | None, is_causal: bool, scale: float | None, has_groups: bool
) -> Tensor:
    """Attend without dropout. Compiled code runs without autocast, so this casts as that would."""
    device = operands[0].device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        operands = [operand.to(dtype) for operand in operands]
        if mask is not None and mask.is_floating_point():
            mask = mask.to(dtype)
    return _forward(*operands, ticket, mask, is_causal, scale, has_groups).transpose(1, 2)


def _attend(
    ticket: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None, has_groups: bool, *operands: Tensor
) -> Tensor:
    query, key, value = operands
    tokens = _tokens[int(ticket)]
    result = attend_to_rows(tokens, query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=has_groups)
    return result.transpose(1, 2).contiguous()


@torch.library.custom_op("fmpt::attend", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ticket: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    has_groups: bool,
) -> Tensor:
    return _attend(ticket, mask, is_causal, scale, has_groups, query, key, value)


@torch.library.custom_op("fmpt::attend_backward", mutates_args=())
def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ticket: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    has_groups: bool,
) -> list[Tensor]:
    """It runs forward again, since what that saves has no fixed form."""
    attend = functools.partial(_attend, ticket, mask, is_causal, scale, has_groups)
    with with_autograd():
        operands = [operand.detach().requires_grad_() for operand in (query, key, value)]
        grads = torch.autograd.grad(attend(*operands), operands, grad)
    return [each.contiguous() for each in grads]


@_forward.register_fake
def _like_the_result(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    _, heads, length, _ = query.shape
    return query.new_empty(1, length, heads, value.shape[-1])


@_backward.register_fake
def _like_the_operands(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand in (query, key, value)]


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple:
    return *_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)

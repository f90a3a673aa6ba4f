"""Logits as a formula: how they follow from the output layer's operands, and where each row has been moved to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Formula:
    """Logits that are described and not computed.

    Row i is `cap * tanh(scale * (sum of inputs[k][i] @ weights[k].T + bias))`, or without a cap the inner part.

    An adapted head has several terms in that sum. The inputs have the dtype that the products are made in.
    """

    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    bias: Tensor | None
    rows: Tensor  # which row lies where: the shape of the logits, with size 1 along `axis`
    axis: int  # that of the classes
    dtype: torch.dtype  # that the logits would have
    learns: bool  # whether gradients were on at each step so far
    scale: float = 1.0
    cap: float | None = None
    normalised: bool = False  # by log_softmax
    negated: bool = False  # after that
    moved: bool = False  # whether rows have been sliced or reordered

    @property
    def classes(self) -> int:
        """The number of classes."""
        return self.weights[0].shape[0]

    @property
    def shape(self) -> torch.Size:
        """The shape that the logits would have."""
        return torch.Size([*self.rows.shape[: self.axis], self.classes, *self.rows.shape[self.axis + 1 :]])

    @property
    def sign(self) -> int:
        """-1 if the logits are negated, and else 1."""
        return -1 if self.negated else 1

    @property
    def is_linear(self) -> bool:
        """Whether neither a cap nor log_softmax has been applied."""
        return self.cap is None and not self.normalised

    @property
    def operands(self) -> list[Tensor | None]:
        """The tensors that can get a gradient: the inputs, the weights and the bias."""
        return [*self.inputs, *self.weights, self.bias]

    def with_operands(self, operands: list) -> "Formula":
        """Give the same formula over other `operands`."""
        terms = len(self.inputs)
        return replace(self, inputs=tuple(operands[:terms]), weights=tuple(operands[terms:-1]), bias=operands[-1])

    def with_scale_in_operands(self, factor: Tensor | float = 1.0) -> "Formula":
        """Multiply linear logits by `factor`, and move their `scale` into the inputs and the bias."""
        factor = factor * self.scale
        if not isinstance(factor, Tensor) and factor == 1:
            return replace(self, scale=1.0)
        inputs = tuple((each * factor).to(each.dtype) for each in self.inputs)
        bias = self.bias
        if bias is not None:
            bias = bias * factor
        return replace(self, inputs=inputs, bias=bias, scale=1.0)

    def whole(self) -> Tensor:
        """Compute the logits themselves, in ordinary operators."""
        rows = self.rows.squeeze(self.axis)
        inputs = [each[rows] for each in self.inputs]
        logits = every_class(inputs, self.weights, self.bias, self.scale, self.cap)
        if self.normalised:
            logits = logits.log_softmax(-1) * self.sign
        return logits.movedim(-1, self.axis).to(self.dtype).contiguous()


def every_class(
    inputs: list[Tensor], weights: tuple[Tensor, ...], bias: Tensor | None, scale: float, cap: float | None
) -> Tensor:
    """Compute the logits of these rows for every class, in fp32."""
    logits, *others = [F.linear(x, weight.to(x.dtype)).float() for x, weight in zip(inputs, weights, strict=True)]
    if bias is not None:
        logits = logits + bias
    for product in others:
        logits = logits + product
    logits = scale * logits
    if cap is None:
        return logits
    return cap * torch.tanh(logits)


def needed_gradients(
    output: Tensor, grad: Tensor, operands: Sequence[Any], needs: Sequence[bool], create_graph: bool = False
) -> list[Tensor | None]:
    """Differentiate `output` by the operands that need it, and give None for the others."""
    places = [at for at, needed in enumerate(needs) if needed]
    wanted = [operands[at] for at in places]
    grads = torch.autograd.grad(output, wanted, grad, create_graph=create_graph)
    by_place = dict(zip(places, grads, strict=True))
    return [by_place.get(at) for at in range(len(operands))]

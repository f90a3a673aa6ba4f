"""Logits as a formula: how they follow from the output layer's operands, and where each row has been moved to."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Formula:
    """Row i is `cap * tanh(scale * (sum of inputs[k][i] @ weights[k].T + bias))`, or without a cap the inner part.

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
        return self.weights[0].shape[0]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.rows.shape[: self.axis], self.classes, *self.rows.shape[self.axis + 1 :]])

    @property
    def sign(self) -> int:
        return -1 if self.negated else 1

    @property
    def is_linear(self) -> bool:
        return self.cap is None and not self.normalised

    @property
    def operands(self) -> list[Tensor | None]:
        return [*self.inputs, *self.weights, self.bias]

    def with_operands(self, operands: list) -> "Formula":
        terms = len(self.inputs)
        return replace(self, inputs=tuple(operands[:terms]), weights=tuple(operands[terms:-1]), bias=operands[-1])

    def with_scale_in_operands(self, factor: Tensor | float = 1.0) -> "Formula":
        """Linear logits times `factor`, with a `scale` of 1."""
        factor = factor * self.scale
        if not isinstance(factor, Tensor) and factor == 1:
            return replace(self, scale=1.0)
        inputs = tuple((each * factor).to(each.dtype) for each in self.inputs)
        return replace(self, inputs=inputs, bias=None if self.bias is None else self.bias * factor, scale=1.0)

    def whole(self) -> Tensor:
        """The logits themselves, in ordinary operators."""
        rows = self.rows.squeeze(self.axis)
        logits = every_class([each[rows] for each in self.inputs], self.weights, self.bias, self.scale, self.cap)
        if self.normalised:
            logits = logits.log_softmax(-1) * self.sign
        return logits.movedim(-1, self.axis).to(self.dtype).contiguous()


def every_class(
    inputs: list[Tensor], weights: tuple[Tensor, ...], bias: Tensor | None, scale: float, cap: float | None
) -> Tensor:
    """In fp32."""
    products = [F.linear(x, weight.to(x.dtype)).float() for x, weight in zip(inputs, weights, strict=True)]
    logits = scale * sum(products[1:], products[0] if bias is None else products[0] + bias)
    return logits if cap is None else cap * torch.tanh(logits)

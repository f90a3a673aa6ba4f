"""Logits as a formula: how they follow from the output layer's operands, and where each row has been moved to."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Formula:
    """Logits that are described and not computed.

    Row i is `cap * tanh(scale * (sum of inputs[k][i] @ weights[k].T + bias))`, or without a cap the inner part.

    An adapted head has several terms in that sum. The inputs have the dtype that the products are made in. The sum is
    made in that dtype too, unless the formula is *widened*: then each product is cast to fp32 and multiplied by its
    own one of `factors`, and the bias is added in fp32.
    """

    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    bias: Tensor | None
    rows: Tensor  # which row lies where: the shape of the logits, with size 1 along `axis`
    axis: int  # that of the classes
    dtype: torch.dtype  # that the logits would have
    learns: bool  # whether gradients were on at each step so far
    factors: Tensor | None = None  # if it is widened
    scale: float = 1.0
    cap: float | None = None
    normalised: bool = False  # by log_softmax
    negated: bool = False  # after that
    moved: bool = False  # whether rows have been sliced or reordered
    is_worth_keeping: bool = False  # for backward, even in all rows, where time counts for more than memory
    projections: dict[Any, Any] = field(default_factory=dict)  # by operands, for all formulas from one call of a head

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
    def needs_gradient(self) -> bool:
        """Whether a gradient would flow from these logits to any operand."""
        return self.learns and any(each is not None and each.requires_grad for each in self.operands)

    @property
    def operands(self) -> list[Tensor | None]:
        """The tensors that can get a gradient: the inputs, the weights, the factors and the bias."""
        return [*self.inputs, *self.weights, self.factors, self.bias]

    def computing_in(self, dtype: torch.dtype) -> "Formula":
        """Widen the formula if the next operator gives `dtype`, and that has more bits than the products."""
        if dtype == self.inputs[0].dtype:
            return self
        return self.widened()

    def widened(self) -> "Formula":
        """Give the same formula, with all that follows its products done in fp32."""
        if self.factors is not None:
            return self
        bias = None if self.bias is None else self.bias.float()
        return replace(self, factors=self.rows.new_ones(len(self.inputs), dtype=torch.float32), bias=bias)

    def with_scale_in_operands(self, factor: Tensor | float = 1.0) -> "Formula":
        """Multiply linear logits by `factor`, and move their `scale` into the bias, and the factors or inputs."""
        factor = factor * self.scale
        if not isinstance(factor, Tensor) and factor == 1:
            return replace(self, scale=1.0)
        bias = self.bias
        if bias is not None:
            bias = bias * factor
        if self.factors is not None:
            return replace(self, factors=(self.factors * factor).float(), bias=bias, scale=1.0)
        inputs = tuple((each * factor).to(each.dtype) for each in self.inputs)
        return replace(self, inputs=inputs, bias=bias, scale=1.0)

    def applied_to(self, products: Tensor) -> Tensor:
        """Give some rows of the logits, from the sum of their products and the bias."""
        logits = products
        if self.scale != 1:
            logits = logits.float() * self.scale
        if self.cap is not None:
            logits = logits.float().tanh() * self.cap
        if self.normalised:
            logits = logits.float().log_softmax(-1)
        if self.negated:
            logits = -logits
        return logits.to(self.dtype)

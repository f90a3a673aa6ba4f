"""BatchNorm in training, with the statistics of the whole batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmpt.reductions.rules import Split, mean_and_variance, moments
from fmpt.reductions.terms import Part

NAME = "batch_norm"


def normalised(
    split: Split,
    totals_of: Callable[[Sequence[Part]], dict[int, Any]],
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Do what `F.batch_norm` does to these rows as part of the whole batch."""
    parts = moments(split, input, [0, *range(2, input.ndim)], keepdim=False)
    for part in parts:
        part.is_in_terms = False
    totals = totals_of(parts)
    total, squares, count = (totals[part.key] for part in parts)
    mean, variance = mean_and_variance(total, squares, count)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            unbiased = variance * count / (count - 1)
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_(unbiased.to(running_var.dtype), momentum)

    dtype = torch.promote_types(input.dtype, torch.float32)
    by_channel = [-1] + [1] * (input.ndim - 2)
    scale = (variance + eps).rsqrt().to(dtype)
    if weight is not None:
        scale = scale * weight
    found = (input - mean.to(dtype).view(by_channel)) * scale.view(by_channel)
    if bias is not None:
        found = found + bias.view(by_channel)
    return found.to(input.dtype)

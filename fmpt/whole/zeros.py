"""Gives weights that start at 0 other values for the trial runs. A new head or adapter would hide all before it."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import ParamInfo
from fmpt.state import State, layout_of, with_fields

_NEARLY_0 = 1e-4  # as a layer scale is at first


def as_if_trained(state: State) -> State:
    """Give a state with random values in each trainable weight of which this rank's part is nearly 0."""
    zeros = _zeros_by_bucket(state.params)
    if not zeros:
        return state
    stored = [bucket.clone() if index in zeros else bucket for index, bucket in enumerate(state.params.stored)]
    params = Flat(layout_of(state), "params", stored)
    for weights in zeros.values():
        for weight in weights:
            values, _ = params.held(weight)
            values.copy_(_random(weight, len(values)))
    return with_fields(state, params=params)


def _zeros_by_bucket(params: Flat) -> dict[int, list[ParamInfo]]:
    found = defaultdict(list)
    for weight in params.layout.trained:
        values, _ = params.held(weight)
        if isinstance(values, Tensor) and len(values) and torch.linalg.vector_norm(values, math.inf) < _NEARLY_0:
            found[weight.bucket].append(weight)
    return found


def _random(weight: ParamInfo, count: int) -> Tensor:
    """Draw values that keep the size of a layer's input. They are alike on all ranks, and from no shared generator."""
    values = torch.randn(count, generator=torch.Generator().manual_seed(weight.index), device="cpu")
    return values / math.sqrt(math.prod(weight.shape[1:]))

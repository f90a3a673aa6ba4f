"""Splits each of transformers' fused experts as an MLP is split: its first product by outputs, its second by inputs."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from fmpt.experts.find import Fused, factors_of, find_experts
from fmpt.model.huggingface import experts as theirs
from fmpt.model.index import ModelIndex, dotted
from fmpt.sharding.collectives.summa import ACROSS
from fmpt.sharding.layout import split
from fmpt.sharding.layout.split import Cut, Split


def with_split_experts(index: ModelIndex, splits: Mapping[str, Split], columns: int) -> dict[str, Split]:
    """Give the `splits` of the layers with those of the experts. An adapter on experts is cut as they are."""
    found = dict(splits)
    for experts in find_experts(index):
        if experts.fused is None:
            continue
        for factors in factors_of(index, experts.fused):
            found.pop(factors.a, None)
            found.pop(factors.b, None)
        found |= _splits(index, experts.fused, columns)
    return found


def _splits(index: ModelIndex, fused: Fused, columns: int) -> dict[str, Split]:
    module: Any = index.modules[fused.name]
    up_key = theirs.up_key(module)
    out_dim = 2 if module.is_transposed else 1
    features = getattr(module, up_key).shape[out_dim]
    inner = getattr(module, theirs.DOWN).shape[3 - out_dim]
    by_inputs = Cut(3 - out_dim, ACROSS, columns, (inner,))
    by_outputs = _cut_of_features(module, features, by_inputs)
    if by_outputs is None:
        warnings.warn(
            f"tp leaves the experts whole, since their {inner} inner features cannot be shared out over {columns} "
            "ranks. Use a tp that divides them, or ep.",
            stacklevel=2,
        )
        return {}
    cuts = {dotted(fused.name, up_key): by_outputs._replace(dim=out_dim), dotted(fused.name, theirs.DOWN): by_inputs}
    if bias_key := theirs.bias_key(module, up_key):
        cuts[dotted(fused.name, bias_key)] = by_outputs
    for factors in factors_of(index, fused):
        if factors.key == up_key:
            cuts[factors.b] = by_outputs._replace(dim=0)
        elif factors.key == theirs.DOWN:
            cuts[factors.a] = by_inputs._replace(dim=1)
    return {name: (cut,) for name, cut in cuts.items()}


def _cut_of_features(module: Any, features: int, by_inputs: Cut) -> Cut | None:
    """Find by a trial how gates lie among the features: in one half, or each beside the feature that it gates."""
    (inner,) = by_inputs.sections
    if inner % by_inputs.parts:
        return None
    sample = torch.linspace(1, 50, features, device="cpu").sin()[None]
    whole = theirs.activate(module, sample.clone())
    for sections in ((inner,) * (features // inner), (features,)):
        cut = Cut(1, ACROSS, by_inputs.parts, sections)
        parts = [split.take(sample, (cut,), (0, column)) for column in range(cut.parts)]
        try:
            activated = torch.cat([theirs.activate(module, part) for part in parts], 1)
        except RuntimeError:  # it knows the number of its features
            return None
        if activated.shape == whole.shape and torch.allclose(activated, whole, atol=1e-6):
            return cut
    return None

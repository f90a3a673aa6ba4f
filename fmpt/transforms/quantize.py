"""Frozen linear weights and experts in 4 bits, as in QLoRA."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fmpt.errors import ConfigError, invalid
from fmpt.experts import layer
from fmpt.experts.find import find_experts
from fmpt.experts.weight import ExpertWeight
from fmpt.model.binding import Binding
from fmpt.model.blocks import is_layer
from fmpt.model.huggingface import adapters, layers
from fmpt.model.index import ModelIndex, dotted
from fmpt.model.runnable import Prepare
from fmpt.sharding.layout import four_bits
from fmpt.sharding.layout.layout import Layout, Policy
from fmpt.state import State, layout_of
from fmpt.step.transform import Bind, Init, MakePolicy, Transform
from fmpt.transforms import Depth


def quantize(kind: str = "nf4") -> Transform:
    """Hold the frozen weights of linear layers and experts as "nf4" or "fp4", in blocks of 64.

    Each is expanded when it is read, and experts a few at a time. As in transformers, a model's output layer stays as
    it is. This needs bitsandbytes.
    """
    if not isinstance(kind, str) or kind not in four_bits.KINDS:
        raise invalid("quantize's kind", kind, '"nf4" or "fp4"')

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        policy = inner(index, policy)  # which may say where the experts are
        if index:
            names = _linear_weights(index)
            for experts in find_experts(index, policy.experts):
                if not experts.is_a_guess:  # a wrong guess costs other transforms only time
                    names += itertools.chain(experts.stacks, *experts.matrices)
            fp32 = policy.fp32 - _frozen_tables(index, policy.dtype)
            policy = replace(policy, quantized=dict.fromkeys(names, kind), fp32=fp32)
        return policy

    hooks: dict[str, Any] = {"layout": layout, "init": _init, "prepare": _prepare, "bind": _bind}
    return Transform("quantize", settings={"kind": kind}, depth=Depth.QUANTIZE, **hooks)


def _prepare(inner: Prepare, model: Any, layout: Layout) -> Any:
    index = ModelIndex(model)
    layer.take_over(index, [each for each in find_experts(index) if _are_encoded(layout, each.stacks)])
    return inner(model, layout)


def _are_encoded(layout: Layout, names: Sequence[str]) -> bool:
    return any(layout.bucket_of(name).codec for name in names if name in layout.named)


def _bind(inner: Bind, binding: Binding, values: Sequence[Tensor] | None) -> list[Tensor]:
    """Have a stack expand only the experts that are read."""
    weights = inner(binding, values)
    for bucket in binding.layout.buckets:
        if not bucket.codec:
            continue
        for weight in bucket.weights:
            if len(weight.shape) == 3 or not weight.name.endswith(".weight"):
                ExpertWeight.take_over(binding.leaf(weight), binding, weight)
    return weights


def _linear_weights(index: ModelIndex) -> list[str]:
    excluded: set[nn.Module] = set()
    for root in [*layers.output_layers(index.modules.values()), *adapters.own_modules(index.modules.values())]:
        excluded.update(root.modules())
    found = []
    for name, module in index.modules.items():
        if is_layer(module) and not isinstance(module, nn.Embedding) and module not in excluded:
            found.append(dotted(name, "weight"))
    return found


def _frozen_tables(index: ModelIndex, dtype: torch.dtype) -> set[str]:
    """Name the embeddings that amp need not keep in fp32. Their rounding is small beside that of the other weights."""
    tables = [dotted(name, "weight") for name, module in index.modules.items() if type(module) is nn.Embedding]
    frozen = {name for name in tables if name in index.weights and not index.weights[name].requires_grad}
    return frozen - set(layers.kept_in_fp32(index.modules, frozen, dtype))


def _init(inner: Init, state: State) -> State:
    if not any(bucket.codec for bucket in layout_of(state).buckets):
        raise ConfigError(
            "quantize= found no frozen linear weight or expert, and weights that are trained are never quantised. Put "
            "an adapter such as LoRA on the model, or freeze layers with step.init(model, trainable=...)."
        )
    return inner(state)

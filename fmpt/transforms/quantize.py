"""Frozen linear weights in 4 bits, as in QLoRA."""

from dataclasses import replace

from torch import nn

from fmpt.errors import ConfigError, invalid
from fmpt.model.blocks import is_layer
from fmpt.model.huggingface import adapters, layers
from fmpt.model.index import ModelIndex, dotted
from fmpt.sharding.layout import four_bits
from fmpt.sharding.layout.layout import Policy
from fmpt.state import State, layout_of
from fmpt.step.transform import Init, MakePolicy, Transform
from fmpt.transforms import Depth


def quantize(kind: str = "nf4") -> Transform:
    """Hold the frozen weights of linear layers as "nf4" or "fp4", in blocks of 64, and expand each when it is read.

    As in transformers, a model's output layer stays as it is. This needs bitsandbytes.
    """
    if not isinstance(kind, str) or kind not in four_bits.KINDS:
        raise invalid("quantize's kind", kind, '"nf4" or "fp4"')

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        if index:
            policy = replace(policy, quantized=dict.fromkeys(_linear_weights(index), kind))
        return inner(index, policy)

    return Transform("quantize", settings={"kind": kind}, depth=Depth.QUANTIZE, layout=layout, init=_init)


def _linear_weights(index: ModelIndex) -> list[str]:
    excluded: set[nn.Module] = set()
    for root in [*layers.output_layers(index.modules.values()), *adapters.own_modules(index.modules.values())]:
        excluded.update(root.modules())
    found = []
    for name, module in index.modules.items():
        if is_layer(module) and not isinstance(module, nn.Embedding) and module not in excluded:
            found.append(dotted(name, "weight"))
    return found


def _init(inner: Init, state: State) -> State:
    if not any(bucket.codec for bucket in layout_of(state).buckets):
        raise ConfigError(
            "quantize= found no frozen linear weight, and weights that are trained are never quantised. Put an adapter "
            "such as LoRA on the model, or freeze layers with step.init(model, trainable=...)."
        )
    return inner(state)

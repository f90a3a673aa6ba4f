"""Tensor-parallel plans: which role each layer plays. The user's plan wins, then ours, then the model's own."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from fmpt.errors import ConfigError
from fmpt.model.blocks import matches, no_match
from fmpt.model.template import Parts


class Role(NamedTuple):
    kind: str  # "column", "row", "whole" or "replicate"
    sections: int = 0  # of a fused column layer; 0 where nobody has said
    by_token: bool = False
    given: bool = False  # by the user, who must be told if it cannot be honoured


_COLUMN, _ROW, _MLP_COLUMN, _MLP_ROW = Role("column"), Role("row"), Role("column", by_token=True), Role("row")
_ATTENTION = {"q_proj": _COLUMN, "k_proj": _COLUMN, "v_proj": _COLUMN, "o_proj": _ROW}
_GATED = {"gate_proj": _MLP_COLUMN, "up_proj": _MLP_COLUMN, "down_proj": _MLP_ROW}
# By the class of the parent module, as transformers defines it.
_SHIPPED = {
    "GPT2Attention": {"c_attn": Role("column", 3), "c_proj": _ROW},
    "GPT2MLP": {"c_fc": _MLP_COLUMN, "c_proj": _MLP_ROW},
    "Phi3MLP": {"gate_up_proj": Role("column", 2, True), "down_proj": _MLP_ROW},
    **{f"{family}Attention": _ATTENTION for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2")},
    **{f"{family}MLP": _GATED for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2")},
}
_THEIR_WORDS = {"colwise": "column", "rowwise": "row"}


def is_layer(module: nn.Module) -> bool:
    """Whether the module has a matrix that can be split."""
    kind = isinstance(module, nn.Linear | nn.Embedding) or _is_conv1d(type(module))
    weight = module._parameters.get("weight")
    return kind and weight is not None and weight.ndim == 2 and weight.is_floating_point()


def is_plain(module: nn.Module) -> bool:
    """Whether the module does nothing but its product, so that a pair may replace its forward."""
    plain = type(module).forward is nn.Linear.forward or _is_conv1d(type(module))
    return plain and "forward" not in vars(module) and not module._forward_hooks and not module._forward_pre_hooks


def _is_conv1d(kind: type) -> bool:
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def parse(plan: Mapping[str, str] | None) -> dict[str, Role]:
    if not isinstance(plan, Mapping | None):
        raise ConfigError(
            'plan maps patterns of layer names to roles, such as {"mlp.up": "column", "mlp.down": "row"}.'
        )
    roles = {}
    for pattern, word in (plan or {}).items():
        found = re.fullmatch(r"(row|whole|replicate)|column(?::([1-9]\d*))?", _THEIR_WORDS.get(str(word), str(word)))
        if not found:
            raise ConfigError(
                f'plan[{pattern!r}] is {word!r}. Use "column", "column:N" if fused, "row", "whole" or "replicate".'
            )
        roles[pattern] = Role(found[1] or "column", int(found[2] or 0), given=True)
    return roles


def roles(parts: Parts, plan: Mapping[str, Role]) -> dict[str, Role]:
    """The role of every layer."""
    layers = {name: Role("whole") for name, module in parts.modules.items() if is_layer(module)}
    theirs: dict[str, str] = {}
    for module in parts.modules.values():
        own = getattr(module, "_tp_plan", None)
        theirs |= own if isinstance(own, Mapping) else {}
    for name in layers:
        prefix, _, key = name.rpartition(".")
        parent = type(parts.modules.get(prefix))
        word = next((word for pattern, word in theirs.items() if matches(name, pattern)), None)
        if parent.__module__.startswith("transformers.") and key in _SHIPPED.get(parent.__name__, ()):
            layers[name] = _SHIPPED[parent.__name__][key]
        elif isinstance(word, str) and word in _THEIR_WORDS:
            layers[name] = Role(_THEIR_WORDS[word], sections=1, by_token=parent.__name__.endswith("MLP"))
    for pattern, role in plan.items():
        named = [name for name in layers if matches(name, pattern)]
        if not named:
            raise no_match("plan", pattern, layers)
        layers |= dict.fromkeys(named, role)
    return layers

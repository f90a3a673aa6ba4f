"""What fmpt needs to know of the modules of transformers and diffusers."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from fmpt.model.huggingface import is_from
from fmpt.runtime.scopes import wrap_forward

# Tensor parallelism: the roles of layers, by the class of their parent, in the words of a user's plan.

_LLAMAS = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2")
_ATTENTION = {"q_proj": "column", "k_proj": "column", "v_proj": "column", "o_proj": "row"}
_GATED = {"gate_proj": "column", "up_proj": "column", "down_proj": "row"}
_PLANS = {
    "GPT2Attention": {"c_attn": "column:3", "c_proj": "row"},
    "GPT2MLP": {"c_fc": "column", "c_proj": "row"},
    "Phi3MLP": {"gate_up_proj": "column:2", "down_proj": "row"},
    **{f"{family}Attention": _ATTENTION for family in _LLAMAS},
    **{f"{family}MLP": _GATED for family in _LLAMAS},
}
THEIR_ROLES = {"colwise": "column", "rowwise": "row"}


def known_role(parent: object, key: str) -> str | None:
    """Give the tensor-parallel role of the layer `key` of `parent`, if that is a module whose plan is known."""
    if not _is_theirs(parent):
        return None
    return _PLANS.get(type(parent).__name__, {}).get(key)


def own_plan(modules: Iterable[nn.Module]) -> dict[str, Any]:
    """Give the patterns and roles that a model brings along."""
    plan: dict[str, Any] = {}
    for module in modules:
        own = getattr(module, "_tp_plan", None)
        if isinstance(own, Mapping):
            plan |= own
    return plan


def treats_tokens_alone(parent: object) -> bool:
    """Tell whether a module is an MLP, which computes each token without the others."""
    return type(parent).__name__.endswith("MLP")


def is_conv1d(module: nn.Module) -> bool:
    """Tell whether a module is GPT-2's linear layer, whose weight is transposed."""
    return type(module).__name__ == "Conv1D" and _is_theirs(module)


def _is_theirs(module: object) -> bool:
    return type(module).__module__.startswith("transformers.")


# Mixed precision


def fuse_gelu(modules: Iterable[nn.Module]) -> None:
    """Replace GPT-2's tanh GELU by torch's own operator: the same function in one pass, in fp32 and rounded once.

    GPT-2 spells it with `pow`, which autocast runs in fp32, so seven passes would run and be saved in fp32.
    """
    for module in modules:
        if type(module).__name__ == "NewGELUActivation" and _is_theirs(module) and "forward" not in vars(module):
            wrap_forward(module, _tanh_gelu)


def _tanh_gelu(forward: object, /, input: torch.Tensor) -> torch.Tensor:
    return nn.functional.gelu(input, approximate="tanh")


def wrap_reversible_layers(modules: Iterable[nn.Module], wrapper: Callable[..., Any]) -> None:
    """Send the method in which Reformer recomputes a layer, in backward and without autocast, through `wrapper`."""
    for module in modules:
        layer: Any = module
        if type(module).__name__ == "ReformerLayer" and _is_theirs(module):
            vars(module)["backward_pass"] = functools.partial(wrapper, layer.backward_pass)


def kept_in_fp32(modules: Mapping[str, nn.Module], names: Iterable[str], dtype: torch.dtype) -> list[str]:
    """List those of `names` that `from_pretrained` would hold in fp32, were it asked for `dtype`."""
    found = []
    for prefix, model in modules.items():
        patterns = _fp32_patterns(model, dtype)
        if not patterns:
            continue
        start = f"{prefix}." if prefix else ""
        wanted = re.compile("|".join(patterns))
        for name in names:
            if name.startswith(start) and wanted.search(name.removeprefix(start)):
                found.append(name)
    return found


def _fp32_patterns(model: nn.Module, dtype: torch.dtype) -> list[str]:
    usual = list(getattr(model, "_keep_in_fp32_modules", None) or ())
    if is_from(model, "diffusers"):
        return [rf"(^|\.){re.escape(name)}(\.|$)" for name in usual]
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        patterns += usual
    return [pattern.replace("*", ".*") for pattern in patterns]


# Fusing the loss


def output_layers(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """List the layers that models of transformers name as their output layers."""
    heads = []
    for module in modules:
        model: Any = module
        if is_from(model, "transformers") and hasattr(model, "get_output_embeddings"):
            head = model.get_output_embeddings()
            if isinstance(head, nn.Module):
                heads.append(head)
    return heads


def output_widths(modules: Iterable[nn.Module]) -> set[int]:
    """Give the widths of the output layers, which are the sizes of their vocabularies."""
    widths = [getattr(head, "out_features", None) for head in output_layers(modules)]
    return {width for width in widths if isinstance(width, int)}


# Starting and saving


def initialiser(model: object) -> Callable[[nn.Module], object] | None:
    """Give the method with which a model sets the weights of one of its modules."""
    return getattr(model, "_init_weights", None)


def without_own_hooks(attributes: dict[Any, Any]) -> dict[Any, Any]:
    """Leave out the hooks with which transformers collects hidden states, and its note of them. It adds them again."""
    kept = {}
    for key, value in attributes.items():
        is_hook = inspect.isfunction(value) and value.__module__.startswith("transformers.utils.")
        if not is_hook and key != "_output_capturing_hooks_installed":
            kept[key] = value
    return kept

"""What the core needs to know of transformers and PEFT. Neither is imported unless a model must be built."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fmpt.errors import ConfigError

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
    if not _is_theirs(parent):
        return None
    return _PLANS.get(type(parent).__name__, {}).get(key)


def own_plan(modules: Iterable[nn.Module]) -> dict[str, Any]:
    """The patterns and roles that a model brings along."""
    plan: dict[str, Any] = {}
    for module in modules:
        if isinstance(own := getattr(module, "_tp_plan", None), Mapping):
            plan |= own
    return plan


def treats_tokens_alone(parent: object) -> bool:
    return type(parent).__name__.endswith("MLP")


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    return type(module).__name__ == "Conv1D" and _is_theirs(module)


def _is_theirs(module: object) -> bool:
    return type(module).__module__.startswith("transformers.")


# Mixed precision


def fuse_gelu(modules: Iterable[nn.Module]) -> None:
    """GPT-2 spells its tanh GELU with `pow`, which autocast widens, so seven passes would run and be saved in fp32.

    torch's own operator is the same function in one pass, computed in fp32 and rounded once.
    """
    for module in modules:
        if type(module).__name__ == "NewGELUActivation" and _is_theirs(module):
            vars(module).setdefault("forward", functools.partial(nn.functional.gelu, approximate="tanh"))


# Starting from their initialisers and files


def initialiser(model: object) -> Callable[[nn.Module], object] | None:
    """The method with which a model sets the weights of one of its modules."""
    return getattr(model, "_init_weights", None)


def possible_names(model: object, key: str) -> tuple[str, ...]:
    """Files may be saved with or without the prefix of the base model."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    return key, prefix + key, key.removeprefix(prefix)


def may_be_extra(modules: Iterable[nn.Module], name: str) -> bool:
    """Whether the model says that a file may hold this tensor, for which it has no use."""
    for module in modules:
        patterns = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
        if any(re.search(pattern, name) for pattern in patterns):
            return True
    return False


def blank_causal_model(name: str) -> nn.Module:
    """On the meta device, from a config alone."""
    try:
        import transformers

        settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        settings.use_cache = False
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(settings, trust_remote_code=False).train()
    except ImportError:
        raise ConfigError("fmpt plan needs transformers. Install it with: pip install transformers") from None
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"No causal language model at {name}: {cause} For others, call fmpt.plan.") from None


# Saving and exporting


def without_own_hooks(attributes: dict[Any, Any]) -> dict[Any, Any]:
    """Leaves out the hooks with which transformers collects hidden states, and its note of them. It adds them again."""
    kept = {}
    for key, value in attributes.items():
        is_hook = inspect.isfunction(value) and value.__module__.startswith("transformers.utils.")
        if not is_hook and key != "_output_capturing_hooks_installed":
            kept[key] = value
    return kept


def is_adapted(model: object) -> bool:
    return hasattr(model, "peft_config")


def write_adapter(model: Any, trained: dict[str, Tensor], folder: Path) -> None:
    model.save_pretrained(str(folder), state_dict=trained, save_embedding_layers=False)


def stored_name(model: object, names: tuple[str, ...]) -> str:
    """A tied weight is written once, under the name that the others are tied to."""
    followers = getattr(model, "all_tied_weights_keys", None) or ()
    return next((name for name in names if name not in followers), names[0])


def write_configs(model: object, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(getattr(model, "config", None))
    if config is None or not hasattr(config, "save_pretrained"):
        return
    config.architectures, config.dtype = [type(model).__name__], dtype
    config.save_pretrained(folder)
    if generation := getattr(model, "generation_config", None):
        generation.to_json_file(folder / "generation_config.json")

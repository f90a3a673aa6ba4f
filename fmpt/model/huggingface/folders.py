"""What a Hugging Face folder holds besides weights, and what its files are called."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fmpt.errors import CheckpointError, ConfigError
from fmpt.model.huggingface import is_from, transformers4
from fmpt.model.huggingface.versions import is_from_transformers_4

TRANSFORMERS = "model.safetensors"
DIFFUSERS = "diffusion_pytorch_model.safetensors"
WEIGHTS = TRANSFORMERS, DIFFUSERS
_GENERATION = "generation_config.json"


def weights_file(model: object) -> str:
    """Name the file in which the model's library looks for its weights."""
    if is_from(model, "diffusers"):
        return DIFFUSERS
    return TRANSFORMERS


def write_configs(model: Any, folder: Path, dtype: torch.dtype, untied: bool) -> None:
    """Write the model's configs into `folder`. `untied` says that weights which the config ties have come apart."""
    if is_from(model, "diffusers"):
        model.save_config(folder)
        return
    config = copy.deepcopy(getattr(model, "config", None))
    if config is None or not hasattr(config, "save_pretrained"):
        return
    config.architectures = [type(model).__name__]
    config.dtype = dtype
    if untied and not config.is_encoder_decoder:  # T5 reads more into this setting
        config.tie_word_embeddings = False
    generation = copy.deepcopy(getattr(model, "generation_config", None))
    if is_from_transformers_4(model):
        transformers4.amend_configs(model, config, generation, untied)
    if getattr(model, "_auto_class", None):  # its code is not transformers' own, and travels with it
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if generation:
        generation.to_json_file(folder / _GENERATION)


def take_generation_config(model: Any, folder: Path) -> None:
    """Load the folder's generation config as `from_pretrained` does, unless the user has set one of their own."""
    if not getattr(model, "generation_config", None) or not (folder / _GENERATION).is_file():
        return
    kind = type(model.generation_config)
    if model.generation_config != kind.from_model_config(model.config):
        return
    try:
        model.generation_config = kind.from_pretrained(folder)
    except (OSError, ValueError, TypeError) as error:
        raise CheckpointError(f"{folder / _GENERATION} cannot be read ({error}). Fetch it again.") from None


def blank_causal_model(name: str) -> nn.Module:
    """Build a causal language model on the meta device, from a config alone."""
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

"""What a Hugging Face folder holds besides weights, and what its files are called."""

import contextlib
import copy
import json
import os
import re
from collections.abc import Iterable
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
ADAPTER = "adapter_model.safetensors"
DIFFUSERS_ADAPTER = "pytorch_lora_weights.safetensors"
CONFIG = "config.json"
GENERATION = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
CARD = "README.md"
_PICKLES = "pytorch_model.bin", "diffusion_pytorch_model.bin"
_OF_AN_ADAPTER = ADAPTER_CONFIG, ADAPTER, "adapter_model.bin", DIFFUSERS_ADAPTER


def weights_file(model: object) -> str:
    """Name the file in which the model's library looks for its weights."""
    if is_from(model, "diffusers"):
        return DIFFUSERS
    return TRANSFORMERS


def index_of(weights: str) -> str:
    """Name the file that lists the shards of `weights`."""
    return f"{weights}.index.json"


def holds_weights(folder: Path) -> bool:
    """Tell whether `folder` has a model's safetensors, under a name that `from_pretrained` looks for."""
    return any(os.path.exists(folder / name) or os.path.exists(folder / index_of(name)) for name in WEIGHTS)


def listed(index: Path) -> list[str]:
    """Name the shards that an index lists, or none if there is no index."""
    if not index.exists():
        return []
    try:
        return sorted({Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{index} is not an index of weights ({error!r}). Fetch it again.") from None


def shard_files(folder: Path, weights: str) -> list[str]:
    """Name the index and the shards in `folder` that stand for the one file `weights`."""
    stem, suffix = os.path.splitext(weights)
    numbered = re.compile(rf"{stem}-\d+-of-\d+{re.escape(suffix)}")
    shards = set(filter(numbered.fullmatch, os.listdir(folder)))
    with contextlib.suppress(CheckpointError):
        shards.update(name for name in listed(folder / index_of(weights)) if name.endswith(suffix))
    return _present(folder, [index_of(weights), *sorted(shards - {weights, *_OF_AN_ADAPTER})])


def model_files(folder: Path) -> list[str]:
    """Name the weights and configs of the model in `folder`. Configs without weights are no model."""
    names = []
    for weights in (*WEIGHTS, *_PICKLES):
        names += [*_present(folder, [weights]), *shard_files(folder, weights)]
    if not names:
        return []
    return list(dict.fromkeys([*names, *_present(folder, [CONFIG, GENERATION])]))


def adapter_files(folder: Path) -> list[str]:
    """Name the files of the adapter at the top of `folder`. One in a subfolder is loaded only by its name."""
    return _present(folder, _OF_AN_ADAPTER)


def _present(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if (folder / name).is_symlink() or (folder / name).is_file()]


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
    vars(config).pop("transformers_weights", None)  # it would lead a reader to another file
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
        generation.to_json_file(folder / GENERATION)


def take_generation_config(model: Any, folder: Path) -> None:
    """Load the folder's generation config as `from_pretrained` does, unless the user has set one of their own."""
    if not getattr(model, "generation_config", None) or not (folder / GENERATION).is_file():
        return
    kind = type(model.generation_config)
    if model.generation_config != kind.from_model_config(model.config):
        return
    try:
        model.generation_config = kind.from_pretrained(folder)
    except (OSError, ValueError, TypeError) as error:
        raise CheckpointError(f"{folder / GENERATION} cannot be read ({error}). Fetch it again.") from None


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

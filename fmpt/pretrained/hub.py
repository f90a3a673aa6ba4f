"""Finds the folder that `weights=` or an adapter names: on this machine, or on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from fmpt.errors import CheckpointError, require_path
from fmpt.model.huggingface import folders

_PART = r"\w([\w.-]{0,94}\w)?"
_NAME = re.compile(rf"({_PART}/)?{_PART}", re.ASCII)
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".json", ".gguf")
_FIRST_FILES = [
    *(folders.CONFIG, folders.GENERATION, folders.ADAPTER_CONFIG, folders.ADAPTER),
    *folders.WEIGHTS,
    *map(folders.index_of, folders.WEIGHTS),
]


def located(weights: object) -> Path:
    """Give the path in `weights=`. For a name on the Hub, that is its folder in the cache, once it is downloaded."""
    path = require_path("weights", weights)
    if os.path.exists(path):
        return path
    if not isinstance(weights, str) or not _is_a_name(weights):
        raise CheckpointError(f"weights={str(weights)!r} does not exist, seen from {Path.cwd()}. Correct the path.")
    owner = path.parent
    if owner.name and owner.is_dir() and at_hand(weights) is None:
        raise CheckpointError(
            f"weights={weights!r} does not exist in the folder {owner.absolute()}. Correct the path. If you mean that "
            f"name on the Hugging Face Hub, pass huggingface_hub.snapshot_download({weights!r})."
        )
    return _downloaded(weights)


def at_hand(name: str | None, revision: str | None = None) -> Path | None:
    """Find the folder of a model without the network: `name` itself, or its folder in the Hub's cache."""
    if name is None:
        return None
    if os.path.isdir(name):
        return Path(name)
    try:
        import huggingface_hub

        config = huggingface_hub.try_to_load_from_cache(name, folders.CONFIG, revision=revision)
    except (ImportError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def _is_a_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and not text.endswith(_SUFFIXES)


def _downloaded(name: str) -> Path:
    """Fetch the configs and the safetensors that `from_pretrained` would read, and nothing else."""
    problem = f"weights={name!r} does not exist, seen from {Path.cwd()},"
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise CheckpointError(
            f"{problem} and huggingface_hub is not installed. Correct the path, or for a name on the Hub run: "
            "pip install huggingface_hub"
        ) from None
    try:
        folder = Path(snapshot_download(name, allow_patterns=_FIRST_FILES))
        for weights in folders.WEIGHTS:
            if not (folder / weights).exists() and (shards := folders.listed(folder / folders.index_of(weights))):
                snapshot_download(name, revision=folder.name, allow_patterns=shards)
    except Exception as error:  # the client's own errors, and those of whichever HTTP library it uses
        cause = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"{problem} and the Hugging Face Hub did not give a model of that name ({type(error).__name__}: {cause}). "
            "Correct the path or the name. For a private or gated model, run: hf auth login"
        ) from error
    return folder

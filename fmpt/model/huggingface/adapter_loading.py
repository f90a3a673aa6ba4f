"""Reads a saved adapter into a copy of an adapted model. PEFT knows each method's keys, and does the loading."""

import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from fmpt.errors import CheckpointError, listing, shown
from fmpt.model.huggingface import adapter_files, folders

# The settings that change what an adapter computes, and that the names and shapes of its tensors do not show.
_UNSEEN = re.compile(r"peft_type|alpha|scal(e|ing)|rslora|seed|prng|token_indices|layer_replication|invocation")
_NO_NEW_BASE = ("", "true", "false", "gaussian", "eva", "orthogonal")  # values of `init_lora_weights`


def find(model: Any, path: Path) -> dict[str, Path]:
    """Find the file in `path` for each of the model's adapters, by name. A lone one also takes that at the top."""
    top = file_in(path)
    names = adapter_names(model)
    places = adapter_files.places(model, path)
    found = {}
    for name in names:
        file = file_in(places[name]) or file_in(path / name)
        if file is None and len(names) == 1:
            file = top
        if file is not None:
            found[name] = file
    if top is not None and not found:
        raise CheckpointError(
            f'{path} holds one adapter, and the model has {listing(model.peft_config)}. Call one of them "default", '
            "or move the adapter into a subfolder with the name of the one that it is for."
        )
    return found


def adapter_names(model: Any) -> list[str]:
    """Name the adapters that are loaded from a folder. X-LoRA loads its experts itself, from where its config says."""
    mixers = [name for name, config in model.peft_config.items() if config.peft_type == "XLORA"]
    return mixers or list(model.peft_config)


def file_in(path: Path) -> Path | None:
    """Give an adapter's file of weights, if `path` is that or its folder."""
    if path.name in (folders.ADAPTER, folders.DIFFUSERS_ADAPTER) and path.is_file():
        return path
    if (path / folders.ADAPTER_CONFIG).is_file():
        if not (path / folders.ADAPTER).is_file():
            raise CheckpointError(
                f"{path} holds an adapter's config, but no {folders.ADAPTER}. fmpt never unpickles a file: load an "
                "adapter that you trust with PeftModel.from_pretrained, and save it again."
            )
        return path / folders.ADAPTER
    if (path / folders.DIFFUSERS_ADAPTER).is_file() and not folders.holds_weights(path):
        return path / folders.DIFFUSERS_ADAPTER
    return None


def settings_of(file: Path) -> dict[str, Any]:
    """Read the config that was saved with an adapter's weights. diffusers keeps it in their file."""
    config = file.with_name(folders.ADAPTER_CONFIG)
    try:
        if file.name == folders.DIFFUSERS_ADAPTER:
            config = file
            with safe_open(file, framework="pt") as tensors:
                return {**json.loads((tensors.metadata() or {}).get("lora_adapter_metadata", "{}"))}
        return {**json.loads(config.read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{config} is not an adapter's config ({error!r}). Fetch it again.") from None


def with_new_adapter(model: Any, file: Path) -> Any:
    """Put an adapter like the saved one on `model`, which is changed."""
    try:
        import peft

        config = peft.PeftConfig.from_peft_type(**settings_of(file))
        config.inference_mode = False
        with warnings.catch_warnings(action="ignore"):
            return peft.get_peft_model(model, config)
    except (ImportError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise CheckpointError(
            f"PEFT cannot put the adapter in {file.parent} on this model ({error!r}). Add it with peft.get_peft_model, "
            "and pass that model."
        ) from None


def require_same_settings(config: Any, file: Path) -> None:
    """Raise if the model's adapter would compute something else with the saved one's weights."""
    saved = settings_of(file)
    own = json.loads(json.dumps(config.to_dict(), default=_as_json))
    differing = [key for key in sorted(saved.keys() & own.keys()) if _UNSEEN.search(key) and saved[key] != own[key]]
    if _new_base(saved) != _new_base(own):
        differing.append("init_lora_weights")
    if differing:
        pairs = [f"{key}={shown(saved.get(key))} where the model has {shown(own.get(key))}" for key in differing]
        raise mismatch(file, f"It has {listing(pairs)}.")


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def _new_base(settings: Mapping[str, Any]) -> str:
    start = str(settings.get("init_lora_weights", "")).lower()
    return "" if start in _NO_NEW_BASE else start


def load(model: Any, adapter: str, tensors: Mapping[str, Tensor], file: Path) -> None:
    """Load the adapter's own `tensors`, under the keys that they have in `file`."""
    import peft

    try:
        with warnings.catch_warnings(action="ignore"):
            unexpected = peft.set_peft_model_state_dict(model, dict(tensors), adapter).unexpected_keys
    except KeyError as error:
        raise mismatch(file, f"Missing: {error}.") from None
    except (RuntimeError, ValueError, TypeError) as error:
        raise mismatch(file, " ".join(str(error).split())[:400]) from None
    if model.peft_config[adapter].is_prompt_learning:  # its encoder takes those without a dot
        unexpected = [key for key in unexpected if "." in key]
    if unexpected:
        raise mismatch(file, f"Extra: {listing(unexpected, 4)}.")


def mismatch(file: Path, cause: str) -> CheckpointError:
    """Make the error for a saved adapter that is not the model's."""
    return CheckpointError(
        f"The adapter in {file.parent} does not match the model's. {cause} Build the model with the settings in its "
        f"{folders.ADAPTER_CONFIG}. To start a new adapter, pass only the base model's weights."
    )

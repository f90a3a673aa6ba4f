"""An adapter's folder, as PEFT, transformers and diffusers write it, and the base's tensors that it can carry.

PEFT loads every tensor in an adapter's file that the adapted model has a name for, whether it saved that or not.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from fmpt.errors import ModelError, listing
from fmpt.model.huggingface import adapters, folders, is_from

PREFIX = "base_model.model."  # of the keys in PEFT's format
_UNLIKE_BASE = "_fmpt_unlike_base"


def base_name(model: Any) -> str | None:
    """Give the folder, or the name on the Hub, that the model's adapters record for their base."""
    config = next(iter(model.peft_config.values()))
    return config.base_model_name_or_path or getattr(adapters.base_of(model), "name_or_path", None) or None


def set_base_name(model: Any, name: str | None) -> None:
    """Have the model's adapters record that their base is `name`, or that it has none."""
    for config in model.peft_config.values():
        config.base_model_name_or_path = name
    if hasattr(adapters.base_of(model), "name_or_path"):
        vars(adapters.base_of(model))["name_or_path"] = name or ""


def note_unlike_base(model: Any, names: Iterable[str]) -> None:
    """Record on a template's model that these tensors of the base have started from other values than the base's."""
    vars(model)[_UNLIKE_BASE] = tuple(sorted(names))


def unlike_base(model: Any) -> set[str]:
    """Give what `note_unlike_base` has recorded."""
    return set(vars(model).get(_UNLIKE_BASE, ()))


def places(model: Any, folder: Path) -> dict[str, Path]:
    """Give the folder of each of the model's adapters, by its name."""
    at_the_top = "default"
    if is_from(model, "diffusers"):
        at_the_top = next(iter(model.peft_config)) if len(model.peft_config) == 1 else ""
    elif _is_added_by_transformers(model):
        at_the_top = model.active_adapters()[0]
    return {name: folder if name == at_the_top else folder / name for name in model.peft_config}


def saved_names(model: Any, tensors: Mapping[str, Tensor]) -> set[str]:
    """Give the names of those of the model's `tensors` that PEFT stores as they are."""
    import peft

    saved: set[int] = set()
    for adapter in model.peft_config:
        stored = peft.get_peft_model_state_dict(model, dict(tensors), adapter)
        saved.update(map(id, stored.values()))
    return {name for name, tensor in tensors.items() if id(tensor) in saved}


def require_storable(model: Any, changed: Collection[str], trained: Collection[str]) -> None:
    """Raise unless loading the adapter could bring back the base's `changed` tensors, and all that is `trained`."""
    if changed and is_from(model, "diffusers"):
        raise ModelError(
            f"{listing(sorted(changed), 4)} of the base model have changed, and diffusers loads only LoRA's own "
            "weights from an adapter. Export with merge=True."
        )
    if any(config.peft_type == "XLORA" for config in model.peft_config.values()):
        experts = [name for name in trained if ".lora_" in name]
        if experts:
            raise ModelError(
                f"X-LoRA's experts were trained ({listing(sorted(experts), 2)}), and PEFT would load them from their "
                "original folders. Keep them with fmpt.save or fmpt.state_dict, or set use_trainable_adapters=False."
            )


def save(model: Any, folder: Path) -> None:
    """Write all of the model's adapters into `folder`, as its own library would."""
    if is_from(model, "peft"):
        model.save_pretrained(str(folder))
        return
    for name, place in places(model, folder).items():
        if is_from(model, "diffusers"):
            model.save_lora_adapter(place, adapter_name=name)
        else:
            _save_injected(model, name, place)
    if _is_added_by_transformers(model) and getattr(model, "generation_config", None):
        model.generation_config.to_json_file(folder / folders.GENERATION)


def _save_injected(model: Any, adapter: str, place: Path) -> None:
    """transformers itself would save only the active adapter. `set_peft_model_state_dict` takes these tensors."""
    import peft

    model.peft_config[adapter].save_pretrained(place)
    tensors = peft.get_peft_model_state_dict(model, adapter_name=adapter)
    _write({_prefix(model) + key: tensor for key, tensor in tensors.items()}, place)


def add_base_tensors(model: Any, folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Add tensors of the base, by their names in `model`, to each of its adapters that was saved in `folder`."""
    if not tensors:
        return
    for adapter, place in places(model, folder).items():
        file = place / folders.ADAPTER
        if file.is_file():
            added = {key_of(model, adapter, name): tensor for name, tensor in tensors.items()}
            _write(added | safetensors.torch.load_file(file), place)


def key_of(model: Any, adapter: str, name: str) -> str:
    """Give the key for one of the base's tensors: its name once this adapter alone has been loaded."""
    kept = []
    module = model
    *path, leaf = name.split(".")
    for part in path:
        if part not in ("base_layer", "original_module") or _is_wrapped_for(module, adapter):
            kept.append(part)
        module = getattr(module, part)
    return _prefix(model) + ".".join([*kept, leaf])


def _is_wrapped_for(layer: Any, adapter: str) -> bool:
    if not is_from(layer, "peft"):
        return True
    return any(adapter in name.split(".") for name in layer.state_dict())


def _write(tensors: Mapping[str, Tensor], place: Path) -> None:
    owned = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
    safetensors.torch.save_file(owned, place / folders.ADAPTER, {"format": "pt"})


def _prefix(model: Any) -> str:
    return PREFIX if _is_added_by_transformers(model) else ""


def _is_added_by_transformers(model: Any) -> bool:
    if is_from(model, "peft") or not is_from(model, "transformers"):
        return False
    return getattr(model, "_hf_peft_config_loaded", False)

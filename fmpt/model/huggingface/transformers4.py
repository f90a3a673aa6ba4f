"""How transformers 4 names, ties and describes the weights in a folder. It renames tensors, and never converts one."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

from fmpt.errors import ModelError
from fmpt.model.huggingface.versions import release

# The endings that older files have. From 4.50 on, a model renames these itself.
_OLD_ENDINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}


def names_in_model(model: Any, keys: Iterable[str], names: Collection[str]) -> dict[str, str]:
    """Give, by each stored key, the name that its tensor would have in the model, whose own are `names`."""
    rename = getattr(model, "_get_key_renaming_mapping", None)
    if rename:
        renamed = rename(list(keys), _moved_modules(model))
    else:
        renamed = {key: _with_new_ending(key) for key in keys}
    prefix = f"{model.base_model_prefix}."
    found = {}
    for key, name in renamed.items():
        found[key] = name
        for option in (name, prefix + name, name.removeprefix(prefix), key):  # the file or the model may lack the head
            if option in names:
                found[key] = option
                break
    return found


def _with_new_ending(key: str) -> str:
    for old, new in _OLD_ENDINGS.items():
        if key.endswith(old):
            return key.removesuffix(old) + new
    return key


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give some of the model's tensors, under the keys that `save_pretrained` gives them."""
    old_places = {}
    for pattern, new_place in _moved_modules(model).items():
        old_places[new_place] = re.sub(r"^\^|\(.*\)", "", pattern)  # without its anchor and its groups
    stored = {}
    for name, tensor in tensors.items():
        key = name
        for place, old_place in old_places.items():
            if re.search(place, name):
                key = re.sub(place, old_place, name)
                break
        stored[key] = tensor
    return getattr(model, "_fix_state_dict_keys_on_save", dict)(stored)


def _moved_modules(model: Any) -> dict[str, str]:
    """4.52 rearranged the vision-language models, but not their files. By a pattern of stored keys, the new place."""
    from transformers import modeling_utils

    classes = " ".join(base.__name__.lower() for base in type(model).__mro__)
    if any(family in classes for family in getattr(modeling_utils, "VLMS", ())):
        return getattr(model, "_checkpoint_conversion_mapping", {})
    return {}


def tied_on_loading(model: Any, ties: Iterable[tuple[str, ...]]) -> set[str]:
    """Give the names in `ties` that a file leaves out, since `from_pretrained` ties them to another."""
    patterns = []
    for prefix, module in model.named_modules():
        for declared in ("_tied_weights_keys", "_dynamic_tied_weights_keys"):
            for key in getattr(module, declared, None) or ():
                patterns.append(f"{prefix}.{key}".lstrip("."))
    untied: set[str] = set()
    if not _text_config(model.config).tie_word_embeddings:  # a head is declared even so, and would be lost
        head = model.get_output_embeddings()
        untied = {f"{name}.weight" for name, module in model.named_modules() if module is head}
    left_out: set[str] = set()
    for tied in ties:
        names = [name for name in tied if name not in untied]
        followers = []
        for name in sorted(names):
            if any(re.search(pattern, name) for pattern in patterns):
                followers.append(name)
        left_out.update(followers[: len(names) - 1])
    return left_out


def amend_configs(model: Any, config: Any, generation: Any, untied: bool) -> None:
    """Change copies of the model's configs into those that this release must find in the folder."""
    vars(config).pop("_attn_implementation_autoset", None)  # or loading would choose the slow, eager attention
    if release("transformers") < (4, 56):
        config.torch_dtype = vars(config).pop("dtype")
    if generation is not None:
        for key, value in getattr(config, "_get_non_default_generation_parameters", dict)().items():
            setattr(generation, key, value)
            setattr(config, key, None)
    if _text_config(model.config).tie_word_embeddings and (untied or _has_a_head_of_its_own(model)):
        _untie(config)


def _has_a_head_of_its_own(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is not model.get_input_embeddings().weight


def _untie(config: Any) -> None:
    """`from_pretrained` ties whatever the config ties, even if the file holds two values."""
    if not config.is_encoder_decoder:
        config.tie_word_embeddings = _text_config(config).tie_word_embeddings = False
        return
    raise ModelError(
        "The embeddings and the head differ, but the config ties them, so transformers 4 would load only one. "
        "Export with transformers 5, or export the adapter without merge=True."
    )


def _text_config(config: Any) -> Any:
    return getattr(config, "text_config", None) or config

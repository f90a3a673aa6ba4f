"""The modules of transformers that run packed rows, and the names of their arguments and results."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from fmpt.model.huggingface import is_from

TOKENS = ("input_ids", "inputs_embeds")
POSITIONS = "position_ids"
MASK = "attention_mask"
DOCUMENT_NUMBERS = "seq_idx"
SEGMENTS = ("token_type_ids", "langs")  # by which an encoder tells the parts of one input apart
CACHES = ("cache", "past_key_values", "cache_params", "state", "mems")
USE_CACHE = "use_cache"
PLACES_IN_THE_CACHE = "cache_position"

_OF_ANOTHER_SEQUENCE = re.compile("encoder_(hidden_states|outputs)|decoder_input|cross_attention_(mask|states)")
_OF_MEDIA = re.compile("pixel_|image_|video_|audio_|input_features|rope_deltas")
_WITH_A_HEAD = re.compile("For[A-Z]|Head")


def is_a_model(module: nn.Module) -> bool:
    """Tell whether a module is a model of transformers or PEFT, with or without a head, and not one of its layers."""
    if is_from(module, "peft"):
        return any(base.__name__ == "PeftModel" for base in type(module).__mro__)
    if not any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__):
        return False
    return TOKENS[0] in inspect.signature(type(module).forward).parameters


def is_a_backbone(model: nn.Module) -> bool:
    """Tell whether a model gives hidden states, and leaves logits and the loss to a head."""
    kind = type(model)
    if not kind.__module__.startswith("transformers."):  # PEFT's, remote code, or the user's own subclass
        has_a_model_inside = any(is_a_model(part) for part in model.modules() if part is not model)
        return not has_a_model_inside
    return not _WITH_A_HEAD.search(kind.__name__)


def attention_of(model: nn.Module) -> str | None:
    """Name the attention function that a model is set to use, which decides how it learns of documents."""
    return getattr(getattr(model, "config", None), "_attn_implementation", None)


def has_tokens(cache: Any) -> bool:
    """Tell whether a cache may hold earlier tokens."""
    if not hasattr(cache, "get_seq_length"):
        return True
    return bool(cache.get_seq_length())


def is_of_another_sequence(name: str) -> bool:
    """Tell whether an argument is of a second sequence, which all tokens of a row attend to."""
    return bool(_OF_ANOTHER_SEQUENCE.match(name))


def is_of_media(name: str) -> bool:
    """Tell whether an argument or a result is of images or sounds, which are matched to tokens by their order."""
    return bool(_OF_MEDIA.match(name))


def is_about_results(name: str) -> bool:
    """Tell whether an argument only says what to return."""
    return name.startswith(("output_", "return_"))


def with_fields(output: Mapping[str, Any], fields: dict[str, Any]) -> Any:
    """Make a model's output, or any other mapping, anew with these values."""
    kind: Any = type(output)
    return kind(**fields)

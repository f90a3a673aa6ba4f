"""transformers stores some weights under other names, or in other pieces, than its models hold. Its table says how."""

import copy
import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from fmpt.errors import ModelError, listing
from fmpt.model.huggingface import is_from, transformers4
from fmpt.model.huggingface.versions import is_from_transformers_4, release

# Older files hold these buffers, which are worked out now. from_pretrained passes over them too.
_ONCE_STORED = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")


@dataclass(eq=False)
class Conversion:
    """Makes some of a model's weights from some of a file's tensors."""

    model: Any
    converter: Any
    name: str  # of the first weight that it makes
    patterns: dict[str, str] = field(default_factory=dict)  # by stored key, the converter's pattern that it matches

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Read the stored tensors, and give the weights that they make, by name."""
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.name, key, pattern, read(key))
        made = converter.convert(self.name, model=self.model, config=self.model.config)
        if isinstance(made, tuple):  # transformers 5.0 gives its errors too
            made = made[0]
        weights = {}
        for name, value in made.items():
            weights[name] = value[0] if isinstance(value, list) else value
        return weights


class Matching(NamedTuple):
    """Where a file's tensors belong in a model: as they are, or through conversions."""

    keys: dict[str, str]  # by the name that a tensor would have in the model, its key in the file
    conversions: list[Conversion]


def match(model: Any, keys: Iterable[str], tensors: Mapping[str, Tensor]) -> Matching:
    """Find where the stored `keys` belong among the model's `tensors`."""
    if not is_from(model, "transformers"):
        return Matching({key: key for key in keys}, [])
    if is_from_transformers_4(model):
        return Matching(_by_name(transformers4.names_in_model(model, keys, tensors)), [])
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    table = get_model_conversion_mapping(model)
    renamings = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, loading.WeightConverter)]
    by_pattern = {}
    for converter in converters:
        for source_pattern in converter.source_patterns:
            by_pattern[source_pattern] = converter
    renamed: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    for key in sorted(keys, key=loading.dot_natural_key):  # experts are stacked in this order
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)
        if name not in tensors and key in tensors:
            name = key
            pattern = None
        if pattern is not None and name in tensors:
            conversion = conversions.setdefault(name, Conversion(model, by_pattern[pattern], name))
            conversion.patterns[key] = pattern
        else:
            renamed[key] = name
    if release("transformers") == (5, 0):
        _require_tied(model, tensors, set(renamed.values()))
    return Matching(_by_name(renamed), list(conversions.values()))


def _require_tied(model: Any, tensors: Mapping[str, Tensor], stored: Collection[str]) -> None:
    """A weight that the file leaves out because of a tie would otherwise start at random."""
    loose = []
    for name, leader in model.all_tied_weights_keys.items():
        is_left_out = leader in stored and name not in stored
        if is_left_out and tensors.get(name) is not tensors.get(leader):
            loose.append(name)
    if loose:
        raise ModelError(
            f"The config ties {listing(loose)}, but transformers 5.0 makes no ties on the meta device. Call "
            'model.tie_weights() after building the model, or run: pip install "transformers>=5.1"'
        )


def _by_name(renamed: Mapping[str, str]) -> dict[str, str]:
    """The keys by their names. Of two with one name, the second gets a name that no model has."""
    keys: dict[str, str] = {}
    for key, name in renamed.items():
        if name in keys:
            keys[f"{key} (a second {name})"] = key
        else:
            keys[name] = key
    return keys


def for_storing(model: Any, blanks: Mapping[str, Tensor]) -> Callable[[dict[str, Tensor]], dict[str, Tensor]]:
    """Make a function that gives the tensors of one block as `save_pretrained` stores them. `blanks` are all there are.

    transformers walks the whole model for each conversion, so it is asked only once if it does no more than rename.
    """
    distinct = {name: blank.detach() for name, blank in blanks.items()}
    keys = {id(tensor): key for key, tensor in _as_stored(model, dict(distinct)).items()}
    if keys.keys() != set(map(id, distinct.values())):
        return functools.partial(_as_stored, model)
    renamed = {name: keys[id(blank)] for name, blank in distinct.items()}
    return lambda tensors: {renamed[name]: tensor for name, tensor in tensors.items()}


def _as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if not is_from(model, "transformers"):
        return tensors
    if is_from_transformers_4(model):
        return transformers4.as_stored(model, tensors)
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def has_no_use_for(model: Any, name: str) -> bool:
    """Tell whether the model says that a file may hold this tensor."""
    if not is_from(model, "transformers") and not is_from(model, "diffusers"):
        return False
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return _among(name, [*ignored, *_ONCE_STORED])


def does_not_expect(model: Any, name: str) -> bool:
    """Tell whether the model says that a file may lack this tensor."""
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    if is_from_transformers_4(model) and release("transformers") < (4, 52):
        unsaved = ()  # no initialiser remakes Marian's positions there, so the user must hear that they are new
    return name in unsaved or _among(name, getattr(model, "_keys_to_ignore_on_load_missing", None) or ())


def leaders(model: Any) -> Mapping[str, str]:
    """Give, by a weight's name, the one that `from_pretrained` ties it to if the file has no values for it."""
    if not is_from(model, "transformers"):
        return {}
    return getattr(model, "all_tied_weights_keys", {})


def unsaved(model: Any, ties: Iterable[tuple[str, ...]], trained: Collection[str]) -> set[str]:
    """Name what a file leaves out: the weights that loading ties to another, and constants that the model remakes."""
    left_out: set[str] = set()
    if is_from(model, "diffusers"):
        return left_out
    if not is_from(model, "transformers"):
        for names in ties:
            left_out.update(names[1:])
        return left_out
    constants = getattr(model, "_keys_to_ignore_on_save", None) or ()
    left_out = {name for name in constants if name not in trained}
    if is_from_transformers_4(model):
        return left_out | transformers4.tied_on_loading(model, ties)
    tied_to = leaders(model)
    for names in ties:
        left_out.update(name for name in names if tied_to.get(name) in names)
    return left_out


def _among(name: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)

"""Chooses where a first state's values come from, by what `weights=` holds and whether the model has adapters."""

import os
from pathlib import Path
from typing import Any

from fmpt.model.huggingface import adapter_files, adapter_loading, adapters, constants, folders
from fmpt.model.index import ModelIndex
from fmpt.model.template import Template
from fmpt.pretrained import hub
from fmpt.pretrained.adapters import Adapted
from fmpt.pretrained.files import SafetensorsFolder
from fmpt.pretrained.first_values import Sources, UnderAnAdapter
from fmpt.pretrained.saved_adapters import FromSavedAdapters, MergedIn, SavedAdapters


def sources(template: Template, weights: object, model: object = None) -> Sources:
    """Choose where the first values of `template` come from, given `weights=` and the user's `model`."""
    path = None if weights is None else hub.located(weights)
    constants.fill_attributes(template.index.modules, template.index.tensors.values())
    if adapters.is_adapted(template.index.model):
        return _for_an_adapted_model(template, weights, path, model)
    if path is None:
        return Sources(template, None)
    if adapter := adapter_loading.file_in(path):
        return MergedIn(template, adapter, _base_in(weights, path))
    return Sources(template, SafetensorsFolder(path))


def _for_an_adapted_model(template: Template, weights: object, path: Path | None, model: object) -> Sources:
    if path is None:
        return UnderAnAdapter(template, None)
    if files := adapter_loading.find(template.index.model, path):
        has_a_base = model is not None and _has_real_base(template, ModelIndex(model))
        return FromSavedAdapters(template, SavedAdapters(files, template), _base_in(weights, path), has_a_base)
    stored = SafetensorsFolder(path)
    if not stored.blanks.keys().isdisjoint(_only_under_the_adapter(template)):
        return Sources(template, stored)  # the adapted model's own state_dict
    origin = UnderAnAdapter(template, stored)
    adapter_files.set_base_name(origin.template.index.model, _base_in(weights, path))
    return origin


def _base_in(weights: Any, path: Path) -> str | None:
    """Give the name by which `from_pretrained` would load the model at `path`, if there is one."""
    if path.is_dir() and folders.holds_weights(path):
        return os.fspath(weights)
    if path.name in folders.WEIGHTS:
        return str(path.parent)
    return None


def _has_real_base(template: Template, model: ModelIndex) -> bool:
    weights = model.weights
    return not any(weights[name].is_meta for name in Adapted(template).names.values() if name in weights)


def _only_under_the_adapter(template: Template) -> set[str]:
    return template.index.tensors.keys() - Adapted(template).names.keys()

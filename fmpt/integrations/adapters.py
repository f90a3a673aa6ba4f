"""A trainer saves a PEFT model as its adapter alone. This adds what the trainer has changed in the base."""

from collections.abc import Mapping
from pathlib import Path

from torch import nn

from fmpt.model.huggingface import adapter_files, adapters, folders
from fmpt.pretrained.adapters import Adapted
from fmpt.pretrained.files import SafetensorsFolder
from fmpt.state import State, template_of


def note_changes(model: nn.Module, state: State, resumed_from: str | None = None) -> None:
    """Record on `model` which tensors of its base `state` can change, and which a checkpoint has brought along."""
    if not adapters.is_adapted(model):
        return
    template = template_of(state)
    base = set(Adapted(template).names.values()) - template.transient
    moving = {*state.master, *state.buffers}
    changed = {name for name in base if template.first_names[name] in moving}
    if resumed_from is not None:
        changed |= _saved(model, base, Path(resumed_from))
    if changed:
        adapter_files.note_unlike_base(model, changed | adapter_files.unlike_base(model))


def _saved(model: nn.Module, names: set[str], folder: Path) -> set[str]:
    found = set()
    for adapter, place in adapter_files.places(model, folder).items():
        if (place / folders.ADAPTER).is_file():
            keys = SafetensorsFolder(place / folders.ADAPTER).blanks
            found |= {name for name in names if adapter_files.key_of(model, adapter, name) in keys}
    return found


def has_changed_frozen_weights(model: nn.Module, state: State) -> bool:
    """Tell whether saving needs weights of the base that `state` does not train."""
    first_names = template_of(state).first_names
    changed = {first_names.get(name) for name in adapter_files.unlike_base(model)}
    return not changed <= {*state.master, *state.buffers}


def add_changes(model: nn.Module, folder: str, state_dict: Mapping | None) -> None:
    """Add what `note_changes` has recorded to the adapters that were saved in `folder`."""
    changed = adapter_files.unlike_base(model)
    if not changed or not adapters.is_adapted(model):
        return
    tensors = state_dict or model.state_dict()
    adapter_files.add_base_tensors(model, Path(folder), {name: tensors[name] for name in changed & tensors.keys()})

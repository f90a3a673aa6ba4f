"""Exports a PEFT model's adapters, with every tensor in which the model under them differs from its base."""

import os
from pathlib import Path

import torch
from torch import Tensor

from fmpt.checkpoint.export.base import compare
from fmpt.checkpoint.export.draft import Draft, Older
from fmpt.checkpoint.whole import FullTensors, changed_weights
from fmpt.errors import ModelError, listing
from fmpt.model.copying import fill_in, filled
from fmpt.model.huggingface import adapter_files, folders, is_from
from fmpt.model.index import ModelIndex
from fmpt.model.template import NORMS, Template
from fmpt.pretrained import hub
from fmpt.pretrained.adapters import Adapted
from fmpt.sharding.layout.originals import FrozenWeights
from fmpt.state import State, frozen_of, layout_of, template_of


def write_adapter(state: State, draft: Draft, dtype: torch.dtype) -> Older:
    """Write the adapters, and list the older files that cannot stay. Collective.

    PEFT saves a copy in which the adapters are real. Of the base's weights, only those that are stored are.
    """
    template = template_of(state)
    adapted = Adapted(template)
    frozen = frozen_of(state)
    changed = _changed(state, frozen, adapted)
    stays = _may_keep_its_model(state, frozen, adapted, changed, draft.target)

    base = set(adapted.names.values()) & template.index.weights.keys()
    full_tensors = FullTensors(state, dtype)
    values = full_tensors.read(name for name in template.index.tensors if name not in base)
    asked: list[str] = []
    with draft.together() as is_rank_zero:
        if is_rank_zero:
            copy = _without_dropout(filled(template.index.model, values))
            asked = sorted(adapter_files.saved_names(copy.model, copy.tensors) & base)
    asked = draft.world.all_gather_object(asked)[0]
    values |= full_tensors.read(sorted({*asked, *changed} & base))
    older = Older()
    with draft.together() as is_rank_zero:
        if is_rank_zero:
            fill_in(copy, values)
            _save(copy, {name: values[name] for name in sorted(changed)}, draft)
            older = _older(draft, stays)
    return older


def _home(state: State) -> Path | None:
    """Find the base's folder, if it is on this machine."""
    return hub.at_hand(adapter_files.base_name(template_of(state).index.model))


def _changed(state: State, frozen: FrozenWeights, adapted: Adapted) -> set[str]:
    """Name the base's tensors that loading the base is not known to give back."""
    template = template_of(state)
    base = set(adapted.names.values()) - template.transient
    comparison = compare(state, frozen, adapted, _home(state))
    names = changed_weights(state, frozen) | comparison.differing
    names |= (_may_move(template) | adapter_files.unlike_base(template.index.model)) - comparison.equal
    first_names = {template.first_names[name] for name in names}
    changed = {name for name in base if template.first_names[name] in first_names}
    if lost := [name for name, leader in comparison.tied_there.items() if not changed.isdisjoint((name, leader))]:
        raise ModelError(
            f"The base model ties {listing(lost, 4)} to another weight, and this model does not. An adapter cannot "
            "undo a tie. Export with merge=True."
        )
    adapter_files.require_storable(template.index.model, changed, set(state.master))
    return changed


def _may_move(template: Template) -> set[str]:
    """Name the buffers to store unless the base is seen to have them. diffusers can store none, and moves only some."""
    refs = list(template.index.buffer_refs())
    if is_from(template.index.model, "diffusers"):
        refs = [ref for ref in refs if isinstance(ref.module, NORMS) and ref.module.training]
    return {ref.name for ref in refs}


def _may_keep_its_model(state: State, frozen: FrozenWeights, adapted: Adapted, changed: set[str], target: Path) -> bool:
    """Tell whether a model in `target` is the adapter's base. transformers puts an adapter on the one beside it."""
    home = _home(state)
    is_home = home is not None and target.is_dir() and home.samefile(target)
    if layout_of(state).mesh.world.all_gather_object(is_home)[0]:
        return True
    return compare(state, frozen, adapted, target).equal >= adapted.needed_of_the_base() - changed


def _without_dropout(index: ModelIndex) -> ModelIndex:
    """PEFT runs a prompt's encoder to save its result. transformers' own `eval` refuses weights on the meta device."""
    for module in index.modules.values():
        module.training = False
    return index


def _save(copy: ModelIndex, changed: dict[str, Tensor], draft: Draft) -> None:
    adapter_files.save(copy.model, draft.path)
    adapter_files.add_base_tensors(copy.model, draft.path, changed)
    if os.path.lexists(draft.target / folders.CARD):  # PEFT's is an empty form
        (draft.path / folders.CARD).unlink(missing_ok=True)


def _older(draft: Draft, keeps_its_model: bool) -> Older:
    written = os.listdir(draft.path)
    in_the_way = folders.adapter_files(draft.target)
    if not set(in_the_way).isdisjoint(written):  # it is that adapter which the export replaces
        in_the_way = [name for name in in_the_way if name not in written]
    if not keeps_its_model:
        in_the_way += folders.model_files(draft.target)
    return Older(in_the_way)

"""A first state's values from an adapter's folder, and from the base that it was trained on."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fmpt._compat import version
from fmpt.errors import CheckpointError, ModelError, listing
from fmpt.model.copying import filled
from fmpt.model.huggingface import adapter_files, adapter_loading, adapters, folders
from fmpt.model.template import Template
from fmpt.pretrained import hub
from fmpt.pretrained.adapters import Adapted
from fmpt.pretrained.files import SafetensorsFolder
from fmpt.pretrained.first_values import Sources, UnderAnAdapter
from fmpt.pretrained.names import Read
from fmpt.sharding.layout.layout import Layout


class SavedAdapters:
    """The adapters' own tensors, and those of the base that were saved with them. `files` are by adapter."""

    def __init__(self, files: dict[str, Path], template: Template) -> None:
        self.files = files
        self._template = template
        firsts = {template.first_names[name] for name in Adapted(template).names.values()}
        self._base = {name for name, first in template.first_names.items() if first in firsts}
        self.values: dict[str, Tensor] = {}
        for adapter, file in files.items():
            self._read(adapter, file)
        for name, first in template.first_names.items():  # a file may have a tie under any of its names
            if name in self.values:
                self.values.setdefault(first, self.values[name])
        self.of_the_base = {name for name in self._base if template.first_names[name] in self.values}

    def base_name(self) -> str | None:
        """Give the folder, or the name on the Hub, that was saved as the base's."""
        name = adapter_loading.settings_of(next(iter(self.files.values()))).get("base_model_name_or_path")
        return name if isinstance(name, str) and name else None

    def _read(self, adapter: str, file: Path) -> None:
        model = self._template.index.model
        stored = SafetensorsFolder(file)
        adapter_loading.require_same_settings(model.peft_config[adapter], file)
        names = {adapter_files.key_of(model, adapter, name): name for name in self._base}
        blanks = self._template.index.tensors
        own = {}
        with stored.opened() as read:
            for key, blank in stored.blanks.items():
                name = names.get(key) or names.get(key.removeprefix(adapter_files.PREFIX))
                if name is None:
                    own[key] = read(key)
                elif blank.shape == blanks[name].shape:
                    self.values[name] = read(key)
                else:
                    shapes = f"{list(blank.shape)} in the file, {list(blanks[name].shape)} in the model"
                    raise adapter_loading.mismatch(file, f"Misshapen: {name} ({shapes}).")
        self.values |= self._loaded(adapter, own, file)

    def _loaded(self, adapter: str, stored: dict[str, Tensor], file: Path) -> dict[str, Tensor]:
        """Have PEFT load into a copy whose adapters are real, and give the tensors that it has written to."""
        template = self._template
        blanks = template.index.tensors
        room: dict[str, Tensor] = {}
        for name, first in template.first_names.items():
            if name not in self._base:
                room[name] = room[first] if first in room else torch.zeros_like(blanks[name], device="cpu")
        copy = filled(template.index.model, room)
        tensors = copy.tensors
        before = {name: version(tensors[name]) for name in room}
        adapter_loading.load(copy.model, adapter, stored, file)
        written = {name: tensors[name].detach() for name in room if version(tensors[name]) != before[name]}

        is_frozen = template.index.model.peft_config[adapter].inference_mode
        missing = []
        for spec in template.specs:
            is_its_own = spec.name in room and adapter in spec.name.split(".")
            if is_its_own and (spec.trainable or is_frozen) and spec.name not in written:
                missing.append(spec.name)
        if missing:
            raise adapter_loading.mismatch(file, f"Missing: {listing(missing, 4)}.")
        return written


class FromSavedAdapters(UnderAnAdapter):
    """Values from saved adapters, over those of a base.

    That is the base `beside` them in their folder, or else the model's own, or else the one that their config names.
    """

    _keeps_its_adapter = False

    def __init__(self, template: Template, saved: SavedAdapters, beside: str | None, has_a_base: bool) -> None:
        self.saved = saved
        self._no_base = "it names none"
        name = beside or self._named_base(template, has_a_base)
        stored = None
        if name is not None:
            try:
                stored = SafetensorsFolder(hub.located(name))
            except CheckpointError as error:  # which matters only if rank 0's model lacks the base too
                self._no_base = str(error).removeprefix("weights=")
        originals = {adapters.original_of(name) for name in saved.values}
        super().__init__(template, stored, saved.of_the_base | originals)
        model = self.template.index.model
        adapter_files.note_unlike_base(model, saved.of_the_base | adapter_files.unlike_base(model))
        if stored is not None:
            adapter_files.set_base_name(model, name)

    def _named_base(self, template: Template, has_a_base: bool) -> str | None:
        own = adapter_files.base_name(template.index.model)
        named = self.saved.base_name()
        if not has_a_base:
            return named or own
        if own is None and hub.at_hand(named) is not None:  # the model was built from a config, and never loaded
            return named
        return None

    def replaces(self, name: str, given: Mapping[str, Tensor]) -> bool:
        """Tell whether the model's own value is passed over, as is each that was saved."""
        return name in self.saved.values or super().replaces(name, given)

    def notes(self, given: Mapping[str, Tensor]) -> list[str]:
        """List what the user should know of this start."""
        notes = Sources.notes(self, given)
        if absent := set(adapter_loading.adapter_names(self.template.index.model)) - self.saved.files.keys():
            notes.append(f"weights= holds nothing for the adapter(s) {listing(sorted(absent))}.")
        return notes

    def readers(self, groups: Iterable[Collection[str]], seed: int, layout: Layout) -> Iterator[tuple[str, Read]]:
        """Yield a reader for each name in `groups`."""
        wanted = set().union(*groups)
        unsaved = wanted - self.saved.values.keys()
        if self.file is None and unsaved & self._adapted.needed_of_the_base():
            raise CheckpointError(
                f"weights= holds an adapter, and its base model is not to be found: {self._no_base} Load the base "
                "with from_pretrained and add the adapter to that, or set base_model_name_or_path in its config."
            )
        to_start = unsaved | (wanted & self.saved.of_the_base)  # PEFT may start the rest from any of the base
        for name, read in super().readers([to_start] if unsaved else [], seed, layout):
            if name in unsaved:
                yield name, read
        for name in sorted(wanted - unsaved):
            yield name, self.saved.values[name].__getitem__


class MergedIn(Sources):
    """Values for a model without adapters, from a saved adapter that is merged into its base, one block at a time."""

    def __init__(self, template: Template, adapter: Path, beside: str | None) -> None:
        blank = Template.of_blanks(adapter_loading.with_new_adapter(filled(template.index.model, {}).model, adapter))
        if cause := adapters.why_not_merged(blank.index.model):
            raise _cannot_merge(cause)
        self._unmerged = FromSavedAdapters(blank, SavedAdapters({"default": adapter}, blank), beside, has_a_base=False)
        self._adapted = Adapted(self._unmerged.template)
        self.file = None
        self.template = template
        base = self._unmerged.file
        if base is not None:
            self.template = template.untied(base.untied)
            folders.take_generation_config(self.template.index.model, base.stored.path)
        if self._adapted.adapts_a_tied_weight():
            ties = dict.fromkeys(spec.names for spec in self.template.specs)
            self.template = self.template.untied([[name] for names in ties for name in names[1:]])

    def replaces(self, name: str, given: Mapping[str, Tensor]) -> bool:
        """Tell whether the model's own value is passed over, as is each that a file would hold."""
        return given[name].is_meta or name not in self.template.transient

    def notes(self, given: Mapping[str, Tensor]) -> list[str]:
        """List what the user should know of this start."""
        return self._unmerged.notes(given)

    def readers(self, groups: Iterable[Collection[str]], seed: int, layout: Layout) -> Iterator[tuple[str, Read]]:
        """Yield a reader for each name in `groups`, block by block."""
        wanted = set().union(*groups)
        first_names = self._unmerged.template.first_names
        needs = {}
        for block in self._adapted.groups:
            needs[block] = {first_names[name] for name in self._adapted.needed_to_merge(block)}
        values = dict(self._unmerged.saved.values)
        for name, read in self._unmerged.readers([set(first_names.values())], seed, layout):
            values[name] = read(())
            for block in [block for block in needs if needs[block] <= values.keys()]:
                used = needs.pop(block)
                yield from self._merged(block, values, wanted)
                for spent in used.difference(*needs.values()):
                    del values[spent]

    def _merged(self, block: str, values: dict[str, Tensor], wanted: set[str]) -> Iterator[tuple[str, Read]]:
        template = self._unmerged.template
        blanks = template.index.tensors
        copies = {}
        for name in self._adapted.needed_to_merge(block):
            copies[name] = values[template.first_names[name]].to(blanks[name].dtype, copy=True)
        try:
            merged = self._adapted.merged(block, copies)
        except ModelError as error:
            raise _cannot_merge(f"PEFT cannot merge it ({error.__cause__!r})") from error
        for name, whole in merged.items():
            if name in wanted:
                yield name, whole.__getitem__


def _cannot_merge(cause: str) -> CheckpointError:
    return CheckpointError(
        f"weights= holds an adapter that the model lacks, and {cause}. Add it with peft.get_peft_model, and pass that "
        "model."
    )

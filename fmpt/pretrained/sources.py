"""Where a first state's values come from, other than the model's own tensors: a file, initialisers, and PEFT."""

import functools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fmpt.errors import CheckpointError, listing
from fmpt.model.copying import filled
from fmpt.model.huggingface import adapter_files, adapter_loading, adapters, constants, folders
from fmpt.model.index import ModelIndex
from fmpt.model.template import Template
from fmpt.pretrained import hub
from fmpt.pretrained.adapters import Adapted
from fmpt.pretrained.files import SafetensorsFolder
from fmpt.pretrained.initialisers import initialise
from fmpt.pretrained.names import Pretrained, Read
from fmpt.pretrained.rounding import Rounding
from fmpt.pretrained.saved_adapters import SavedAdapters
from fmpt.sharding.layout.layout import Layout


def sources(template: Template, weights: object, model: object = None) -> "Sources":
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


def _for_an_adapted_model(template: Template, weights: object, path: Path | None, model: object) -> "Sources":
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


class Sources:
    """Values from a file where it has them, and else from the model's initialisers.

    `template` is the one to go on with, since a file may untie weights, and tells what dtypes they had.
    """

    def __init__(self, template: Template, stored: SafetensorsFolder | None) -> None:
        self.template = template
        self.file: Pretrained | None = None
        if stored is not None:
            self.file = Pretrained(stored, template)
            self.template = template.untied(self.file.untied).with_dtypes(self.file.dtypes())
            folders.take_generation_config(self.template.index.model, self.file.stored.path)

    def replaces(self, name: str, given: Mapping[str, Tensor]) -> bool:
        """Tell whether the model's own value, among those `given`, is to be passed over."""
        return given[name].is_meta or (self.file is not None and name in self.file)

    def corrections(self, model: ModelIndex, layout: Layout) -> dict[str, Tensor]:
        """Give the values that take the place of the model's own, because `layout` rounds what they follow from."""
        return {}

    def notes(self, given: Mapping[str, Tensor]) -> list[str]:
        """List what the user should know of this start."""
        if self.file is None:
            return []
        return [self.file.report()]

    def readers(self, groups: Iterable[Collection[str]], seed: int, layout: Layout) -> Iterator[tuple[str, Read]]:
        """Yield a reader for each name in `groups`. Those of one group are read together."""
        unread: set[str] = set()
        for names in groups:
            unread.update(names)
            if self.file is not None:
                for name, read in self.file.readers(names):
                    unread.remove(name)
                    yield name, read
        if unread:
            for name, whole in initialise(self.template, unread, seed):
                yield name, whole.__getitem__


class UnderAnAdapter(Sources):
    """Values that PEFT makes from a base model's. The file, if there is one, holds that base model."""

    def __init__(self, template: Template, stored: SafetensorsFolder | None, elsewhere: Collection[str] = ()) -> None:
        self.template = template
        self.file = None
        self._stored: set[str] = set()
        if stored is not None:
            names = self._adapted.names
            self.file = Pretrained(stored, self._adapted.base, {name for name in names if names[name] in elsewhere})
            untied = []
            for group in self.file.untied:
                untied.append([names[name] for name in group])
            dtypes = {names[name]: dtype for name, dtype in self.file.dtypes().items()}
            self.template = template.untied(untied).with_dtypes(dtypes)
            self._stored = set(dtypes)
            folders.take_generation_config(adapters.base_of(self.template.index.model), stored.path)
            adapter_files.note_unlike_base(self.template.index.model, self._started_afresh(self.file))
            del self._adapted

    def _started_afresh(self, file: Pretrained) -> set[str]:
        return {self._adapted.names[name] for name in file.new} & self._adapted.needed_of_the_base()

    @functools.cached_property
    def _adapted(self) -> Adapted:
        return Adapted(self.template)

    def replaces(self, name: str, given: Mapping[str, Tensor]) -> bool:
        """Tell whether the model's own value is passed over, as is an unchanged copy of a stored weight."""
        original = adapters.original_of(name)
        if given[name].is_meta or name in self._stored:
            return True
        return original in self._stored and not given[original].is_meta and torch.equal(given[name], given[original])

    def corrections(self, model: ModelIndex, layout: Layout) -> dict[str, Tensor]:
        """Give what a new adapter has derived from the exact base, as it follows from the rounded one."""
        return Rounding(self.template.index, layout).corrections(model)

    def notes(self, given: Mapping[str, Tensor]) -> list[str]:
        """List what the user should know of this start, and of where the adapter's weights come from."""
        if self.file is None:
            return []
        added = sorted(given.keys() - set(self._adapted.names.values()))
        notes = super().notes(given)
        fresh = [name for name in added if given[name].is_meta]
        if fresh:
            notes.append(f"The adapter is on the meta device, so PEFT starts it afresh: {listing(fresh, 2)}.")
        elif not adapters.starts_without_the_base(self.template.index.model):
            notes.append(
                "The adapter keeps its own weights. If PEFT has made them from other base weights than these, as it "
                "does for DoRA or PiSSA, they do not fit: pass model.to('meta'), and it starts from these."
            )
        return notes

    def readers(self, groups: Iterable[Collection[str]], seed: int, layout: Layout) -> Iterator[tuple[str, Read]]:
        """Yield a reader for each name in `groups`, in the order in which PEFT makes them."""
        wanted: set[str] = set()
        for names in groups:
            wanted.update(names)
        if wanted:
            base_values = functools.partial(self._base_values, wanted, seed, layout)
            rounding = Rounding(self.template.index, layout)
            for name, whole in self._adapted.started(wanted, base_values, seed, rounding):
                yield name, whole.__getitem__

    def _base_values(self, wanted: set[str], seed: int, layout: Layout, names: list[str]) -> dict[str, Tensor]:
        base = Sources(self._adapted.base, None)
        blanks = self._adapted.base.index.tensors
        base.file = self.file
        first_names = {name: base.template.first_names[name] for name in names}
        own = set()
        for first in first_names.values():
            adapted_name = self._adapted.names[first]
            if self.template.first_names[adapted_name] in wanted:
                own.add(first)
        values = {}
        for name, read in base.readers([sorted(own)], seed, layout):
            values[name] = read(()).to(blanks[name].dtype, copy=True)
        return {name: values[first] for name, first in first_names.items() if first in values}


class FromSavedAdapters(UnderAnAdapter):
    """Values from saved adapters, over those of a base.

    That is the base `beside` them in their folder, or else the model's own, or else the one that their config names.
    """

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
        if absent := self.template.index.model.peft_config.keys() - self.saved.files.keys():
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
            raise CheckpointError(f"weights= holds an adapter that the model lacks, and {cause}. Add it to the model.")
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
        for name, whole in self._adapted.merged(block, copies).items():
            if name in wanted:
                yield name, whole.__getitem__


def _only_under_the_adapter(template: Template) -> set[str]:
    return template.index.tensors.keys() - Adapted(template).names.keys()

"""Where a first state's values come from, other than the model's own tensors: a file, initialisers, and PEFT."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fmpt.errors import listing
from fmpt.model.huggingface import adapters, constants, folders
from fmpt.model.template import Template
from fmpt.pretrained.adapters import Adapted
from fmpt.pretrained.files import SafetensorsFolder
from fmpt.pretrained.initialisers import initialise
from fmpt.pretrained.names import Pretrained, Read


class Sources:
    """`template` is the one to go on with, since a file may untie weights, and tells what dtypes they had."""

    def __init__(self, template: Template, stored: SafetensorsFolder | None) -> None:
        self.template = template
        self.file = None if stored is None else Pretrained(stored, template)
        if self.file is not None:
            self.template = template.untied(self.file.untied).with_dtypes(self.file.dtypes())
            folders.take_generation_config(self.template.index.model, self.file.stored.path)

    def replaces(self, name: str, given: Mapping[str, Tensor]) -> bool:
        """Whether the model's own value, among those `given`, is to be passed over."""
        return given[name].is_meta or (self.file is not None and name in self.file)

    def notes(self, given: Mapping[str, Tensor]) -> list[str]:
        """What the user should know of this start."""
        return [self.file.report()] if self.file else []

    def readers(self, groups: Iterable[Collection[str]], seed: int) -> Iterator[tuple[str, Read]]:
        """For each name in `groups`. Those of one group are read together."""
        unread: set[str] = set()
        for names in groups:
            unread.update(names)
            for name, read in self.file.readers(names) if self.file else ():
                unread.remove(name)
                yield name, read
        for name, whole in initialise(self.template, unread, seed) if unread else ():
            yield name, whole.__getitem__


class UnderAnAdapter(Sources):
    """The file, if there is one, holds the base model."""

    def __init__(self, template: Template, stored: SafetensorsFolder | None) -> None:
        self.template, self.file = template, None
        self._stored: set[str] = set()
        if stored is not None:
            names, self.file = self._adapted.names, Pretrained(stored, self._adapted.base)
            untied = [[names[name] for name in group] for group in self.file.untied]
            dtypes = {names[name]: dtype for name, dtype in self.file.dtypes().items()}
            self.template, self._stored = template.untied(untied).with_dtypes(dtypes), set(dtypes)
            folders.take_generation_config(adapters.base_of(self.template.index.model), stored.path)
            del self._adapted

    @functools.cached_property
    def _adapted(self) -> Adapted:
        return Adapted(self.template)

    def replaces(self, name: str, given: Mapping[str, Tensor]) -> bool:
        original = adapters.original_of(name)
        if given[name].is_meta or name in self._stored:
            return True
        return original in self._stored and not given[original].is_meta and torch.equal(given[name], given[original])

    def notes(self, given: Mapping[str, Tensor]) -> list[str]:
        if self.file is None:
            return []
        added = sorted(given.keys() - set(self._adapted.names.values()))
        notes = super().notes(given)
        if fresh := [name for name in added if given[name].is_meta]:
            notes.append(f"The adapter is on the meta device, so PEFT starts it afresh: {listing(fresh, 2)}.")
        elif not adapters.starts_without_the_base(self.template.index.model):
            notes.append(
                "The adapter keeps its own weights. If PEFT has made them from other base weights than these, as it "
                "does for DoRA or PiSSA, they do not fit: pass model.to('meta'), and it starts from these."
            )
        return notes

    def readers(self, groups: Iterable[Collection[str]], seed: int) -> Iterator[tuple[str, Read]]:
        wanted = {name for names in groups for name in names}
        if wanted:
            for name, whole in self._adapted.started(wanted, functools.partial(self._base_values, wanted, seed), seed):
                yield name, whole.__getitem__

    def _base_values(self, wanted: set[str], seed: int, names: list[str]) -> dict[str, Tensor]:
        base, blanks = Sources(self._adapted.base, None), self._adapted.base.index.tensors
        base.file = self.file
        first_names = {name: base.template.first_names[name] for name in names}
        own = {
            first for first in first_names.values() if self.template.first_names[self._adapted.names[first]] in wanted
        }
        values = {name: read(()).to(blanks[name].dtype, copy=True) for name, read in base.readers([sorted(own)], seed)}
        return {name: values[first] for name, first in first_names.items() if first in values}


def sources(template: Template, weights: Path | None) -> Sources:
    stored = None if weights is None else SafetensorsFolder(weights)
    constants.fill_attributes(template.index.modules, template.index.tensors.values())
    if not adapters.is_adapted(template.index.model):
        return Sources(template, stored)
    if stored is not None and not stored.blanks.keys().isdisjoint(_only_under_the_adapter(template)):
        return Sources(template, stored)  # the adapted model's own state_dict
    return UnderAnAdapter(template, stored)


def _only_under_the_adapter(template: Template) -> set[str]:
    return template.index.tensors.keys() - Adapted(template).names.keys()

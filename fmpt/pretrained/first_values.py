"""A first state's values other than the model's own tensors: from a file, from initialisers, and from PEFT."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from fmpt.errors import ModelError, listing
from fmpt.model.huggingface import adapter_files, adapters, folders
from fmpt.model.index import ModelIndex
from fmpt.model.template import Template
from fmpt.pretrained.adapters import Adapted
from fmpt.pretrained.files import SafetensorsFolder
from fmpt.pretrained.initialisers import initialise
from fmpt.pretrained.names import Pretrained, Read
from fmpt.pretrained.rounding import Rounding
from fmpt.sharding.layout.layout import Layout

_UNRELATED = 0.5  # of a weight's norm. Rounding and fine-tuning move it far less, and a random one lies further off.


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

    _keeps_its_adapter = True  # unless that is on the meta device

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
        self._require_its_base(model)
        return Rounding(self.template.index, layout).corrections(model)

    def _require_its_base(self, model: ModelIndex) -> None:
        """Refuse an adapter that keeps values which PEFT has made from unrelated weights, such as random ones."""
        name, own = next(adapters.weights_started_from(model.model, model.modules), (None, None))
        if self.file is None or own is None or not self._keeps_its_adapter:
            return
        for _, read in self.file.readers(key for key, adapted in self._adapted.names.items() if adapted == name):
            stored = read(()).to(own)
            if (own - stored).norm() > _UNRELATED * stored.norm():
                raise ModelError(
                    f"PEFT has made the adapter's first values from {name}, and weights= has other values for that. "
                    "Pass model.to('meta'), and the adapter starts from those."
                )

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

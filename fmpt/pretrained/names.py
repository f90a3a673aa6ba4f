"""Matches a file's tensors to a model's, as `from_pretrained` does, and reads parts of them."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator

import torch
from torch import Tensor

from fmpt._compat import own_children, own_parameters
from fmpt.errors import CheckpointError, listing
from fmpt.model.huggingface import conversions, is_from
from fmpt.model.huggingface.conversions import Conversion
from fmpt.model.template import Template
from fmpt.pretrained.files import SafetensorsFolder
from fmpt.sharding.layout.split import Box

Read = Callable[[Box], Tensor]


class Pretrained:
    """The stored tensors, by the model's names for them. A mismatch is refused before any weight is read.

    The names that have values `elsewhere` may be absent from the file, or have another shape there.
    """

    def __init__(self, stored: SafetensorsFolder, template: Template, elsewhere: Collection[str] = ()) -> None:
        self.stored = stored
        self.index = template.index
        keys, converting = conversions.match(self.index.model, stored.blanks, self.index.tensors)
        self._sources: dict[str, str | Conversion] = dict(keys)
        self._blanks = {name: stored.blanks[key] for name, key in keys.items()}
        for conversion in converting:
            made = self._dry_run(conversion)
            self._sources |= dict.fromkeys(made, conversion)
            self._blanks |= made
        tensors = self.index.tensors
        for name, leader in conversions.leaders(self.index.model).items():  # model.to("meta") undoes ties
            if name in tensors and name not in keys and leader in keys and tensors[name] is not tensors.get(leader):
                self._sources[name] = keys[leader]
                self._blanks[name] = self._blanks[leader]
        for name in self._sources.keys() & set(elsewhere):
            if self._blanks[name].shape != tensors[name].shape:
                del self._sources[name], self._blanks[name]
        held = [spec.names for spec in template.specs if spec.name == spec.names[0]]
        held += template.buffer_names.values()
        self.new: list[str] = []  # what the model expects, and the file does not hold
        for names in held:
            is_absent = self._sources.keys().isdisjoint(names) and names[0] not in elsewhere
            if is_absent and names[0] not in template.transient and not self._is_not_expected(names[0]):
                self.new.append(names[0])
        self.unused: list[str] = []  # what the file holds, and the model has no place for
        for name in self._sources:
            if name not in tensors and self._is_of_use(name):
                self.unused.append(name)
        self._refuse_a_mismatch()
        # The names of a tie that the file gives other values than the first, in groups that are alike.
        self.untied: list[list[str]] = []
        self._named: dict[str, str] = {}  # by each name that has values, the one that they are stored under
        for names in held:
            self._settle(names)

    def __contains__(self, name: str) -> bool:
        return name in self._named

    def dtypes(self) -> dict[str, torch.dtype]:
        """Give the stored dtype for each name that has values."""
        return {name: self._blanks[source].dtype for name, source in self._named.items()}

    def readers(self, names: Iterable[str]) -> Iterator[tuple[str, Read]]:
        """Yield a reader of boxes for each of `names` that is stored. A converted weight is made whole first."""
        with self.stored.opened() as read:
            converted = functools.lru_cache(1)(lambda conversion: conversion.run(read))
            for name in filter(self.__contains__, names):
                source = self._sources[self._named[name]]
                if isinstance(source, Conversion):
                    yield name, converted(source)[self._named[name]].__getitem__
                else:
                    yield name, functools.partial(read, source)

    def report(self) -> str:
        """Say what the user should know of a file that fits only in part, or nothing if it fits."""
        notes = []
        if self.new:
            notes.append(f"It does not hold {listing(self.new, 20)}, which start(s) afresh and must be trained.")
        if self.unused:
            notes.append(f"The model has no place for its {listing(self.unused, 20)}.")
        if not notes:
            return ""
        return f"{self.stored.path} fits the model in part. {' '.join(notes)}"

    def _dry_run(self, conversion: Conversion) -> dict[str, Tensor]:
        try:
            return conversion.run(self.stored.blanks.__getitem__)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise self._mismatch(f"{listing(conversion.patterns, 4)} do not make {conversion.name}: {error}.") from None

    def _is_not_expected(self, name: str) -> bool:
        return conversions.does_not_expect(self.index.model, name)

    def _is_of_use(self, name: str) -> bool:
        return not conversions.has_no_use_for(self.index.model, name)

    def _refuse_a_mismatch(self) -> None:
        """A Hugging Face model may have another head than its file, but not another body."""
        tensors = self.index.tensors
        missing = self.new
        extra = self.unused
        found = {_without_numbers(name) for name in self._sources if name in tensors}
        has_a_body = any("#" in name for name in found)
        if has_a_body and is_from(self.index.model, "transformers"):
            missing = [name for name in missing if _without_numbers(name) in found]
            extra = [name for name in extra if _without_numbers(name) in found or self._is_in_a_layer(name)]
        misshapen = []
        for name, blank in self._blanks.items():
            if name in tensors and blank.shape != tensors[name].shape:
                misshapen.append(f"{name} ({list(blank.shape)} in the file, {list(tensors[name].shape)} in the model)")
        problems = []
        for kind, names in {"Missing": missing, "Extra": extra, "Misshapen": misshapen}.items():
            if names:
                problems.append(f"{kind}: {listing(names, 20)}.")
        if problems:
            raise self._mismatch(" ".join(problems))

    def _is_in_a_layer(self, name: str) -> bool:
        """Such as a bias that the config has switched off, or the scale of a quantised weight."""
        owner = self.index.modules.get(name.rpartition(".")[0])
        return owner is not None and bool(own_parameters(owner)) and not own_children(owner)

    def _mismatch(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"The weights in {self.stored.path} do not match the model. {cause} Build the model from the config that "
            "belongs to these weights. To change its sizes, use from_pretrained, and pass no weights=."
        )

    def _settle(self, tied: tuple[str, ...]) -> None:
        groups: list[list[str]] = []
        for name in filter(self._sources.__contains__, tied):
            self._named[name] = name
            for group in groups:
                if self._are_equal(group[0], name):
                    group.append(name)
                    break
            else:
                groups.append([name])
        if groups:
            for name in tied:
                if name not in self._sources:
                    self._named[name] = groups[0][0]
            self.untied += groups[1:]

    def _are_equal(self, first: str, second: str) -> bool:
        one, other = (read(()) for _, read in self.readers([first, second]))
        return torch.equal(one, other.to(one.dtype))


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "#", name)

"""The values in an adapter's folder, by an adapted model's names for them."""

from pathlib import Path

import torch
from torch import Tensor

from fmpt._compat import version
from fmpt.errors import listing
from fmpt.model.copying import filled
from fmpt.model.huggingface import adapter_files, adapter_loading
from fmpt.model.template import Template
from fmpt.pretrained.adapters import Adapted
from fmpt.pretrained.files import SafetensorsFolder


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

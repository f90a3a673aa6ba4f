"""What the files that a model came from hold now: those of `weights=`, and those that `from_pretrained` read.

A path is only a lead: the model or the files may have changed since. So values are compared.
"""

import contextlib
import functools
import os
import re
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fmpt.errors import CheckpointError, Error
from fmpt.model.huggingface import adapters, conversions, is_from
from fmpt.model.template import Template
from fmpt.ops.stored import BLOCK
from fmpt.pretrained import hub
from fmpt.pretrained.files import SafetensorsFolder
from fmpt.sharding.layout import fingerprints
from fmpt.sharding.layout.split import Box

_UNDER_AN_ADAPTER = re.compile(r"(?<![^.])(base_layer|original_module)\.")
# What reading can raise on files that are gone, damaged, or another model's.
_NOT_THERE = (Error, OSError, SafetensorError, RuntimeError, ValueError, KeyError, IndexError)

Holdings = dict[str, list[int]]  # by weight, the fingerprints that it can have when it is loaded from the files
_cache: "weakref.WeakKeyDictionary[Template, dict[Any, Holdings]]" = weakref.WeakKeyDictionary()


class Source(NamedTuple):
    """Files that may hold the weights of one module."""

    module: str
    path: Path
    names: tuple[tuple[str, str], ...] = ()  # each weight's name in the files and in the model, if they are known

    @property
    def files(self) -> list[Path]:
        """All files of weights at the path."""
        if self.path.is_dir():
            return sorted(self.path.glob("*.safetensors"))
        return [self.path]


def sources_of(template: Template, weights: Path | None) -> list[Source]:
    """List where the weights may have come from, given the path that `weights=` led to."""
    index = template.index
    found = []
    if weights is not None:
        found.append(Source("", weights))
        if adapters.is_adapted(index.model):
            base = adapters.base_of(index.model)
            found += [Source(name, weights) for name, module in index.modules.items() if module is base]
    for name, module in index.modules.items():
        if not hasattr(type(module), "from_pretrained") or is_from(module, "peft"):
            continue
        config = getattr(module, "config", None)
        loaded_by = str(getattr(config, "_name_or_path", None) or "")
        if not loaded_by or not (is_from(module, "transformers") or is_from(module, "diffusers")):
            continue
        with contextlib.suppress(*_NOT_THERE):
            if path := hub.at_hand(loaded_by, getattr(config, "_commit_hash", None)):
                found.append(Source(name, path.absolute()))
    return found


def holdings(
    template: Template, source: Source, wanted: Collection[str], device: torch.device, dtype: torch.dtype | None = None
) -> Holdings:
    """Say what `source` has for the `wanted` weights, if it is loaded in `dtype` before each is cast to its own.

    Its files are read again only when they have changed.
    """
    try:
        stamps = tuple((file, _stamp(file.stat())) for file in source.files)
        key = source, stamps, tuple(wanted), tuple(template.dtypes[name] for name in wanted), dtype
        known = _cache.setdefault(template, {})
        if key not in known:
            known[key] = _read_holdings(template, source, set(wanted), device, dtype)
    except _NOT_THERE:
        return {}
    return known[key]


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read_holdings(
    template: Template, source: Source, wanted: set[str], device: torch.device, dtype: torch.dtype | None
) -> Holdings:
    specs = {spec.name: spec for spec in template.specs}
    module = template.index.modules.get(source.module)
    found: Holdings = {}
    for name, values in _stored_weights(template, source, wanted):
        spec = specs[name]
        if tuple(values.shape) != spec.shape:
            continue
        if spec.quantized is None:
            loaded = [fingerprints.of_whole(values.to(dtype or values.dtype).to(template.dtypes[name]))]
        else:
            loaded = _as_loaded_in_4_bits(values.to(device), spec.quantized, getattr(module, "config", None))
        found.setdefault(spec.names[0], []).extend(loaded)
    return found


def _as_loaded_in_4_bits(values: Tensor, kind: str, config: Any) -> list[int]:
    """transformers casts a weight to the model's dtype and quantises it, and perhaps its scales too."""
    from bitsandbytes import functional

    found = []
    for dtype in {values.dtype, getattr(config, "dtype", None) or values.dtype}:
        for twice in (False, True):
            codes, scales = functional.quantize_4bit(
                values.to(dtype), blocksize=BLOCK, compress_statistics=twice, quant_type=kind
            )
            scales.dtype = torch.float32
            found.append(fingerprints.of_whole(functional.dequantize_4bit(codes, scales)))
    return found


def _stored_weights(template: Template, source: Source, wanted: set[str]) -> Iterator[tuple[str, Tensor]]:
    stored = SafetensorsFolder(source.path)
    keys, converting, names = _match(template, source, stored.blanks)
    names = {inner: name for inner, name in names.items() if template.first_names[name] in wanted}
    for inner in keys.keys() & names.keys():
        with stored.opened() as read:  # anew each time, which frees the pages that were read
            yield names[inner], read(keys[inner])
    for conversion in converting:
        made = conversion.run(stored.blanks.__getitem__).keys() & names.keys()
        if made:
            with stored.opened() as read:
                converted = conversion.run(read)
                yield from ((names[inner], converted[inner]) for inner in made)


def _match(template: Template, source: Source, keys: Collection[str]) -> tuple[dict[str, str], list, dict[str, str]]:
    """Give what `conversions.match` does, and the model's name for each name within the source's module."""
    index = template.index
    names = dict(source.names) or _names_within(index.weights, _prefix(source.module), keys)
    tensors = {inner: index.weights[name] for inner, name in names.items()}
    return *conversions.match(index.modules.get(source.module), keys, tensors), names


def _names_within(weights: Collection[str], prefix: str, keys: Collection[str]) -> dict[str, str]:
    names = {}
    for name in weights:
        if name.startswith(prefix):
            inner = name.removeprefix(prefix)
            names[inner if inner in keys else _UNDER_AN_ADAPTER.sub("", inner)] = name
    return names


def _prefix(module: str) -> str:
    return f"{module}." if module else ""


def lasting_readers(template: Template, weights: Path | None) -> dict[str, functools.partial[Tensor]]:
    """Give a reader for each weight that a source stores as it is. It outlasts the deletion of the file."""
    readers = {}
    for source in reversed(sources_of(template, weights)):
        stored: dict[str, tuple[_OpenFile, tuple[int, ...]]] = {}
        try:
            for path in source.files:
                file = _OpenFile(path, _stamp(path.stat()))
                stored |= {key: (file, shape) for key, shape in file.shapes().items()}
            keys, _, names = _match(template, source, stored)
        except _NOT_THERE:
            continue
        for inner in keys.keys() & names.keys():
            file, shape = stored[keys[inner]]
            if shape == template.index.weights[names[inner]].shape:
                readers[names[inner]] = functools.partial(file.read, keys[inner])
    return readers


class _OpenFile:
    """A safetensors file that is kept open, so that deleting it or renaming another over it changes nothing."""

    def __init__(self, path: Path, stamp: tuple[int, ...]) -> None:
        self.path = path
        self._stamp = stamp
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):  # a state that is sent to another process arrives even if the file is gone
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        with self._opened() as tensors:
            return {key: tuple(tensors.get_slice(key).get_shape()) for key in tensors.keys()}  # noqa: SIM118

    def read(self, key: str, box: Box) -> Tensor:
        with self._opened() as tensors:
            return tensors.get_slice(key)[box]

    def _opened(self) -> Any:
        if self._descriptor is None or _stamp(os.fstat(self._descriptor)) != self._stamp:
            raise CheckpointError(
                f"{self.path} has been written over since step.init, and it alone had the exact values of the 4-bit "
                "weights. Save with frozen=False, and load that into a state that is made from the original file."
            )
        return safe_open(f"/dev/fd/{self._descriptor}", framework="pt")

    def __reduce__(self) -> tuple:
        return _OpenFile, (self.path, self._stamp)

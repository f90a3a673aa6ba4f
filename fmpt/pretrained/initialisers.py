"""Values for the tensors of a model on the meta device, from its own initialisers, one block at a time."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import own_buffers, own_initialisers, own_parameters, version
from fmpt.errors import ModelError, listing
from fmpt.model.blocks import find_blocks
from fmpt.model.copying import copy_model
from fmpt.model.huggingface import constants, layers
from fmpt.model.index import ModelIndex
from fmpt.model.template import Template
from fmpt.runtime import rng
from fmpt.sharding.layout.layout import HOST


def initialise(template: Template, wanted: Collection[str], seed: int) -> Iterator[tuple[str, Tensor]]:
    """The `wanted` weights and buffers, whole. They depend on `seed` alone, not on ranks or layout.

    While one block's tensors are real and the rest are on the meta device, the initialisers of its modules run, and
    then those of its ancestors, since a parent may override what a child chose.
    """
    index, _ = copy_model(template.index, {}, HOST)
    missed = [name for name in wanted if name in index.loose]
    for unit, slots in _by_unit(index, wanted).items():
        blanks = [owner[key] for _, owner, key in slots]
        for (_, owner, key), blank in zip(slots, blanks, strict=True):
            owner[key] = _unset(blank)
        versions = [version(owner[key]) for _, owner, key in slots]
        paths = {path for name, _, _ in slots for path in _lineage(name.rpartition(".")[0])}
        with rng.borrowed(HOST) as reseed, torch.no_grad(), HOST:
            reseed(rng.derive(seed, unit))
            for initialiser in _initialisers(index, sorted(paths, key=lambda path: (-len(_lineage(path)), path))):
                initialiser()
        for (name, owner, key), blank, before in zip(slots, blanks, versions, strict=True):
            values, owner[key] = owner[key], blank
            if _is_unset(values, before):
                missed.append(name)
            else:
                yield name, values.detach()
    with rng.borrowed(HOST) as reseed, HOST:
        reseed(seed)
        constructed = constants.values(index.modules, missed)
    yield from constructed.items()
    missed = [name for name in missed if name not in constructed]
    if missed:
        raise ModelError(
            f"No values for {listing(missed)}: they are on the meta device, no file of weights holds them, and no "
            "reset_parameters() or _init_weights() sets them. Set them in their module's reset_parameters(), or build "
            "them on the CPU."
        )


def _by_unit(index: ModelIndex, wanted: Collection[str]) -> dict[str, list[tuple[str, dict[str, Any], str]]]:
    """For each block, and each module outside the blocks: the name, the dict and the key of its wanted tensors."""
    blocks = set(find_blocks(index))
    units: dict[str, list[tuple[str, dict[str, Any], str]]] = {}
    for slots, owned_by in ((index.weight_refs(), own_parameters), (index.buffer_refs(), own_buffers)):
        for name, module, key, _ in slots:
            if name in wanted:
                owner = name.rpartition(".")[0]
                unit = next((path for path in _lineage(owner) if path in blocks), owner)
                units.setdefault(unit, []).append((name, owned_by(module), key))
    return units


def _lineage(path: str) -> list[str]:
    """The root, and each module down to `path`."""
    keys = path.split(".") if path else []
    return [".".join(keys[:depth]) for depth in range(len(keys) + 1)]


def _initialisers(index: ModelIndex, paths: list[str]) -> Iterator[Callable[[], object]]:
    """In the order of construction: torch's methods from the leaves up, then that of the nearest model above."""
    paths = [path for path in paths if path in index.modules]
    for path in paths:
        yield from own_initialisers(index.modules[path])
    for path in paths:
        for above in reversed(_lineage(path)):
            if method := layers.initialiser(index.modules.get(above)):
                yield functools.partial(method, index.modules[path])
                break


def _unset(blank: Tensor) -> Tensor:
    """A real tensor with all bits set, which as a float is NaN."""
    values = torch.empty_like(blank, device=HOST, requires_grad=False)
    values.view(-1).view(torch.uint8).fill_(255)
    return nn.Parameter(values, blank.requires_grad) if isinstance(blank, nn.Parameter) else values


def _is_unset(values: Tensor, before: int) -> bool:
    if values.is_meta or not values.numel():
        return values.is_meta
    if values.is_floating_point():
        return bool(values.max().isnan())
    return version(values) == before and bool((values.reshape(-1).view(torch.uint8) == 255).all())

"""Values for the tensors of a model on the meta device, from its own initialisers, one block at a time."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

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


class _Place(NamedTuple):
    """Where a module keeps one of its tensors."""

    name: str
    owner: dict[str, Any]  # the module's parameters or its buffers
    key: str


def initialise(template: Template, wanted: Collection[str], seed: int) -> Iterator[tuple[str, Tensor]]:
    """Yield the `wanted` weights and buffers, whole. They depend on `seed` alone, not on ranks or layout.

    While one block's tensors are real and the rest are on the meta device, the initialisers of its modules run, and
    then those of its ancestors, since a parent may override what a child chose.
    """
    index, _ = copy_model(template.index, {}, HOST)
    missed = [name for name in wanted if name in index.loose]
    for unit, places in _by_unit(index, wanted).items():
        blanks = [place.owner[place.key] for place in places]
        for place, blank in zip(places, blanks, strict=True):
            place.owner[place.key] = _unset(blank)
        versions = [version(place.owner[place.key]) for place in places]
        with rng.borrowed(HOST) as reseed, torch.no_grad(), HOST:
            reseed(rng.derive(seed, unit))
            for initialiser in _initialisers(index, _modules_above(places)):
                initialiser()
        for place, blank, before in zip(places, blanks, versions, strict=True):
            values = place.owner[place.key]
            place.owner[place.key] = blank
            if _is_unset(values, before):
                missed.append(place.name)
            else:
                yield place.name, values.detach()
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


def _by_unit(index: ModelIndex, wanted: Collection[str]) -> dict[str, list[_Place]]:
    """Give the places of the wanted tensors, for each block and for each module outside the blocks."""
    blocks = set(find_blocks(index))
    units: dict[str, list[_Place]] = {}
    for refs, owned_by in ((index.weight_refs(), own_parameters), (index.buffer_refs(), own_buffers)):
        for ref in refs:
            if ref.name in wanted:
                owner = ref.name.rpartition(".")[0]
                unit = next(filter(blocks.__contains__, _lineage(owner)), owner)
                units.setdefault(unit, []).append(_Place(ref.name, owned_by(ref.module), ref.key))
    return units


def _modules_above(places: list[_Place]) -> list[str]:
    """List the modules that hold these tensors, and their ancestors, the deepest first."""
    paths: set[str] = set()
    for place in places:
        paths.update(_lineage(place.name.rpartition(".")[0]))
    return sorted(paths, key=lambda path: (-len(_lineage(path)), path))


def _lineage(path: str) -> list[str]:
    """List the root, and each module down to `path`."""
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
    """Make a real tensor with all bits set, which as a float is NaN."""
    values = torch.empty_like(blank, device=HOST, requires_grad=False)
    values.view(-1).view(torch.uint8).fill_(255)
    if isinstance(blank, nn.Parameter):
        return nn.Parameter(values, blank.requires_grad)
    return values


def _is_unset(values: Tensor, before: int) -> bool:
    if values.is_meta or not values.numel():
        return values.is_meta
    if values.is_floating_point():
        return bool(values.max().isnan())
    return version(values) == before and bool((values.reshape(-1).view(torch.uint8) == 255).all())

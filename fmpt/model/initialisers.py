"""Values for the tensors of a model on the meta device, from its own initialisers, one block at a time."""

import functools
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from fmpt.errors import ModelError, listing
from fmpt.model.blocks import find_blocks
from fmpt.model.template import Parts, Template
from fmpt.ops import rng
from fmpt.sharding.layout import HOST


def initialise(template: Template, wanted: Collection[str], seed: int) -> Iterator[tuple[str, Tensor]]:
    """The `wanted` weights and buffers, whole. They depend on `seed` alone, not on ranks or layout.

    While one block's tensors are real and the rest are on the meta device, the initialisers of its modules run, and
    then those of its ancestors, since a parent may override what a child chose.
    """
    parts = template.parts.copy({}, HOST)
    blocks, units = set(find_blocks(parts)), {}  # type: ignore[var-annotated]
    for kind in ("_parameters", "_buffers"):
        for name, module, key, _ in parts.members(kind):
            if name in wanted:
                owner = name.rpartition(".")[0]
                unit = next((path for path in _lineage(owner) if path in blocks), owner)
                units.setdefault(unit, []).append((name, getattr(module, kind), key))
    missed = [name for name in wanted if name in parts.loose]
    for unit, slots in units.items():
        blanks = [owner[key] for _, owner, key in slots]
        for (_, owner, key), blank in zip(slots, blanks, strict=True):
            owner[key] = _unset(blank)
        versions = [owner[key]._version for _, owner, key in slots]
        paths = {path for name, _, _ in slots for path in _lineage(name.rpartition(".")[0])}
        with rng.borrowed(HOST) as reseed, torch.no_grad(), HOST:
            reseed(rng.derive(seed, unit))
            for initialiser in _initialisers(parts, sorted(paths, key=lambda path: (-len(_lineage(path)), path))):
                initialiser()
        for (name, owner, key), blank, version in zip(slots, blanks, versions, strict=True):
            values, owner[key] = owner[key], blank
            if _is_unset(values, version):
                missed.append(name)
            else:
                yield name, values.detach()
    if missed:
        raise ModelError(
            f"No values for {listing(missed)}: they are on the meta device, no file of weights holds them, and no "
            "reset_parameters() or _init_weights() sets them. Set them in their module's reset_parameters(), or build "
            "them on the CPU."
        )


def _lineage(path: str) -> list[str]:
    """The root, and each module down to `path`."""
    keys = path.split(".") if path else []
    return [".".join(keys[:depth]) for depth in range(len(keys) + 1)]


def _initialisers(parts: Parts, paths: list[str]) -> Iterator[Callable[[], object]]:
    """In the order of construction: torch's methods from the leaves up, then the model's `_init_weights(module)`."""
    paths = [path for path in paths if path in parts.modules]
    for path in paths:
        for method in ("reset_parameters", "_reset_parameters"):
            if hasattr(parts.modules[path], method):
                yield getattr(parts.modules[path], method)
    for path in paths:
        models = [parts.modules.get(above) for above in reversed(_lineage(path))]
        if method := next((model._init_weights for model in models if hasattr(model, "_init_weights")), None):  # type: ignore[union-attr,assignment]
            yield functools.partial(method, parts.modules[path])


def _unset(blank: Tensor) -> Tensor:
    """A real tensor with all bits set, which as a float is NaN."""
    values = torch.empty_like(blank, device=HOST, requires_grad=False)
    values.view(-1).view(torch.uint8).fill_(255)
    return nn.Parameter(values, blank.requires_grad) if isinstance(blank, nn.Parameter) else values


def _is_unset(values: Tensor, version: int) -> bool:
    if values.is_meta or not values.numel():
        return values.is_meta
    if values.is_floating_point():
        return bool(values.max().isnan())
    return values._version == version and bool((values.reshape(-1).view(torch.uint8) == 255).all())

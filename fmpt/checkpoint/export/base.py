"""Compares the model under an adapter with the base model in a folder. The ranks share out the reading."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fmpt.errors import CheckpointError
from fmpt.model.blocks import OUTSIDE
from fmpt.model.huggingface import adapters, conversions, folders
from fmpt.pretrained import holdings
from fmpt.pretrained.adapters import Adapted
from fmpt.pretrained.files import SafetensorsFolder
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout.originals import FrozenWeights
from fmpt.state import State, layout_of, template_of

_LOADED_AS = (None, torch.bfloat16, torch.float16)  # a model may be loaded in 16 bits, and widened afterwards


class Comparison(NamedTuple):
    """Names in the adapted model. A tensor that could not be compared is neither `equal` nor `differing`."""

    equal: set[str]
    differing: set[str]
    tied_there: dict[str, str]  # by a weight of its own here, the one that it is tied to when the folder is loaded


def compare(state: State, frozen: FrozenWeights, adapted: Adapted, folder: Path | None) -> Comparison:
    """Find which of the base's frozen weights and buffers `folder` holds as the state does. Collective."""
    world = layout_of(state).mesh.world
    exact = {name: both.exact for name, both in frozen.fingerprints().items()}
    share = {name: exact[name] for name in sorted(exact)[world.rank :: world.size]}
    found = Comparison(set(), set(), {})
    with Vote(world, "fmpt.export"), contextlib.suppress(CheckpointError):  # from a damaged file nothing is known
        if folder is not None and folders.holds_weights(folder):
            found = _compared_here(state, adapted, folder, share)
    own = [sorted(found.equal), sorted(found.differing), found.tied_there]
    equal, differing, tied_there = zip(*world.all_gather_object(own), strict=True)
    return Comparison(set().union(*equal).difference(*differing), set().union(*differing), tied_there[0])


def _compared_here(state: State, adapted: Adapted, folder: Path, share: Mapping[str, int]) -> Comparison:
    base = adapted.base
    template = template_of(state)
    stored = SafetensorsFolder(folder)
    keys = conversions.match(base.index.model, stored.blanks, base.index.tensors).keys
    leaders = conversions.leaders(base.index.model)
    needed = adapted.needed_of_the_base()
    skipped = adapters.remade_on_loading(adapted.index.model, adapted.index.modules)
    skipped |= {spec.name for spec in template.specs if spec.quantized is not None}
    has_codes = any(map(_is_codes, stored.blanks.values()))
    found = Comparison(set(), set(), {})
    weights = {}  # by its first name, all names of each weight whose values are compared
    with stored.opened() as read:
        for names in _ties(adapted):
            own = [adapted.names[name] for name in names]
            first = template.first_names[own[0]]
            key = next((keys[name] for name in names if name in keys), None)
            if key is None and leaders.get(names[0]) in keys:
                key = keys[leaders[names[0]]]
                found.tied_there[first] = template.first_names[adapted.names[leaders[names[0]]]]
            if key is None and names[0] in adapted.groups[OUTSIDE]:  # a new head
                found.differing.update(needed.intersection(own))
            elif own[0] in skipped:
                continue
            elif key is None:  # in a block, it is stored in other pieces
                if not has_codes:
                    weights[first] = own
            elif first not in state.buffers and _is_codes(stored.blanks[key]):
                continue
            elif stored.blanks[key].shape != base.index.tensors[names[0]].shape:
                found.differing.update(own)
            elif first not in state.buffers:
                weights[first] = own
            elif _is_loaded_from(state.buffers[first].cpu(), read(key, ())):
                found.equal.update(own)
            else:
                found.differing.update(own)
    wanted = {name: (found.tied_there.get(name, name), share[name]) for name in share if name in weights}
    for name, is_held in _held(state, adapted, folder, wanted).items():
        (found.equal if is_held else found.differing).update(weights[name])
    return found


def _ties(adapted: Adapted) -> Iterator[tuple[str, ...]]:
    yield from dict.fromkeys(spec.names for spec in adapted.base.specs)
    yield from adapted.base.buffer_names.values()


def _is_codes(stored: Tensor) -> bool:
    """Tell whether a file has a weight quantised, so that its values say nothing by themselves."""
    return stored.itemsize == 1 and stored.dtype != torch.bool


def _held(state: State, adapted: Adapted, folder: Path, wanted: Mapping[str, tuple[str, int]]) -> dict[str, bool]:
    """Tell whether `folder` has each weight's values, given the weight to look under and their fingerprint."""
    template = template_of(state)
    names = tuple((inner, name) for inner, name in adapted.names.items() if name in template.index.weights)
    source = holdings.Source(adapted.prefix, folder, names)
    found: dict[str, bool] = {}
    for dtype in _LOADED_AS:
        if not wanted:
            break
        stored_as = sorted({stored for stored, _ in wanted.values()})
        held = holdings.holdings(template, source, stored_as, layout_of(state).device, dtype)
        for name, (stored, fingerprint) in wanted.items():
            if stored in held:
                found[name] = fingerprint in held[stored]
        wanted = {name: wanted[name] for name in wanted if found.get(name) is False}
    return found


def _is_loaded_from(held: Tensor, stored: Tensor) -> bool:
    """Tell whether the buffer `held` is `stored`, in any of the precisions in which a model is loaded."""
    if not held.is_floating_point():
        return torch.equal(held, stored.to(held.dtype))
    return any(torch.equal(held, stored.to(dtype or held.dtype).to(held.dtype)) for dtype in _LOADED_AS)

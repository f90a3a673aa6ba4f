"""Compares the model under an adapter with the base model in a folder. Each rank reads only its own part."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fmpt.errors import CheckpointError
from fmpt.model.blocks import OUTSIDE
from fmpt.model.huggingface import adapters, conversions, folders
from fmpt.pretrained.adapters import Adapted
from fmpt.pretrained.files import SafetensorsFolder
from fmpt.pretrained.names import Read
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout import split
from fmpt.state import State, layout_of, template_of

# Training and merging move a matrix all over, so its first elements show that. They move a lookup table by rows.
_SAMPLE = 1 << 14
_LOADED_AS = (torch.float32, torch.bfloat16, torch.float16)


class Comparison(NamedTuple):
    """Names in the adapted model. A tensor that could not be compared is neither `equal` nor `differing`."""

    equal: set[str]
    differing: set[str]
    tied_there: dict[str, str]  # by a weight of its own here, the one that it is tied to when the folder is loaded


def compare(state: State, adapted: Adapted, folder: Path | None, in_full: bool = False) -> Comparison:
    """Find which of the base's tensors `folder` holds as the state does. Collective."""
    world = layout_of(state).mesh.world
    found = Comparison(set(), set(), {})
    with Vote(world, "fmpt.export"), contextlib.suppress(CheckpointError):  # from a damaged file nothing is known
        if folder is not None and folders.holds_weights(folder):
            found = _compared_here(state, adapted, SafetensorsFolder(folder), in_full)
    own = [sorted(found.equal), sorted(found.differing), found.tied_there]
    equal, differing, tied_there = zip(*world.all_gather_object(own), strict=True)
    return Comparison(set.intersection(*map(set, equal)), set().union(*differing), tied_there[0])


def _compared_here(state: State, adapted: Adapted, stored: SafetensorsFolder, in_full: bool) -> Comparison:
    base = adapted.base
    keys = conversions.match(base.index.model, stored.blanks, base.index.tensors).keys
    leaders = conversions.leaders(base.index.model)
    needed = adapted.needed_of_the_base()
    remade = adapters.remade_on_loading(adapted.index.model, adapted.index.modules)
    sampled = {spec.name for spec in base.specs if len(spec.shape) > 1 and not spec.lookup and not in_full}
    found = Comparison(set(), set(), {})
    with stored.opened() as read:
        for names in _ties(adapted):
            own = [adapted.names[name] for name in names]
            first = template_of(state).first_names[own[0]]
            key = next((keys[name] for name in names if name in keys), None)
            if key is None and leaders.get(names[0]) in keys:
                key = keys[leaders[names[0]]]
                found.tied_there[first] = template_of(state).first_names[adapted.names[leaders[names[0]]]]
            if key is None:
                if names[0] in adapted.groups[OUTSIDE]:  # a new head. In a block, it is stored in other pieces.
                    found.differing.update(needed.intersection(own))
            elif own[0] in remade or _is_quantised(state, first, stored.blanks[key]):
                continue
            elif stored.blanks[key].shape != base.index.tensors[names[0]].shape:
                found.differing.update(own)
            elif _holds(state, first, functools.partial(read, key), sampled.issuperset(names)):
                found.equal.update(own)
            else:
                found.differing.update(own)
    return found


def _ties(adapted: Adapted) -> Iterator[tuple[str, ...]]:
    yield from dict.fromkeys(spec.names for spec in adapted.base.specs)
    yield from adapted.base.buffer_names.values()


def _is_quantised(state: State, name: str, stored: Tensor) -> bool:
    if name not in layout_of(state).named:
        return False
    bucket = layout_of(state).buckets[layout_of(state).named[name].bucket]
    return bucket.codec is not None or stored.itemsize == 1


def _holds(state: State, name: str, read: Read, is_sampled: bool) -> bool:
    if name in state.buffers:
        return _is_loaded_from(state.buffers[name].cpu(), read(()))
    layout = layout_of(state)
    weight = layout.named[name]
    held, span = state.params.held(weight)
    if is_sampled:
        held = held[:_SAMPLE]
    dtype = torch.float32 if held.is_floating_point() else held.dtype
    theirs = torch.empty(len(held), dtype=dtype, device="cpu")
    split.read_span(theirs, span.start, weight.shape, weight.split, layout.mesh.cell, read)
    return _is_loaded_from(held.cpu(), theirs)


def _is_loaded_from(held: Tensor, stored: Tensor) -> bool:
    """Tell whether `held` is `stored`, in any of the precisions in which a model is loaded."""
    if not held.is_floating_point():
        return torch.equal(held, stored.to(held.dtype))
    roundings = (stored.to(dtype) for dtype in (held.dtype, *_LOADED_AS))
    return any(torch.equal(held, rounded.to(held.dtype)) for rounded in roundings)

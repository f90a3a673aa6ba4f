"""`fmpt.export`: a folder that `from_pretrained` reads, written one block at a time."""

import collections
import contextlib
import functools
import os
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator, Set
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fmpt.checkpoint import files, folder
from fmpt.checkpoint.whole import FullTensors, check_dtype
from fmpt.errors import ConfigError, listing, require_flag, require_path
from fmpt.model.blocks import by_block
from fmpt.model.copying import filled
from fmpt.model.huggingface import adapters, conversions, folders, is_from, layers
from fmpt.model.index import ModelIndex
from fmpt.model.template import Template
from fmpt.pretrained.adapters import Adapted
from fmpt.runtime.interrupts import uninterrupted
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, conformed, layout_of, require_state, template_of

Tensors = dict[str, Tensor]


@uninterrupted
def export(state: State, path: str | os.PathLike, dtype: torch.dtype = torch.float32, *, merge: bool = False) -> Path:
    """Write into the folder `path` what the model's `save_pretrained` would, or else model.safetensors. Collective.

    For a PEFT model that is the adapter. With `merge`, it is the base model with the active adapters merged in. No
    rank holds more than one whole block, or the weights outside the blocks.
    """
    world = layout_of(require_state(state, "fmpt.export")).mesh.world
    model = template_of(state).index.model
    with Vote(world, "fmpt.export") as vote, folder.explained("export to", path):
        check_dtype(dtype)
        _check_merge(model, merge)
        state = conformed(state)
        target = require_path("path", path)
        vote.same = f"merge={merge}"
        if world.rank == 0:
            target.mkdir(parents=True, exist_ok=True)
    if merge:
        _write_model(state, _merged(state), target, dtype)
    elif adapters.is_adapted(model):
        _write_adapter(state, target, dtype)
    else:
        _write_model(state, _as_it_is(state), target, dtype)
    return target


def _check_merge(model: object, merge: bool) -> None:
    require_flag("merge", merge)
    if not merge:
        return
    if not adapters.is_adapted(model):
        raise ConfigError("merge=True merges a PEFT adapter into its base, and this model has none. Leave it out.")
    if cause := adapters.why_not_merged(model):
        raise ConfigError(f"merge=True is not possible: {cause}. Leave it out to export the adapter.")


class _Piece(NamedTuple):
    """Tensors that are written together."""

    names: list[str]  # in the model that is written
    read: list[str]  # in the state
    make: Callable[[Tensors], Tensors] = dict  # the first from the second


class _Contents(NamedTuple):
    template: Template  # of the model that is written
    pieces: list[_Piece]
    untied: bool = False


def _as_it_is(state: State) -> _Contents:
    template = template_of(state)
    if is_from(template.index.model, "transformers"):
        groups = list(by_block(template.index).values())
    else:
        groups = [[name] for name in [*layout_of(state).named, *template.index.buffers]]
    return _Contents(template, [_Piece(names, names) for names in groups])


def _merged(state: State) -> _Contents:
    adapted = Adapted(template_of(state))
    pieces = []
    for block, names in adapted.groups.items():
        pieces.append(_Piece(names, adapted.needed_to_merge(block), functools.partial(adapted.merged, block)))
    return _Contents(adapted.base, pieces, adapted.adapts_a_tied_weight())


def _write_model(state: State, contents: _Contents, target: Path, dtype: torch.dtype) -> None:
    template, pieces, untied = contents
    model = template.index.model
    full_tensors = FullTensors(state, torch.float32)
    left_out = _left_out(template, untied)
    dtypes = _dtypes(template, dtype)

    def as_stored(names: list[str], values: Tensors) -> Tensors:
        kept = {}
        for name in names:
            if name in left_out:
                continue
            kept[name] = values[name].detach()
            if name in dtypes:
                kept[name] = kept[name].to(dtypes[name])
        return conversions.as_stored(model, kept)

    def tensors(gathered: Iterable[Tensors]) -> Iterator[Tensor]:
        for piece, values in zip(pieces, gathered, strict=True):
            yield from as_stored(piece.names, piece.make(values)).values()

    gathered = (full_tensors.read(piece.read) for piece in pieces)
    draft = target / f"fmpt-{secrets.token_hex(8)}.tmp"
    final = target / folders.weights_file(model)
    with _on_rank_zero(state, target) as is_rank_zero:
        try:
            if is_rank_zero:
                forms = {}
                for piece in pieces:
                    for key, blank in as_stored(piece.names, template.index.tensors).items():
                        forms[key] = (blank.dtype, tuple(blank.shape))
                files.write(draft, forms, tensors(gathered))
                folders.write_configs(model, target, dtype, untied)
                os.replace(draft, final)
                Path(f"{final}.index.json").unlink(missing_ok=True)  # it would lead a reader to older weights
        finally:
            collections.deque(gathered, 0)  # every rank takes part in every all-gather, even if writing has failed
            draft.unlink(missing_ok=True)


def _left_out(template: Template, untied: bool) -> Set[str]:
    """The names that the model's own `save_pretrained` would not write."""
    ties = []
    if not untied:
        ties = [entry.names for entry in template.specs]
        ties += template.buffer_names.values()
    trained = {entry.name for entry in template.specs if entry.trainable}
    return template.transient | conversions.unsaved(template.index.model, ties, trained)


def _dtypes(template: Template, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The dtype in which each floating-point weight is written."""
    names = [name for name, blank in template.index.weights.items() if blank.is_floating_point()]
    dtypes = dict.fromkeys(names, dtype)
    if dtype.itemsize < 4:
        for name in layers.kept_in_fp32(template.index.modules, names, dtype):
            dtypes[name] = torch.float32
    return dtypes


def _write_adapter(state: State, target: Path, dtype: torch.dtype) -> None:
    """PEFT saves a copy in which the adapter is real. Of the base's weights, only those that it asks for are."""
    template = template_of(state)
    full_tensors = FullTensors(state, dtype)
    base = set(Adapted(template).names.values()) & template.index.weights.keys()
    values = full_tensors.read(name for name in template.index.tensors if name not in base)
    asked: list[str] = []
    with _on_rank_zero(state, target) as is_rank_zero:
        if is_rank_zero:
            copy = _without_dropout(filled(template.index.model, values))
            asked = sorted(adapters.saved_names(copy.model, copy.tensors) & base)
    asked = layout_of(state).mesh.world.all_gather_object(asked)[0]
    values |= full_tensors.read(asked)
    unsaved = base - set(asked)
    lost = [entry.name for entry in template.specs if entry.trainable and entry.name in unsaved]
    if lost:
        warnings.warn(
            f"{listing(lost, 4)} were trained, but PEFT does not save them with an adapter. Export with merge=True, "
            "or name their modules in the adapter's modules_to_save.",
            stacklevel=3,
        )
    with _on_rank_zero(state, target) as is_rank_zero:
        if is_rank_zero:
            adapters.save(_without_dropout(filled(template.index.model, values)).model, target)


def _without_dropout(index: ModelIndex) -> ModelIndex:
    """PEFT runs a prompt's encoder to save its result. transformers' own `eval` refuses weights on the meta device."""
    for module in index.modules.values():
        module.training = False
    return index


@contextlib.contextmanager
def _on_rank_zero(state: State, target: Path) -> Iterator[bool]:
    """If rank 0 fails inside this, all ranks raise."""
    world = layout_of(state).mesh.world
    with Vote(world, "fmpt.export"), folder.explained("export to", target):
        yield world.rank == 0

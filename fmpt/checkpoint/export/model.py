"""Exports a whole model, as it is or with its adapters merged in, one block at a time."""

import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt.checkpoint import files
from fmpt.checkpoint.export.draft import Draft, Older
from fmpt.checkpoint.whole import FullTensors
from fmpt.model.blocks import by_block
from fmpt.model.huggingface import conversions, folders, is_from, layers
from fmpt.model.template import Template
from fmpt.pretrained.adapters import Adapted
from fmpt.state import State, layout_of, template_of

Tensors = dict[str, Tensor]


class _Piece(NamedTuple):
    """Tensors that are written together."""

    names: list[str]  # in the model that is written
    read: list[str]  # in the state
    make: Callable[[Tensors], Tensors] = dict  # the first from the second


class _Contents(NamedTuple):
    template: Template  # of the model that is written
    pieces: list[_Piece]
    untied: bool = False
    read_once: Sequence[str] = ()  # small tensors, whose buckets would be all-gathered again for each piece


def write_model(state: State, draft: Draft, dtype: torch.dtype, merge: bool) -> Older:
    """Write the model's configs and weights, and list the older files that cannot stay. Collective."""
    contents = _merged(state) if merge else _as_it_is(state)
    model = contents.template.index.model
    full_tensors = FullTensors(state, torch.float32)
    gathered = _gathered(full_tensors, contents, draft)
    older = Older()
    with draft.together() as is_rank_zero:
        if is_rank_zero:
            folders.write_configs(model, draft.path, dtype, contents.untied)
            _write_weights(contents, gathered, draft.path / folders.weights_file(model), dtype)
            older = _older(model, draft)
        else:
            for _ in gathered:
                pass
    return older


def _as_it_is(state: State) -> _Contents:
    template = template_of(state)
    if is_from(template.index.model, "transformers"):
        groups = list(by_block(template.index).values())
    else:
        groups = [[name] for name in [*layout_of(state).named, *template.index.buffers]]
    return _Contents(template, [_Piece(names, names) for names in groups], read_once=_vectors(template))


def _merged(state: State) -> _Contents:
    adapted = Adapted(template_of(state))
    pieces = []
    for block, names in adapted.groups.items():
        pieces.append(_Piece(names, adapted.needed_to_merge(block), functools.partial(adapted.merged, block)))
    return _Contents(
        adapted.base, pieces, adapted.adapts_a_tied_weight(), adapted.added() + _vectors(template_of(state))
    )


def _vectors(template: Template) -> list[str]:
    return [spec.name for spec in template.specs if len(spec.shape) < 2]


def _gathered(full_tensors: FullTensors, contents: _Contents, draft: Draft) -> Iterator[Tensors]:
    draft.check_in()
    held = full_tensors.read(contents.read_once)
    for piece in contents.pieces:
        draft.check_in()
        values = full_tensors.read(name for name in piece.read if name not in held)
        yield values | {name: held[name].clone() for name in piece.read if name in held}


def _write_weights(contents: _Contents, gathered: Iterator[Tensors], file: Path, dtype: torch.dtype) -> None:
    template, pieces, untied, _ = contents
    left_out = _left_out(template, untied)
    dtypes = _dtypes(template, dtype)
    blanks = template.index.tensors
    convert = conversions.for_storing(template.index.model, blanks)

    def as_stored(names: list[str], values: Tensors) -> Tensors:
        kept = {}
        for name in names:
            if name in left_out:
                continue
            kept[name] = values[name].detach()
            if name in dtypes:
                kept[name] = kept[name].to(dtypes[name])
        return convert(kept)

    forms = {}
    for piece in pieces:
        for key, blank in as_stored(piece.names, blanks).items():
            forms[key] = (blank.dtype, tuple(blank.shape))
    stored = (as_stored(piece.names, piece.make(values)) for piece, values in zip(pieces, gathered, strict=True))
    _write_behind(functools.partial(files.write, file, forms), stored)


def _write_behind(write: Callable[[Iterator[Tensor]], object], pieces: Iterator[Tensors]) -> None:
    """Have another thread write each piece while this one, which runs the collectives, makes the next."""
    handed: queue.SimpleQueue[Tensors | None] = queue.SimpleQueue()
    is_idle = threading.Semaphore()

    def tensors() -> Iterator[Tensor]:
        while (piece := handed.get()) is not None:
            yield from piece.values()
            is_idle.release()

    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(write, tensors())
        writing.add_done_callback(lambda _: is_idle.release())
        try:
            for piece in pieces:
                is_idle.acquire()
                if writing.done():
                    break
                handed.put(piece)
        finally:
            handed.put(None)
    writing.result()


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


def _older(model: Any, draft: Draft) -> Older:
    written = os.listdir(draft.path)
    replaced = folders.shard_files(draft.target, folders.weights_file(model))
    in_the_way = folders.adapter_files(draft.target)
    if folders.CONFIG in written:  # which the rest of an older model no longer fits
        in_the_way += [name for name in folders.model_files(draft.target) if name not in (*written, *replaced)]
    return Older(in_the_way, replaced)

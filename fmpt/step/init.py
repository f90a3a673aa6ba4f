"""`step.init`: the first state, from a model, a file of weights, the model's initialisers, or another state."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fmpt.errors import ConfigError, listing, require_count, require_kind
from fmpt.model.bitsandbytes import as_ordinary
from fmpt.model.blocks import is_at_or_below, no_match
from fmpt.model.huggingface import adapters, versions
from fmpt.model.index import ModelIndex
from fmpt.model.template import Template
from fmpt.ops.stored import codec_of
from fmpt.optim.slots import assign
from fmpt.pretrained import holdings
from fmpt.pretrained.sources import Sources, sources
from fmpt.runtime import rng
from fmpt.runtime.scopes import refuse_function_transforms
from fmpt.sharding.comm.mesh import join
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout import fingerprints, four_bits, masters
from fmpt.sharding.layout.layout import Layout
from fmpt.sharding.layout.originals import Keeper, Read
from fmpt.state import State, Static, conformed, layout_of, template_of
from fmpt.step import contents
from fmpt.step.recipe import Recipe

Trainable = Callable[[str], bool] | str | Iterable[str] | None
_TOO_MANY_TO_COPY = 1 << 30  # values in 4 bits. Beyond, their exact values are left in the files that have them.


def init(
    recipe: Recipe,
    model: Any,
    seed: int | None,
    weights: str | os.PathLike | None,
    trainable: Trainable,
    template: Template | None = None,
) -> State:
    """Make a first state. `template` is that of `model`, if the caller has one. Collective."""
    refuse_function_transforms("step.init")
    if isinstance(model, State):
        return _from_a_state(recipe, model, seed, weights, trainable)
    with Vote(join().world, "step.init") as vote:
        _require_seed(seed)
        model = as_ordinary(model)
        template = template or Template.of(model)
        origin = sources(template, weights, model)
        described = "a model" if weights is None else "a file"
        template, layout = _lay_out(recipe, origin.template, trainable, vote, described)
    key = _agreed_key(seed)

    slots = assign(recipe.optimizer, template).slots
    given = ModelIndex(model)
    for note in filter(None, [*_notes(template, layout), *origin.notes(given.tensors)]):
        warnings.warn(note, stacklevel=4)
    path = None if origin.file is None else origin.file.stored.path.absolute()
    values = _Values(template, layout, path)
    values.fill(given, origin, key)
    state = contents.first_state(values.static(key), values.master, values.params, values.buffers, slots)
    return recipe.init(state.replace(rng=rng.derive(key)))


def _from_a_state(recipe: Recipe, old: State, seed: int | None, weights: object, trainable: Trainable) -> State:
    with Vote(join().world, "step.init") as vote:
        _require_seed(seed)
        if weights is not None:
            raise ConfigError("weights= starts from a model, and a state has weights already. Pass one or the other.")
        old = conformed(old)
        template, layout = _lay_out(recipe, template_of(old), trainable, vote, layout_of(old).settings)
    key = _agreed_key(seed)
    state = contents.carry(old, template, layout, assign(recipe.optimizer, template).slots, recipe.init)
    if seed is None:
        return state
    return state.replace(rng=rng.derive(key))


def _lay_out(
    recipe: Recipe, template: Template, trainable: Trainable, vote: Vote, origin: str
) -> tuple[Template, Layout]:
    """Choose what is trained and where it lives, and have `vote` check that all ranks chose alike."""
    if trainable is not None:
        template = template.with_trainable(_chooser(trainable, template.index))
    layout = recipe.layout(template)
    if any(bucket.codec for bucket in layout.buckets):
        four_bits.operators()  # loading them can fail on one rank
    vote.same = "\n".join([recipe.text, layout.text, template.text, f"weights from {origin}"])
    return template, layout


def _require_seed(seed: int | None) -> None:
    if seed is not None:
        require_count("seed", seed, least=0, most=1 << 256)


def _agreed_key(seed: int | None) -> int:
    """That of rank 0."""
    if seed is None:
        seed = torch.initial_seed()
    return join().world.all_gather_object(int(seed))[0]


def _notes(template: Template, layout: Layout) -> Iterator[str]:
    in_eval_mode = _trained_in_eval_mode(template.index, layout)
    if in_eval_mode is not None:
        part = f"The model's {in_eval_mode}" if in_eval_mode else "The model"
        yield (
            f"{part} is in eval mode, so dropout is off and BatchNorm keeps its statistics. from_pretrained leaves "
            "it so. Pass model.train() unless you mean that."
        )
    for root in template.index.roots.values():
        yield from versions.notes(root)
    if template.doubles:
        yield f"{listing(template.doubles, 4)} are float64, and are held and trained in float32."


def _trained_in_eval_mode(index: ModelIndex, layout: Layout) -> str | None:
    """Name the outermost module that is trained in eval mode, as is a loaded model inside a new wrapper.

    Frozen modules and single layers, such as a BatchNorm, are taken to be in that mode on purpose.
    """
    trained = {id(index.weights[weight.name]) for weight in layout.trained}
    for name, module in index.modules.items():
        is_a_single_layer = name not in index.roots and next(module.children(), None) is None
        if adapters.is_in_train_mode(module) or is_a_single_layer:
            continue
        if not trained.isdisjoint(map(id, module.parameters())):
            return name
    return None


def _chooser(trainable: Trainable, index: ModelIndex) -> Callable[[str], bool]:
    if callable(trainable) and not isinstance(trainable, nn.Module):
        return trainable
    patterns: list[Any] = [trainable]
    if isinstance(trainable, Iterable) and not isinstance(trainable, str):
        patterns = list(trainable)
    chosen: set[str] = set()
    for pattern in patterns:
        require_kind("trainable", pattern, str, 'a function of a weight\'s name, or patterns such as ["h.5", "*.bias"]')
        found = {name for name in index.weights if is_at_or_below(name, pattern)}
        if not found:
            raise no_match("trainable", pattern, index.weights)
        chosen |= found
    return chosen.__contains__


class _Values:
    """Masters, frozen weights and buffers. Besides its own part, a rank holds at most one block at a time."""

    def __init__(self, template: Template, layout: Layout, path: Path | None) -> None:
        self.template = template
        self.path = path
        self.layout = layout
        self.world = layout.mesh.world
        self.master, self.params = masters.blank(layout)
        self.keeper = Keeper(self.params)
        self.files: Mapping[str, Read] = {}
        in_4_bits = [weight for weight in layout.weights if layout.buckets[weight.bucket].codec]
        if sum(weight.size.numel() for weight in in_4_bits) > _TOO_MANY_TO_COPY:
            self.files = holdings.lasting_readers(template, path)
        blanks = template.index.buffers
        self.buffers = {name: torch.empty_like(blanks[name], device=layout.device) for name in template.buffer_names}

    def fill(self, model: ModelIndex, origin: Sources, seed: int) -> None:
        """Take each tensor from the file if it is there, else from rank 0's model, else from its initialisers."""
        given = model.tensors
        names = [*self.params, *self.buffers]
        replaced_here = [name for name in names if origin.replaces(name, given)]
        replaced = set(self.world.all_gather_object(replaced_here)[0])
        with Vote(self.world, "step.init"):
            if self.world.rank == 0:
                given |= origin.corrections(model, self.layout)
        for name in names:
            if name not in replaced:
                self._put(name, self._of_rank_zero(name, given[name].detach()).__getitem__)
        groups = [list(filter(replaced.__contains__, bucket.names)) for bucket in self.layout.buckets]
        groups.append(list(filter(replaced.__contains__, self.buffers)))
        with Vote(self.world, "step.init"):
            for name, read in origin.readers(groups, seed, self.layout):
                self._put(name, read)

    def static(self, seed: int) -> Static:
        """Give what the first state holds besides tensors, once all values are in. Collective."""
        originals, given = self.keeper.finish("step.init")
        terms = {}
        with Vote(self.world, "step.init"):
            for weight in self.layout.trained:
                if codec_of(self.master.stored[weight.bucket]) is None:  # or it may already differ from the model's
                    terms[weight.name] = fingerprints.term_of(self.layout, weight, self.master.read(weight))
        given |= fingerprints.totals(self.layout, terms)
        return Static(self.template, originals=originals, given=given, weights=self.path, seed=seed)

    def _of_rank_zero(self, name: str, own: Tensor) -> Tensor:
        if self.world.size == 1:
            return own
        dtype = own.dtype
        if name in self.buffers:
            dtype = self.template.index.buffers[name].dtype
        elif own.is_floating_point():
            dtype = torch.float32
        message = torch.empty(own.shape, dtype=dtype, device=self.layout.device)
        if self.world.rank == 0:
            message.copy_(own)
        self.world.broadcast(message)
        return message

    def _put(self, name: str, read: Read) -> None:
        if name in self.buffers:
            self.buffers[name].copy_(read(()))
            return
        weight = self.layout.named[name]
        bucket = self.layout.buckets[weight.bucket]
        if bucket.trainable:
            self.master.fill(weight, read)
        else:
            self.keeper.put(weight, read, self.files.get(name) if bucket.codec else None)

"""`step.init`: the first state, from a model, a file of weights, the model's initialisers, or another state."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fmpt.errors import ConfigError, listing, require_count, require_kind, require_path
from fmpt.model.bitsandbytes import as_ordinary
from fmpt.model.blocks import is_at_or_below, no_match
from fmpt.model.huggingface import versions
from fmpt.model.index import ModelIndex
from fmpt.model.template import Template
from fmpt.optim.slots import assign
from fmpt.pretrained.sources import Sources, sources
from fmpt.runtime import rng
from fmpt.sharding.comm.mesh import join
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout import four_bits, masters
from fmpt.sharding.layout.layout import Layout
from fmpt.sharding.layout.split import Box
from fmpt.state import State, conformed, layout_of, template_of
from fmpt.step import contents
from fmpt.step.recipe import Recipe

Trainable = Callable[[str], bool] | str | Iterable[str] | None


def init(
    recipe: Recipe,
    model: Any,
    seed: int | None,
    weights: str | os.PathLike | None,
    trainable: Trainable,
    template: Template | None = None,
) -> State:
    world = join().world
    with Vote(world, "step.init") as vote:
        if seed is not None:
            require_count("seed", seed, least=0, most=1 << 256)
        if isinstance(model, State):
            if weights is not None:
                raise ConfigError(
                    "weights= starts from a model, and a state has weights already. Pass one or the other."
                )
            model = conformed(model)
            template, source = template_of(model), layout_of(model).settings
        else:
            model = as_ordinary(model)
            origin = sources(
                template or Template.of(model), None if weights is None else require_path("weights", weights)
            )
            template, source = origin.template, "a model" if weights is None else "a file"
        if trainable is not None:
            template = template.with_trainable(_chooser(trainable, template.index))
        layout = recipe.layout(template)
        if any(bucket.codec for bucket in layout.buckets):
            four_bits.operators()
        vote.same = "\n".join([recipe.text, layout.text, template.text, f"weights from {source}"])

    key = world.all_gather_object(torch.initial_seed() if seed is None else int(seed))[0]
    slots = assign(recipe.optimizer, template).slots
    if isinstance(model, State):
        state = contents.carry(model, template, layout, slots, recipe.init)
        return state if seed is None else state.replace(rng=rng.derive(key))
    given = ModelIndex(model)
    for note in filter(None, [*_notes(template, layout), *origin.notes(given.tensors)]):
        warnings.warn(note, stacklevel=4)
    values = _Values(template, layout)
    values.fill(given, origin, key)
    state = contents.first_state(template, values.master, values.params, values.buffers, slots)
    return recipe.init(state.replace(rng=rng.derive(key)))


def _notes(template: Template, layout: Layout) -> Iterator[str]:
    if layout.trainable and not all(root.training for root in template.index.roots.values()):
        yield (
            "The model is in eval mode, so dropout is off and BatchNorm keeps its statistics. from_pretrained leaves "
            "it so. Pass model.train() unless you mean that."
        )
    for root in template.index.roots.values():
        yield from versions.notes(root)
    if template.doubles:
        yield f"{listing(template.doubles, 4)} are float64, and are held and trained in float32."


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

    def __init__(self, template: Template, layout: Layout) -> None:
        self.template, self.layout, self.world = template, layout, layout.mesh.world
        self.master, self.params = masters.blank(layout)
        blanks = template.index.buffers
        self.buffers = {name: torch.empty_like(blanks[name], device=layout.device) for name in template.buffer_names}

    def fill(self, model: ModelIndex, origin: Sources, seed: int) -> None:
        """Each tensor from the file if it is there, else from rank 0's model, else from the model's initialisers."""
        given, names = model.tensors, [*self.params, *self.buffers]
        replaced = set(self.world.all_gather_object([name for name in names if origin.replaces(name, given)])[0])
        for name in names:
            if name not in replaced:
                self._put(name, self._of_rank_zero(name, given[name].detach()).__getitem__)
        groups = [*(bucket.names for bucket in self.layout.buckets), self.buffers]
        with Vote(self.world, "step.init"):
            for name, read in origin.readers([list(filter(replaced.__contains__, group)) for group in groups], seed):
                self._put(name, read)

    def _of_rank_zero(self, name: str, own: Tensor) -> Tensor:
        if self.world.size == 1:
            return own
        dtype = self.template.index.buffers[name].dtype if name in self.buffers else own.dtype
        if name not in self.buffers and own.is_floating_point():
            dtype = torch.float32
        message = torch.empty(own.shape, dtype=dtype, device=self.layout.device)
        if self.world.rank == 0:
            message.copy_(own)
        self.world.broadcast(message)
        return message

    def _put(self, name: str, read: Callable[[Box], Tensor]) -> None:
        if name in self.buffers:
            self.buffers[name].copy_(read(()))
            return
        weight = self.layout.named[name]
        target = self.master if self.layout.buckets[weight.bucket].trainable else self.params
        target.fill(weight, read)

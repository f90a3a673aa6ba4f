"""`step.init`: the first state, from a model, a file of weights, the model's initialisers, or another state."""

import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fmpt.checkpoint.pretrained import Pretrained
from fmpt.errors import ConfigError, require_count
from fmpt.model.blocks import matches, no_match
from fmpt.model.index import ModelIndex
from fmpt.model.initialisers import initialise
from fmpt.model.template import Template
from fmpt.runtime import inventory, rng
from fmpt.runtime.recipe import Recipe
from fmpt.sharding import flat
from fmpt.sharding.comm.agree import Agreement
from fmpt.sharding.layout import Layout
from fmpt.sharding.mesh import join
from fmpt.sharding.tensor.split import Box
from fmpt.state import State, conformed, layout_of, template_of

Trainable = Callable[[str], bool] | str | Iterable[str] | None


def init(
    recipe: Recipe, model: Any, seed: int | None, weights: str | os.PathLike | None, trainable: Trainable
) -> State:
    world = join().world
    with Agreement(world, "step.init") as agreement:
        if seed is not None:
            require_count("seed", seed, least=0)
        if isinstance(model, State):
            if weights is not None:
                raise ConfigError(
                    "weights= starts from a model, and a state has weights already. Pass one or the other."
                )
            model = conformed(model)
            template, source = template_of(model), layout_of(model).settings
        else:
            template, source = Template.of(model), "a model" if weights is None else "a file"
        if trainable is not None:
            template = template.with_trainable(_chooser(trainable, template.index))
        layout = recipe.layout(template)
        file = None if weights is None else Pretrained(weights, template)
        agreement.same = "\n".join([recipe.text, layout.text, template.text, f"weights from {source}"])

    key = world.share(torch.initial_seed() if seed is None else int(seed))[0]
    moments = recipe.optimizer.moments
    if isinstance(model, State):
        state = inventory.carry(model, template, layout, moments, recipe.init)
        return state if seed is None else state.replace(rng=rng.derive(key))
    if layout.trainable and not all(root.training for root in template.index.roots.values()):
        warnings.warn(
            "The model is in eval mode, so dropout is off and BatchNorm keeps its statistics. from_pretrained leaves "
            "it so. Pass model.train() unless you mean that.",
            stacklevel=3,
        )
    values = _Values(template, layout)
    values.fill(ModelIndex(model), file, key)
    state = inventory.first_state(template, values.master, values.params, values.buffers, moments)
    return recipe.init(state.replace(rng=rng.derive(key)))


def _chooser(trainable: Trainable, index: ModelIndex) -> Callable[[str], bool]:
    if callable(trainable):
        return trainable
    patterns: list[Any] = [trainable]
    if isinstance(trainable, Iterable) and not isinstance(trainable, str):
        patterns = list(trainable)
    chosen: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ConfigError('trainable takes a function of a weight\'s name, or patterns such as ["h.5", "*.bias"].')
        found = {name for name in index.weights if _is_at_or_below(name, pattern)}
        if not found:
            raise no_match("trainable", pattern, index.weights)
        chosen |= found
    return chosen.__contains__


def _is_at_or_below(name: str, pattern: str) -> bool:
    """A pattern may name a weight, or any module above it."""
    return any(matches(name.rsplit(".", up)[0], pattern) for up in range(name.count(".") + 1))


class _Values:
    """Masters, frozen weights and buffers. Besides its own part, a rank holds at most one block at a time."""

    def __init__(self, template: Template, layout: Layout) -> None:
        self.template, self.layout, self.world = template, layout, layout.mesh.world
        self.master, self.params = flat.blank(layout)
        blanks = template.index.buffers
        self.buffers = {name: torch.empty_like(blanks[name], device=layout.device) for name in template.buffer_names}

    def fill(self, model: ModelIndex, file: Pretrained | None, seed: int) -> None:
        """Each tensor from the file if it is there, else from rank 0's model, else from the model's initialisers."""
        given = model.tensors
        rest = [name for name in [*self.params, *self.buffers] if not (file and name in file.sources)]
        on_meta = set(self.world.share([name for name in rest if given[name].is_meta])[0])
        for name in rest:
            if name not in on_meta:
                self._put(name, self._of_rank_zero(name, given[name].detach()).__getitem__)
        with Agreement(self.world, "step.init"):
            if file:
                self._read(file)
            if on_meta:
                for name, whole in initialise(self.template, on_meta, seed):
                    self._put(name, whole.__getitem__)

    def _read(self, file: Pretrained) -> None:
        for names in [*(bucket.names for bucket in self.layout.buckets), self.buffers]:
            for name, read in file.readers(names):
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

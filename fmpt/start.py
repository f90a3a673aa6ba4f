"""`step.init`: the first state, from a model, a file of weights, the model's initialisers, or another state."""

import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt import inventory
from fmpt.errors import ConfigError, require_count
from fmpt.model.blocks import matches, no_match
from fmpt.model.initialisers import initialise
from fmpt.model.pretrained import Pretrained
from fmpt.model.template import Parts, Template
from fmpt.ops import rng
from fmpt.sharding import flat
from fmpt.sharding.comm.agree import Together
from fmpt.sharding.layout import Layout
from fmpt.sharding.mesh import groups, join
from fmpt.sharding.tensor.split import Box
from fmpt.state import State

Trainable = Callable[[str], bool] | str | Iterable[str] | None


class Target(NamedTuple):
    """What a step asks of its states."""

    text: str  # equal on all ranks
    layout: Callable[[Template], Layout]
    moments: tuple[str, ...]
    init: Callable[[State], State]


def init(step: Target, model: Any, seed: int | None, weights: str | os.PathLike | None, trainable: Trainable) -> State:
    world = groups(join()).world
    with Together(world, "step.init") as together:
        if seed is not None:
            require_count("seed", seed, least=0)
        if isinstance(model, State) and weights is not None:
            raise ConfigError("weights= starts from a model, and a state has weights already. Pass one or the other.")
        model = model._conformed() if isinstance(model, State) else model
        template = model._template if isinstance(model, State) else Template.of(model)
        template = template if trainable is None else template.with_trainable(_chooser(trainable, template.parts))
        layout = step.layout(template)
        file = None if weights is None else Pretrained(weights, template)
        source = model._layout.settings if isinstance(model, State) else "a file" if file else "a model"
        together.same = "\n".join([step.text, layout.text, template.text, f"weights from {source}"])

    key = world.share(torch.initial_seed() if seed is None else int(seed))[0]
    if isinstance(model, State):
        state = inventory.carry(model, template, layout, step.moments, step.init)
        return state if seed is None else state.replace(rng=rng.derive(key))
    roots = template.parts.roots.values()
    if layout.trainable and any(not root.training for root in roots):
        warnings.warn(
            "The model is in eval mode, so dropout is off and BatchNorm keeps its statistics. from_pretrained leaves "
            "it so. Pass model.train() unless you mean that.",
            stacklevel=3,
        )
    state = inventory.first_state(template, *_values(Parts(model), template, layout, file, key), step.moments)
    return step.init(state.replace(rng=rng.derive(key)))


def _chooser(trainable: Trainable, parts: Parts) -> Callable[[str], bool]:
    if callable(trainable):
        return trainable
    patterns = (
        [trainable] if isinstance(trainable, str) else list(trainable) if isinstance(trainable, Iterable) else [0]
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError('trainable takes a function of a weight\'s name, or patterns such as ["h.5", "*.bias"].')
    chosen: set[str] = set()
    for pattern in map(str, patterns):
        # A pattern may name a weight, or any module above it.
        found = {
            n for n in parts.weights if any(matches(n.rsplit(".", up)[0], pattern) for up in range(n.count(".") + 1))
        }
        if not found:
            raise no_match("trainable", pattern, parts.weights)
        chosen |= found
    return chosen.__contains__


def _values(
    parts: Parts, template: Template, layout: Layout, file: Pretrained | None, seed: int
) -> tuple[flat.Flat, flat.Flat, dict[str, Tensor]]:
    """Masters, frozen weights and buffers. Besides its own part, a rank holds at most one block at a time."""
    world = layout.groups.world
    master, params = flat.blank(layout)
    blanks, given = template.parts.buffers, parts.tensors
    buffers = {name: torch.empty_like(blanks[name], device=layout.device) for name in template.buffer_names}

    def put(name: str, read: Callable[[Box], Tensor]) -> None:
        if name in buffers:
            buffers[name].copy_(read(()))
        else:
            weight = layout.named[name]
            (master if layout.buckets[weight.bucket].trainable else params).fill(weight, read)

    rest = [name for name in [*params, *buffers] if not (file and name in file.sources)]
    on_meta = set(world.share([name for name in rest if given[name].is_meta])[0])
    for name in (name for name in rest if name not in on_meta):
        whole = given[name].detach()
        if world.size > 1:
            dtype = torch.float32 if whole.is_floating_point() and name not in buffers else whole.dtype
            message = torch.empty(
                whole.shape, dtype=buffers[name].dtype if name in buffers else dtype, device=layout.device
            )
            whole = message.copy_(whole) if world.rank == 0 else message
            world.broadcast(whole)
        put(name, whole.__getitem__)
    with Together(world, "step.init"):
        for names in [*([weight.name for weight in bucket.weights] for bucket in layout.buckets), list(buffers)]:
            for name, read in file.readers(names) if file else ():
                put(name, read)
        for name, whole in initialise(template, on_meta, seed) if on_meta else ():
            put(name, whole.__getitem__)
    return master, params, buffers

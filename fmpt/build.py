"""`build_step`: turns keywords into transforms, and transforms into a step."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fmpt import optim
from fmpt.errors import ConfigError, require_function, require_kind, shown, suggestion
from fmpt.optim.protocol import require_optimizer
from fmpt.optim.scheduled import scheduled
from fmpt.optim.schedules import Rate
from fmpt.step.step import Step
from fmpt.step.transform import Transform
from fmpt.transforms.accumulate import accumulate
from fmpt.transforms.amp import amp
from fmpt.transforms.budget import budget
from fmpt.transforms.budget.batches import RetriedBatches
from fmpt.transforms.budget.ways import Means, Saving
from fmpt.transforms.clip import clip
from fmpt.transforms.compact import compact
from fmpt.transforms.compile import compile_blocks
from fmpt.transforms.context_parallel import context_parallel
from fmpt.transforms.expert_parallel import expert_parallel
from fmpt.transforms.fuse import fuse, fuse_where_it_pays
from fmpt.transforms.offload import offload
from fmpt.transforms.packing import packing
from fmpt.transforms.pipeline import pipeline
from fmpt.transforms.quantize import quantize
from fmpt.transforms.remat import remat
from fmpt.transforms.tensor_parallel import tensor_parallel
from fmpt.transforms.tile import tile
from fmpt.transforms.unpad import by_length, unpad, unpad_where_it_pays
from fmpt.transforms.zero_shard import zero_shard

ADAMW = optim.adamw(1e-3)
_TILES = 1024, 128  # positions, for a step that is short of memory
_AUTOMATIC = {"fuse": fuse_where_it_pays, "unpad": unpad_where_it_pays}  # what a keyword left at None stands for


def build_step(
    loss_fn: Callable[..., Any],
    *transforms: Transform,
    optimizer: optim.Optimizer = ADAMW,
    amp: str | Transform | None = None,
    zero: int | Transform = 0,
    accum: int | Transform = 1,
    clip: float | Transform | None = None,
    tp: int | Transform = 1,
    tp_mode: str = "1d",
    remat: bool | Transform = False,
    offload: bool | Transform = False,
    weight: Callable[[Any], Any] | None = None,
    donate: bool = False,
    compile: bool = False,
    fuse: bool | Transform | None = None,
    unpad: bool | Transform | None = None,
    compact: bool | Transform = False,
    quantize: str | Transform | None = None,
    pp: int | Transform = 1,
    scheduler: Callable[[float], Rate] | None = None,
    cp: int | Transform = 1,
    budget: str | float | Transform | None = None,
    tile: int | Transform | None = None,
    ep: int | Transform = 1,
    **unknown: Any,
) -> Step:
    """Build a training step for `loss_fn(model, batch)`, which returns a loss or `(loss, aux)`.

    Most keywords are shorthand for a transform, and take that transform too. `weight(microbatch)` gives a count that a
    mean divides by out of sight, as inside a kernel. With `donate`, the step reuses the memory of the given state.
    `scheduler(lr)` gives the schedule that takes the place of each constant rate in `optimizer`.

    >>> import torch
    >>> step = build_step(lambda model, x: model(x).square().mean(), amp="bf16", accum=2)
    >>> state, metrics = step(step.init(torch.nn.Linear(3, 1)), torch.ones(4, 3))
    >>> int(state.step), float(metrics.weight)
    (1, 4.0)
    """
    for name in unknown:
        raise ConfigError(f"build_step has no keyword {name!r}.{suggestion(name, build_step.__kwdefaults__ or {})}")
    _check_kinds(loss_fn, transforms, optimizer, weight)
    for name, flag in {"donate": donate, "compile": compile}.items():
        require_kind(name, flag, bool, "True or False")
    for name, switch in {"remat": remat, "offload": offload, "compact": compact}.items():
        require_kind(name, switch, bool | Transform, "True or False")
    for name, choice in {"fuse": fuse, "unpad": unpad}.items():
        require_kind(name, choice, bool | Transform | None, "True, False or None")
    if not isinstance(tp, Transform):
        tensor_parallel(tp, tp_mode)  # checks the mode even where tp=1 leaves it out
    elif tp_mode != "1d":
        raise ConfigError("tp_mode goes with a number for tp. Pass mode= to fmpt.tensor_parallel instead.")

    if scheduler is not None:
        require_function("scheduler", scheduler, "a rate, which gives a schedule")
        optimizer = scheduled(optimizer, scheduler)

    given: dict[str, Any] = {"amp": amp, "zero": zero, "accum": accum, "clip": clip, "tp": tp, "pp": pp, "remat": remat}
    given |= {"offload": offload, "fuse": fuse, "unpad": unpad, "compact": compact, "quantize": quantize}
    given |= {"compile": compile, "cp": cp, "budget": budget, "tile": tile, "ep": ep}
    chosen = [*transforms, *_from_keywords(given, tp_mode)]
    for name, automatic in _AUTOMATIC.items():
        if given[name] is None and name not in [transform.name for transform in transforms]:
            chosen.append(automatic())
    if "packing" not in [transform.name for transform in transforms]:
        chosen.append(packing())
    return Step(loss_fn, chosen, optimizer, weight, donate, StepBatches)


def _savings(own: Sequence[Transform], device: torch.device, training: bool) -> list[Saving]:
    """List what a step with its `own` transforms can add when memory is short. The slowdowns only rank them."""
    settings = {transform.name: transform.settings for transform in own}
    tiles = [tile(size) for size in _TILES if size < settings.get("tile", {}).get("positions", math.inf)]
    if not training:
        return [Saving((each,), 1.1 + 0.1 * at, redraws=True) for at, each in enumerate(tiles)]
    recomputing = () if "remat" in settings else (remat(),)
    least = remat(**{**settings.get("remat", {}), "offload": device.type != "cpu", "keep_attention": False})
    savings = [Saving((each,), 1.33) for each in recomputing]
    savings += [Saving((*recomputing, each), 1.4, redraws=True) for each in tiles[:1]]
    savings.append(Saving((least,), 1.5))
    savings += [Saving((least, each), 1.6 + 0.2 * at, redraws=True) for at, each in enumerate(tiles)]
    return savings


def _regrouping(own: Sequence[Transform], most: int) -> list[Transform]:
    return [by_length(transform, most) for transform in own if transform.name == "unpad"]


class StepBatches(RetriedBatches):
    """How every step runs its batches."""

    means = Means(_savings, _regrouping)


def _from_keywords(given: dict[str, Any], tp_mode: str) -> Iterator[Transform]:
    """Yield the transform that each keyword stands for, unless the keyword has its default."""
    shorthands: dict[str, tuple[str, Callable[[Any], Transform]]] = {
        "amp": ("amp", amp),
        "zero": ("zero_shard", zero_shard),
        "accum": ("accumulate", accumulate),
        "clip": ("clip", clip),
        "tp": ("tensor_parallel", lambda size: tensor_parallel(size, tp_mode)),
        "pp": ("pipeline", pipeline),
        "cp": ("context_parallel", context_parallel),
        "ep": ("expert_parallel", expert_parallel),
        "remat": ("remat", lambda _: remat()),
        "tile": ("tile", tile),
        "offload": ("offload", lambda _: offload()),
        "fuse": ("fuse", lambda _: fuse()),
        "unpad": ("unpad", lambda _: unpad()),
        "compact": ("compact", lambda _: compact()),
        "quantize": ("quantize", quantize),
        "compile": ("compile", lambda _: compile_blocks()),
        "budget": ("budget", budget),
    }
    defaults = build_step.__kwdefaults__ or {}
    for keyword, value in given.items():
        name, make = shorthands[keyword]
        if isinstance(value, Transform):
            if value.name != name:
                raise ConfigError(f"{keyword}= takes fmpt.{name}(...), not {value!r}. Pass that one without a keyword.")
            yield value
        elif value is False and defaults[keyword] is None and keyword in ("fuse", "unpad"):
            continue
        elif type(value) is not type(defaults[keyword]) or value != defaults[keyword]:
            yield make(value)


def _check_kinds(loss_fn: object, transforms: tuple, optimizer: object, weight: object) -> None:
    if not callable(loss_fn) or (isinstance(loss_fn, nn.Module) and list(loss_fn.parameters())):
        raise ConfigError(
            f"build_step takes a function loss_fn(model, batch) first, not a {type(loss_fn).__name__}. "
            "The model goes to step.init(model)."
        )
    require_optimizer(optimizer)
    if weight is not None:
        require_function("weight", weight, "a microbatch, such as fmpt.count_tokens")
    for transform in transforms:
        if not isinstance(transform, Transform):
            raise ConfigError(
                f"{shown(transform)} is not a transform. After loss_fn, pass transforms such as fmpt.clip(1.0), and "
                "everything else, the optimizer too, by keyword."
            )

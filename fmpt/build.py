"""`build_step`: turns keywords into transforms, and transforms into a step."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fmpt import optim
from fmpt import transforms as builtin
from fmpt.errors import ConfigError, require_function, require_kind, shown, suggestion
from fmpt.optim.protocol import require_optimizer
from fmpt.runtime.stages import Transform
from fmpt.step import Step

ADAMW = optim.adamw(1e-3)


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
    fuse: bool | Transform = False,
    unpad: bool | Transform = False,
    compact: bool | Transform = False,
    quantize: str | Transform | None = None,
    pp: int | Transform = 1,
    **unknown: Any,
) -> Step:
    """A pure training step for `loss_fn(model, batch)`, which returns a mean loss or `(loss, aux)`.

    Most keywords are shorthand for a transform, and take that transform too. `weight(microbatch)` is the count that
    the mean loss divides by; rows by default. With `donate`, the step reuses the memory of the state that it is given.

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
    for name, switch in {"remat": remat, "offload": offload, "fuse": fuse, "unpad": unpad, "compact": compact}.items():
        require_kind(name, switch, bool | Transform, "True or False")
    if not isinstance(tp, Transform):
        builtin.tensor_parallel(tp, tp_mode)  # checks the mode even where tp=1 leaves it out
    elif tp_mode != "1d":
        raise ConfigError("tp_mode goes with a number for tp. Pass mode= to fmpt.tensor_parallel instead.")

    keywords: dict[str, tuple[Any, Any, str, Callable[[Any], Transform]]] = {
        "amp": (amp, None, "amp", builtin.amp),
        "zero": (zero, 0, "zero_shard", builtin.zero_shard),
        "accum": (accum, 1, "accumulate", builtin.accumulate),
        "clip": (clip, None, "clip", builtin.clip),
        "tp": (tp, 1, "tensor_parallel", lambda size: builtin.tensor_parallel(size, tp_mode)),
        "pp": (pp, 1, "pipeline", builtin.pipeline),
        "remat": (remat, False, "remat", lambda _: builtin.remat()),
        "offload": (offload, False, "offload", lambda _: builtin.offload()),
        "fuse": (fuse, False, "fuse", lambda _: builtin.fuse()),
        "unpad": (unpad, False, "unpad", lambda _: builtin.unpad()),
        "compact": (compact, False, "compact", lambda _: builtin.compact()),
        "quantize": (quantize, None, "quantize", builtin.quantize),
        "compile": (compile, False, "compile", lambda _: builtin.compile_blocks()),
    }
    chosen = list(transforms)
    for keyword, (value, default, name, make) in keywords.items():
        if isinstance(value, Transform):
            if value.name != name:
                raise ConfigError(f"{keyword}= takes fmpt.{name}(...), not {value!r}. Pass that one without a keyword.")
            chosen.append(value)
        elif type(value) is not type(default) or value != default:
            chosen.append(make(value))
    return Step(loss_fn, chosen, optimizer, weight, donate)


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

"""Mixed precision: 16-bit compute weights over fp32 masters, and the loss scale that fp16 needs."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from fmpt.errors import ConfigError, require_count, require_number, shown
from fmpt.model.huggingface import layers
from fmpt.model.index import ModelIndex
from fmpt.model.runnable import Prepare
from fmpt.runtime.scaler import Scaler
from fmpt.runtime.scopes import wrap_forward
from fmpt.sharding.layout.layout import Layout, Policy
from fmpt.state import State, with_fields
from fmpt.step.grads import Grads, scale_of
from fmpt.step.transform import Init, MakePolicy, NextState, Transform
from fmpt.transforms import Depth
from fmpt.transforms.amp.context import in_compute_dtype
from fmpt.transforms.amp.regions import in_fp32
from fmpt.transforms.amp.search import HIGHEST, ScaleSearch
from fmpt.transforms.amp.weights import fp32_weights

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_LARGEST = 2.0**100  # leaves room in fp32 for the factors that the scale is multiplied by


def amp(
    dtype: str,
    init_scale: float | None = None,
    growth_factor: float = 2,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
    hysteresis: int = 1,
    min_scale: float = 1,
    loss_scale: float | None = None,
) -> Transform:
    """Compute in "fp16" or "bf16".

    fp16 scales the loss. Without `init_scale`, a state's first call finds a scale at which its batch does not overflow.
    The scale grows after `growth_interval` clean steps in a row. It backs off at each overflow but the first
    `hysteresis - 1` since it last grew, down to `min_scale`. `loss_scale` fixes it, in either dtype.
    """
    for name, value in _DTYPES.items():
        if value is dtype:
            dtype = name
    if not isinstance(dtype, str) or dtype not in _DTYPES:
        raise ConfigError(f'amp={shown(dtype)} is not a dtype to compute in. Use "fp16", "bf16", or None for fp32.')
    require_number("min_scale", min_scale, above=0, below=2 * _LARGEST)
    start = HIGHEST if init_scale is None else init_scale
    require_number("init_scale", start, least=min_scale, below=2 * _LARGEST)
    require_number("growth_factor", growth_factor, least=1)
    require_number("backoff_factor", backoff_factor, above=0, below=1)
    require_count("growth_interval", growth_interval)
    require_count("hysteresis", hysteresis)
    if loss_scale is not None:
        require_number("loss_scale", loss_scale, above=0, below=2 * _LARGEST)

    settings: dict[str, Any] = {"dtype": dtype}
    fixed_scale: float | None = 1.0
    first_scale = 1.0
    search = None
    if loss_scale is not None:
        settings["loss_scale"] = loss_scale
        first_scale = fixed_scale = float(loss_scale)
    elif dtype == "fp16":
        settings |= {"init_scale": init_scale, "growth_factor": growth_factor, "backoff_factor": backoff_factor}
        settings |= {"growth_interval": growth_interval, "hysteresis": hysteresis, "min_scale": min_scale}
        fixed_scale = None
        first_scale = float(start)
        if init_scale is None:
            search = ScaleSearch(min_scale)

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        if index:
            policy = replace(policy, fp32=fp32_weights(index, _DTYPES[dtype]))
        return inner(index, replace(policy, dtype=_DTYPES[dtype], loss_scale=fixed_scale))

    def init(inner: Init, state: State) -> State:
        return inner(state.replace(scaler=Scaler.start(first_scale, state.step.device)))

    def rescale(inner: NextState, state: State, grads: Grads) -> State:
        state = inner(state, grads)
        old = state.scaler._replace(scale=scale_of(state, grads))
        overflowed = ~grads.finite
        clean = torch.where(grads.skipped, old.clean, old.clean + 1)
        clean = torch.where(overflowed, 0, clean)
        overflows = torch.where(overflowed, old.overflows + 1, old.overflows)
        grow = clean >= growth_interval
        back_off = overflowed & (overflows >= hysteresis)
        scale = torch.where(grow, (old.scale * growth_factor).clamp(max=_LARGEST), old.scale)
        scale = torch.where(back_off, (old.scale * backoff_factor).clamp(min=min_scale), scale)
        stuck = torch.where(old.scale <= min_scale, old.stuck, 0)  # a skip that a lower scale may cure does not count
        scaler = Scaler(scale, torch.where(grow, 0, clean), torch.where(grow, 0, overflows), stuck)
        return with_fields(state, scaler=scaler)

    finish = rescale if fixed_scale is None else None
    return Transform(
        "amp",
        settings=settings,
        depth=Depth.AMP,
        layout=layout,
        prepare=_prepare,
        context=in_compute_dtype,
        init=init,
        gradients=search,
        finish=finish,
    )


def _prepare(inner: Prepare, model: Any, layout: Layout) -> Any:
    if layout.policy.dtype == torch.float32:
        return inner(model, layout)
    index = ModelIndex(model)
    layers.fuse_gelu(index.modules.values())
    layers.wrap_reversible_layers(index.modules.values(), functools.partial(in_fp32, layout.device.type))
    model = inner(model, layout)  # first, since it may give a layer another forward
    run_in_fp32(index, layout.policy.dtype, layout.device)
    return model


def run_in_fp32(index: ModelIndex, dtype: torch.dtype, device: torch.device) -> None:
    """Turn autocast off in the modules that stay in fp32.

    Autocast would round such a module's weights again, and its results could overflow.
    """
    for module in set(_fp32_modules(index, dtype)):
        wrap_forward(module, functools.partial(in_fp32, device.type))


def _fp32_modules(index: ModelIndex, dtype: torch.dtype) -> Iterator[nn.Module]:
    prefixes = [f"{name}." for name in index.modules]
    for prefix in layers.kept_in_fp32(index.modules, prefixes, dtype):
        yield index.modules[prefix.removesuffix(".")]
    for module in index.modules.values():
        if isinstance(module, ParametrizationList):
            yield module

"""The scopes that a pass runs in. Each is free where there is nothing to change, which a small model notices."""

import contextlib
from collections.abc import Iterator

import torch

from fmpt._compat import any_autocast_is_on
from fmpt.precision import widen
from fmpt.precision.regions import WithoutAutocast, fp32_where_autocast_is_off
from fmpt.precision.rules import autocast_rules
from fmpt.runtime.pool import Pool

Scope = contextlib.AbstractContextManager
NOTHING = contextlib.nullcontext()


def autocast(device: torch.device, dtype: torch.dtype) -> Scope:
    """The scope of a forward pass. In fp32 it turns off any autocast that the caller has on."""
    if dtype is not torch.float32:
        # A cast that is cached during a no_grad call would carry no gradient in the real one.
        return torch.autocast(device.type, dtype, cache_enabled=False)
    if any_autocast_is_on():
        return WithoutAutocast(device)
    return NOTHING


def arithmetic(device: torch.device, dtypes: set[torch.dtype], pool: Pool) -> Scope:
    """The scope of both passes. It keeps 16-bit weights from costing accuracy, and has both devices compute alike."""
    narrow = dtypes - {torch.float32}
    if narrow:
        return _in_16_bits(device, narrow, pool)
    return autocast(device, torch.float32)


@contextlib.contextmanager
def _in_16_bits(device: torch.device, dtypes: set[torch.dtype], pool: Pool) -> Iterator[None]:
    with autocast(device, torch.float32), autocast_rules(device), contextlib.ExitStack() as stack:
        stack.enter_context(fp32_where_autocast_is_off(device))
        for dtype in dtypes:
            if device.type == "cpu" and not widen.has_units(dtype):
                stack.enter_context(widen.Widen(dtype, pool))
        yield


def grad_mode(enabled: bool) -> Scope:
    """Gradients on or off, and out of inference mode, in which a working copy would be made that could never train."""
    if torch.is_grad_enabled() == enabled and not torch.is_inference_mode_enabled():
        return NOTHING
    return _grad_mode(enabled)


@contextlib.contextmanager
def _grad_mode(enabled: bool) -> Iterator[None]:
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield

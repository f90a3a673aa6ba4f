"""The scopes that a pass runs in. Each is free where there is nothing to change, which a small model notices."""

import contextlib
from collections.abc import Iterator

import torch

from fmpt.ops import widen
from fmpt.ops.autocast import one_policy
from fmpt.ops.lookups import wide_sums
from fmpt.ops.pool import Pool
from fmpt.ops.rules import applied

Scope = contextlib.AbstractContextManager
NOTHING = contextlib.nullcontext()


def autocast(device: torch.device, dtype: torch.dtype) -> Scope:
    """The scope of a forward pass. In fp32 it turns off any autocast that the caller has on."""
    if dtype is torch.float32:
        return torch.autocast(device.type, enabled=False) if torch._C._is_any_autocast_enabled() else NOTHING
    # A cast that is cached during a no_grad call would carry no gradient in the real one.
    return torch.autocast(device.type, dtype, cache_enabled=False)


def arithmetic(device: torch.device, dtypes: set[torch.dtype], pool: Pool) -> Scope:
    """The scope of both passes. It keeps 16-bit weights from costing accuracy, and has a CPU compute as a GPU does."""
    narrow = dtypes - {torch.float32}
    return _in_16_bits(device, narrow, pool) if narrow else autocast(device, torch.float32)


@contextlib.contextmanager
def _in_16_bits(device: torch.device, dtypes: set[torch.dtype], pool: Pool) -> Iterator[None]:
    with autocast(device, torch.float32), autocast_rules(device), contextlib.ExitStack() as stack:
        if device.type == "cpu":
            for dtype in dtypes:
                stack.enter_context(NOTHING if widen.has_units(dtype) else widen.Widen(dtype, pool))
        yield


@contextlib.contextmanager
def autocast_rules(device: torch.device) -> Iterator[None]:
    """What fmpt adds to autocast."""
    with applied(one_policy, device), applied(wide_sums, device):
        yield


def gradients(enabled: bool) -> Scope:
    """Gradients on or off, and out of inference mode, in which a shell would be made that could never train."""
    return NOTHING if torch.is_grad_enabled() == enabled and not torch.is_inference_mode_enabled() else _mode(enabled)


@contextlib.contextmanager
def _mode(enabled: bool) -> Iterator[None]:
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield

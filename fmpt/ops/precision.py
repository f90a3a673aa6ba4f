"""The two scopes that a compute dtype needs: one round forward, and one round forward and backward."""

import contextlib
from collections.abc import Iterator

import torch

from fmpt.ops import widen
from fmpt.ops.autocast import cuda_policy
from fmpt.ops.pool import Pool


def autocast(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager:
    """The scope of a forward pass. In fp32 it turns off any autocast that the caller has on."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else _NOTHING
    # A cast that is cached during a no_grad call would carry no gradient in the real one.
    return torch.autocast(device.type, dtype, cache_enabled=False)


@contextlib.contextmanager
def arithmetic(device: torch.device, dtypes: set[torch.dtype], pool: Pool) -> Iterator[None]:
    """The scope of both passes: it makes a CPU compute in these dtypes as a GPU does."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(autocast(device, torch.float32))
        narrow = dtypes - {torch.float32}
        if narrow and device.type == "cpu":
            stack.enter_context(cuda_policy())
            for dtype in narrow:
                if not widen.has_units(dtype):
                    stack.enter_context(widen.Widen(dtype, pool))
        yield


_NOTHING = contextlib.nullcontext()

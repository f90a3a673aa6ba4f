"""amp's `context` hook: autocast around each forward, and around both passes the rules that 16-bit weights need."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch

from fmpt.errors import Error, ModelError
from fmpt.model.blocks import Block, blocks_through
from fmpt.runtime.pool import Pool, of_this_call
from fmpt.runtime.scopes import autocast
from fmpt.sharding.layout.layout import Layout, dtype_name
from fmpt.step.transform import Context, RunInContext
from fmpt.transforms.amp import cpu
from fmpt.transforms.amp.regions import fp32_where_autocast_is_off
from fmpt.transforms.amp.rules import autocast_rules

_NAMES_A_HALF_DTYPE = re.compile(r"BFloat16|\bHalf\b|torch\.b?float16")


def in_compute_dtype(inner: RunInContext, context: Context) -> None:
    """Run each state of a call in the dtype that its layout has."""
    layouts = [bound.binding.layout for bound in context.bound]
    own = layouts[0]
    half = {layout.policy.dtype for layout in layouts} - {torch.float32}
    if not half:
        inner(context)
        return
    with contextlib.ExitStack() as stack:
        for bound, layout in zip(context.bound, layouts, strict=True):
            if layout.policy.dtype != own.policy.dtype:  # it is called under the other's autocast
                under_its_own = functools.partial(_under_autocast, layout)
                stack.enter_context(blocks_through(bound.runnable.index.modules, under_its_own))
        stack.enter_context(half_arithmetic(own.device, half, of_this_call.get()))
        try:
            inner(context._replace(forward_scope=functools.partial(autocast, own.device, own.policy.dtype)))
        except RuntimeError as error:
            _explain(error, own.policy.dtype)
            raise


@contextlib.contextmanager
def half_arithmetic(device: torch.device, dtypes: set[torch.dtype], pool: Pool) -> Iterator[None]:
    """Keep 16-bit weights from costing accuracy, and have both devices compute alike."""
    with autocast_rules(device), fp32_where_autocast_is_off(device), contextlib.ExitStack() as stack:
        if device.type == "cpu":
            stack.enter_context(cpu.without_the_fast_path)
        for dtype in dtypes:
            if device.type == "cpu" and not cpu.has_units(dtype):
                stack.enter_context(cpu.Widen(dtype, pool))
        yield


def _under_autocast(layout: Layout, block: Block, args: tuple, kwargs: dict) -> Any:
    with autocast(layout.device, layout.policy.dtype):
        return block.forward(*args, **kwargs)


def _explain(error: RuntimeError, dtype: torch.dtype) -> None:
    """Raise a better error, if this one is about a 16-bit dtype."""
    if isinstance(error, Error) or dtype == torch.float32 or not _NAMES_A_HALF_DTYPE.search(str(error)):
        return
    raise ModelError(
        f"An operator of the model does not work in {dtype_name(dtype)}: {error}. Run that part inside "
        "torch.autocast(device_type, enabled=False) on .float() inputs. To a custom autograd Function or "
        "a script, pass weight.float() too. Or train without amp=."
    ) from error

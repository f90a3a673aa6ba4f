"""Recomputation: a block keeps only its inputs, and runs again in backward."""

import contextlib
import copy
import warnings
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fmpt._compat import own_buffers
from fmpt.model.blocks import Block, Blocks, find_blocks
from fmpt.model.index import ModelIndex
from fmpt.model.shadow import shadowed
from fmpt.runtime.stages import Stage, Transform
from fmpt.sharding.layout import Policy


def remat(blocks: Blocks = None) -> Transform:
    """Recompute each repeated block in backward. `blocks` names other modules, by patterns or classes.

    The second run sees the random numbers, buffers and arguments that the first saw, and leaves no trace in them.
    """

    def layout(inner: Stage, index: ModelIndex | None, policy: Policy) -> Policy:
        found = find_blocks(index, blocks) if index else ()
        if index and not found:
            warnings.warn(
                "remat found no repeated blocks, so it saves nothing. Name them: fmpt.remat(blocks=...).", stacklevel=2
            )
        return inner(index, replace(policy, blocks=found))

    def block(inner: Stage, block: Block, args: tuple, kwargs: dict) -> Any:
        buffers = [(module, _cloned(own_buffers(module))) for module in block.module.modules() if own_buffers(module)]
        first, before = [(args, kwargs)], _snapshot((args, kwargs), {})

        def run(*tensors: Tensor) -> Any:
            if first:
                return inner(block, *first.pop())
            with contextlib.ExitStack() as stack:
                for module, as_first_seen in buffers:
                    stack.enter_context(shadowed(own_buffers(module), _cloned(as_first_seen)))
                return inner(block, *_snapshot(before, {}))

        # Passing the tensors tells checkpoint which device's random numbers to replay.
        return checkpoint(run, *[x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)], use_reentrant=False)

    settings = {} if blocks is None else {"blocks": blocks}
    return Transform("remat", settings=settings, depth=-30, layout=layout, block=block)


def _cloned(buffers: dict[str, Any]) -> dict[str, Tensor]:
    return {key: buffer.clone() for key, buffer in buffers.items() if buffer is not None}


def _snapshot(value: Any, memo: dict[int, Any]) -> Any:
    """A copy of containers and plain objects that shares their tensors. A block may append to a key-value cache."""
    if id(value) in memo:
        return memo[id(value)]
    if type(value) in (tuple, list):
        return type(value)(_snapshot(item, memo) for item in value)
    if type(value) is dict:
        return {key: _snapshot(item, memo) for key, item in value.items()}
    if isinstance(value, Tensor | nn.Module) or callable(value) or not getattr(value, "__dict__", None):
        return value
    try:
        changed = memo[id(value)] = copy.copy(value)
    except TypeError:  # a module, a file or a lock
        return value
    if changed is not value:
        vars(changed).update(_snapshot(dict(vars(value)), memo))
    return changed

"""Recomputation: a block keeps only its inputs, and runs again in backward."""

import copy
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fmpt.model.blocks import Block, Blocks, find_blocks, require_blocks
from fmpt.model.index import ModelIndex
from fmpt.model.moment import Moment
from fmpt.runtime.stages import Stage, Transform
from fmpt.sharding.layout import Policy


def remat(blocks: Blocks = None) -> Transform:
    """Recompute each repeated block in backward. `blocks` names other modules, by patterns or classes.

    The second run sees the random numbers, arguments, buffers and attributes that the first saw, and leaves no trace.
    """
    require_blocks(blocks)

    def layout(inner: Stage, index: ModelIndex | None, policy: Policy) -> Policy:
        found = find_blocks(index, blocks) if index else ()
        if index and not found:
            warnings.warn(
                "remat found no repeated blocks, so it saves nothing. Name them: fmpt.remat(blocks=...).", stacklevel=2
            )
        return inner(index, replace(policy, blocks=found))

    def block(inner: Stage, block: Block, args: tuple, kwargs: dict) -> Any:
        if not torch.is_grad_enabled():
            return inner(block, args, kwargs)
        first, before, moment = [(args, kwargs)], _snapshot((args, kwargs), {}), Moment(block.module)

        def run(*tensors: Tensor) -> Any:
            if first:
                return inner(block, *first.pop())
            with moment.revisited():
                return inner(block, *_snapshot(before, {}))

        # Passing the tensors tells checkpoint which device's random numbers to replay.
        return checkpoint(run, *[x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)], use_reentrant=False)

    settings = {} if blocks is None else {"blocks": blocks}
    return Transform("remat", settings=settings, depth=-30, layout=layout, block=block)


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

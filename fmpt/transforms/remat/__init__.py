"""Activation checkpointing: a block keeps only its inputs, and runs again in backward."""

import functools
import warnings
from dataclasses import replace
from typing import Any

from torch import Tensor

from fmpt._compat import is_faking
from fmpt.errors import require_flag, require_kind
from fmpt.model.blocks import Block, Blocks, find_blocks, require_blocks
from fmpt.model.index import ModelIndex
from fmpt.model.recompute import may_recompute, recomputed
from fmpt.sharding.collectives.rereads import free_memory
from fmpt.sharding.layout.layout import HOST, Policy
from fmpt.step.call import current
from fmpt.step.transform import MakePolicy, RunBlock, Transform
from fmpt.transforms import Depth
from fmpt.transforms.remat.attention import KeptAttention
from fmpt.transforms.remat.host import HostStore

_SHARE = 0.25  # of the free memory, which the attention of all blocks may take


def remat(blocks: Blocks = None, *, offload: bool = False, keep_attention: bool | None = None) -> Transform:
    """Recompute each repeated block in backward. `blocks` names other modules, by patterns or classes.

    The second run sees the random numbers, arguments, buffers and attributes that the first saw, and leaves no trace.
    With `offload`, what the blocks save waits in host memory. With `keep_attention`, they also save the results of
    attention, which then runs once. By default they do so where rows are long and those results fit.
    """
    require_blocks(blocks)
    require_flag("offload", offload)
    require_kind("keep_attention", keep_attention, bool | None, "True, False or None")

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        found: tuple[str, ...] = ()
        if index:
            found = find_blocks(index, blocks)
        if index and not found:
            warnings.warn(
                "remat found no repeated blocks, so it saves nothing. Name them: fmpt.remat(blocks=...).", stacklevel=2
            )
        return inner(index, replace(policy, blocks=found))

    def is_wanted(query: Tensor, key: Tensor) -> bool:
        return keep_attention or (_pays(query, key) and _fits(query, offload))

    def block(inner: RunBlock, block: Block, args: tuple, kwargs: dict) -> Any:
        if not may_recompute():
            return inner(block, args, kwargs)
        save = save_input = _in_place
        if offload and not is_faking():
            store = HostStore()
            save = store.save
            save_input = store.save_input
        if keep_attention is not False:
            inner = functools.partial(KeptAttention(is_wanted, save, is_faking()).around, inner)
        return recomputed(inner, block, args, kwargs, save_input)

    settings: dict[str, Any] = {}
    if blocks is not None:
        settings["blocks"] = blocks
    if offload:
        settings["offload"] = True
    if keep_attention is not None:
        settings["keep_attention"] = keep_attention
    return Transform("remat", settings=settings, depth=Depth.REMAT, layout=layout, block=block)


def _in_place(tensor: Tensor) -> Any:
    return None


def _pays(query: Tensor, key: Tensor) -> bool:
    """On rows that are shorter than the model is wide, attention is less than a tenth of a block's arithmetic."""
    _, heads, _, width = query.shape
    return key.shape[2] >= heads * width


def _fits(query: Tensor, is_on_the_host: bool) -> bool:
    """Ranks need not agree on this, since it changes no bit and no collective."""
    call = current.get(None)
    if call is None or is_faking():
        return True
    layout = call.layout
    free = free_memory(layout, HOST if is_on_the_host else layout.device)
    return query.nbytes * len(layout.policy.blocks) <= _SHARE * free

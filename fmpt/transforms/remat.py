"""Activation checkpointing: a block keeps only its inputs, and runs again in backward."""

import warnings
from dataclasses import replace

from fmpt.model.blocks import Blocks, find_blocks, require_blocks
from fmpt.model.index import ModelIndex
from fmpt.model.recompute import recomputed
from fmpt.sharding.layout.layout import Policy
from fmpt.step.transform import MakePolicy, Transform
from fmpt.transforms import Depth


def remat(blocks: Blocks = None) -> Transform:
    """Recompute each repeated block in backward. `blocks` names other modules, by patterns or classes.

    The second run sees the random numbers, arguments, buffers and attributes that the first saw, and leaves no trace.
    """
    require_blocks(blocks)

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        found: tuple[str, ...] = ()
        if index:
            found = find_blocks(index, blocks)
        if index and not found:
            warnings.warn(
                "remat found no repeated blocks, so it saves nothing. Name them: fmpt.remat(blocks=...).", stacklevel=2
            )
        return inner(index, replace(policy, blocks=found))

    settings = {}
    if blocks is not None:
        settings["blocks"] = blocks
    return Transform("remat", settings=settings, depth=Depth.REMAT, layout=layout, block=recomputed)

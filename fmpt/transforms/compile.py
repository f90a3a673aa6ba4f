"""`compile=True`: `torch.compile` on the repeated blocks."""

import functools
import warnings
from dataclasses import replace
from typing import Any

import torch

from fmpt.model.blocks import find_blocks
from fmpt.model.shell import Block
from fmpt.model.template import Parts
from fmpt.sharding.dense import dense_weights, opaque_split_layers
from fmpt.sharding.layout import Policy
from fmpt.stages import Stage, Transform


def compile_blocks() -> Transform:
    """Compile each repeated block. The loss scale and the rate are outside the blocks, so they never recompile."""

    def layout(inner: Stage, parts: Parts | None, policy: Policy) -> Policy:
        found = policy.blocks or (find_blocks(parts) if parts else ())
        if parts and not found:
            warnings.warn("compile=True found no repeated blocks in the model, so nothing is compiled.", stacklevel=2)
        return inner(parts, replace(policy, blocks=found))

    def block(inner: Stage, block: Block, args: tuple, kwargs: dict) -> Any:
        with dense_weights(block.module), opaque_split_layers(block.module), _room_to_compile():
            return inner(block._replace(forward=functools.partial(_compiled(), block.forward)), args, kwargs)

    return Transform("compile", depth=-20, layout=layout, block=block)


def _room_to_compile() -> Any:
    """All kinds of block go through one compiled function, so torch's limit of 8 variants would soon end compiling."""
    return torch._dynamo.config.patch(recompile_limit=max(torch._dynamo.config.recompile_limit, 128))


@functools.cache
def _compiled() -> Any:
    return torch.compile(lambda forward, /, *args, **kwargs: forward(*args, **kwargs))

"""`compile=True`: `torch.compile` on the repeated blocks."""

import functools
import warnings
from typing import Any

import torch

from fmpt._compat import recompile_limit
from fmpt.model.blocks import Block, find_blocks
from fmpt.model.compilable import compilable, drops_out_in_a_pair, switches_autocast
from fmpt.model.index import ModelIndex
from fmpt.runtime.stages import Stage, Transform
from fmpt.sharding.layout import Policy

# All kinds of block go through one compiled function, so torch's limit of 8 variants would soon end compiling.
_VARIANTS = 128


def compile_blocks() -> Transform:
    """Compile each repeated block. The loss scale and the rate are outside the blocks, so they never recompile."""
    return Transform("compile", depth=-20, layout=_layout, block=_block)


def _layout(inner: Stage, index: ModelIndex | None, policy: Policy) -> Policy:
    if index and not policy.blocks and not find_blocks(index):
        warnings.warn("compile=True found no repeated blocks in the model, so nothing is compiled.", stacklevel=2)
    return inner(index, policy)


def _block(inner: Stage, block: Block, args: tuple, kwargs: dict) -> Any:
    reseeds = drops_out_in_a_pair(block.module)
    compiled = block
    if not switches_autocast(block.module):
        compiled = block._replace(forward=functools.partial(_compiled(reseeds), block.forward))
    with compilable(block.name, block.module, reseeds), recompile_limit(_VARIANTS):
        return inner(compiled, args, kwargs)


@functools.cache
def _compiled(reseeds: bool) -> Any:
    """The compiler's own random numbers are seeded once a graph, so a block that reseeds draws with torch's kernels."""
    options: dict[str, Any] = {"fallback_random": True} if reseeds else {}
    return torch.compile(lambda forward, /, *args, **kwargs: forward(*args, **kwargs), options=options)

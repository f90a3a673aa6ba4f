"""`tile`: the position-wise parts of a block run on so many positions at a time, and again in backward.

`parts.py` finds those parts as the block calls them, and `tiles.py` runs one.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fmpt._compat import is_faking, outside_function_modes
from fmpt.errors import require_count
from fmpt.model.blocks import Block, find_blocks
from fmpt.model.index import ModelIndex
from fmpt.positions.arguments import Arguments
from fmpt.positions.verdict import Verdict
from fmpt.positions.verdicts import Verdicts
from fmpt.reductions.trace import Trace
from fmpt.sharding.collectives.grid import Grid
from fmpt.sharding.layout.layout import Policy
from fmpt.state import layout_of, template_of
from fmpt.step.call import Call, current
from fmpt.step.passes import Job, Passes
from fmpt.step.transform import MakePolicy, RunBlock, RunPasses, Transform, remark
from fmpt.transforms import Depth
from fmpt.transforms.tile import parts
from fmpt.transforms.tile.guess import guessed

_verdicts: "weakref.WeakKeyDictionary[ModelIndex, Verdicts]" = weakref.WeakKeyDictionary()


def tile(positions: int = 1024) -> Transform:
    """Run the MLP, norms and other position-wise parts of each block on so many `positions` at a time.

    They keep only their inputs, and backward runs them again. A trial finds out which modules are position-wise.
    """
    require_count("tile (or positions)", positions)
    tiled: dict[str, None] = {}  # the names of the parts, within their blocks

    def block(inner: RunBlock, block: Block, args: tuple, kwargs: dict) -> Any:
        call = current.get(None)
        if is_faking():
            judge: parts.Judge = guessed
        elif call is None or _is_followed(call, block):
            return inner(block, args, kwargs)
        else:
            judge = functools.partial(_verdict, call)

        def note(part: Block) -> None:
            tiled[part.name.removeprefix(block.name).lstrip(".") or "whole blocks"] = None

        return parts.Tiler(positions, judge, note).around(inner, block, args, kwargs)

    def schedule(inner: RunPasses, job: Job) -> Passes:
        passes = _with_verdicts_in_step(inner, job)
        if tiled:
            remark(transform, "parts", f"tile runs {parts.summary(tiled)} on {positions} positions at a time.")
        else:
            remark(transform, "parts", f"tile has met no position-wise module with more than {positions} positions.")
        return passes

    transform = Transform(
        "tile", settings={"positions": positions}, depth=Depth.TILE, layout=_layout, schedule=schedule, block=block
    )
    return transform


def _layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
    if index and not policy.blocks and not find_blocks(index):
        warnings.warn("tile found no repeated blocks in the model, so it saves nothing.", stacklevel=2)
    return inner(index, policy)


def _is_followed(call: Call, block: Block) -> bool:
    """Tell whether the block's calls of torch are counted, to find or to join reductions over the batch's rows."""
    if call.piece is None:
        return False
    return isinstance(call.piece, Trace) or f"0 {block.name}" in call.piece.roles.blocks


def _verdict(call: Call, part: Block, arguments: Arguments) -> Verdict:
    """A module without weights makes no collective, and the ranks of a grid may give it different tokens."""
    verdicts = _verdicts.setdefault(template_of(call.states[0]).index, Verdicts())
    agreed: Callable[[bool], bool] = bool
    if call.layout.mesh.tp > 1 and next(part.module.parameters(), None) is not None:
        agreed = functools.partial(_holds_on_the_whole_grid, call)
    return verdicts.of((call.layout, part.name), part.module, part.forward, arguments, agreed, may_attend=False)


def _holds_on_the_whole_grid(call: Call, flag: bool) -> bool:
    grid = Grid(call.layout.mesh, call.collectives.sequencer)
    with outside_function_modes():
        return not grid.total(torch.tensor([float(not flag)], device=call.layout.device)).item()


def _with_verdicts_in_step(inner: RunPasses, job: Job) -> Passes:
    """A trial on split weights makes collectives, so the ranks of a grid must know the same verdicts."""
    state = job.plan.states[0]
    mesh = layout_of(state).mesh
    if mesh.tp == 1:
        return inner(job)
    index = template_of(state).index
    before = _verdicts.get(index, Verdicts())
    after = _verdicts[index] = before.copy()
    try:
        passes = inner(job)
    except BaseException:  # one rank may have failed in a trial that the others have ended
        _verdicts[index] = before
        raise
    if mesh.world.anywhere(bool(after.trials)):
        job.recipe.orders.forget()  # no later call makes those collectives
    return passes

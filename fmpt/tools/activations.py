"""Traces one forward and backward pass, with tensors that have shapes and no values."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import FakeTensorMode, quiet_fake_tensors
from fmpt.errors import Error, ModelError
from fmpt.experts.find import find_experts
from fmpt.model.blocks import blocks_through, find_blocks
from fmpt.model.copying import copy_model
from fmpt.model.template import Template
from fmpt.runtime.rows.leaves import leaves, map_leaves
from fmpt.runtime.scopes import autocast, backward_in_this_thread
from fmpt.sharding.collectives.grid import Grid
from fmpt.sharding.collectives.split_weight import SplitWeight
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.layout.layout import Layout
from fmpt.step.recipe import Recipe
from fmpt.tools.meter import Meter, twins_among
from fmpt.tools.timeline import Timeline
from fmpt.transforms.amp.context import half_arithmetic
from fmpt.transforms.context_parallel.outline import outline_of


class _TracedGrid(Grid):
    """A grid without other ranks. It gives each collective's result a shape, and counts what a ring would send."""

    reseeds = False
    meter: Meter

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.shape = mesh.grid
        self.cell = mesh.cell

    def collective(self, method: str, axis: int, x: Tensor, *root: int) -> Any:
        """Stand in for a sum or an all-gather."""
        ranks = self.shape[axis]
        if method == "all_gather":
            result = x.new_empty((ranks, *x.shape))
            nbytes = result.nbytes
        else:
            result = x.new_empty(x.shape)
            nbytes = 2 * x.nbytes
        self.meter.work.sent += nbytes * (ranks - 1) / ranks * self.meter.times
        return result


def trace(recipe: Recipe, template: Template, layout: Layout, microbatch: Any) -> Timeline:
    """Run one microbatch forward and backward on fake tensors, as the first rank of a grid would."""
    with contextlib.suppress(Exception):  # a later block may need what one that is left out would have stored
        return _trace(recipe, template, layout, microbatch, skips_twins=True)
    try:
        return _trace(recipe, template, layout, microbatch, skips_twins=False)
    except Error:
        raise
    except Exception as error:
        raise ModelError(
            f"The model could not be traced without values ({type(error).__name__}: {str(error)[:200]}). If the batch "
            "is right, pass loss_fn=. A model that branches on its data cannot be traced: leave out batch=."
        ) from error


def _trace(recipe: Recipe, template: Template, layout: Layout, microbatch: Any, skips_twins: bool) -> Timeline:
    device = layout.device

    def fake(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(like.shape, dtype=dtype or like.dtype, device=device)

    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        given = {id(blank): fake(blank) for blank in template.index.buffers.values()}
        parts = {}
        for bucket in layout.buckets:
            for weight, blank in zip(bucket.weights, bucket.blanks, strict=True):
                parts[weight] = nn.Parameter(fake(blank), bucket.trainable)
                if bucket.trainable:
                    parts[weight].register_post_accumulate_grad_hook(_drop_grad)
        batch = map_leaves(lambda _, leaf: fake(leaf) if isinstance(leaf, Tensor) else leaf, microbatch)
    known = [*given.values(), *parts.values()]
    grid = _TracedGrid(layout.mesh)
    for weight, part in parts.items():
        seen = SplitWeight.over(part, weight, grid) if weight.split else part
        given[id(template.index.weights[weight.name])] = seen
    index, _ = copy_model(template.index, given, device)
    model = recipe.model_hooks.prepare(index.model, layout)

    blocks = {name: index.modules[name] for name in find_blocks(index)}
    experts = {each.name: index.modules[each.name] for each in find_experts(template.index) if each.fused}
    largest = max((leaf.numel() for _, leaf in leaves(batch) if isinstance(leaf, Tensor)), default=0)
    twins = twins_among(blocks) if skips_twins else {}
    meter = grid.meter = Meter(known, twins, most_values=4 * largest)
    with (
        mode,
        quiet_fake_tensors(),
        meter,
        backward_in_this_thread(device),
        # With no dtypes it leaves out the fp32 products of a CPU that lacks 16-bit units, which need real memory.
        half_arithmetic(device, dtypes=set(), pool=recipe.pool),
        blocks_through({name: index.modules[name] for name in recipe.blocks(template, layout)}, recipe.block),
        blocks_through(blocks, meter.block),
        blocks_through(experts, meter.experts),
        blocks_through({name: index.modules[name] for name in outline_of(template.index).norms}, meter.norm),
    ):
        with autocast(device, layout.policy.dtype):
            loss, _ = recipe.forward(model, batch)
        meter.end_forward()
        loss.backward()
    return meter.finished()


def _drop_grad(weight: Tensor) -> None:
    weight.grad = None


def any_loss(model: Callable[..., Any], batch: Any) -> Tensor:
    """Give the model's own loss if it has one, or else the mean of its first output."""
    if hasattr(batch, "keys"):
        output = model(**batch)
    elif isinstance(batch, tuple | list):
        output = model(*batch)
    else:
        output = model(batch)
    loss = getattr(output, "loss", None)
    if loss is not None:
        return loss
    if not isinstance(output, Tensor):
        output = output[0]
    return output.float().mean()

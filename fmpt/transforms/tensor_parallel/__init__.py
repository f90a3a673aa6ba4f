"""Tensor parallelism: the ranks of a group share out each layer's matrix."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fmpt.errors import MOST_RANKS, ConfigError, require_count, shown
from fmpt.experts import layer
from fmpt.experts.find import find_experts
from fmpt.model.binding import Binding
from fmpt.model.index import ModelIndex
from fmpt.model.runnable import Prepare
from fmpt.sharding.collectives.grid import Grid
from fmpt.sharding.collectives.split_weight import SplitWeight
from fmpt.sharding.layout import split
from fmpt.sharding.layout.layout import Layout, Policy
from fmpt.step.transform import Bind, MakePolicy, Transform
from fmpt.transforms import Depth
from fmpt.transforms.tensor_parallel.experts import with_split_experts
from fmpt.transforms.tensor_parallel.pairs import keep_through_changes_of_mode
from fmpt.transforms.tensor_parallel.plan import layer_roles, parse_plan, splits_and_pairs


def tensor_parallel(mesh: DeviceMesh | int, mode: str = "1d", plan: Mapping[str, str] | None = None) -> Transform:
    """Split every linear layer, embedding and expert over the "tp" dimension of `mesh`, or over so many ranks.

    "1d" splits a matrix by columns or by rows. "2d" splits it into q x q blocks and multiplies by SUMMA. `plan` maps
    patterns of layer names to "column", "column:N", "row", "whole" or "replicate". `loss_fn` sees whole outputs.
    """
    size = _size(mesh) if isinstance(mesh, DeviceMesh) else mesh
    require_count("tp (or mesh)", size, most=MOST_RANKS)
    if not isinstance(mode, str) or mode not in ("1d", "2d"):
        raise ConfigError(f'tp_mode={shown(mode)} is not supported. Use "1d" or "2d".')
    rows, columns = _grid(size, mode)
    given = parse_plan(plan)

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        ours = policy.mesh.with_grid(rows, columns)
        if index is None or size == 1:
            return inner(index, replace(policy, mesh=ours))
        roles = layer_roles(index, given)
        if not roles:
            warnings.warn(
                f"tp={size} found no Linear, Conv1D or Embedding to split, so it saves nothing.", stacklevel=2
            )
        splits, pairs = splits_and_pairs(index, roles, ours)
        splits = with_split_experts(index, splits, columns)
        return inner(index, replace(policy, mesh=ours, splits=splits, pairs=pairs))

    settings: dict[str, Any] = {"size": size, "mode": mode}
    if plan:
        settings["plan"] = dict(plan)
    return Transform(
        "tensor_parallel", settings=settings, depth=Depth.TENSOR_PARALLEL, layout=layout, prepare=_prepare, bind=_bind
    )


def _grid(size: int, mode: str) -> tuple[int, int]:
    if mode == "1d":
        return 1, size
    side = math.isqrt(size)
    if side * side != size:
        raise ConfigError(
            f'tp={size} is not a square, as "2d" needs. Use tp={side**2} or {(side + 1) ** 2}, or mode "1d".'
        )
    return side, side


def _prepare(inner: Prepare, model: Any, layout: Layout) -> Any:
    """Install the pairs. Between a column layer and its row layer, activations stay split."""
    index = ModelIndex(model)
    wrappers = []
    for pair in layout.policy.pairs:
        wrappers += pair.install(index.modules, layout.mesh)
    keep_through_changes_of_mode(index.modules.values(), wrappers)
    layer.take_over(index, [each for each in find_experts(index) if each.stacks and _is_split(layout, each.stacks[0])])
    return inner(model, layout)


def _is_split(layout: Layout, name: str) -> bool:
    return name in layout.named and bool(layout.named[name].grid_split)


def _bind(inner: Bind, binding: Binding, values: Sequence[Tensor] | None) -> list[Tensor]:
    """Show each split weight as a full one, which multiplies in parallel and is all-gathered for other uses."""
    weights = inner(binding, values)
    grid = Grid(binding.layout.mesh, binding.collectives.sequencer)
    for weight in binding.layout.weights:
        if weight.grid_split and binding.is_within_reach(weight):
            full = SplitWeight.over(weights[weight.index], weight, grid)
            weights[weight.index] = full
            if full.requires_grad:
                own_part = functools.partial(split.take, split=weight.grid_split, cell=grid.mesh.cell)
                binding.collector.watch(weight, full, own_part)
    return weights


def _size(mesh: DeviceMesh) -> int:
    names = mesh.mesh_dim_names or ()
    if mesh.mesh.flatten().tolist() != list(range(mesh.size())) or "tp" in names[:-1]:
        raise ConfigError(
            'The mesh must hold all ranks in order with "tp" last, since consecutive ranks form a tensor-parallel '
            "group. Make it with fmpt.mesh(dp=, tp=)."
        )
    if names and set(names) <= {"dp", "pp", "cp", "ep"}:
        return 1
    return mesh.shape[-1]

"""Tensor parallelism: the ranks of a group share out each layer's matrix."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace

from torch.distributed.device_mesh import DeviceMesh

from fmpt.errors import ConfigError, require_count
from fmpt.model import plans
from fmpt.model.pairing import splits_and_pairs
from fmpt.model.template import Parts
from fmpt.sharding.layout import Policy
from fmpt.sharding.mesh import check_divides
from fmpt.stages import Stage, Transform


def tensor_parallel(mesh: DeviceMesh | int, mode: str = "1d", plan: Mapping[str, str] | None = None) -> Transform:
    """Split every linear layer and embedding over the "tp" dimension of `mesh`, or over groups of that many ranks.

    "1d" splits a matrix by columns or by rows. "2d" splits it into q x q blocks and multiplies by SUMMA. `plan` maps
    patterns of layer names to "column", "column:N", "row", "whole" or "replicate". `loss_fn` sees whole outputs.
    """
    size = _size(mesh) if isinstance(mesh, DeviceMesh) else mesh
    require_count("tp", size)
    if mode not in ("1d", "2d"):
        raise ConfigError(f'tp_mode={mode!r} is not supported. Use "1d" or "2d".')
    side = math.isqrt(size)
    if mode == "2d" and side * side != size:
        raise ConfigError(
            f'tp={size} is not a square, as "2d" needs. Use tp={side**2} or {(side + 1) ** 2}, or mode "1d".'
        )
    given = plans.parse(plan)

    def layout(inner: Stage, parts: Parts | None, policy: Policy) -> Policy:
        check_divides(size, policy.place.ranks)
        place = replace(policy.place, grid=(side, side) if mode == "2d" else (1, size))
        roles = plans.roles(parts, given) if parts else {}
        splits, pairs = splits_and_pairs(parts, roles, place) if parts and size > 1 else ({}, ())
        if parts and size > 1 and not roles:
            warnings.warn(
                f"tp={size} found no Linear, Conv1D or Embedding to split, so it saves nothing.", stacklevel=2
            )
        return inner(parts, replace(policy, place=place, splits=splits, pairs=pairs))

    settings = {"size": size, "mode": mode, **({"plan": dict(plan)} if plan else {})}
    return Transform("tensor_parallel", settings=settings, depth=-80, layout=layout)


def _size(mesh: DeviceMesh) -> int:
    names = mesh.mesh_dim_names or ()
    if mesh.mesh.flatten().tolist() != list(range(mesh.size())) or "tp" in names[:-1]:
        raise ConfigError(
            'The mesh must hold all ranks in order with "tp" last, since consecutive ranks form a tensor-parallel '
            "group. Make it with fmpt.mesh(dp=, tp=)."
        )
    return 1 if names == ("dp",) else mesh.shape[-1]

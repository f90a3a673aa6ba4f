"""Which of a trainer's ranks read the same rows. Under `tp`, `pp` and `cp`, a group of them is one data rank."""

import math
from collections.abc import Mapping
from typing import Any

from fmpt.attached.attached import Attached
from fmpt.build import build_step
from fmpt.integrations.front_ends import size_of
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.vote import RowCheck
from fmpt.sharding.layout.layout import HOST, Policy
from fmpt.state import layout_of
from fmpt.step.step import recipe_of

GROUPING = "tp", "pp", "cp"  # the keywords that make such groups


def group_size(keywords: Mapping[str, Any]) -> int:
    """Count the ranks that read the same rows."""
    return math.prod(size_of(keywords, key) for key in GROUPING)


def mesh_of(keywords: Mapping[str, Any], ranks: int, rank: int) -> Mesh:
    """Give the mesh that `keywords` make of so many `ranks`, which need not have been started."""
    grouping = {key: keywords[key] for key in keywords.keys() & {*GROUPING, "tp_mode"}}
    recipe = recipe_of(build_step(len, **grouping))
    return recipe.policy(None, Policy(Mesh.of(ranks, rank), HOST)).mesh


def require_the_same_rows(attached: Attached, inputs: Any) -> None:
    """Refuse `inputs` that differ among the ranks of a group. Collective."""
    mesh = layout_of(attached.state).mesh
    if mesh.ranks == mesh.data_ranks:
        return
    with attached.holder.meeting("a call of the model") as vote:
        rows = RowCheck(mesh, inputs)
        vote.submit(rows=rows.balance)
    rows.require_alike(vote.result.sum("rows"))

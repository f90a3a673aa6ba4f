"""Gives every rank the buffers as the stages have left them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fmpt.sharding.layout import Layout
from fmpt.sharding.mesh import STAGE
from fmpt.sharding.pipeline.absent import plain
from fmpt.sharding.totals import SharedBuffers


class StageBuffers:
    """A block's are those of its stage. Each value of another is that of the last stage which has really changed it."""

    def __init__(self, layout: Layout, old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> None:
        self._old, self._stages = old, []
        owners = {name: _stage_of(layout, name) for name in new}
        for stage, (first, *_) in enumerate(layout.mesh.members(*STAGE)):
            own = {name: plain(buffer) for name, buffer in new.items() if owners[name] in (stage, None)}
            self._stages.append(SharedBuffers(layout, own, first))

    def broadcast(self) -> None:
        for stage in self._stages:
            stage.broadcast()

    @property
    def by_name(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for stage in self._stages:
            for name, new in stage.by_name.items():
                is_void = new.isnan() | (new == self._old[name])  # NaN comes of an absent tensor
                found[name] = torch.where(is_void, found[name], new) if name in found else new
        return {name: found[name] for name in self._old}


def _stage_of(layout: Layout, name: str) -> int | None:
    while name and name not in layout.policy.staged:
        name = name.rpartition(".")[0]
    return layout.policy.staged.get(name)

"""Checks that the ranks of each grid have the same rows, with numbers that a vote can add up."""

from typing import Any

from fmpt.errors import BatchError
from fmpt.runtime.batch import checksum, shapes
from fmpt.sharding.comm.agree import digest
from fmpt.sharding.mesh import GRID, Mesh


class RowCheck:
    """`balance` adds up to nothing over grids that agree. `shapes` tells calls whose activations differ in size."""

    def __init__(self, mesh: Mesh, batch: Any, args: Any = ()) -> None:
        self.mesh = mesh
        self._mark = self.balance = self.shapes = 0
        if mesh.tp > 1:
            self._mark = digest(repr((mesh.data_rank, checksum(batch))))
            self.balance = (1 - mesh.tp) * self._mark if mesh.leads_grid else self._mark
            self.shapes = digest(repr((mesh.rank, shapes([batch, args]))))

    def require_alike(self, total_balance: float) -> None:
        if not total_balance:
            return
        marks = self.mesh.world.share(self._mark)
        for first, *others in self.mesh.members(*GRID):
            for rank in others:
                if marks[rank] != marks[first]:
                    raise BatchError(
                        f"Ranks {first} and {rank} are in one tensor-parallel group but passed different rows. "
                        "Use step.shard(batch), or give the sampler step.data_rank and step.data_ranks."
                    )

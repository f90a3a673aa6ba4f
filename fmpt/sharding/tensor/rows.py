"""Checks that the ranks which compute on one batch have the same rows, with numbers that a vote can add up."""

from typing import Any

from fmpt.errors import BatchError
from fmpt.runtime.batch import checksum, shapes
from fmpt.sharding.comm.agree import digest
from fmpt.sharding.mesh import READERS, Mesh


class RowCheck:
    """`balance` adds up to nothing over ranks that agree. `shapes` tells calls whose split tensors differ in size."""

    def __init__(self, mesh: Mesh, batch: Any, args: Any = ()) -> None:
        self.mesh = mesh
        self._mark = self.balance = self.shapes = 0
        if mesh.ranks > mesh.data_ranks:
            self._mark = digest(repr((mesh.data_rank, checksum(batch))))
            self.balance = mesh.balance(self._mark, *READERS)
        if mesh.tp > 1:
            self.shapes = digest(repr((mesh.rank, shapes([batch, args]))))

    def require_alike(self, total_balance: float) -> None:
        if not total_balance:
            return
        marks = self.mesh.world.share(self._mark)
        group = "pipeline" if self.mesh.stages > 1 else "tensor-parallel group"
        for first, *others in self.mesh.members(*READERS):
            for rank in others:
                if marks[rank] != marks[first]:
                    raise BatchError(
                        f"Ranks {first} and {rank} are in one {group} but passed different rows. "
                        "Use step.shard(batch), or give the sampler step.data_rank and step.data_ranks."
                    )

"""Finds a run's place in a loader that has another batch size, or is divided among other ranks."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from fmpt.loop.data import order
from fmpt.loop.data.loaders import DataPosition, rewind_generators, set_epoch, undisturbed
from fmpt.loop.data.order import Division
from fmpt.loop.data.pending import Pending
from fmpt.loop.identity import marks
from fmpt.loop.identity.datasets import Data, Served, by_data_rank
from fmpt.runtime import rng
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.vote import Vote


class Unreachable(Exception):
    """The rest of the pass cannot be told from what has been read. It is raised on every rank, with the reason."""


@dataclasses.dataclass
class Place:
    """How far all ranks had come. It is JSON."""

    positions: list[DataPosition]  # by data rank, or one for all
    data_ranks: int
    division: Division
    served: list[float] | None  # of lists of batches: all readers' rows in this pass, and their total

    @classmethod
    def of(cls, position: DataPosition, division: Division, data: Data, mesh: Mesh) -> "Place":
        """Gather the ranks' positions. Collective."""
        if data.description.kind == "function":
            with Vote(mesh.world, "fmpt.fit"):
                pending = Pending.of(position.pending if position.has_begun else None)  # else the state makes it again
                position = position._replace(pending=pending.as_json())
        everyones = by_data_rank(mesh, [position, data.total_before(position.rows)])
        positions = [DataPosition(*fields) for fields, _ in everyones]
        served = None
        if all(total is not None for _, total in everyones):
            by_reader = [[DataPosition(*fields).rows, *total] for fields, total in everyones[: division.readers]]
            served = np.array(by_reader).sum(0).tolist()
        if all(each == positions[0] for each in positions):
            positions = positions[:1]
        return cls(positions, mesh.data_ranks, division, served)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Place":
        """Read what `dataclasses.asdict` gave."""
        positions = [DataPosition(*each) for each in fields["positions"]]
        return cls(positions, fields["data_ranks"], Division(**fields["division"]), fields["served"])

    def own(self, mesh: Mesh, readers: int) -> DataPosition:
        """Give this rank's position, now that `readers` ranks read different rows."""
        first = self.positions[0]
        if readers == 1 and (self.division.readers, self.data_ranks) != (1, mesh.data_ranks):
            return first
        if mesh.data_rank >= self.data_ranks:  # a reader that is new keeps its own generators
            return first._replace(generators=None, loader=None)
        return self.positions[mesh.data_rank % len(self.positions)]

    def beginning(self) -> Served | None:
        """Give what has been served, if that is just the first rows of the data."""
        position = self.positions[0]
        division = self.division
        if position.epoch:
            return None
        if position.rows is not None:
            return Served(position.rows, self.served[1:] if self.served and division.readers == 1 else None)
        if (position.order or division.order) != order.SEQUENTIAL or division.size is None:
            return None
        readers = division.readers if division.take_turns else 1
        return Served(position.start + position.batch * division.size * readers, None)


def relocated(place: Place, division: Division, data: Data, mesh: Mesh) -> DataPosition:
    """Give this rank's position at the first row that `place` has not served, or raise `Unreachable`. Collective."""
    before = place.division
    position = place.own(mesh, division.readers)
    if not position.has_begun:
        return position
    if data.description.kind == "function":
        is_shared_as_before = (place.data_ranks, before) == (mesh.data_ranks, division)
        return position if is_shared_as_before else position.at_start_of(position.epoch + 1)
    if before != division and not position.start and before.calls is not None and position.batch >= before.calls:
        return position.at_start_of(position.epoch + 1)
    if data.description.kind == "examples":
        _require_same_head(position, data.loader, mesh)
        return among_examples(position, before, division)
    if before.order != division.order:
        raise Unreachable(f"it follows {before.order}, and this loader has {division.order}")
    if before != division:
        position = position._replace(loader=None)
    if before.readers == division.readers:
        return position
    return position._replace(rows=_own_rows_served(place, division, data, mesh))


def among_examples(position: DataPosition, before: Division, now: Division) -> DataPosition:
    """Do as `relocated` does, for a `DataLoader` that takes examples by index."""
    if before == now:
        return position
    followed = position.order or before.order
    if before.size is None or now.size is None or (followed != now.order and not order.is_reproducible(followed)):
        raise Unreachable(f"it follows {followed} on {before.readers} rank(s), and now {now.order} on {now.readers}")
    served = position.batch * before.size
    if before.has_one_order and now.has_one_order:
        served *= before.readers
    elif (before.readers, before.take_turns) != (now.readers, now.take_turns):
        raise _other_readers(before, now)
    return position._replace(batch=0, first=None, loader=None, start=position.start + served, order=followed)


def _require_same_head(position: DataPosition, loader: Any, mesh: Mesh) -> None:
    with Vote(mesh.world, "fmpt.fit") as vote:
        head = None
        if position.head is not None:
            with undisturbed(loader):
                set_epoch(loader, position.epoch)
                rewind_generators(loader, position.generators)
                head = order.head_of(loader, rng.derive(position.key, position.epoch))
        vote.submit(differs=head not in (None, position.head))
    if vote.result.any("differs"):
        raise Unreachable(
            "its sampler does not draw the indices that it drew before. It needs the former batch size and ranks, and "
            "to draw from a generator of its own, from torch's, or by set_epoch"
        )


def _own_rows_served(place: Place, division: Division, data: Data, mesh: Mesh) -> int:
    """Find where each new reader of a list goes on. The readers take turns until they have what had been served."""
    by_reader = by_data_rank(mesh, data.by_batch)[: division.readers]
    if place.served is None:
        raise _other_readers(place.division, division)
    rows, *total = place.served
    served = np.zeros((division.readers, 3))
    for turn in itertools.zip_longest(*by_reader, fillvalue=[0, 0, 0]):
        for reader, batch in enumerate(turn):
            if served[:, 0].sum() < rows:
                served[reader] += batch
    found_rows, *found_total = served.sum(0).tolist()
    if found_rows != rows or not marks.is_same_total(total, found_total):
        raise _other_readers(place.division, division)
    return int(served[mesh.data_rank % division.readers, 0])


def _other_readers(before: Division, now: Division) -> Unreachable:
    return Unreachable(
        f"{before.readers} rank(s) read rows of their own, and now {now.readers} do. Under shard=True or a "
        "DistributedSampler, ranks may come and go within a pass"
    )

"""A model of the bytes that a step sends, within a machine and out of it. docs/scale.md has it in words."""

from collections.abc import Iterator
from typing import NamedTuple

from fmpt.sharding.comm.group import FEW, NOTE
from fmpt.sharding.layout import Bucket, Layout
from fmpt.sharding.zero.predict import reduces_each_microbatch, travels_narrow


class Traffic(NamedTuple):
    inside: float  # bytes from one rank to the others of its machine
    across: float  # from one whole machine to the others


class _Exchange(NamedTuple):
    """What each rank of a group sends in a step. Its `ranks` are `stride` apart."""

    nbytes: float
    ranks: int
    stride: int
    in_pairs: bool  # each sends to each. Otherwise all goes round a ring, which leaves a machine once.

    def crossing(self, per_machine: int) -> float:
        """The share of the bytes that leave their machine."""
        together = min(max(per_machine // self.stride, 1), self.ranks)
        if together == self.ranks:
            return 0
        return (self.ranks - together) / (self.ranks - 1) if self.in_pairs else 1 / together


def traffic(layout: Layout, microbatches: int, passed_on: int, per_machine: int) -> Traffic:
    """For this rank's stage, which sends its neighbours `passed_on` bytes for a microbatch, both ways together."""
    mesh = layout.mesh
    neighbours = (mesh.stage > 0) + (mesh.stage < mesh.stages - 1)
    messages = (passed_on + NOTE * neighbours) * microbatches
    exchanges = [_Exchange(messages, mesh.stages, mesh.ranks // mesh.stages, in_pairs=False)]
    for bucket in filter(layout.holds, layout.buckets):
        exchanges += _among_shards(layout, bucket, microbatches)
    for bucket in layout.updated:
        total = 4 * layout.size(bucket, "master")
        exchanges.append(_all_reduce(total, mesh.data_ranks // mesh.shards, mesh.shards))
        exchanges.append(_all_reduce(total, len(bucket.stages), mesh.ranks // mesh.stages))
    leaving = sum(each.nbytes * each.crossing(per_machine) for each in exchanges)
    return Traffic(sum(each.nbytes for each in exchanges) - leaving, leaving * per_machine)


def _among_shards(layout: Layout, bucket: Bucket, microbatches: int) -> Iterator[_Exchange]:
    shards, narrow = layout.mesh.shards, travels_narrow(layout, microbatches)
    is_direct = layout.device.type == "cpu" and shards <= FEW
    others, weights = (shards - 1) / shards, bucket.form(bucket.size, layout.device).nbytes
    if "params" in layout.sharded:
        yield _Exchange(others * weights * 2 * microbatches, shards, 1, is_direct)
    if not bucket.trainable:
        return
    width = bucket.dtype.itemsize if narrow else 4
    reductions = microbatches if reduces_each_microbatch(layout, microbatches) else 1
    yield _Exchange(others * bucket.size * width * reductions, shards, 1, is_direct or width < 4)
    if layout.gathers_new_weights:
        yield _Exchange(others * weights, shards, 1, is_direct)
    elif not layout.sharded:  # every rank needs the whole sum. Two swap whole gradients.
        yield _Exchange(others * bucket.size * (width if shards == 2 else 4), shards, 1, is_direct)


def _all_reduce(nbytes: int, ranks: int, stride: int) -> _Exchange:
    return _Exchange(2 * nbytes * (ranks - 1) / ranks, ranks, stride, in_pairs=False)

"""What one choice of keywords would cost a rank, in memory and, on a known cluster, in time."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fmpt.sharding.layout import Layout
from fmpt.tools import footprint
from fmpt.tools.activations import Pass
from fmpt.tools.traffic import traffic


class Cluster(NamedTuple):
    per_machine: int  # ranks
    inside: float  # bytes a second from one rank to the others of its machine
    across: float  # from one whole machine to the others
    flops: float  # a second, of one rank


@dataclass(frozen=True)
class Setting:
    """The bytes that are held are those of the stage which holds most."""

    keywords: dict[str, Any]  # for `build_step`
    state: int  # weights, masters, moments and gradients on the device
    in_flight: int
    activations: int
    host: int  # what offload moves off the device
    across: float | None = None  # the most bytes that leave one machine in a step
    seconds: float | None = None  # of a step

    @property
    def total(self) -> int:
        return self.state + self.in_flight + self.activations


def estimate(
    keywords: dict[str, Any], layout: Layout, slots: footprint.Slots, traced: Pass, cluster: Cluster | None
) -> Setting:
    """Nothing is taken to overlap. Stages wait for the slowest, and for the first microbatch to come through."""
    stages, microbatches = _at_each_stage(layout), keywords.get("accum", 1)
    parts = traced.in_stages(layout.policy.staged)
    held = []
    for at, (stage, part) in enumerate(zip(stages, parts, strict=True)):
        device, host = footprint.held(stage, slots)
        activations = part.kept * min(len(stages) - at, microbatches) + traced.peak - traced.end.kept
        held.append(Setting(keywords, device, footprint.in_flight(stage), activations, host))
    fullest = max(held, key=lambda setting: setting.total)
    if cluster is None:
        return fullest
    sent = [
        traffic(stage, microbatches, part.passed_on, cluster.per_machine)
        for stage, part in zip(stages, parts, strict=True)
    ]
    flops = (microbatches - 1) * max(part.flops for part in parts) + traced.flops
    sending = max(each.inside / cluster.inside + each.across / cluster.across for each in sent)
    return replace(fullest, across=max(each.across for each in sent), seconds=flops / cluster.flops + sending)


def _at_each_stage(layout: Layout) -> list[Layout]:
    """As its first rank sees it, with only its own buckets."""
    mesh, found = layout.mesh, []
    for stage in range(mesh.stages):
        policy = replace(layout.policy, mesh=replace(mesh, rank=stage * mesh.ranks // mesh.stages))
        found.append(Layout(policy, tuple(bucket for bucket in layout.buckets if stage in bucket.stages), ()))
    return found

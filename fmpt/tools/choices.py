"""The choices that `plan` compares: ways to run a pass, and ways to spread the state over the ranks."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fmpt.build import build_step
from fmpt.errors import ConfigError, ModelError
from fmpt.experts import layer
from fmpt.experts.find import Experts, find_experts
from fmpt.model.blocks import find_blocks, is_layer
from fmpt.model.index import ModelIndex
from fmpt.model.runnable import Prepare
from fmpt.model.template import Template
from fmpt.runtime.batch import Microbatches
from fmpt.runtime.rows.leaves import leaves
from fmpt.sharding.comm.group import FEW
from fmpt.sharding.comm.mesh import Mesh, divisors
from fmpt.sharding.layout.layout import Layout
from fmpt.step.step import recipe_of
from fmpt.step.transform import Transform, notes_of, remarks_of
from fmpt.tools import activations
from fmpt.tools.cost import Cluster
from fmpt.tools.timeline import Pass, Timeline
from fmpt.transforms.remat import remat
from fmpt.transforms.zero_shard import zero_shard

TILE = 1024  # positions
_LEAN = remat(keep_attention=False)
_OFFLOADED = remat(offload=True)


def _with_routed_experts(inner: Prepare, model: Any, layout: Layout) -> Any:
    index = ModelIndex(model)
    layer.take_over(index, find_experts(index))
    return inner(model, layout)


# Under `ep`, a rank with an even load computes and keeps what one does that has all experts, and runs them in this way.
ROUTED = Transform("fmpt.routed", prepare=_with_routed_experts)


class Way(NamedTuple):
    """One way to run a pass, and what it costs."""

    tp: int
    cp: int
    savings: dict[str, Any]  # the keywords `remat` and `tile`
    traced: Pass
    in_a_pipeline: Pass

    @classmethod
    def of(cls, tp: int, cp: int, savings: dict[str, Any], timeline: Timeline) -> "Way":
        """Make the way that follows from a trace on one rank of a grid."""
        options = cp, bool(savings["remat"]), savings["remat"] is _OFFLOADED
        return cls(tp, cp, savings, timeline.as_pass(*options), timeline.as_pass(*options, is_staged=True))


class Tracer:
    """Traces a microbatch in each way. `keywords` are those of `build_step` that all ways share."""

    def __init__(
        self, template: Template, batch: Any, loss_fn: Callable[..., Any], keywords: Mapping[str, Any], *more: Transform
    ) -> None:
        self.template = template
        self.batch = batch
        self.loss_fn = loss_fn
        self.keywords = keywords
        self.more = more
        self.remarks: list[str] = []

    def ways(self, ranks: int, cluster: Cluster | None) -> list[Way]:
        """List the ways on so many ranks. A tensor-parallel group stays within a machine."""
        found = list(self._with_tp(1, ranks))
        if not any(map(is_layer, self.template.index.modules.values())):
            return found
        sizes = [size for size in divisors(ranks) if size <= FEW]
        if cluster:
            sizes = divisors(cluster.per_machine)
        for tp in sizes[1:]:
            try:
                found += list(self._with_tp(tp, ranks))
            except ConfigError:  # the model does not allow it, as where its heads do not divide
                continue
            except ModelError as error:
                self.remarks.append(f"tp={tp} is left out. {error}")
        return found

    def _with_tp(self, tp: int, ranks: int) -> Iterator[Way]:
        """Yield the ways for each `cp`, the fastest first. Each saves memory over the one before."""
        plain = self.trace(tp, remat=False)
        sizes = [1]
        if heads := [attention.heads for attention in plain.attention]:
            sizes = divisors(ranks // tp, *heads)
        for cp in sizes:
            yield Way.of(tp, cp, {"remat": False}, plain)
        if not find_blocks(self.template.index):
            return
        positions = self._positions(plain)
        whole = [({"remat": True}, self.trace(tp, remat=True))]
        in_tiles = []
        if positions > TILE:
            in_tiles = list(self._in_tiles(tp))
        for cp in sizes:
            tiled = in_tiles if positions // cp > TILE else []
            savings, timeline = (tiled or whole)[0]
            least = math.inf
            for choice in [*whole, *tiled, (savings | {"remat": _OFFLOADED}, timeline)]:
                way = Way.of(tp, cp, *choice)
                if way.traced.peak < least:
                    least = way.traced.peak
                    yield way

    def _in_tiles(self, tp: int) -> Iterator[tuple[dict[str, Any], Timeline]]:
        """Yield the trace with tiles. If `remat` has kept attention's results there, yield the one without too."""
        savings: dict[str, Any] = {"remat": True, "tile": TILE}
        timeline = self.trace(tp, **savings)
        yield savings, timeline
        if any(each.maker == "attention" and each.is_alive(timeline.end) for each in timeline.allocations):
            savings = savings | {"remat": _LEAN}
            yield savings, self.trace(tp, **savings)

    def _positions(self, timeline: Timeline) -> int:
        """Count the positions in all rows. Without attention to tell, the largest leaf has at least as many."""
        if timeline.attention:
            return max(attention.rows * attention.positions for attention in timeline.attention)
        return max((leaf.numel() for _, leaf in leaves(self.batch) if isinstance(leaf, Tensor)), default=0)

    def trace(self, tp: int, **savings: Any) -> Timeline:
        """Trace the microbatch on one of `tp` ranks."""
        recipe = recipe_of(build_step(self.loss_fn, *self.more, tp=tp, **savings, **self.keywords))
        layout = recipe.layout(self.template, Mesh.of(tp))
        (microbatch,) = recipe.microbatches(self.template.index, Microbatches([self.batch]))
        timeline = activations.trace(recipe, self.template, layout, microbatch)
        if tp == 1 and not savings["remat"]:
            self.remarks += [*remarks_of(recipe.transforms), *notes_of(recipe.transforms)]
        return timeline


def stage_counts(ranks: int, cluster: Cluster | None, blocks: int) -> list[int]:
    """List the values of `pp`. Stages are whole machines, unless there is one."""
    if cluster is None:
        return [1]
    most = ranks // cluster.per_machine if ranks > cluster.per_machine else ranks
    return [count for count in divisors(most) if count <= max(blocks, 1)]


def expert_counts(mesh: Mesh, cluster: Cluster | None, layers: Sequence[Experts]) -> list[int]:
    """List the values of `ep`: 1, the most that the experts allow, and the most within a machine."""
    if not layers:
        return [1]
    sizes = divisors(mesh.shards, *(experts.number for experts in layers))
    in_a_machine = [size for size in sizes if size * mesh.tp <= (cluster.per_machine if cluster else FEW)]
    return sorted({1, *in_a_machine[-1:], sizes[-1]})


def zero_levels(mesh: Mesh, cluster: Cluster | None) -> list[Any]:
    """List the values of `zero`. A group to shard within is whole machines, and under `tp` as few as there can be."""
    if mesh.shards == 1:
        return [0]
    groups = []
    if cluster:
        groups = [size for size in divisors(mesh.shards)[1:-1] if size * mesh.tp % cluster.per_machine == 0]
    if mesh.tp > 1:
        groups = groups[:1]
    return [0, 1, 2, 3, *(zero_shard(level, within=size) for level, size in itertools.product((1, 2, 3), groups))]

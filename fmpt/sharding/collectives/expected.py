"""The collectives of one call: those that its layouts lead us to expect, and the object that issues them.

A layout expects each unit in the model's order, and then in reverse.
"""

from collections.abc import Hashable, Sequence
from typing import NoReturn

from fmpt.runtime.pool import Pool
from fmpt.sharding.collectives.all_gather import Gatherer
from fmpt.sharding.collectives.dispatch import Dispatcher
from fmpt.sharding.collectives.grid import DummyGridCollectives
from fmpt.sharding.collectives.lockstep import Lockstep
from fmpt.sharding.comm.group import ALONE, FEW, Group, VoteResult
from fmpt.sharding.comm.mesh import TEAM
from fmpt.sharding.comm.order import DummyBuffer, RecordedOrders, path_digest, prefetched
from fmpt.sharding.comm.sequencer import DISPATCH, Kind, Op, Sequencer
from fmpt.sharding.comm.vote import issue_dummy, raise_together
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import KEPT, Bucket, Layout, Visit


class Collectives:
    """The sequencer of one call, with its handlers for all-gathers, dispatches and tensor-parallel collectives.

    `order` has the collectives that the call is expected to make, and `recorded` says that an earlier call made them.
    Every handler exists from the start, so a rank that fails before it has bound a weight can still follow the others.
    With `stage`, only those ranks make the same collectives, and they need no weights but their own.
    A sharded model that is run more than `passes` times in a row without gradients is held whole. A loss often runs
    its teacher twice, and a step learns to prefetch for that.
    """

    def __init__(
        self,
        world: Group,
        models: Sequence[Flat],
        pool: Pool,
        dummy_buffer: DummyBuffer,
        order: Sequence[Op],
        recorded: bool,
        stage: Group | None = None,
        passes: int = 2,
    ) -> None:
        self.world = world
        self.lockstep: Lockstep | None = None
        self.dispatcher: Dispatcher | None = None
        self._gatherers: list[Gatherer] = []
        if world.size == 1:
            self.sequencer = Sequencer(world, ALONE, (), recorded)
            return
        layout = models[0].layout
        if layout.policy.lockstep:  # all stages vote on each collective, and a stage all-gathers only its own weights
            order = ()
            recorded = False
            stage = world
        if not layout.policy.dispatches_by_layer:  # the data decides how many there are, so all is voted on
            order = [op for op in order if op.kind >= Kind.MEET and op.kind != Kind.SPLIT]
            recorded = False
        team = layout.mesh.group(*TEAM)
        self.sequencer = Sequencer(stage or world, team, prefetched(order, layout.overlap), recorded, layout.mesh.cp)
        self.gatherer = Gatherer(models, self.sequencer, pool, dummy_buffer, across_stages=stage is None, passes=passes)
        dummies = DummyGridCollectives(layout.mesh, layout.device)
        self.sequencer.handlers = {Kind.GATHER: self.gatherer, Kind.SPLIT: dummies, Kind.EXCHANGE: dummies}
        self._gatherers.append(self.gatherer)
        if layout.mesh.ep > 1:
            self.dispatcher = self.sequencer.handlers[Kind.DISPATCH] = Dispatcher(models, self.sequencer, pool)
        if layout.policy.lockstep:
            self.lockstep = Lockstep(layout, self.sequencer)
            self.borrower = Gatherer(models, self.sequencer, pool, dummy_buffer, True, passes, Kind.BORROW)
            self.sequencer.handlers |= {Kind.HANDOVER: self.lockstep, Kind.BORROW: self.borrower}
            self._gatherers.append(self.borrower)

    def follow(self, models: Sequence[Flat]) -> None:
        """All-gather from newer weights from here on."""
        for gatherer in self._gatherers:
            gatherer.drop()
            gatherer.models = models
        if self.dispatcher:
            self.dispatcher.models = models

    def end_microbatch(self) -> None:
        """Let go of the weights that this microbatch has all-gathered."""
        for gatherer in self._gatherers:
            gatherer.end_microbatch()

    def finish(self, **numbers: float) -> VoteResult:
        """Serve the other ranks until all are done. Gives the vote on their numbers."""
        if self.world.size == 1:
            return self.world.all_reduce_host(**numbers)
        result = self.sequencer.finish(path=path_digest(self.sequencer.used), **numbers)
        self._took_one_path = result.agreed("path")
        self.follow(())  # a graph that outlives the call refers to the handlers, and would keep the weights
        self.sequencer.close()
        return result

    def record(self, orders: RecordedOrders, key: Hashable) -> None:
        """Keep for calls of this `key` what the layout could not predict, if that will help. It follows `finish`."""
        sequencer = self.sequencer
        can_be_mended = self._took_one_path and orders.lacks_a_meeting(key, sequencer.used)
        if sequencer.mispredicted and orders.get(key) is not None and not can_be_mended:
            orders.distrust(key)
        elif self.gatherer.was_asked_to_hold:  # which is voted on each time, and ends any order
            return
        elif self._took_one_path and (sequencer.mispredicted or sequencer.team.size > 1):
            orders.record(key, sequencer.used)

    def fail(self, call: str, error: BaseException) -> NoReturn:
        """Follow the other ranks to their next vote, and raise with them."""
        try:
            issue_dummy(self.world, self.sequencer.give_up, error)
        finally:
            self.sequencer.close()
        raise_together(self.world, call, error)


def expected_collectives(layouts: Sequence[Layout], microbatches: int, training: bool) -> list[Op]:
    """List the all-gathers and reductions of a call in which a rank has at most so many `microbatches`."""
    layout = layouts[0]
    if layout.mesh.ranks == 1:
        return []
    in_forward = forward(layouts, layout.visits, layout.gathers)
    if not training:
        return vectors(layouts) + in_forward * microbatches
    in_backward = backward(layout, layout.visits, KEPT)
    passes = in_forward + in_backward
    if reduces_each_microbatch(layout, microbatches):
        return vectors(layouts) + passes * microbatches
    return vectors(layouts) + without_reductions(passes) * (microbatches - 1) + passes


def without_reductions(order: Sequence[Op]) -> list[Op]:
    """Give the collectives of passes whose gradients stay on their rank."""
    return [op for op in order if op.kind != Kind.REDUCE]


def reduces_each_microbatch(layout: Layout, microbatches: int) -> bool:
    """Tell whether each microbatch's gradient is reduced by itself.

    Otherwise a rank adds up its microbatches first, for which it must hold the whole gradient.
    """
    return microbatches == 1 or "grads" in layout.sharded


def travels_in_half(layout: Layout, microbatches: int) -> bool:
    """Tell whether gradients are sent in the compute dtype, and added in fp32 by the rank that receives them."""
    mesh = layout.mesh
    has_no_receiver = mesh.shards == 1 and mesh.ranks > mesh.tp  # and yet is added to those of replicas or stages
    return reduces_each_microbatch(layout, microbatches) and mesh.shards <= FEW and not has_no_receiver


def vectors(layouts: Sequence[Layout]) -> list[Op]:
    """List the all-gathers with which a call starts: unit 0 of each model that needs other ranks' weights."""
    return [Op(Kind.GATHER, model, 0) for model, layout in enumerate(layouts) if layout.gathers]


def forward(layouts: Sequence[Layout], visits: Sequence[Visit], gathers: bool) -> list[Op]:
    """List the dispatches of one forward, and its all-gathers if it `gathers`.

    None is expected when other models are sharded too, since they may be called in any order.
    """
    if any(other.gathers for other in layouts[1:]):
        return []
    ops = []
    for visit in visits:
        if gathers:
            ops.append(Op(Kind.GATHER, 0, visit.unit))
        ops += [DISPATCH] * visit.dispatches
    return ops


def backward(layout: Layout, visits: Sequence[Visit], kept: int) -> list[Op]:
    """List the all-gathers, dispatches and reductions of one backward.

    A unit's gradients are complete when backward leaves the place where forward first met it. The last `kept` units are
    still there from forward. A router may lie after its experts, so a reduction waits for the dispatches before it.
    """
    ops: list[Op] = []
    complete: list[Op] = []
    first_visits: dict[int, int] = {}
    for at, visit in enumerate(visits):
        first_visits.setdefault(visit.unit, at)
    for at, visit in reversed(list(enumerate(visits))):
        ops += [DISPATCH] * visit.dispatches + complete
        complete = []
        if visit.is_read_in_backward and "params" in layout.sharded and at < len(visits) - kept:
            ops.append(Op(Kind.GATHER, 0, visit.unit))
        if first_visits[visit.unit] == at:
            complete = _reductions(layout, visit.unit)
    return ops + complete + _reductions(layout, 0)


def _reductions(layout: Layout, unit: int) -> list[Op]:
    ops = []
    for bucket in reversed(layout.units.get(unit, ())):
        if bucket.trainable and layout.on_this_stage(bucket) and layout.mesh.shards > 1:
            ops.append(Op(Kind.REDUCE, 0, bucket.index))
    return ops


def dummy_buffer(layouts: Sequence[Layout]) -> DummyBuffer:
    """Make room for the largest all-gather or reduction. Call it before the vote that starts the call."""
    sizes = [0]
    for layout in layouts:
        if layout.gathers:
            sizes += [bucket.form(bucket.size, layout.device).nbytes for bucket in _dense(layout.buckets)]
    if layouts[0].mesh.shards > 1:
        sizes += [bucket.size * 4 for bucket in _dense(layouts[0].trainable)]
    return DummyBuffer(max(sizes), layouts[0].device)


def _dense(buckets: Sequence[Bucket]) -> list[Bucket]:
    """A dispatch is called off if a rank has failed, so no expert's bucket needs a dummy."""
    return [bucket for bucket in buckets if not bucket.is_spread]

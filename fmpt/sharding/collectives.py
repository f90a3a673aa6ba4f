"""The collectives inside one trip through the model, as its layouts call for them, and how the ranks end that trip."""

from collections.abc import Hashable, Sequence
from typing import NoReturn

from fmpt.runtime.pool import Pool
from fmpt.sharding.comm.agree import raise_together, stand_in
from fmpt.sharding.comm.group import ALONE, Group
from fmpt.sharding.comm.orders import LearntOrders, path_digest, prefetched
from fmpt.sharding.comm.sequencer import Kind, Op, Sequencer
from fmpt.sharding.comm.spare import Spare
from fmpt.sharding.comm.tally import Tally
from fmpt.sharding.flat import Flat
from fmpt.sharding.mesh import GRID
from fmpt.sharding.tensor.grid import GridStandIn
from fmpt.sharding.zero.gather import Gatherer


class Collectives:
    """`needs` are those that the call is expected to make, and `learnt` says that an earlier call made them.

    Every handler exists from the start, so a rank that fails before it has bound a weight can still follow the others.
    With `stage`, only those ranks make the same collectives, and they need no weights but their own.
    """

    def __init__(
        self,
        world: Group,
        models: Sequence[Flat],
        pool: Pool,
        spare: Spare,
        needs: Sequence[Op],
        learnt: bool,
        stage: Group | None = None,
    ) -> None:
        self.world = world
        if world.size == 1:
            self.sequencer = Sequencer(world, ALONE, (), learnt)
            return
        layout = models[0].layout
        self.sequencer = Sequencer(stage or world, layout.mesh.group(*GRID), prefetched(needs, layout.overlap), learnt)
        self.gatherer = Gatherer(models, self.sequencer, pool, spare, borrows=stage is None)
        self.sequencer.handlers = {Kind.GATHER: self.gatherer, Kind.SPLIT: GridStandIn(layout.mesh, layout.device)}

    def end_microbatch(self) -> None:
        if self.world.size > 1:
            self.gatherer.end_microbatch()

    def finish(self, numbers: Sequence[float]) -> Tally:
        """Serve the other ranks until all are done. Gives the tally of their numbers."""
        if self.world.size == 1:
            return Tally.of(numbers)
        tally = self.sequencer.finish([path_digest(self.sequencer.used), *numbers])
        self._took_one_path = tally.agreed(0)
        self.gatherer.drop()
        self.sequencer.close()
        return tally.after(1)

    def teach(self, orders: LearntOrders, key: Hashable) -> None:
        """After `finish`: keep for calls of this `key` what the layout could not predict, if that will help."""
        sequencer = self.sequencer
        if sequencer.mispredicted and orders.get(key) is not None:
            orders.distrust(key)
        elif self._took_one_path and (sequencer.mispredicted or sequencer.grid.size > 1):
            orders.learn(key, sequencer.used)

    def fail(self, call: str, error: BaseException) -> NoReturn:
        """Follow the other ranks to their next vote, and raise with them."""
        try:
            stand_in(self.world, self.sequencer.give_up, error)
        finally:
            self.sequencer.close()
        raise_together(self.world, call, error)

"""The collectives of a call in which each stage goes its own way, and how all stages end that call."""

from collections.abc import Sequence
from typing import NoReturn

from fmpt.runtime.pool import Pool
from fmpt.sharding.collectives import Collectives
from fmpt.sharding.comm.agree import PeerFailed, raise_together, stand_in
from fmpt.sharding.comm.sequencer import Op
from fmpt.sharding.comm.spare import Spare
from fmpt.sharding.comm.tally import Tally
from fmpt.sharding.flat import Flat
from fmpt.sharding.mesh import STAGE
from fmpt.sharding.pipeline import turns
from fmpt.sharding.pipeline.absent import Missing
from fmpt.sharding.pipeline.neighbours import neighbours

_DONE, _STOPPED, _MISSED, _FAILED = range(4)  # how a rank has ended. The worst counts.


class StageCollectives(Collectives):
    """The sequencer has only the ranks of this stage. All ranks meet in one more vote at the end."""

    def __init__(
        self, models: Sequence[Flat], pool: Pool, spare: Spare, needs: Sequence[Op], learnt: bool, microbatches: int
    ) -> None:
        self._layout = layout = models[0].layout
        super().__init__(layout.mesh.world, models, pool, spare, needs, learnt, layout.mesh.group(*STAGE))
        self.before, self.after = neighbours(layout.mesh, layout.device, microbatches)
        self._neighbours = list(filter(None, [self.before, self.after]))
        self._worst: float | None = None

    def end_turn(self) -> None:
        self.gatherer.drop()
        if turns.votes_after_each(self._layout):
            self.sequencer.go_on()

    def finish(self, numbers: Sequence[float]) -> Tally:
        super().finish(())
        tally = self._meet(_DONE, numbers)
        if self._worst != _DONE:
            raise PeerFailed("another stage failed")
        return tally

    def fail(self, call: str, error: BaseException) -> NoReturn:
        if self._worst is None:
            try:
                stand_in(self.world, self._wind_down, error)
            finally:
                self.sequencer.close()
            self._meet(
                _STOPPED if isinstance(error, PeerFailed) else _MISSED if isinstance(error, Missing) else _FAILED
            )
        if self._worst != _MISSED:
            raise_together(self.world, call, error)
        own = [(error.microbatch, str(error))] if isinstance(error, Missing) else []
        number, message = self.world.union(own)[0]
        missing = Missing(message)
        missing.microbatch = number
        raise missing

    def _wind_down(self) -> None:
        for neighbour in self._neighbours:
            neighbour.abandon()
        self.sequencer.give_up()
        for neighbour in self._neighbours:
            neighbour.drain()

    def _meet(self, ending: int, numbers: Sequence[float] = ()) -> Tally:
        for neighbour in self._neighbours:
            neighbour.close()
        tally = self.world.poll([ending, *numbers])
        self._worst = tally.most[0]
        return tally.after(1)

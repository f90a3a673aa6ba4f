"""Keeps the data ranks' gathers and reductions in one order, whatever path each rank takes through the model.

A call is a series of phases, and each phase has a tape: the collectives in the order that the layout predicts. Every
rank plays the whole tape, with zeros if it has nothing to give, so no vote is needed while predictions hold. A rank
that needs something which is not ahead on the tape plays the rest, and then the ranks vote for each further
collective until all are done. The tape depends on the layout alone, so the order of additions never depends on
earlier steps.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fmpt.sharding.agree import PeerFailed
from fmpt.sharding.group import Group

FAILED, GATHER, REDUCE, DONE = range(4)  # in a vote, the least wins


class Op(NamedTuple):
    kind: int
    model: int = 0  # 0 is the state being stepped; states among the arguments follow
    target: int = 0  # the unit to gather, or the bucket to reduce


class Tape:
    def __init__(self, group: Group, phases: Iterable[Sequence[Op]]) -> None:
        self.group = group
        self.players: dict[tuple[int, int], Callable[[int], None]] = {}  # by (kind, model)
        self.ahead: deque[Op] = deque()
        self._counts: dict[Op, int] = {}  # of those ahead
        self._phases = iter(phases)
        self._failed = False
        self._next_phase()

    def need(self, op: Op) -> None:
        """Return once `op` has been started on this rank."""
        if self._counts.get(op):
            while self.advance() != op:
                pass
        else:
            self._vote_for(op)

    def advance(self) -> Op:
        """Start the next collective on the tape."""
        op = self.ahead.popleft()
        self._counts[op] -= 1
        self.players[op.kind, op.model](op.target)
        return op

    def end_phase(self) -> None:
        """Serve the other ranks until all have ended this phase."""
        if self._running:
            self._vote_for(Op(DONE))
            self._next_phase()

    def close(self, failed: bool) -> None:
        """Serve the other ranks through all remaining phases, or tell them to stop."""
        try:
            if failed and self._running:
                self._vote_for(Op(FAILED))
            while self._running:
                self.end_phase()
        except PeerFailed:
            pass  # the caller learns why from the outcome that all ranks share

    def _next_phase(self) -> None:
        phase = next(self._phases, None)
        self._running = phase is not None
        for op in phase or ():
            self.ahead.append(op)
            self._counts[op] = self._counts.get(op, 0) + 1

    def _vote_for(self, wanted: Op) -> None:
        while self.ahead:
            self.advance()
        while not self._failed:
            winner = Op(*map(int, min(self.group.poll(wanted)())))
            self._failed = winner.kind == FAILED
            if winner.kind in (GATHER, REDUCE):
                self.players[winner.kind, winner.model](winner.target)
            if winner == wanted and not self._failed:
                return
        raise PeerFailed("another rank failed")

"""Keeps the collectives of one call in one order on all ranks, whatever path each takes, and if one of them fails.

A call starts with an expected order, and every rank joins every collective in it: with zeros where it has nothing to
give, and with dummies once it has failed. So while that order holds, the only vote is the one that ends the call. A
rank that needs an unexpected collective first finishes the expected ones. From then on, the ranks vote for each
collective before it starts.

Tensor-parallel collectives have the sizes of activations, which only an earlier call can predict. Without that, the
ranks of a *team* announce every collective to each other before they start it. A team is one grid, or under context
parallelism one for each part of the positions. Those may take different paths between their exchanges, as through
experts, so they always announce, and each joins the all-gathers and reductions that another needs.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple, Protocol

from fmpt.errors import ModelError, RankError
from fmpt.sharding.comm.group import Group, VoteResult
from fmpt.sharding.comm.vote import DummyCollective, PeerFailed, digest

_PARTED = "another rank failed or took another path"


class Kind(IntEnum):
    """What an `Op` does. In a vote, the least wins."""

    FAILED = 0
    ANNOUNCE = 1  # from now on, teams announce their collectives
    DISPATCH = 2  # tokens travel to their experts and back. A rank that is behind so catches up with the others.
    GATHER = 3
    BORROW = 4  # an all-gather for all stages, where they are in lockstep
    REDUCE = 5
    HANDOVER = 6  # an exchange between those stages
    MEET = 7  # a vote that the loss itself asks for
    DONE = 8
    SPLIT = 9  # a tensor-parallel collective, which is never voted for
    EXCHANGE = 10  # likewise, one among the ranks that share a row's positions


class Op(NamedTuple):
    """One entry in the order of a call: a collective or a vote."""

    kind: int
    model: int = 0  # 0 is the state being stepped; states among the arguments follow
    target: int = 0  # the unit to all-gather, or the bucket to reduce
    message: Hashable = None  # what a split or an exchange sends

    @property
    def ballot(self) -> int:
        """This op as one number for a vote, without its message."""
        return self.kind << 48 | self.model << 32 | self.target

    @classmethod
    def of_ballot(cls, ballot: int) -> "Op":
        """Give the op that a `ballot` stands for."""
        return cls(kind=ballot >> 48, model=ballot >> 32 & 0xFFFF, target=ballot & 0xFFFFFFFF)


FAILED = Op(Kind.FAILED)
ANNOUNCE = Op(Kind.ANNOUNCE)
DISPATCH = Op(Kind.DISPATCH)
MEET = Op(Kind.MEET)
DONE = Op(Kind.DONE)


class Handler(Protocol):
    """Carries out the collectives of one kind."""

    def start(self, op: Op) -> None:
        """Start the collective. If this raises, nothing was sent."""

    def issue_dummy(self, op: Op) -> None:
        """Take part in it with worthless values, in as little memory as can be."""

    def drop(self) -> None:
        """Wait for what is in flight, and free all buffers."""


class Sequencer:
    """Decides when each collective of one call starts. `handlers` carry them out."""

    def __init__(self, world: Group, team: Group, order: Iterable[Op], knows_splits: bool, grids: int = 1) -> None:
        self.world = world
        self.team = team
        self._grids = grids  # in the team
        self.handlers: dict[int, Handler] = {}  # by kind
        self._later = deque(order)  # each DONE in it ends a part of the call, with a vote
        self.ahead = self._next_part()
        self.used: list[Op] = []  # what this rank had a use for, from which a later call's order can be made
        self.mispredicted = False  # the order was not enough. All ranks agree on this.
        self._announcing = self._starts_announcing = grids > 1 or (team.size > 1 and not knows_splits)
        self._splits = 0  # collectives on activations, made with real values
        self.completed_splits = 0  # those of them that have not raised
        self.has_sent_dummy_activations = False
        self._skipped_a_split = False
        self._last_answers: Callable[[], object] | None = None  # waits for the answers to its last announcement
        self._committed: DummyCollective | None = None  # for the collective that the other ranks are in
        self._failed = self._ended = self.is_closed = False

    def upcoming(self, kind: Kind) -> Op | None:
        """Give the next collective of this kind, if only all-gathers and reductions come before it."""
        for op in self.ahead:
            if op.kind == kind:
                return op
            if op.kind not in (Kind.GATHER, Kind.REDUCE):
                break
        return None

    def start_early(self, op: Op) -> None:
        """Start an `upcoming` collective, or one that another grid needs first."""
        self._require_in_step()
        if self._grids > 1 and not self._propose(op):
            return
        self._reach(op)
        self._issue(op)

    def need(self, op: Op) -> None:
        """Start an all-gather, a reduction or a dispatch, wherever it is in the order."""
        if not self._advance_to(op):
            self._vote_for(op)
        self._issue(op)

    @contextlib.contextmanager
    def split(self, message: Hashable, kind: Kind = Kind.SPLIT) -> Iterator[None]:
        """Open the scope of one collective on activations, which the caller makes."""
        op = Op(kind, message=message)
        self._advance_to(op)
        if self._grids == 1:
            self.used.append(op)
        self._splits += 1
        with self.committed(functools.partial(self._issue_dummy_split, op)):
            yield
        self.completed_splits += 1

    def _issue_dummy_split(self, op: Op) -> None:
        self.has_sent_dummy_activations = True
        self.handlers[op.kind].issue_dummy(op)

    def meet(self, what: object, **numbers: float) -> VoteResult:
        """Wait until every rank has come here for the same `what`. Gives the vote on their numbers."""
        numbers = {"purpose": digest(repr(what)), **numbers}
        while True:
            if self._advance_to(MEET):
                result = self.world.all_reduce_host(ballot=MEET.ballot, **numbers)
            else:
                result = self._vote_for(MEET, **numbers)
            if result.agreed("ballot"):  # else a rank was only passing through, and will come again
                break
        if not result.agreed("purpose"):
            raise PeerFailed(_PARTED)
        self.used.append(MEET)
        return result

    @contextlib.contextmanager
    def committed(self, dummy: DummyCollective) -> Iterator[None]:
        """Open the scope of a collective that others are committed to. If it raises, `give_up` issues `dummy`."""
        self._committed = dummy
        yield
        self._committed = None

    def finish(self, **numbers: float) -> VoteResult:
        """Serve the other ranks until all are done. Gives the vote on their numbers."""
        self._require_in_step()
        if not self._announcing:
            self._issue_the_rest()
            wanted = ANNOUNCE if self._skipped_a_split else DONE
            result = self._vote_for(wanted, **numbers)
        if self._grids > 1:
            self._announce(DONE)
        if self._announcing:
            self._last_answers = self._start_announcing(DONE)
            self._issue_the_rest()
            self._last_answers()
            result = self._vote_for(DONE, **numbers)
        return result

    def go_on(self) -> None:
        """End one part of the call as `finish` would, and start the next."""
        self.finish()
        self.used.append(DONE)
        self.ahead = self._next_part()
        self._announcing = self._starts_announcing
        self._skipped_a_split = False
        self._last_answers = None

    def give_up(self) -> None:
        """Follow the other ranks to their next vote after an error, and tell them there."""
        self._failed = True
        if self._announcing and not self._last_answers and not self._ended:
            self._last_answers = self._start_announcing(FAILED)
        for handler in self.handlers.values():
            handler.drop()
        if self._ended:
            return
        if self._committed:
            self._committed()
        self._issue_the_rest()
        with contextlib.suppress(PeerFailed):
            if self._last_answers:
                self._last_answers()
        self.world.all_reduce_host(ballot=FAILED.ballot)

    def close(self) -> None:
        """End the call. The handlers refer back to this, and a cycle would keep their buffers alive."""
        self.handlers.clear()
        self.is_closed = True

    def _next_part(self) -> deque[Op]:
        part: deque[Op] = deque()
        while self._later:
            op = self._later.popleft()
            if op == DONE:
                break
            part.append(op)
        return part

    def require_open(self) -> None:
        """Refuse a weight that has outlived the call."""
        if self.is_closed:
            raise ModelError("A sharded or split weight was used after its call had ended. Keep a clone of it.")

    def _require_in_step(self) -> None:
        """The model may have caught an error of ours and gone on, as code that retries on a lack of memory does."""
        self.require_open()
        if self._committed:
            raise RankError("The model caught an error from inside a collective. Let it pass, and catch it outside.")
        if self._ended or self._last_answers:
            raise PeerFailed(_PARTED)

    def _advance_to(self, op: Op) -> bool:
        """Follow the order up to `op`, and tell whether it may start. If the order has run out, it must win a vote."""
        self._require_in_step()
        if self._announcing:
            self._announce(op)
            return op.kind >= Kind.SPLIT or self._reach(op)
        if self._reach(op):
            return True
        if self.team.size == 1:
            return False
        self._vote_for(ANNOUNCE)
        return self._advance_to(op)

    def _reach(self, op: Op) -> bool:
        """Issue what comes before `op`, and take it off the order. Past a skipped split, the order is worthless."""
        while self.ahead:
            first = self.ahead.popleft()
            if first == op and not self._skipped_a_split:
                return True
            self._issue(first)
        return False

    def _issue_the_rest(self) -> None:
        while self.ahead:
            self._issue(self.ahead.popleft())

    def _issue(self, op: Op) -> None:
        if op == MEET:
            self.world.all_reduce_host(ballot=DONE.ballot)
            return
        handler = self.handlers[op.kind]
        self._skipped_a_split |= op.kind == Kind.SPLIT
        if self._failed:
            self.has_sent_dummy_activations |= op.kind == Kind.SPLIT
            handler.issue_dummy(op)
            return
        with self.committed(functools.partial(handler.issue_dummy, op)):
            handler.start(op)

    def _vote_for(self, wanted: Op, **numbers: float) -> VoteResult:
        """Vote until `wanted` wins, or ANNOUNCE does, and issue the other winners."""
        while True:
            result = self.world.all_reduce_host(ballot=wanted.ballot, **numbers)
            winner = Op.of_ballot(int(result.min("ballot")))
            self.mispredicted |= winner != DONE
            self._announcing |= winner == ANNOUNCE
            self._ended = winner == FAILED or (winner == MEET and not result.agreed("ballot"))
            if self._ended:
                raise PeerFailed(_PARTED)
            if winner in (wanted, ANNOUNCE):
                return result
            self._issue(winner)

    def _announce(self, op: Op) -> None:
        while not self._propose(op):
            pass

    def _propose(self, op: Op) -> bool:
        """Announce `op` once, and tell whether it is next. If another grid's is, join that or let it pass."""
        try:
            winner = self._start_announcing(op)()
        except PeerFailed:
            self._last_answers = lambda: None  # the whole team has seen the difference, and announces nothing more
            raise
        if winner.ballot == op.ballot:
            return True
        if winner.kind != Kind.SPLIT:
            if not self._reach(winner):
                self._vote_for(winner)
            self._issue(winner)
        return False

    def _start_announcing(self, op: Op) -> Callable[[], Op]:
        """Give a function that waits for the rest of the team, and gives what is next."""
        answers = self.team.announce(op.ballot, digest(repr(op.message)), self._splits)
        return lambda: _next_of_a_team(answers(), self._grids)


def _next_of_a_team(answers: list[list[float]], grids: int) -> Op:
    """Choose among the announcements of a team's ranks, or raise if they have parted."""
    size = len(answers) // grids
    leaders = answers[::size]
    if any(answer != leaders[rank // size] for rank, answer in enumerate(answers)):
        raise PeerFailed(_PARTED)
    wishes = {(int(ballot), message) for ballot, message, _ in leaders}
    ballots = [ballot for ballot, _ in wishes]
    first = Op.of_ballot(min(ballots))
    if len(wishes) == 1 or first.kind in (Kind.DISPATCH, Kind.GATHER, Kind.BORROW, Kind.REDUCE):
        return first
    if first != FAILED and Op(Kind.SPLIT).ballot in ballots:
        return Op(Kind.SPLIT)
    raise PeerFailed(_PARTED)

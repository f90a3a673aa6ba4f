"""Votes: the ranks check that they agree, and if one raises, all do. None is left waiting."""

import contextvars
import itertools
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from enum import IntEnum
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, Self

from fmpt import errors
from fmpt.errors import BatchError, ConfigError, RankError
from fmpt.runtime import exhaustion, interrupts
from fmpt.runtime.batch import checksum, shapes
from fmpt.sharding.comm.connections import Disconnected
from fmpt.sharding.comm.group import ALONE, Group, VoteResult
from fmpt.sharding.comm.mesh import READERS, Mesh

_VOTES_WHILE_A_SIGNAL_SPREADS = 20
# Takes this rank's part in some collectives, without the values that they were for.
DummyCollective = Callable[[], object]

_pending_collectives: contextvars.ContextVar[deque[DummyCollective]] = contextvars.ContextVar("fmpt_pending")


class Standing(IntEnum):
    """What a rank does when it finds others in a different call. The highest stays, and the others raise its error."""

    PASSING = 0  # it is at a collective of a few ranks, and goes on once those are there
    PLAIN = 1
    HANDLING = 2  # it is in an `except` or `finally` block
    STOPPING = 3
    LEAVING = 4


class Position(NamedTuple):
    """Where a rank is, as it tells the others when they have not agreed."""

    call: str
    line: str = ""  # of the script, if that matters
    handled: Sequence[str] = ()  # the error that has brought it here, as `described`
    needs: Sequence[int] = ()  # the ranks of a `PASSING` rank's collective


class Vote:
    """A scope that all ranks leave together, by one vote, and with an error if any of them raised one.

    Ranks must be in the same `call`, and leave equal lines in `same`. Up to 14 numbers travel with the vote, and
    are then in `result`. With `only_errors`, a rank that succeeds does not vote, and one that fails joins the
    others' next.
    """

    standing = Standing.PLAIN

    def __init__(self, group: Group, call: str, only_errors: bool = False) -> None:
        self.group = group
        self.call = call
        self.only_errors = only_errors
        self.same = ""
        self._numbers: dict[str, float] = {}

    def submit(self, **numbers: float) -> None:
        """Have these numbers reduced over the ranks when the scope ends."""
        self._numbers = numbers

    def position(self) -> Position:
        """Say where this rank is."""
        return Position(self.call)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self.group.size == 1 or (self.only_errors and error is None):
            self.result = ALONE.all_reduce_host(**self._numbers)
            return
        if isinstance(error, interrupts.Forced):
            self.group.connections.hang_up()  # it may have broken into a collective
        if error is not None and not isinstance(error, interrupts.shared_errors()):
            return
        if is_known_to_all(error, self.group):
            return
        _issue_pending(self.group, error)
        while True:
            self.result = result = self._vote(error)
            interrupts.note_vote(result.max("signal"))
            if result.agreed("call") and result.agreed("same") and not result.any("failed"):
                return
            reports = _reports(self.group, self.position(), error, self.same)
            passing = _passing(reports)
            if self.group.rank in passing:
                return
            if not passing and (error is not None or not self._stays(result)):
                raise _failure(self.group, reports, error)

    def _stays(self, result: VoteResult) -> bool:
        """The others raise this rank's error, and so come to the same handler."""
        if result.agreed("call") or result.agreed("standing"):
            return False
        return Standing.PLAIN < self.standing == result.max("standing")

    def _vote(self, error: BaseException | None) -> VoteResult:
        """Ctrl-C may find one rank between two calls, and another in the second. That one leaves it, to catch up."""
        votes_left = _VOTES_WHILE_A_SIGNAL_SPREADS
        while True:
            own = interrupts.own()
            result = self.group.all_reduce_host(
                failed=error is not None,
                call=digest(self.call),
                same=digest(self.same),
                signal=own,
                standing=int(self.standing),
                **self._numbers,
            )
            if result.any("failed") or result.agreed("call") or not votes_left:
                return result
            if not result.min("standing") == result.max("standing") == Standing.PLAIN:  # which explains the difference
                return result
            if own:
                raise interrupts.stop_for(own)
            if result.any("signal"):  # the rank that leaves will count from the start, in its next call
                votes_left = _VOTES_WHILE_A_SIGNAL_SPREADS
                continue
            votes_left -= 1
            time.sleep(interrupts.SPREAD / _VOTES_WHILE_A_SIGNAL_SPREADS)


class Transaction(Vote):
    """A `Vote` with collectives inside. Other ranks go on into them if this one fails, so it must follow.

    `pending_collectives` has a dummy for each, in order. Code that starts the real one removes its dummy. Those that
    are left run before any vote, so a rank that votes early meets the others there.
    """

    def __enter__(self) -> Self:
        if self.group.size > 1:
            _issue_pending(self.group, None)  # those of a call in which this one is nested
        self.pending_collectives: deque[DummyCollective] = deque()
        self._token = _pending_collectives.set(self.pending_collectives)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            super().__exit__(kind, error, trace)
        finally:
            _pending_collectives.reset(self._token)


class RowCheck:
    """Checks that the ranks which compute on the same rows were given the same rows.

    `balance` adds up to 0 over ranks that agree. `shapes` tells apart calls whose split tensors differ in size.
    """

    def __init__(self, mesh: Mesh, batch: Any, args: Any = ()) -> None:
        self.mesh = mesh
        self._mark = self.balance = self.shapes = 0
        if mesh.ranks > mesh.data_ranks:
            self._mark = digest(repr((mesh.data_rank, checksum(batch))))
            self.balance = mesh.balance(self._mark, *READERS)
        if mesh.tp > 1:
            self.shapes = digest(repr((mesh.rank, shapes([batch, args]))))

    def require_alike(self, total_balance: float) -> None:
        """Raise on every rank, naming two that differ, unless the vote's sum of `balance` was 0."""
        if not total_balance:
            return
        marks = self.mesh.world.all_gather_object(self._mark)
        sizes = {"pp": self.mesh.stages, "cp": self.mesh.cp, "tp": self.mesh.tp}
        setting = next(name for name, size in sizes.items() if size > 1)
        for first, *others in self.mesh.members(*READERS):
            for rank in others:
                if marks[rank] != marks[first]:
                    raise BatchError(
                        f"Ranks {first} and {rank} must compute on the same rows under {setting}=, but passed "
                        "different rows. Use step.shard(batch), or give the sampler step.data_rank and step.data_ranks."
                    )


class PeerFailed(RankError):
    """Unwinds this rank's model because another rank has failed. That rank's error is raised in its place."""

    position: Position | None = None  # of this rank, if it was waiting for the others


def is_echo(error: BaseException) -> bool:
    """Tell whether this error only reports what happened on another rank."""
    return isinstance(error, Disconnected) or hasattr(error, "echo_of")


def digest(text: str) -> int:
    """Hash `text` to 32 bits, which a vote carries exactly."""
    return zlib.crc32(text.encode())


def _issue_pending(group: Group, error: BaseException | None) -> None:
    pending_collectives = _pending_collectives.get(None)
    while pending_collectives:
        issue_dummy(group, pending_collectives.popleft(), error)


def issue_dummy(group: Group, action: DummyCollective, error: BaseException | None) -> None:
    """Run the collectives that the other ranks are waiting for, after `error` if there was one."""
    if error is not None and exhaustion.is_out_of_memory(error):
        exhaustion.free_frames(error)
    or_hang_up(group, action, error)


def or_hang_up(group: Group, action: DummyCollective, error: BaseException | None = None) -> None:
    """Run collectives that have no dummy. If that fails, hang up, so that the others do not wait for ever."""
    try:
        action()
    except Exception as second:
        if group.size == 1:
            raise
        group.connections.hang_up()
        failure = error or second
        failure.add_note("This rank could not tell the others, and has disconnected from them. Restart the job.")
        vars(failure)["known_after"] = group.connections.vote_count
        raise failure from None


def is_known_to_all(error: BaseException | None, group: Group) -> bool:
    """Tell whether every rank is raising already. An error raised again after a later vote is news again."""
    if isinstance(error, Disconnected | interrupts.Forced) or hasattr(error, "is_a_held_signal"):
        return True
    return getattr(error, "known_after", None) == group.connections.vote_count


def described(error: BaseException | None) -> Sequence[str]:
    """Give an error's kind and message for other ranks, and a last word that sorts first causes before echoes."""
    if error is None or isinstance(error, PeerFailed):
        return ()
    return type(error).__name__, str(error), "echo" * is_echo(error)


class _Report(NamedTuple):
    position: Position
    failure: Sequence[str]  # inside the call, as `described`
    same: str
    lacks_memory: bool
    would_retry: bool


def raise_together(group: Group, call: str, error: BaseException | None, same: str = "") -> NoReturn:
    """Raise on every rank what went wrong on any. A rank that failed raises its own error."""
    position = Position(call)
    if isinstance(error, PeerFailed) and error.position:
        position = error.position
    raise _failure(group, _reports(group, position, error, same), error)


def news_of(group: Group, position: Position) -> BaseException:
    """Give the error that tells of what some rank is handling. Collective."""
    return _failure(group, _reports(group, position, None, ""), None)


def _reports(group: Group, position: Position, error: BaseException | None, same: str) -> list[_Report]:
    would_retry = exhaustion.would_retry.get() and isinstance(error, Exception | None)
    own = _Report(position, described(error), same, exhaustion.is_out_of_memory(error), would_retry)
    reports = []
    for where, *rest in group.all_gather_object(own):
        reports.append(_Report(Position(*where), *rest))
    return reports


def _passing(reports: Sequence[_Report]) -> set[int]:
    """Find the ranks at a collective to which all of its group have come. None goes on if any rank is in trouble."""
    passing: set[int] = set()
    for rank, (position, failure, *_) in enumerate(reports):
        if failure or (position.handled and not position.needs):
            return set()
        members = [reports[member].position for member in position.needs]
        if members and all((other.call, other.needs) == (position.call, position.needs) for other in members):
            passing.add(rank)
    return passing


def _failure(group: Group, reports: Sequence[_Report], error: BaseException | None) -> BaseException:
    """Where all would retry, a lack of memory comes before other errors, since those will come again."""
    lacking = [rank for rank, report in enumerate(reports) if report.lacks_memory]
    all_retry = bool(lacking) and all(report.would_retry for report in reports)
    failure = error
    if all_retry and group.rank not in lacking:
        first = reports[lacking[0]]
        failure = _echo(lacking[0], f"in {first.position.call}", first.failure)
    if failure is None or isinstance(failure, PeerFailed):
        failure = _explained(reports, reports[group.rank].position.call)
    vars(failure)["all_retry"] = all_retry
    vars(failure)["known_after"] = group.connections.vote_count
    return failure


def _explained(reports: Sequence[_Report], call: str) -> BaseException:
    for rank, (position, failure, *_) in enumerate(reports):
        if failure:
            return _echo(rank, f"in {position.call}", failure)
    handling = [rank for rank, report in enumerate(reports) if report.position.handled]
    if handling:
        first = min(handling, key=lambda rank: reports[rank].position.handled[-1])
        return _echo(first, f"before {_place(reports[first].position)}", reports[first].position.handled)
    for rank, report in enumerate(reports):
        if report.position.call != reports[0].position.call:
            return _apart(reports[0].position, rank, report.position)
    for rank, report in enumerate(reports):
        pairs = itertools.zip_longest(reports[0].same.splitlines(), report.same.splitlines(), fillvalue="nothing")
        for ours, theirs in pairs:
            if ours != theirs:
                return ConfigError(
                    f"The ranks differ in {call}: rank 0 has {ours} where rank {rank} has {theirs}. "
                    "Build the same model and the same step on every rank."
                )
    return RankError(
        f"The ranks took different paths in {call}: one reached a collective inside the model that another never "
        "did. The ranks of a tensor-parallel group must take one path, so branch only on the batch and on torch's "
        "random numbers. For fmpt.gather, every rank needs rows and must call it."
    )


def _apart(first: Position, rank: int, other: Position) -> RankError:
    if first.line or other.line:
        return RankError(
            f"Rank 0 is in {_place(first)} while rank {rank} is in {_place(other)}. Each needs all ranks. Do it on "
            "every rank, outside any `if rank == 0`, and give all ranks the same number of batches."
        )
    return RankError(
        f"Rank 0 called {first.call} while rank {rank} called {other.call}. Every rank must make the same calls. "
        "If one rank's loader ended early, give all ranks the same number of batches or use fmpt.fit."
    )


def _place(position: Position) -> str:
    if position.line:
        return f"{position.call} ({position.line})"
    return position.call


def _echo(rank: int, when: str, description: Sequence[str]) -> BaseException:
    kind, message, _ = description
    ours = getattr(errors, kind, None)
    echo: BaseException
    if kind == "KeyboardInterrupt":
        echo = KeyboardInterrupt(f"on rank {rank}")
    elif isinstance(ours, type) and issubclass(ours, errors.Error):
        echo = ours(f"On rank {rank}: {message}")
    else:
        echo = RankError(f"Rank {rank} raised {kind} {when}: {message}".removesuffix(": "))
    vars(echo)["echo_of"] = rank
    return echo

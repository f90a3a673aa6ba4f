"""How ranks fail together: a rank that raises tells the others, and none is left waiting."""

import itertools
import zlib
from collections.abc import Sequence
from types import TracebackType
from typing import NoReturn

from fmpt import errors
from fmpt.errors import ConfigError, RankError
from fmpt.sharding.group import Disconnected, Group

_NUMBERS = 4


class PeerFailed(RankError):
    """Unwinds this rank's model because another rank has failed. That rank's error is raised in its place."""


def is_echo(error: BaseException) -> bool:
    """Whether this error only reports what happened on another rank."""
    return isinstance(error, Disconnected) or hasattr(error, "echo_of")


def digest(text: str) -> int:
    return zlib.crc32(text.encode())


class Together:
    """A scope of local work that all ranks leave together, and with an error if any of them raised one.

    Ranks must be in the same `call`, and leave equal lines in `same`. Up to four `numbers` travel with the vote:
    afterwards `rows` holds every rank's.
    """

    def __init__(self, group: Group, call: str) -> None:
        self.group, self.call = group, call
        self.same = ""
        self.numbers: Sequence[float] = ()
        self.rows: list[Sequence[float]] = []

    def __enter__(self) -> "Together":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self.group.size == 1 or isinstance(error, Disconnected) or not isinstance(error, Exception | None):
            self.rows = [self.numbers]
            return
        head = [error is not None, digest(self.call), digest(self.same)]
        rows = self.group.poll([*head, *self.numbers, *[0] * (_NUMBERS - len(self.numbers))])()
        if error is not None or any(row[:3] != head for row in rows):
            raise_together(self.group, self.call, error, self.same)
        self.rows = [row[3:] for row in rows]


def raise_together(group: Group, call: str, error: Exception | None, same: str = "") -> NoReturn:
    """Raise on every rank what went wrong on any. A rank that failed raises its own error."""
    own = None if isinstance(error, PeerFailed) else error
    calls, failures, sames = zip(*group.share([call, own and [type(own).__name__, str(own)], same]), strict=True)
    if own is not None:
        raise own
    for rank, failure in enumerate(failures):
        if failure:
            kind = getattr(errors, failure[0], None)
            foreign = RankError(f"Rank {rank} raised {failure[0]} in {calls[rank]}: {failure[1]}")
            echo = kind(f"On rank {rank}: {failure[1]}") if isinstance(kind, type) else foreign
            vars(echo)["echo_of"] = rank
            raise echo
    for rank, other in enumerate(calls):
        if other != calls[0]:
            raise RankError(
                f"Rank 0 called {calls[0]} while rank {rank} called {other}. Every rank must make the same calls. "
                "If one rank's loader ended early, give all ranks the same number of batches or use fmpt.fit."
            )
    for rank, other in enumerate(sames):
        for first, second in itertools.zip_longest(sames[0].splitlines(), other.splitlines(), fillvalue="nothing"):
            if first != second:
                raise ConfigError(
                    f"The ranks differ in {call}: rank 0 has {first} where rank {rank} has {second}. "
                    "Build the same model and the same step on every rank."
                )
    raise RankError(
        f"The ranks took different paths in {call}: one reached a collective inside the model that another never "
        "did. The ranks of a tensor-parallel group must take one path, so branch only on the batch and on torch's "
        "random numbers. For fmpt.gather, every rank needs rows and must call it."
    )


class Lockstep:
    """Guards collectives that the model itself makes. Each is announced first, so none waits for a rank that left."""

    def __init__(self, group: Group) -> None:
        self.group = group.beside

    def announce(self, what: object) -> None:
        row = [0, digest(repr(what)), 0, 0]
        if any(other != row for other in self.group.poll(row)()):
            raise PeerFailed("another rank left or took another path")

    def leave(self, numbers: Sequence[float]) -> None:
        """Say that this rank will announce nothing more, and pass on up to three numbers. This does not block."""
        self._farewell = [1, *numbers, 0, 0, 0][:4]
        self._answers = self.group.poll(self._farewell)

    def outcome(self) -> list[list[float]]:
        """Wait until every rank has left. Gives each one's numbers."""
        rows = self._answers()
        while not all(row[0] for row in rows):
            rows = self.group.poll(self._farewell)()
        return [row[1:] for row in rows]

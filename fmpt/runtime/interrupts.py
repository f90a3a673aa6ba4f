"""Holds Ctrl-C back until a call has ended, so that no state is half written and no rank is left in a collective.

Every vote tells the ranks whether one of them has had a signal. So all of them stop after the same call.
"""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

SPREAD = 1.0  # seconds within which a signal that was sent to all ranks has reached each
_INSISTING = 1.0  # a second Ctrl-C that comes sooner is the same one, from a held key or from a launcher
_SOON = 0.01


class Forced(KeyboardInterrupt):
    """A second Ctrl-C. It is raised wherever the program is."""


class _Hold:
    """What the outermost `held` scope of the main thread knows."""

    def __init__(self) -> None:
        self.depth = 0
        self.own = 0  # the signal that this process has had
        self.agreed = 0  # the signal that a vote has told of
        self.has_voted = False
        self.is_open = False
        self.is_stopping = False  # for a Ctrl-C that has been raised already
        self.is_prompt = False  # a Ctrl-C that no vote has carried is raised at the end all the same
        self.deferred: list[int] = []  # signals that have come, whose handlers are the program's own
        self._since = 0.0

    def defer(self, number: int, frame: FrameType | None) -> None:
        """Note a signal for the program's own handler. A second Ctrl-C is raised at once."""
        if number not in self.deferred:
            self._since = time.monotonic()
            self.deferred.append(number)
        elif number == signal.SIGINT and time.monotonic() - self._since > _INSISTING:
            raise Forced

    def receive(self, number: int, frame: FrameType | None) -> None:
        """Note a signal, as its handler. Raise at once for a second Ctrl-C, or inside `let_through`."""
        if self.own:
            if number == signal.SIGINT and time.monotonic() - self._since > _INSISTING:
                raise Forced
            return
        self._since = time.monotonic()  # first, since another signal may break in here
        self.own = number
        if self.is_open:
            raise stop_for(number)
        if number == signal.SIGINT:
            with contextlib.suppress(OSError):
                os.write(2, b"\nfmpt stops when this call has ended. Another Ctrl-C stops it at once.\n")


_hold = _Hold()
# While this has a member, a program's own handlers wait too. One that raised inside a vote would part the ranks.
deferring: set[object] = set()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_holding() -> bool:
    return _hold.depth > 0 and _in_main_thread()


class held:
    """A scope that holds Ctrl-C back and raises it at its end, unless the program has a handler of its own for that.

    With `termination`, SIGTERM is held too, and becomes `SystemExit`.
    """

    def __init__(self, termination: bool = False) -> None:
        self._termination = termination
        self._before: dict[int, Any] = {}

    def __enter__(self) -> None:
        global _hold
        if not _in_main_thread():
            return
        if not _hold.depth:
            _hold = _Hold()
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self._before[signal.SIGINT] = signal.signal(signal.SIGINT, _hold.receive)
        if self._termination:
            self._before[signal.SIGTERM] = signal.signal(signal.SIGTERM, _hold.receive) or signal.SIG_DFL
        if deferring and not _hold.depth:
            for number in {signal.SIGINT, signal.SIGTERM} - self._before.keys():
                if callable(signal.getsignal(number)):
                    self._before[number] = signal.signal(number, _hold.defer)
        _hold.depth += 1

    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> None:
        global _hold
        if not _in_main_thread():
            return
        _hold.depth -= 1
        try:
            if _hold.agreed and not _hold.depth:
                _wait_for_own()
        finally:
            for number, handler in self._before.items():
                if signal.getsignal(number) in (_hold.receive, _hold.defer):  # else the program has set a new one
                    signal.signal(number, handler)
        if _hold.depth:
            return
        ended = _hold  # a handler may open another
        for number in ended.deferred:
            signal.raise_signal(number)
        _hold = ended
        if _hold.is_stopping or isinstance(error, KeyboardInterrupt | SystemExit):
            return
        if _known_to_all():
            raise stop_for(_known_to_all())
        if _hold.own and (error is not None or _hold.is_prompt):
            raise stop_for(_hold.own)
        if _hold.own:
            # The other ranks have not heard of it, and return their results. This one must first return its own.
            threading.Timer(_SOON, signal.pthread_kill, (threading.get_ident(), _hold.own)).start()


def _wait_for_own() -> None:
    """A signal that is still on its way here would break into whatever all ranks do next, such as saving."""
    deadline = time.monotonic() + SPREAD
    while not _hold.own and time.monotonic() < deadline:
        time.sleep(_SOON)


def uninterrupted(function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` run inside `held`."""

    @functools.wraps(function)
    def inside_a_hold(*args: P.args, **kwargs: P.kwargs) -> T:
        with held():
            return function(*args, **kwargs)

    return inside_a_hold


@contextlib.contextmanager
def let_through() -> Iterator[None]:
    """Let Ctrl-C into the user's code, which may take long. Only a rank that is alone can leave it at any point."""
    if not _is_holding() or _hold.has_voted or _hold.depth > 1:
        yield
        return
    try:
        _hold.is_open = True
        stop_if_told()
        yield
    finally:
        _hold.is_open = False


def own() -> int:
    """Give the signal that this rank is holding back, or 0."""
    if _is_holding():
        return _hold.own
    return 0


def note_vote(number: float) -> None:
    """Record a vote's result: `number` is the greatest `own()` of the ranks."""
    if _is_holding():
        _hold.has_voted = True
        _hold.agreed = max(_hold.agreed, int(number))


def shared_errors() -> tuple[type[BaseException], ...]:
    """Give the kinds of errors that a rank tells the others of.

    An exit is among them only while no signal's handler can raise it in the middle of a collective.
    """
    if deferring:
        return Exception, KeyboardInterrupt, SystemExit
    return Exception, KeyboardInterrupt


def raise_promptly() -> None:
    """Have a Ctrl-C raised when this hold ends, even if no other rank has heard of it. The caller will tell them."""
    if _is_holding():
        _hold.is_prompt = True


def note_stopping() -> None:
    """Record that Ctrl-C is being raised already. If it comes to this rank only now, it is not raised again."""
    if _is_holding():
        _hold.is_stopping = True
        _hold.agreed = signal.SIGINT


def _known_to_all() -> int:
    if _hold.has_voted:
        return _hold.agreed
    return _hold.own


def told_to_stop() -> bool:
    """Tell whether a signal is being held back. After a vote, all ranks give the same answer."""
    return _is_holding() and bool(_known_to_all())


def stop_if_told() -> None:
    """Raise the signal that is being held back, if all ranks know of one."""
    if told_to_stop():
        raise stop_for(_known_to_all())


def stop_for(number: int) -> BaseException:
    """Make the exception that a signal is raised as. The ranks need no vote on it."""
    error: BaseException = SystemExit(128 + number)
    if number == signal.SIGINT:
        error = KeyboardInterrupt()
    vars(error)["is_a_held_signal"] = True
    return error

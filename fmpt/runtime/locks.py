"""A lock for threads that take turns at what belongs to the whole process, such as its random generators."""

import os
import sys
import threading
import time
from types import FrameType

from fmpt.errors import ConfigError
from fmpt.runtime import interrupts

PATIENCE = 60.0  # seconds for which the thread that has the lock may itself wait for another
_POLL = 0.05  # seconds


class WatchedLock:
    """A reentrant lock that is held around a user's code. Ctrl-C ends a wait for it, and so does a deadlock."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders: list[int] = []  # the thread that has it, once for each scope that it is in
        os.register_at_fork(after_in_child=self._forget_other_threads)

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            self._wait()
        self._holders.append(threading.get_ident())

    def __exit__(self, *error: object) -> None:
        self._holders.pop()
        self._lock.release()

    @property
    def is_held_here(self) -> bool:
        """Whether this thread has the lock."""
        return threading.get_ident() in self._holders

    def _wait(self) -> None:
        """Waits for as long as the holder works. If that is itself waiting, it may well be for this thread."""
        waiting_in = None
        since = time.monotonic()
        while not self._lock.acquire(timeout=_POLL):
            with interrupts.let_through():
                now_in = self._where_the_holder_waits()
            if now_in is None or now_in is not waiting_in:
                waiting_in = now_in
                since = time.monotonic()
            elif time.monotonic() - since > PATIENCE:
                raise ConfigError(
                    "Threads take turns to step, and the one whose turn it is has long been waiting for another "
                    "thread, perhaps this one. From inside a loss, call fmpt directly and not through a thread."
                )

    def _where_the_holder_waits(self) -> FrameType | None:
        """Give the frame in which the holder waits for an event, a queue, a future or a thread, if it does."""
        for thread in self._holders[:1]:
            frame = sys._current_frames().get(thread)
            if frame is not None and frame.f_globals is vars(threading):
                return frame
        return None

    def _forget_other_threads(self) -> None:
        """A forked process, such as a loader's worker, has only the thread that made it."""
        if threading.get_ident() not in self._holders:
            self._lock = threading.RLock()
            self._holders = []

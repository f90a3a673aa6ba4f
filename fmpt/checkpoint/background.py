"""Saves that go on beside training. A failure is raised by `wait`, by the next save or load, or at exit."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path


class Saving:
    """A save in the background."""

    def __init__(self, write: Callable[[], Path]) -> None:
        self._outcome: Path | BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(write,), name="fmpt.save")
        _unseen.append(self)
        self._thread.start()

    def _run(self, write: Callable[[], Path]) -> None:
        try:
            self._outcome = write()
        except BaseException as error:
            self._outcome = error

    def done(self) -> bool:
        """Tell whether `wait` would return at once."""
        return not self._thread.is_alive()

    def wait(self) -> Path:
        """Give the checkpoint's folder, once it is safe on the disk. Raises if the save failed."""
        self._thread.join()
        if self in _unseen:
            _unseen.remove(self)
        if not isinstance(self._outcome, Path):
            raise self._outcome or RuntimeError("the thread that saves ended without a result")
        return self._outcome


_unseen: list[Saving] = []


def finish() -> None:
    """Wait for the save in progress, if there is one."""
    while _unseen:
        _unseen[0].wait()


@atexit.register
def _report_at_exit() -> None:
    try:
        finish()
    except Exception:
        traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exception here would leave the exit status at 0

"""Changes to the whole process, such as a patch of torch or one of its flags, that last while any thread needs them."""

import contextlib
import threading
from collections.abc import Callable


class ProcessWide:
    """A scope that threads share. The first to come enters `make()`, and the last to go leaves it."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._users = 0
        self._entered = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._entered.enter_context(self._make())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._entered.close()

"""Finds out whether all ranks come to a read, for one that has an answer either way.

A vote cannot tell: a rank that does not come may have ended, or be waiting for a file that the reader will write. So
ranks sign in at the process group's store, and the first to give up on the others decides for all.
"""

import time
import traceback
import warnings

from fmpt._compat import default_store
from fmpt.sharding.comm.group import Group

PATIENCE = 5.0  # seconds, once for each place in a script that reads on some ranks only
_POLL = 0.0005


class Attendance:
    """Remembers where in a script the other ranks did not come, so as not to wait there again."""

    def __init__(self) -> None:
        self._missed: dict[int, tuple[object, str]] = {}  # by the stack: the count of votes, and the store's key

    def do_all_come(self, world: Group, name: str) -> bool:
        """Tell whether all ranks are reading the weight `name` now. All that do get one answer."""
        store = default_store()
        now = world.connections.votes
        stack = _script_stack()
        place = hash(tuple(stack))
        if place in self._missed:
            then, key = self._missed[place]
            were_only_late = then != now and store.add(key, 0) == world.size
            if not were_only_late:
                return False
            del self._missed[place]

        key = f"fmpt/read/{now}/{stack[:2]}/{name}"  # further out, a launcher may have started the ranks in other ways
        verdict = f"{key}/verdict"
        if store.add(key, 1) == world.size:
            store.compare_set(verdict, "", "all")
        deadline = time.monotonic() + PATIENCE
        while not store.check([verdict]) and time.monotonic() < deadline:
            time.sleep(_POLL)
        if store.compare_set(verdict, "", "some") == b"all":
            return True
        self._missed[place] = now, key
        warnings.warn(
            "Trained weights were read on some ranks only, which have them whole only in 16 bits. For exact values, "
            "read on all ranks, or inside `with attached.whole_weights():`.",
            stacklevel=2,
        )
        return False


def _script_stack() -> list[tuple[str, int]]:
    """List the functions and lines that have led here, from the innermost, without those of torch and fmpt."""
    stack = []
    for frame, line in traceback.walk_stack(None):
        package, _, _ = frame.f_globals.get("__name__", "").partition(".")
        if package not in ("torch", "fmpt"):
            stack.append((frame.f_code.co_name, line))
    return stack

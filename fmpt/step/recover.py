"""Keeps the newest state within reach of a caller who has been interrupted, and holds only an older one."""

import contextlib
from collections.abc import Iterator

from fmpt.errors import StateError
from fmpt.state import State, become, fields_of, is_alive, notes_of, require_state, static_of


def record_latest(old: State, new: State) -> None:
    """Let `recover` find `new` from `old`. Donated states share one record, so that they form no chain."""
    record = notes_of(old).setdefault("latest_state", [])
    record[:] = static_of(new), fields_of(new)  # not `new` itself, which is about to refer to the record
    if not is_alive(old):
        notes_of(new)["latest_state"] = record


def recover(state: State) -> State:
    """Find the newest state that came of `state`, by steps that donated or by a `fit` that raised. Else give itself."""
    record = notes_of(require_state(state, "fmpt.recover")).get("latest_state")
    newest = State(*record) if record else state
    if not is_alive(newest):
        raise StateError(
            "This state was donated, and the state that it became is not known: an update failed part of the way, or "
            "a changed copy was stepped. Recover from the state that the last step was given, or load a checkpoint."
        )
    return newest


@contextlib.contextmanager
def surviving_an_interrupt(state: State) -> Iterator[None]:
    """Have a donated `state` become the call's result, if an interrupt keeps the caller from receiving that."""
    try:
        yield
    except KeyboardInterrupt:
        if isinstance(state, State) and not is_alive(state):
            with contextlib.suppress(StateError):
                become(state, recover(state))
        raise

"""`Run`: what a callback of `fit` sees, and how it steers."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from fmpt.errors import ConfigError
from fmpt.loop.history import Recorder, Row
from fmpt.state import State, require_state


class Run:
    """The run as a callback sees it, after one call.

    Assign to `state` to replace it. `memory` is this callback's own dict of JSON, which checkpoints keep.
    """

    def __init__(self, state: State, calls: int, validated: bool, recorder: Recorder) -> None:
        self.state = state
        self.calls = calls
        self.validated = validated
        self.memory: dict[str, Any] = {}
        self._recorder = recorder
        self._stops = False

    @property
    def metrics(self) -> Row:
        """This call's row of the history, with the validation's scores if `validated`. On a GPU this waits."""
        return dict(self._recorder.newest())

    def stop(self) -> None:
        """End the run after this call. It is enough that one rank says so."""
        self._stops = True


Callback = Callable[[Run], object]


def named(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Give each callback a name, by which a resumed run finds its memory."""
    found: dict[str, Callback] = {}
    for callback in callbacks:
        name = getattr(callback, "__name__", type(callback).__name__)
        while name in found:
            name += "'"
        found[name] = callback
    return found


def consult(name: str, callback: Callback, run: Run, memory: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Call a callback. Give its new memory, and whether it stops the run. `memory` is left as it was."""
    run.memory = json.loads(json.dumps(memory))
    run._stops = False
    result = callback(run)
    if isinstance(result, State | bool):
        raise ConfigError(f"The callback {name} returned a value. Assign to run.state, or call run.stop().")
    require_state(run.state, f"run.state in the callback {name}")
    try:
        return json.loads(json.dumps(run.memory)), run._stops
    except (TypeError, ValueError) as error:
        raise ConfigError(f"run.memory of the callback {name} must be JSON: {error}. Keep floats there.") from None

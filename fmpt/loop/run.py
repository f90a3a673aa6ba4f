"""What a callback of `fit` sees, and how it steers."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fmpt.errors import ConfigError, invalid, listing, require_kind
from fmpt.loop.history import Recorder, Row
from fmpt.loop.identity.runs import Identity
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


class Setup(NamedTuple):
    """What a `Watcher` is told before the first step."""

    state: State
    validation: Any
    checkpoint: Path | None
    identity: Identity | None  # if any watcher `saves`


class Watcher:
    """A callback that acts on one validation score. `fit` has it try its settings before the first step."""

    saves = False

    def __init__(self, name: str, metric: str, mode: str) -> None:
        require_kind("metric", metric, str, 'the name of a validation score, such as "loss"')
        if not isinstance(mode, str) or mode not in ("min", "max"):
            raise invalid("mode", mode, '"min" or "max"')
        self.name = name
        self.metric = metric
        self.mode = mode
        self.__name__ = f"{name}(validation/{metric.removeprefix('validation/')}, {mode})"

    def __call__(self, run: Run) -> None:
        raise NotImplementedError

    def prepare(self, setup: Setup) -> None:
        """Raise if the callback cannot work in this run. Collective."""

    def key_in(self, row: Row) -> str:
        """Give the name that the score has in a row of the history, or raise."""
        scores = [key for key in row if key.startswith("validation/")]
        for key in (f"validation/{self.metric}", self.metric):
            if key in scores:
                return key
        given = listing(key.removeprefix("validation/") for key in scores)
        raise ConfigError(f"{self.name} watches metric={self.metric!r}, and the validation gives {given or 'none'}.")

    def beats(self, score: float, best: float | None, min_delta: float = 0) -> bool:
        """Tell whether `score` is better than `best` by more than `min_delta`. NaN never is."""
        sign = 1 if self.mode == "min" else -1
        if best is None:
            return sign * score < math.inf
        return sign * score < sign * best - min_delta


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

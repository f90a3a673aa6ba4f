"""Callbacks for `fit` that act on a validation score. Each is a function of a `Run`, as a user's own is."""

import os
from collections.abc import Callable

from fmpt.errors import require_count, require_number, require_path
from fmpt.loop.best import KeepBest
from fmpt.loop.run import Callback, Run, Watcher

__all__ = ["early_stopping", "keep_best", "reduce_on_plateau"]


def early_stopping(metric: str = "loss", mode: str = "min", *, patience: int = 3, min_delta: float = 0) -> Callback:
    """Stop when `patience` validations in a row have not beaten the best by more than `min_delta`."""
    require_count("patience", patience)

    def act(run: Run, since_best: int) -> None:
        if since_best >= patience:
            run.stop()

    return _Patient("early_stopping", metric, mode, min_delta, act)


def keep_best(path: str | os.PathLike, metric: str = "loss", mode: str = "min") -> Callback:
    """Save to `path` each state that beats the score of the one that is there. Its `meta` is that call's row."""
    return KeepBest(require_path("path", path), metric, mode)


def reduce_on_plateau(
    metric: str = "loss", mode: str = "min", *, factor: float = 0.1, patience: int = 3, min_delta: float = 0
) -> Callback:
    """Multiply `state.lr_factor` by `factor` after every `patience` validations that have not beaten the best."""
    require_number("factor", factor, above=0, below=1)
    require_count("patience", patience)

    def act(run: Run, since_best: int) -> None:
        if since_best and since_best % patience == 0:
            run.state = run.state.replace(lr_factor=run.state.lr_factor * factor)

    return _Patient("reduce_on_plateau", metric, mode, min_delta, act)


class _Patient(Watcher):
    """Counts the validations since the best score, and gives that count to `act`."""

    def __init__(self, name: str, metric: str, mode: str, min_delta: float, act: Callable[[Run, int], None]) -> None:
        super().__init__(name, metric, mode)
        require_number("min_delta", min_delta)
        self._min_delta = min_delta
        self._act = act

    def __call__(self, run: Run) -> None:
        if not run.validated:
            return
        row = run.metrics
        score = row[self.key_in(row)]
        if self.beats(score, run.memory.get("best"), self._min_delta):
            run.memory = {"best": score, "since_best": 0}
        else:
            run.memory["since_best"] = run.memory.get("since_best", 0) + 1
        self._act(run, run.memory["since_best"])

"""Callbacks for `fit` that act on a validation score. Each is a function of a `Run`, as a user's own is."""

import math
import os
from collections.abc import Callable

from fmpt.checkpoint.save import save
from fmpt.errors import ConfigError, invalid, listing, require_count, require_kind, require_number, require_path
from fmpt.loop.resume import worth_saving_frozen
from fmpt.loop.run import Callback, Run

__all__ = ["early_stopping", "keep_best", "reduce_on_plateau"]


def early_stopping(metric: str = "loss", mode: str = "min", *, patience: int = 3, min_delta: float = 0) -> Callback:
    """Stop when `patience` validations in a row have not beaten the best by more than `min_delta`."""
    require_count("patience", patience)

    def act(run: Run, since_best: int) -> None:
        if since_best >= patience:
            run.stop()

    return _watching("early_stopping", metric, mode, min_delta, act)


def keep_best(path: str | os.PathLike, metric: str = "loss", mode: str = "min") -> Callback:
    """Save to `path` each state that has the best score so far. Its `meta` is that call's row."""
    require_path("path", path)

    def act(run: Run, since_best: int) -> None:
        if since_best == 0:
            save(run.state, path, meta=run.metrics, frozen=worth_saving_frozen(run.state))

    return _watching("keep_best", metric, mode, 0, act)


def reduce_on_plateau(
    metric: str = "loss", mode: str = "min", *, factor: float = 0.1, patience: int = 3, min_delta: float = 0
) -> Callback:
    """Multiply `state.lr_factor` by `factor` after every `patience` validations that have not beaten the best."""
    require_number("factor", factor, above=0, below=1)
    require_count("patience", patience)

    def act(run: Run, since_best: int) -> None:
        if since_best and since_best % patience == 0:
            run.state = run.state.replace(lr_factor=run.state.lr_factor * factor)

    return _watching("reduce_on_plateau", metric, mode, min_delta, act)


def _watching(name: str, metric: str, mode: str, min_delta: float, act: Callable[[Run, int], None]) -> Callback:
    require_kind("metric", metric, str, 'the name of a validation score, such as "loss"')
    if not isinstance(mode, str) or mode not in ("min", "max"):
        raise invalid("mode", mode, '"min" or "max"')
    require_number("min_delta", min_delta)
    key = f"validation/{metric.removeprefix('validation/')}"
    sign = 1 if mode == "min" else -1

    def callback(run: Run) -> None:
        if not run.validated:
            return
        row = run.metrics
        if key not in row:
            scores = [each.removeprefix("validation/") for each in row if each.startswith("validation/")]
            raise ConfigError(
                f"{name} watches metric={metric!r}, and the validation gives {listing(scores) or 'none'}."
            )
        best = run.memory.get("best", sign * math.inf)
        if sign * row[key] < sign * best - min_delta:
            run.memory = {"best": row[key], "since_best": 0}
        else:
            run.memory["since_best"] = run.memory.get("since_best", 0) + 1
        act(run, run.memory["since_best"])

    callback.__name__ = f"{name}({key}, {mode})"
    vars(callback)["needs_validation"] = True
    return callback

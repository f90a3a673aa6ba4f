"""The scores of a state on held-out batches, or from the user's own function."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fmpt.errors import ConfigError, shown
from fmpt.loop.data import END, feed, one_pass
from fmpt.loop.history import Row
from fmpt.runtime import interrupts
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of
from fmpt.step.metrics import by_name, is_summed, on_host
from fmpt.step.step import Step


def is_a_function(validation: Any) -> bool:
    return callable(validation) and not hasattr(validation, "__iter__") and not hasattr(validation, "__getitem__")


def validate(step: Step, state: State, validation: Any, prepare: Callable[[Any], Any], args: tuple) -> Row:
    """Equal on all ranks. Collective."""
    if is_a_function(validation):
        scores = _of_function(validation, state)
    else:
        scores = _of_batches(step, state, one_pass(validation), prepare, args)
    return {f"validation/{key}": value for key, value in scores.items()}


def _of_function(function: Callable[[State], Any], state: State) -> Row:
    world = layout_of(state).mesh.world
    with Vote(world, "fmpt.fit"):
        result = function(state)
        try:
            scores = {str(key): float(value) for key, value in result.items()} if isinstance(result, Mapping) else None
        except (TypeError, ValueError, RuntimeError):
            scores = None
        if scores is None:
            raise ConfigError(
                f'validation(state) gave {shown(result)}. Return a dict of numbers, such as {{"f1": 0.9}}.'
            )
    return world.all_gather_object(scores)[0]


def _of_batches(step: Step, state: State, batches: Iterator[Any], prepare: Callable[[Any], Any], args: tuple) -> Row:
    arriving, summed = [], set()
    while fed := feed(layout_of(state).mesh, lambda: next(batches, END), prepare):
        interrupts.stop_if_told()
        evaluation = step.evaluate(state, fed.batch, *args)
        arriving.append(on_host(evaluation))
        summed |= {key for key, value in by_name(evaluation).items() if is_summed(value)}
    rows, scores = [row for row in (each() for each in arriving) if row["weight"]], {}
    for key in dict.fromkeys(key for row in rows for key in row if key != "weight"):
        having = [row for row in rows if key in row]
        if key in summed:
            scores[key] = sum(row[key] for row in having)
        else:
            scores[key] = sum(row[key] * row["weight"] for row in having) / sum(row["weight"] for row in having)
    return scores

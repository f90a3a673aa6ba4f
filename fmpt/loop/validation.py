"""The scores of a state on held-out batches, or from the user's own function."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fmpt.errors import ConfigError, shown
from fmpt.loop.data import END, feed, one_pass
from fmpt.loop.history import Row
from fmpt.runtime import interrupts
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of
from fmpt.step.evaluation import Evaluator
from fmpt.step.step import Step, recipe_of
from fmpt.step.transaction import StepTransaction


def is_a_function(validation: Any) -> bool:
    """Tell whether `validation` is a function of the state, rather than batches."""
    return callable(validation) and not hasattr(validation, "__iter__") and not hasattr(validation, "__getitem__")


def validate(step: Step, state: State, validation: Any, prepare: Callable[[Any], Any], args: tuple) -> Row:
    """Give the state's scores, which are equal on all ranks. Collective."""
    if is_a_function(validation):
        scores = _of_function(validation, state)
    else:
        scores = _of_batches(step, state, one_pass(validation), prepare, args)
    return {f"validation/{key}": value for key, value in scores.items()}


def _of_function(function: Callable[[State], Any], state: State) -> Row:
    world = layout_of(state).mesh.world
    with Vote(world, "fmpt.fit"):
        result = function(state)
        scores = _as_floats(result)
        if scores is None:
            raise ConfigError(
                f'validation(state) gave {shown(result)}. Return a dict of numbers, such as {{"f1": 0.9}}.'
            )
    return world.all_gather_object(scores)[0]


def _as_floats(result: Any) -> Row | None:
    if not isinstance(result, Mapping):
        return None
    try:
        return {str(key): float(value) for key, value in result.items()}
    except (TypeError, ValueError, RuntimeError):
        return None


def _of_batches(step: Step, state: State, batches: Iterator[Any], prepare: Callable[[Any], Any], args: tuple) -> Row:
    """The batches are the pieces of one, so the scores are those of the whole held-out set."""
    evaluator = Evaluator(recipe_of(step), state, has_many_batches=True)
    while fed := feed(layout_of(state).mesh, lambda: next(batches, END), prepare):
        interrupts.stop_if_told()
        with interrupts.held(), StepTransaction("step.evaluate", state) as transaction:
            evaluator.add(transaction, fed.batch, args)
    with interrupts.held(), StepTransaction("step.evaluate", state) as transaction:
        scores = evaluator.finish(transaction).as_dict()
    return scores if scores.pop("weight") else {}

"""The scores of a state on held-out batches, or from the user's own function."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fmpt.errors import BatchError, ConfigError, shown
from fmpt.loop.data import END, feed, one_pass, source_of
from fmpt.loop.history import Row
from fmpt.runtime import interrupts
from fmpt.runtime.batch import require_batches
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of
from fmpt.step.evaluation import Evaluator
from fmpt.step.step import Step, recipe_of
from fmpt.step.transaction import StepTransaction


def is_a_function(validation: Any) -> bool:
    """Tell whether `validation` is a function of the state, rather than batches."""
    return callable(validation) and not hasattr(validation, "__iter__") and not hasattr(validation, "__getitem__")


def require_validation(validation: Any) -> None:
    """Refuse a `validation` that is not None, batches, a function of the state, or a dict of those by name."""
    if isinstance(validation, Mapping):
        for name, held_out in validation.items():
            _require_set(f"validation[{shown(name)}]", held_out)
    elif validation is not None:
        _require_set("validation", validation)


def _require_set(argument: str, held_out: Any) -> None:
    if is_a_function(held_out):
        return
    require_batches(argument, held_out)
    if isinstance(source_of(held_out), Iterator):
        raise BatchError(f"{argument} is an iterator, which can be read only once. Pass a list or a loader.")


def validate(step: Step, state: State, validation: Any, prepare: Callable[[Any], Any], args: tuple) -> Row:
    """Give the state's scores, which are equal on all ranks. Collective."""
    sets = {"validation": validation}
    if isinstance(validation, Mapping):
        sets = {f"validation/{name}": held_out for name, held_out in validation.items()}
    row: Row = {}
    for prefix, held_out in sets.items():
        if is_a_function(held_out):
            scores = _of_function(held_out, state)
        else:
            scores = _of_batches(step, state, one_pass(held_out), prepare, args)
        row |= {f"{prefix}/{key}": value for key, value in scores.items()}
    return row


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

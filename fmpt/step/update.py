"""What surrounds the optimizer's update in the second half of a step: all that a skipped step must leave alone."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from fmpt.model.attributes import Edits
from fmpt.runtime import rng
from fmpt.runtime.immutable import Frozen
from fmpt.runtime.scalars import HostCopy, as_number_on_cpu, as_tensor, negated
from fmpt.sharding.layout.flat import storage
from fmpt.sharding.layout.layout import HOST
from fmpt.state import State, edits_of, fields_of, layout_of, map_storage, ready, successor, with_fields
from fmpt.step.grads import Grads, effects_of
from fmpt.step.recipe import Recipe
from fmpt.step.transaction import StepTransaction
from fmpt.step.transform import wrap


def at_own_rate(recipe: Recipe, state: State, grads: Grads) -> Grads:
    """Give `grads` the rate of `state`. Another step may have taken them, or this one at another `lr_factor`."""
    return dataclasses.replace(grads, lr=recipe.updater(state).learning_rate(state))


def skipped_unless_finite(grads: Grads) -> Grads:
    """Mark the step as skipped if a transform has made the factor or the rate NaN or infinite."""
    sound = abs(as_number_on_cpu(grads.factor) * as_number_on_cpu(grads.lr)) < math.inf
    if sound is True:
        return grads
    return dataclasses.replace(grads, finite=grads.finite & sound, skipped=grads.skipped | negated(sound))


def run_optimizer(recipe: Recipe, transaction: StepTransaction, state: State, grads: Grads) -> State:
    """Run the optimizer inside the `update` hooks. On a skip, whatever they change is undone."""
    updater = recipe.updater(state)
    if not recipe.update_hooks:
        return updater(state, grads, transaction)
    results: list[State] = []

    def plain(state: State, grads: Grads) -> State:
        results.append(updater(ready(state), grads, transaction))
        return results[-1]

    new = wrap(recipe.update_hooks, plain)(state, grads)
    return _undone_on_a_skip(grads.skipped, state, results, new)


def with_effects(old: State, new: State, grads: Grads) -> State:
    """Count the call, advance the random key, and keep the model's buffers and attributes unless it is skipped."""
    effects = effects_of(grads)
    buffers = {}
    for name, buffer in effects.buffers.items():
        buffers[name] = torch.where(grads.skipped, old.buffers[name], buffer)
    return successor(
        new,
        _edits_unless_skipped(edits_of(old), effects.edits, grads.skipped),
        buffers=Frozen(buffers),
        calls=as_tensor(as_number_on_cpu(old.calls) + 1, torch.int64, layout_of(old).device),
        rng=as_tensor(rng.derive(old.rng.item()), torch.int64, HOST),
    )


def _undone_on_a_skip(skipped: Tensor, old: State, results: list[State], new: State) -> State:
    """Undo what hooks did around the optimizer. Its own first result is as it was on a skip already."""
    unchanged_on_a_skip: set[int] = set()
    if results:
        unchanged_on_a_skip = set(map(id, storage(results[0]))) - set(map(id, storage(results[0].extras)))

    def choose(before: Tensor, after: Tensor) -> Tensor:
        if after is before or id(after) in unchanged_on_a_skip:
            return after
        return torch.where(skipped.to(after.device), before, after)

    return with_fields(new, **fields_of(map_storage(choose, old, new)))


def _edits_unless_skipped(old: Edits, new: Edits, skipped: Tensor) -> Edits | Callable[[], Edits]:
    """Only the host can choose between attributes. On a GPU it does so when the next call needs them."""
    if new is old:
        return old
    flag = HostCopy([skipped])

    def choose() -> Edits:
        return old if flag.numbers()[0] else new

    if skipped.is_cpu:
        return choose()
    return choose

"""The second half of a step: the `adjust`, `update` and `finish` hooks, and all that a skip must leave alone."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from fmpt.errors import StateError
from fmpt.model.attributes import Edits
from fmpt.runtime import rng
from fmpt.runtime.immutable import Frozen
from fmpt.runtime.scalars import HostCopy, as_number_on_cpu, as_tensor, negated
from fmpt.runtime.scopes import profiled
from fmpt.sharding.layout.flat import storage
from fmpt.sharding.layout.layout import HOST
from fmpt.state import State, edits_of, fields_of, layout_of, map_storage, ready, successor, with_fields
from fmpt.step import health
from fmpt.step.grads import Grads, effects_of
from fmpt.step.metrics import Metrics
from fmpt.step.recipe import Recipe
from fmpt.step.transaction import StepTransaction
from fmpt.step.transform import wrap


def update(recipe: Recipe, transaction: StepTransaction, state: State, grads: Grads) -> tuple[State, Metrics]:
    with profiled("update"):
        counters = health.counters(state)
        if not 0 <= counters.lr_factor < math.inf:
            raise StateError(f"state.lr_factor is {counters.lr_factor}. Use a finite number of at least 0.")
        health.check(state, grads, counters.stuck)
        if counters.step == health.UNUSED_PATIENCE and counters.may_have_unused:
            health.warn(state)
        given, grads = grads, _skipped_unless_finite(recipe.adjust(state, grads))
        metrics = Metrics(given.loss, given.weight, given.norm, state.scaler.scale, grads.skipped, given.lr, given.aux)
        new = _run_update_hooks(recipe, transaction, state, grads)
        new = recipe.finish(_after_the_call(state, new, grads), grads)
        health.send_counters(new)
        recipe.pool.end_step()
    return new, metrics


def learning_rate(recipe: Recipe, state: State) -> Tensor:
    return recipe.updater(state).learning_rate(state)


def at_own_rate(recipe: Recipe, state: State, grads: Grads) -> Grads:
    """For gradients that another step has taken, or that were taken at another `lr_factor`."""
    return dataclasses.replace(grads, lr=learning_rate(recipe, state))


def _skipped_unless_finite(grads: Grads) -> Grads:
    """A transform may have made the factor or the rate NaN. That is a gradient which is not finite."""
    sound = abs(as_number_on_cpu(grads.factor) * as_number_on_cpu(grads.lr)) < math.inf
    if sound is True:
        return grads
    return dataclasses.replace(grads, finite=grads.finite & sound, skipped=grads.skipped | negated(sound))


def _run_update_hooks(recipe: Recipe, transaction: StepTransaction, state: State, grads: Grads) -> State:
    updater = recipe.updater(state)
    if not recipe.update_hooks:
        return updater(state, grads, transaction)
    results: list[State] = []

    def plain(state: State, grads: Grads) -> State:
        state = ready(state)
        results.append(updater(state, grads, transaction))
        return results[-1]

    new = wrap(recipe.update_hooks, plain)(state, grads)
    return _undone_on_a_skip(grads.skipped, state, results, new)


def _undone_on_a_skip(skipped: Tensor, old: State, results: list[State], new: State) -> State:
    """Undo what transforms did around the plain update. Its own first result is as it was on a skip already."""
    void: set[int] = set()
    if results:
        void = set(map(id, storage(results[0]))) - set(map(id, storage(results[0].extras)))

    def choose(before: Tensor, after: Tensor) -> Tensor:
        if after is before or id(after) in void:
            return after
        return torch.where(skipped.to(after.device), before, after)

    return with_fields(new, **fields_of(map_storage(choose, old, new)))


def _after_the_call(old: State, new: State, grads: Grads) -> State:
    """`new` with what the passes have changed, unless the step is skipped, and with the call counted."""
    buffers, edits = effects_of(grads)
    kept = {name: torch.where(grads.skipped, old.buffers[name], buffer) for name, buffer in buffers.items()}
    return successor(
        new,
        _edits_unless_skipped(edits_of(old), edits, grads.skipped),
        buffers=Frozen(kept),
        calls=as_tensor(as_number_on_cpu(old.calls) + 1, torch.int64, layout_of(old).device),
        rng=as_tensor(rng.derive(old.rng.item()), torch.int64, HOST),
    )


def _edits_unless_skipped(old: Edits, new: Edits, skipped: Tensor) -> Edits | Callable[[], Edits]:
    """Only the host can choose between attributes. On a GPU it does so when the next call needs them."""
    if new is old:
        return old
    if skipped.is_cpu:
        return old if skipped else new
    flag = HostCopy([skipped])
    return lambda: old if flag.numbers()[0] else new

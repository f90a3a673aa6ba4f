"""The second half of a step: the `adjust`, `update` and `finish` stages, and all that a skip must leave alone."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from fmpt.errors import require_number
from fmpt.model.attributes import Edits
from fmpt.optim.schedules import value_at
from fmpt.runtime import divergence, rng
from fmpt.runtime.frozen import Frozen
from fmpt.runtime.grads import Grads, effects_of
from fmpt.runtime.metrics import Metrics
from fmpt.runtime.profiling import profiled
from fmpt.runtime.recipe import Recipe
from fmpt.runtime.scalars import HostCopy, as_number_on_cpu, as_tensor
from fmpt.runtime.stages import wrap
from fmpt.runtime.transaction import StepTransaction
from fmpt.sharding.flat import is_flat
from fmpt.sharding.layout import HOST
from fmpt.state import State, edits_of, fields_of, layout_of, map_storage, ready, successor, with_fields


def update(recipe: Recipe, transaction: StepTransaction, state: State, grads: Grads) -> tuple[State, Metrics]:
    with profiled("update"):
        divergence.check(state, grads)
        metrics = Metrics(grads.loss, grads.weight, grads.norm, state.scaler.scale, grads.skipped, grads.lr, grads.aux)
        grads = recipe.adjust(state, grads)
        new = _update_stage(recipe, transaction, state, grads)
        new = recipe.finish(_after_the_call(state, new, grads), grads)
        divergence.send_counters(new)
    return new, metrics


def learning_rate(recipe: Recipe, state: State) -> Tensor:
    rate = recipe.optimizer.lr
    if callable(rate):
        count = divergence.counters(state).step
        rate = value_at(rate, count)
        require_number(f"lr({count})", rate)
    return as_tensor(as_number_on_cpu(state.lr_factor) * rate, torch.float32, layout_of(state).device)


def at_own_rate(recipe: Recipe, state: State, grads: Grads) -> Grads:
    """For gradients that another step has taken, or that were taken at another `lr_factor`."""
    return dataclasses.replace(grads, lr=learning_rate(recipe, state))


def _update_stage(recipe: Recipe, transaction: StepTransaction, state: State, grads: Grads) -> State:
    fused = recipe.fitted(state).update
    if not recipe.around_update:
        return fused(state, grads, transaction.commit(state))
    results: list[State] = []

    def plain(state: State, grads: Grads) -> State:
        state = ready(state)
        results.append(fused(state, grads, transaction.commit(state)))
        return results[-1]

    new = wrap(recipe.around_update, plain)(state, grads)
    return _undone_on_a_skip(grads.skipped, state, results, new)


def _undone_on_a_skip(skipped: Tensor, old: State, results: list[State], new: State) -> State:
    """Undo what transforms did around the fused update. Its own first result is as it was on a skip already."""
    void: set[int] = set()
    if results:
        void = set(map(id, _storage(results[0]))) - set(map(id, _storage(results[0].extras)))

    def choose(before: Tensor, after: Tensor) -> Tensor:
        if after is before or id(after) in void:
            return after
        return torch.where(skipped.to(after.device), before, after)

    return with_fields(new, **fields_of(map_storage(choose, old, new)))


def _storage(tree: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    for node in optree.tree_leaves(tree, is_leaf=is_flat, namespace="fmpt"):
        tensors += node.buckets if is_flat(node) else [node]
    return tensors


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

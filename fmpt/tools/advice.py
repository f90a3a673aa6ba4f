"""Tells a call that has run out of memory in every way which layout `fmpt.plan` would choose."""

from typing import Any

import torch

from fmpt.report import size_text
from fmpt.sharding.collectives.rereads import free_memory
from fmpt.sharding.layout.layout import dtype_name
from fmpt.state import State, layout_of, template_of
from fmpt.step.recipe import Recipe
from fmpt.tools.plan import plan
from fmpt.transforms.budget import failure
from fmpt.transforms.budget.limit import state_bytes

_MORE_RANKS = 1, 2, 4, 8  # times as many as there are
_KEPT = "quantize", "compact"  # of a step's transforms, those that `plan` is given


def advice(state: State, recipe: Recipe | None, microbatch: Any, limit: int) -> str:
    """Name the cheapest settings that fit a rank's memory, on as few more ranks as it takes."""
    layout = layout_of(state)
    memory = free_memory(layout) + state_bytes(state)
    if limit:
        memory = min(memory, limit)
    given: dict[str, Any] = {"amp": None}
    if layout.policy.dtype != torch.float32:
        given["amp"] = dtype_name(layout.policy.dtype)
    ways: list[dict[str, Any]] = [{}]  # to count activations, the best first
    if recipe is not None and microbatch is not None:
        given |= {transform.name: transform for transform in recipe.transforms if transform.name in _KEPT}
        given["optimizer"] = recipe.optimizer
        ways[:0] = [{"batch": microbatch, "loss_fn": recipe.loss_fn}, {"batch": microbatch}]
    for way in ways:
        try:
            return _first_that_fits(state, max(memory, 1024), given | way)
        except Exception:  # the model cannot be traced like that, which must not hide the lack of memory
            continue
    return "fmpt.plan(model, ranks, memory, batch) shows which layouts fit."


def _first_that_fits(state: State, memory: int, keywords: dict[str, Any]) -> str:
    ranks = layout_of(state).mesh.ranks
    counting = "" if "batch" in keywords else ", not counting activations,"
    for times in _MORE_RANKS:
        best = plan(template_of(state).index.model, ranks * times, memory, **keywords).best
        if best is not None:
            settings = ", ".join(f"{key}={value!r}" for key, value in best.items())
            return f"For {size_text(memory)} a rank{counting} fmpt.plan chooses {ranks * times} rank(s) and {settings}."
    return (
        f"For {size_text(memory)} a rank{counting} fmpt.plan finds no layout on up to {ranks * _MORE_RANKS[-1]} ranks. "
        "Use shorter rows, compact=True, or LoRA with quantize=."
    )


failure.advisers.append(advice)

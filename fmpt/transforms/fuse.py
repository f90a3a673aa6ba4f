"""`fuse`: the output layer and its cross-entropy run in chunks, on labelled positions only."""

import contextvars
import weakref
from typing import Any

from torch import nn

from fmpt.fusion.deferred import Outcome, deferring
from fmpt.fusion.heads import Deferring, class_counts
from fmpt.model.blocks import Block
from fmpt.runtime.stages import Stage, Transform, tell

_mode: contextvars.ContextVar[Deferring] = contextvars.ContextVar("fmpt_fuse")
_counts: "weakref.WeakKeyDictionary[nn.Module, frozenset[int]]" = weakref.WeakKeyDictionary()


def fuse() -> Transform:
    """Never make the whole logits, if the loss takes only a cross-entropy or its labels' log-probabilities from them.

    A loss that reads them in another way gets the real ones. A warning and the step's reports then say so.
    """

    def forward(inner: Stage, model: Any, *args: Any) -> Any:
        mode = Deferring(_class_counts(model))
        token = _mode.set(mode)
        try:
            with mode:
                result = inner(model, *args)
        finally:
            _mode.reset(token)
        if deferring.get() and (note := _note(mode.outcome)):
            tell(transform, note)
        return result

    transform = Transform("fuse", depth=-35, forward=forward, block=_block)
    return transform


def _class_counts(model: Any) -> frozenset[int]:
    if not isinstance(model, nn.Module):
        return class_counts(model)
    if model not in _counts:
        _counts[model] = class_counts(model)
    return _counts[model]


def _block(inner: Stage, block: Block, args: tuple, kwargs: dict) -> Any:
    mode = _mode.get(None)
    if mode is None:  # the model's own recomputation, in backward
        return inner(block, args, kwargs)
    if mode.is_head(block.module):  # the last of a row of layers, which is then neither recomputed nor compiled
        return block.forward(*args, **kwargs)
    with mode.paused():
        return inner(block, args, kwargs)


def _note(outcome: Outcome) -> str | None:
    if outcome.reader is not None:
        return (
            f"fuse: {outcome.reader} reads the logits, so they were made whole. The result is the same. To save the "
            "memory, take only a cross-entropy from them, or the labels' values of log_softmax."
        )
    if not outcome.was_fused:
        return "fuse found no output layer whose logits go into a cross-entropy, so it saves nothing."
    return None

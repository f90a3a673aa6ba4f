"""`fuse`: the output layer and its cross-entropy run in chunks, on labelled positions only.

The output layer is found as the model runs: it is a product, outside the blocks, that gives one value for each class.
"""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fmpt._compat import any_transform_is_on, has_storage, innermost_function_mode, saved_tensors_are_hooked, version
from fmpt.model.blocks import Block
from fmpt.model.huggingface import layers
from fmpt.model.index import ModelIndex
from fmpt.step.call import current
from fmpt.step.transform import Forward, RunBlock, Transform, tell
from fmpt.transforms import Depth
from fmpt.transforms.fuse.deferred import Deferred, Outcome, deferring, not_deferring
from fmpt.transforms.fuse.formula import Formula

_mode: contextvars.ContextVar["Deferring"] = contextvars.ContextVar("fmpt_fuse")
_counts: "weakref.WeakKeyDictionary[nn.Module, frozenset[int]]" = weakref.WeakKeyDictionary()
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


def fuse() -> Transform:
    """Never make the whole logits, if the loss takes only a cross-entropy or its labels' log-probabilities from them.

    A loss that reads them in another way gets the real ones. A warning and the step's reports then say so.
    """

    def forward(inner: Forward, model: Any, *args: Any) -> Any:
        mode = Deferring(_cached_class_counts(model))
        token = _mode.set(mode)
        try:
            with mode:
                result = inner(model, *args)
        finally:
            _mode.reset(token)
        note = _note(mode.outcome)
        if note and deferring.get() and not _is_a_trial():
            tell(transform, note)
        return result

    transform = Transform("fuse", depth=Depth.FUSE, forward=forward, block=_block)
    return transform


def _is_a_trial() -> bool:
    """Tell whether this is a training step's pass without backward, which may make logits needlessly."""
    call = current.get(None)
    return call is not None and call.training and call.seed is None


def _cached_class_counts(model: Any) -> frozenset[int]:
    if not isinstance(model, nn.Module):
        return class_counts(model)
    if model not in _counts:
        _counts[model] = class_counts(model)
    return _counts[model]


def _block(inner: RunBlock, block: Block, args: tuple, kwargs: dict) -> Any:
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


def class_counts(model: Any) -> frozenset[int]:
    """Give the widths that an output layer may have: the one that the model names, or else the likely ones."""
    index = ModelIndex(model)
    if named := layers.output_widths(index.modules.values()):
        return frozenset(named)
    likely = set()
    linears = [module for module in index.modules.values() if isinstance(module, nn.Linear)]
    if linears:
        likely.add(linears[-1].out_features)
    matrices = [weight for weight in index.weights.values() if weight.ndim == 2]
    if matrices:
        likely.add(max(max(matrix.shape) for matrix in matrices))
    return frozenset(likely)


class Deferring(TorchFunctionMode):
    """Has a product of such a width give `Deferred` logits. To mistake another product for it costs only time."""

    def __init__(self, counts: frozenset[int]) -> None:
        super().__init__()
        self.counts = counts
        self.outcome = Outcome()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        run = functools.partial(function, *args, **kwargs)
        formula = None
        if function is F.linear and len(args) > 1:
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            formula = self._formula(args[0], args[1], bias)
        elif function in _MATMULS and len(args) == 2 and not kwargs and self._is_a_head(args[1], 1):
            formula = self._formula(args[0], args[1].T, None)
        if formula is None:
            return run()
        self.outcome.versions.append((args[0], version(args[0])))
        return Deferred.of(formula, run, self.outcome, owns_memory=True)

    def is_head(self, module: nn.Module) -> bool:
        """Tell whether a module may be the output layer."""
        return isinstance(module, nn.Linear) and module.out_features in self.counts

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the mode, so that a block's operators cost nothing more and the compiler does not see it."""
        if innermost_function_mode() is not self:
            with not_deferring():
                yield
            return
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()

    def _is_a_head(self, weight: Any, class_axis: int) -> bool:
        if not isinstance(weight, Tensor) or isinstance(weight, Deferred) or weight.ndim != 2:
            return False
        return weight.shape[class_axis] in self.counts and weight.shape[class_axis] > 1

    def _formula(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Formula | None:
        # A recomputation would not defer, and must save what the first pass saved.
        if not self._is_a_head(weight, 0) or not deferring.get() or saved_tensors_are_hooked() or any_transform_is_on():
            return None
        if not _is_ordinary(x) or not _is_ordinary(weight) or x.shape[-1:] != weight.shape[1:]:
            return None
        dtype = x.dtype
        if torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
        elif weight.dtype != dtype:
            return None
        if bias is not None and bias.shape != weight.shape[:1]:
            return None
        rows = torch.arange(x.shape[:-1].numel(), device=x.device).view(*x.shape[:-1], 1)
        inputs = x.to(dtype).reshape(rows.numel(), x.shape[-1])
        return Formula((inputs,), (weight,), bias, rows, x.ndim - 1, dtype, torch.is_grad_enabled())


def _is_ordinary(tensor: Tensor) -> bool:
    if isinstance(tensor, Deferred):
        return False
    is_dense = has_storage(tensor) and not tensor.is_nested
    return is_dense and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)

"""Finds a model's output layer, and has it give deferred logits wherever that pays."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import optree
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fmpt._compat import (
    FakeTensor,
    copy_on_write,
    has_storage,
    is_copied_on_write,
    outside_function_modes,
    version,
    view_base,
    without_function_mode,
)
from fmpt.model.blocks import find_blocks
from fmpt.model.huggingface import layers
from fmpt.model.index import ModelIndex
from fmpt.runtime.lazy.tensor import LazyTensor
from fmpt.runtime.scopes import patched
from fmpt.transforms.fuse.deferred import Deferred, Forward, may_put_off
from fmpt.transforms.fuse.formula import Formula
from fmpt.transforms.fuse.origin import Operation, Origin, autocast_dtype, deferring

FEWEST_CLASSES = 4096
_FEWEST_ROWS = 64  # fewer are a step of generation, or cost no more than to read the weight
_FEWEST_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 26}  # on the CPU, malloc maps fresh pages for each tensor of that size
_SMALLEST_TABLE = 1 << 21  # beside a smaller embedding, a step is so short that looking at every operator would show
_WORTH_KEEPING = 128  # inputs, from which on a product costs more than to keep its logits for backward
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)

mode_in_use: contextvars.ContextVar["Deferring | None"] = contextvars.ContextVar("fmpt_fuse", default=None)


class Heads(NamedTuple):
    """Where a model's logits may come from."""

    widths: frozenset[int]
    layers: Mapping[str, nn.Module]  # that have such a width. Without any, the head is a bare product.
    blocks: Mapping[str, nn.Module]  # in which it is not
    wrappers: dict[tuple, functools.partial]  # the last of each module. torch.compile starts anew for another object.

    @contextlib.contextmanager
    def wrapped(self, modules: Mapping[str, nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
        """Give a scope in which the forward of each of `modules` goes through `wrapper`."""
        with contextlib.ExitStack() as stack:
            for module in dict.fromkeys(modules.values()):
                known = self.wrappers.get((module, wrapper))
                if known is None or known.args[0] != module.forward:
                    known = self.wrappers[module, wrapper] = functools.partial(wrapper, module.forward)
                stack.enter_context(patched(vars(module), {"forward": known}))
            yield


def heads_of(index: ModelIndex, always: bool) -> Heads:
    """Find the output layers that the model names, or else the likely ones. Unless `always`, only wide ones."""
    blocks = find_blocks(index)
    inside = tuple(f"{block}." for block in blocks)
    outside = {name: module for name, module in index.modules.items() if not name.startswith(inside)}
    found = layers.output_layers(index.modules.values())
    widths = layers.output_widths(index.modules.values())
    if not widths:
        linears = [module for module in outside.values() if isinstance(module, nn.Linear)]
        widths = {module.out_features for module in linears[-1:]} | _vocabularies(index, always)
        found = list(linears)
    if not always:
        widths = {width for width in widths if width >= FEWEST_CLASSES}
    found = [module for module in found if getattr(module, "out_features", None) in widths]
    named = {name: module for name, module in index.modules.items() if module in found}
    others = {name: index.modules[name] for name in blocks if name not in named}
    return Heads(frozenset(widths), named, others, {})


def _vocabularies(index: ModelIndex, always: bool) -> set[int]:
    """Give the lengths of the matrices that a head may be tied to."""
    if always:
        longest = max((max(weight.shape) for weight in index.weights.values() if weight.ndim == 2), default=None)
        return {longest} if longest else set()
    if any(hasattr(module, "get_output_embeddings") for module in index.modules.values()):
        return set()  # it would have named one
    tables = [module.weight for module in index.modules.values() if isinstance(module, nn.Embedding)]
    tables += [leaf for leaf in index.loose.values() if leaf.ndim == 2]
    return {max(table.shape) for table in tables if table.numel() >= _SMALLEST_TABLE}


class Deferring(TorchFunctionMode):
    """Has a product of such a width give `Deferred` logits. To mistake another product for it costs only time."""

    def __init__(self, widths: frozenset[int], forward: Forward) -> None:
        super().__init__()
        self.widths = widths
        self.forward = forward

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        logits = None
        if function is F.linear and len(args) > 1:
            logits = self.deferred(*args, **kwargs)
        elif function in _MATMULS and len(args) == 2 and not kwargs and self._is_a_head(args[1], 1):
            logits = self.deferred(args[0], args[1].T)
        return function(*args, **kwargs) if logits is None else logits

    def pays(self, x: Tensor, classes: int) -> bool:
        """Tell by sizes alone whether chunks are faster than whole logits."""
        rows = x.shape[:-1].numel()
        largest = rows * classes
        if x.is_cpu:  # the weight's gradient too is then made in memory that is used again
            largest = max(largest, x.shape[-1] * classes)
        is_large = rows >= _FEWEST_ROWS and largest >= _FEWEST_LOGITS[x.device.type]
        is_generating = x.ndim == 3 and x.shape[1] == 1 and not torch.is_grad_enabled()
        found = (is_large or self.forward.always) and not is_generating
        self.forward.was_too_small |= not found
        return found

    def deferred(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Deferred | None:
        """Give the deferred result of `linear`, or None if it is to be computed now."""
        if not self._is_a_head(weight, 0) or not _is_ordinary(x) or x.device.type not in _FEWEST_LOGITS:
            return None
        if not self.pays(x, len(weight)) or not deferring.get() or not may_put_off():
            return None
        if not _is_ordinary(weight) or x.shape[-1:] != weight.shape[1:] or x.device != weight.device:
            return None
        if bias is not None and (not _is_ordinary(bias) or bias.shape != weight.shape[:1]):
            return None
        dtype = autocast_dtype(x.device)
        if not torch.is_autocast_enabled(x.device.type):
            dtype = x.dtype
            if weight.dtype != dtype or (bias is not None and bias.dtype != dtype):
                return None
        return self._of(x.to(dtype, memory_format=torch.contiguous_format, copy=True), weight, bias)

    def _of(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Deferred:
        given = [each for each in (weight, bias) if each is not None]
        for each in given:
            each.detach()  # so that a pipeline's trace, which the product never reaches, sees that it is read
        weight = _as_it_is_now(weight)
        bias = None if bias is None else _as_it_is_now(bias)
        rows = torch.arange(x.shape[:-1].numel(), device=x.device).view(*x.shape[:-1], 1)
        inputs = x.view(rows.numel(), x.shape[-1])
        formula = Formula((inputs,), (weight,), bias, rows, x.ndim - 1, x.dtype, torch.is_grad_enabled())
        if not self.forward.always and x.shape[-1] >= _WORTH_KEEPING:
            formula = replace(formula, is_worth_keeping=True)
        leaves, structure = optree.tree_flatten(((x, weight, bias), {}))
        operation = Operation.now(F.linear, leaves, structure, x.device)
        uncopied = [each for each, original in zip(leaves[1:], given, strict=True) if each is original]
        operation.versions = tuple((each, version(each)) for each in uncopied)
        self.forward.begin_head(operation)
        return Deferred.of(Origin(operation, None, formula), leaves, self.forward)

    def _is_a_head(self, weight: Any, class_axis: int) -> bool:
        if not isinstance(weight, Tensor) or isinstance(weight, Deferred) or weight.ndim != 2:
            return False
        return weight.shape[class_axis] in self.widths and weight.shape[class_axis] > 1


def _is_ordinary(tensor: Any) -> bool:
    """Another library's subclass may have a `linear` of its own."""
    if not isinstance(tensor, Tensor) or isinstance(tensor, Deferred) or not tensor.ndim:
        return False
    is_known = type(tensor) in (Tensor, nn.Parameter) or isinstance(tensor, LazyTensor | FakeTensor)
    is_dense = is_known and has_storage(tensor) and not tensor.is_nested
    return is_dense and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)


def _as_it_is_now(weight: Tensor) -> Tensor:
    """Keep later writes from a weight. A step refuses those to a parameter, and `fmpt.apply` allows them."""
    if isinstance(weight, LazyTensor | FakeTensor):
        return weight
    if not isinstance(weight, nn.Parameter) and not isinstance(view_base(weight), nn.Parameter):
        return weight.clone()
    with outside_function_modes():  # a trial run would take the question for a branch on the weights
        is_free_to_copy = not torch.is_grad_enabled() and is_copied_on_write(weight)
    return copy_on_write(weight) if is_free_to_copy else weight


def in_a_head(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run an output layer under the mode, which the rest of the model then never meets."""
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    mode = mode_in_use.get()
    if mode is None:
        return forward(*args, **kwargs)
    with mode:
        return forward(*args, **kwargs)


def in_a_block(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a block outside the mode, so that its operators cost nothing more and the compiler does not see it."""
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    with without_function_mode(mode_in_use.get()):
        return forward(*args, **kwargs)

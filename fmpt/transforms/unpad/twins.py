"""Finds a script that reads the padding without a gradient, as for a logged mean, in a call that cannot run twice.

A block's output gets a *twin* with NaN in the holes, and each operator that follows runs on the twins too. A twin that
comes out equal is dropped, as after masking. One that reaches a number, or that the script keeps, shows that the
padding is read. A product with a mask takes the NaN away, and one with a weight that is still 0 does not.
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fmpt._compat import is_in_backward, is_inside_an_autograd_function
from fmpt.reductions.replay import writes_in_place
from fmpt.runtime import rng
from fmpt.runtime.exhaustion import is_out_of_memory
from fmpt.runtime.metadata import AUTOGRAD, name_of, reads_no_values

_NOT_TWICE = {"backward", "data_ptr", "untyped_storage", "__format__", "__reduce_ex__", "__deepcopy__", *AUTOGRAD}
_PRODUCTS = {"mul", "mul_", "__mul__", "__rmul__", "__imul__", "multiply"}


class Twins(TorchFunctionMode):
    """Sets `are_read` if a number, or a value for each row, depends on what is in the holes."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.are_read = False
        self._device = device
        self._twins = WeakIdKeyDictionary()
        self._rows = 1
        self._is_in_a_layer = False

    def add(self, real: Tensor, twin: Tensor, rows: int) -> None:
        """Give a tensor of so many rows a twin."""
        self._twins[real] = twin
        self._rows = rows

    @contextlib.contextmanager
    def following(self, heads: Iterable[nn.Module]) -> Iterator[None]:
        """Open the scope of a script's function."""
        with self, contextlib.ExitStack() as stack:
            for head in heads:
                stack.enter_context(head.register_forward_pre_hook(self.before_a_layer))
                stack.enter_context(head.register_forward_hook(self.after_a_layer, always_call=True))
            yield

    def end(self) -> None:
        """See whether the script has kept a tensor that has a twin, once backward has freed the graph."""
        if self._twins and not self.are_read:
            gc.collect()
            self.are_read = bool(self._twins)
        self._twins.clear()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or reads_no_values(function) or name_of(function) in _NOT_TWICE:
            return function(*args, **kwargs)
        if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
            self.are_read |= self._has_any((args, kwargs))  # other ranks may do anything with it
            return function(*args, **kwargs)
        return self._twice(function, args, kwargs)

    def before_a_layer(self, layer: nn.Module, args: tuple) -> None:
        """Take an output layer for one operator, since another transform may put off its product."""
        self._is_in_a_layer = True

    def after_a_layer(self, layer: nn.Module, args: tuple, output: Any) -> None:
        """Give an output layer's result a twin."""
        if output is not None and not self.are_read and not is_in_backward() and self._has_any(args):
            with torch.no_grad():
                self._compare(output, layer.forward(*map(self._twin_of, args)))
        self._is_in_a_layer = False

    def _has_any(self, tree: Any) -> bool:
        return any(isinstance(leaf, Tensor) and leaf in self._twins for leaf in optree.tree_leaves(tree))

    def _twice(self, function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        is_hidden = self._is_in_a_layer or is_inside_an_autograd_function() or is_in_backward() or "out" in kwargs
        if self.are_read or is_hidden or not self._twins or not self._has_any((args, kwargs)):
            return function(*args, **kwargs)
        twin_args, twin_kwargs = optree.tree_map(self._twin_of, (args, kwargs))
        is_in_place = writes_in_place(name_of(function))
        if is_in_place and isinstance(args[0], Tensor) and twin_args[0] is args[0]:  # a parameter, say
            self.are_read = True
            return function(*args, **kwargs)
        before = rng.torch_states(self._device)
        real = function(*args, **kwargs)
        after = rng.torch_states(self._device)
        rng.set_torch_states(self._device, before)
        try:
            with torch.no_grad():
                twin = function(*twin_args, **twin_kwargs)
                if name_of(function) in _PRODUCTS:
                    twin = self._masked(twin, args)
            pairs = [(args[0], twin_args[0])] if is_in_place else zip(*map(_leaves, (real, twin)), strict=True)
            for pair in pairs:
                self._compare(*pair)
            for leaf, copy in zip(*map(_leaves, ((args, kwargs), (twin_args, twin_kwargs))), strict=True):
                if type(leaf) is Tensor and leaf not in self._twins:  # which the operator may have written to
                    self._compare(leaf, copy)
        except (RuntimeError, ValueError, IndexError) as error:  # the holes have decided a shape or an index
            if is_out_of_memory(error):
                raise
            self.are_read = True
        finally:
            rng.set_torch_states(self._device, after)
        return real

    def _twin_of(self, leaf: Any) -> Any:
        """Another plain tensor is copied, since an operator may write to it, as `batch_norm` does to its statistics."""
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf in self._twins:
            return self._twins[leaf]
        if type(leaf) is Tensor:
            return leaf.detach().clone()
        return leaf

    def _masked(self, product: Tensor, factors: tuple) -> Tensor:
        for factor in factors:
            if type(factor) is Tensor and factor.ndim and not factor.requires_grad and factor not in self._twins:
                fill = product.masked_fill_ if type(product) is Tensor else product.masked_fill
                return fill(factor == 0, 0)
        return product

    def _compare(self, real: Any, twin: Any) -> None:
        if real is twin:
            return
        if not isinstance(real, Tensor):
            is_a_number = isinstance(real, int | float | np.ndarray)
            self.are_read |= is_a_number and not np.array_equal(real, twin, equal_nan=True)
            return
        is_small = real.numel() <= self._rows
        has_values = is_small or type(real) is Tensor  # a subclass may have put off computing them
        if has_values and _are_equal(real, twin):
            self._twins.pop(real, None)
        elif is_small:
            self.are_read = True
        else:
            self._twins[real] = twin


_leaves = functools.partial(optree.tree_leaves, none_is_leaf=True)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """A kernel may round otherwise without gradients."""
    if first.shape != second.shape:
        return False
    if not first.is_floating_point():
        return torch.equal(first, second)
    return torch.allclose(first.detach(), second, rtol=1e-5, atol=0, equal_nan=True)

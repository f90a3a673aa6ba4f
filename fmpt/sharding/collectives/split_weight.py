"""Split weights that look whole to the model.

A linear layer or a lookup on such a weight runs in parallel, with whole tensors going in and out. Any other use
all-gathers the weight first. So no model can get a wrong result from a weight being split, whatever it does with it.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fmpt._compat import as_plain_tensors
from fmpt.errors import ModelError
from fmpt.runtime.lazy.source import Source
from fmpt.runtime.lazy.tensor import LazyTensor, fetched, is_used_in_parts
from fmpt.sharding.collectives import summa
from fmpt.sharding.collectives.grid import Grid
from fmpt.sharding.layout.layout import ParamInfo
from fmpt.sharding.layout.split import Cut, take


class SplitWeight(LazyTensor):
    """A weight with its whole shape, of which this rank holds one part."""

    leaf: Tensor  # this rank's part
    cuts: dict[int, Cut]  # by dimension
    grid: Grid

    @classmethod
    def over(cls, leaf: Tensor, weight: ParamInfo, grid: Grid) -> "SplitWeight":
        """Make the weight that the model sees, over this rank's part `leaf`."""

        def gather() -> Tensor:
            values = fetched(leaf).detach().clone()  # sending it would end its copy on write
            for cut in weight.grid_split:
                values = grid.joined(values, cut)
            return values

        like = torch.empty(weight.shape, dtype=leaf.dtype, device="meta")
        self: Any = cls(like, leaf.device, Source(gather, weight.name))
        self.leaf = leaf
        self.cuts = {cut.dim: cut for cut in weight.grid_split}
        self.grid = grid
        return self.as_parameter(leaf.requires_grad)

    def local(self) -> Tensor:
        """Give this rank's part, frozen if the model has frozen the weight that it sees."""
        return self.leaf if self.requires_grad else self.leaf.detach()

    def hook_each_use(self, hook: Callable[[Tensor], Tensor | None]) -> "_Handles":
        """Do what `register_hook` does. A parallel layer's gradient goes to this rank's part, so it is joined first."""
        grid = self.grid
        cuts = tuple(self.cuts.values())

        def on_own_part(grad: Tensor) -> Tensor:
            for cut in cuts:
                grad = grid.joined(grad, cut)
            changed = hook(grad)
            if changed is not None:
                grad = changed
            return take(grad, cuts, grid.mesh.cell)

        return _Handles(self.register_hook(hook), self.leaf.register_hook(on_own_part))

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        with as_plain_tensors():
            if op is Tensor.register_hook:
                return args[0].hook_each_use(*args[1:], **(kwargs or {}))
            if op in _PARALLEL:
                result = _PARALLEL[op](*args, **(kwargs or {}))
                if result is not None:
                    return result
        return super().__torch_function__(op, types, args, kwargs)


class _Handles(contextlib.ExitStack):
    """The handles of several hooks, as one."""

    def __init__(self, *handles: RemovableHandle) -> None:
        super().__init__()
        for handle in handles:
            self.callback(handle.remove)

    remove = contextlib.ExitStack.close


class Matrix:
    """A split weight as the map from inputs to outputs. nn.Linear keeps outputs in dimension 0, and Conv1D in 1."""

    def __init__(self, weight: SplitWeight, out_dim: int) -> None:
        self.weight = weight
        self.out_dim = out_dim
        self.grid = weight.grid
        self.outputs = weight.cuts.get(out_dim)
        self.inputs = weight.cuts.get(1 - out_dim)
        self.in_blocks = len(weight.cuts) == 2

    def tokens(self, count: int) -> Cut:
        """Give the cut that shares `count` rows of activations out over the grid's rows."""
        return Cut(0, summa.DOWN, self.grid.shape[summa.DOWN], (count,))

    def spread(self, x: Tensor) -> Tensor:
        """Give what `times` takes, from whole rows of inputs."""
        if x.dtype != self.weight.leaf.dtype and torch.is_autocast_enabled(x.device.type):
            x = x.to(self.weight.leaf.dtype)  # now, so that 16 bits travel
        if self.inputs is None:
            return self.grid.fan_out(x, summa.ACROSS)
        if self.in_blocks:
            x = self.grid.take(x, self.tokens(x.shape[0]))
        return self.grid.take(x, self.inputs._replace(dim=1, axis=summa.ACROSS))

    def times(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute this rank's part of the outputs, or its partial sum where only the inputs are split."""
        by_outputs: Any = self.weight.local().movedim(self.out_dim, 0)
        if not self.in_blocks and is_used_in_parts(by_outputs):
            return by_outputs.linear(x, bias)  # its `__torch_function__` may be turned off here
        if not self.in_blocks:
            return F.linear(x, by_outputs, bias)
        y = self.grid.matmul(x.to(by_outputs.dtype), by_outputs.T)
        if bias is None:
            return y
        return y + self.grid.fan_out(bias, summa.DOWN)

    def collect(self, y: Tensor, lead: tuple[int, ...], bias: Tensor | None) -> Tensor:
        """Give whole outputs, from what `times` gave. The bias is added here, once."""
        if self.outputs is None:
            y = self.grid.sum(y, summa.ACROSS)
        else:
            y = self.grid.join(y, self.outputs._replace(dim=1))
        if self.in_blocks:
            y = self.grid.join(y, self.tokens(math.prod(lead)))
        if bias is not None:
            y = y + bias.to(y.dtype)
        return y.view(*lead, y.shape[1])


def part_of(layer: Any, key: str) -> Any:
    """Give a layer's split weight or bias, or what stands for it while its block is compiled."""
    if hasattr(layer, "traced_parts"):
        return layer.traced_parts[key]
    part = getattr(layer, key)
    if key == "weight" and not isinstance(part, SplitWeight):
        raise ModelError(
            f"tp runs a {type(layer).__name__} in parallel, and its weight is no longer the one that was split. The "
            "layer was pruned or parametrized during the run, or copied inside a step. Do that before the run, or use "
            "zero=3 in the place of tp."
        )
    return part


def rows_of(x: Tensor) -> Tensor:
    """Flatten all dimensions of `x` but the last."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, out_dim: int) -> Tensor | None:
    if not isinstance(weight, SplitWeight) or weight.ndim != 2 or x.shape[-1] != weight.shape[1 - out_dim]:
        return None
    matrix = Matrix(weight, out_dim)
    if matrix.in_blocks and weight.cuts[out_dim].axis != summa.ACROSS:
        return None  # tied to a layer that uses it the other way round
    return matrix.collect(matrix.times(matrix.spread(rows_of(x))), x.shape[:-1], bias)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _product(input, weight, bias, 0)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> Tensor | None:
    if scales:
        return None
    return _product(mat1, mat2, input, 1)


def _embedding(input: Tensor, weight: SplitWeight, padding_idx: int | None = None, **options: Any) -> Tensor | None:
    words = weight.cuts.get(0)
    width = weight.cuts.get(1)
    grid = weight.grid
    if options.get("scale_grad_by_freq") or options.get("max_norm") or (words and len(words.sections) > 1):
        return None
    if words is None:
        y = F.embedding(input, weight.local(), padding_idx)
    else:
        # An id that no rank holds must fail as it does on one rank, not read as zeros.
        F.embedding(input, torch.zeros(weight.shape[0], 1, device=input.device))
        first = words.length * grid.mesh.cell[words.axis]
        own_padding = None
        if padding_idx is not None and first <= padding_idx % weight.shape[0] < first + words.length:
            own_padding = padding_idx % weight.shape[0] - first
        elsewhere = (input < first) | (input >= first + words.length)
        ids = (input - first).masked_fill(elsewhere, 0)
        y = F.embedding(ids, weight.local(), own_padding)
        y = grid.sum(y.masked_fill(elsewhere.unsqueeze(-1), 0), words.axis)
    if width is None:
        return y
    return grid.join(y, width._replace(dim=input.ndim))


_PARALLEL: dict[Any, Any] = {F.linear: _linear, torch.addmm: _addmm, F.embedding: _embedding}

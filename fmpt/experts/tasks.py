"""What a rank computes for the rows of its experts: one product, or an expert's whole MLP.

Backward is given the rows again, so nothing is kept in between. Experts in 4 bits are expanded a few at a time.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fmpt._compat import gradients, with_autograd
from fmpt.experts.grouped import Groups
from fmpt.runtime.lazy.tensor import extent
from fmpt.sharding.collectives.dispatch import Held

RUNS = 8  # into which a rank's experts are cut, where they must be expanded


class Matrices(NamedTuple):
    """One matrix [in, out] for each of a rank's experts, as a view of its flat part of a weight."""

    weight: int  # its number in the task
    shape: tuple[int, int]
    strides: tuple[int, int, int]  # along the experts, and then along `shape`
    offset: int = 0
    gain: int = 1  # a factor for its gradient

    def read(self, held: Held, experts: range, dtype: torch.dtype) -> Tensor:
        """Give the matrices of some experts."""
        size = (len(experts), *self.shape)
        start = self.offset + experts.start * self.strides[0]
        flat = held.read(self.weight, slice(start, start + extent(size, self.strides)))
        matrices = flat.as_strided(size, self.strides).to(dtype)
        return matrices if 1 in matrices.stride()[1:] else matrices.contiguous()

    def gradient(self, held: Held, experts: range) -> Tensor | None:
        """Give the memory to add their gradients to, if they take any."""
        flat = held.gradient(self.weight)
        if flat is None:
            return None
        start = self.offset + experts.start * self.strides[0]
        return flat[start:].as_strided((len(experts), *self.shape), self.strides)


class Adapter(NamedTuple):
    """A low-rank term of a projection."""

    a: Matrices
    b: Matrices
    scale: float


class Projection(NamedTuple):
    """A linear layer for each expert."""

    matrices: Matrices
    bias: Matrices | None = None  # of one row
    adapters: tuple[Adapter, ...] = ()


class _Layer:
    """A projection for some experts' rows. It reads their matrices once."""

    def __init__(self, projection: Projection, held: Held, experts: range, groups: Groups, dtype: torch.dtype) -> None:
        self._projection = projection
        self._held = held
        self._experts = experts
        self._groups = groups
        self._dtype = dtype
        self._matrices = self._read(projection.matrices)

    def forward(self, rows: Tensor) -> Tensor:
        times = self._groups.times
        result = times(rows, self._matrices)
        if self._projection.bias is not None:
            result = result + self._groups.for_each_row(self._read(self._projection.bias)[:, 0])
        for a, b, scale in self._projection.adapters:
            result = result.add(times(times(rows, self._read(a)), self._read(b)), alpha=scale)
        return result

    def backward(self, rows: Tensor, grad: Tensor) -> Tensor:
        """Give the gradient of the rows, and add up those of the weights."""
        times = self._groups.times
        matrices, bias, adapters = self._projection
        self._add(matrices, rows, grad)
        if bias is not None and (total := bias.gradient(self._held, self._experts)) is not None:
            total[:, 0].add_(self._groups.sums(grad))
        of_rows = times(grad, self._matrices.mT)
        for a, b, scale in adapters:
            first = self._read(a)
            of_inner = times(grad, self._read(b).mT)
            self._add(b, times(rows, first), grad, scale)
            self._add(a, rows, of_inner, scale)
            of_rows.add_(times(of_inner, first.mT), alpha=scale)
        return of_rows

    def _read(self, matrices: Matrices) -> Tensor:
        return matrices.read(self._held, self._experts, self._dtype)

    def _add(self, matrices: Matrices, rows: Tensor, grad: Tensor, scale: float = 1) -> None:
        total = matrices.gradient(self._held, self._experts)
        if total is not None:
            self._groups.add_outer(total, rows, grad, scale * matrices.gain)


def _runs(counts: Sequence[int], is_encoded: bool, *tensors: Tensor) -> Iterator[tuple[range, Groups, list[Tensor]]]:
    """Yield the experts that are computed together, with their rows of each tensor. Those without rows are left out."""
    most = math.ceil(len(counts) / RUNS) if is_encoded else len(counts)
    ends = [0, *itertools.accumulate(counts)]
    for first in range(0, len(counts), most):
        busy = [expert for expert in range(first, min(first + most, len(counts))) if counts[expert]]
        if busy:
            experts = range(busy[0], busy[-1] + 1)
            rows = [tensor[ends[experts.start] : ends[experts.stop]] for tensor in tensors]
            yield experts, Groups(counts[experts.start : experts.stop], tensors[0].device), rows


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))


class Product(NamedTuple):
    """The task of one product: each row by its expert's matrix."""

    matrices: Matrices
    is_encoded: bool

    def forward(self, held: Held, counts: Sequence[int], *tensors: Tensor) -> list[Tensor]:
        """Give the products of some rows."""
        products = []
        for experts, groups, (rows,) in _runs(counts, self.is_encoded, *tensors):
            products.append(_Layer(Projection(self.matrices), held, experts, groups, rows.dtype).forward(rows))
        return [_joined(products)]

    def backward(self, held: Held, counts: Sequence[int], *tensors: Tensor) -> list[Tensor]:
        """Give the gradient of the rows, given them and the products' gradient."""
        grads = []
        for experts, groups, (rows, grad) in _runs(counts, self.is_encoded, *tensors):
            grads.append(_Layer(Projection(self.matrices), held, experts, groups, rows.dtype).backward(rows, grad))
        return [_joined(grads)]


class Mlp(NamedTuple):
    """The task of transformers' experts. A row is a token and its routing weight, which the activation is scaled by.

    So backward need not repeat the second product.
    """

    up: Projection
    down: Projection
    activation: Callable[[Tensor], Tensor]
    is_encoded: bool

    def forward(self, held: Held, counts: Sequence[int], *tensors: Tensor) -> list[Tensor]:
        """Give the weighted outputs."""
        outputs = []
        for experts, groups, (rows, scales) in _runs(counts, self.is_encoded, *tensors):
            features = _Layer(self.up, held, experts, groups, rows.dtype).forward(rows)
            features = self._activated(features, scales)
            outputs.append(_Layer(self.down, held, experts, groups, rows.dtype).forward(features))
        return [_joined(outputs)]

    def backward(self, held: Held, counts: Sequence[int], *tensors: Tensor) -> list[Tensor]:
        """Give the gradients of the tokens and of their routing weights, given those and the outputs' gradient."""
        of_rows = []
        of_scales = []
        for experts, groups, (rows, scales, grad) in _runs(counts, self.is_encoded, *tensors):
            up = _Layer(self.up, held, experts, groups, rows.dtype)
            features = up.forward(rows)
            with with_autograd():
                inputs = [features.detach().requires_grad_(), scales.detach().requires_grad_()]
                activated = self._activated(*inputs)
            inner = _Layer(self.down, held, experts, groups, rows.dtype).backward(activated.detach(), grad)
            of_features, of_own_scales = gradients([activated], [inner], inputs)
            assert of_features is not None and of_own_scales is not None
            del activated, inputs, features, inner
            of_rows.append(up.backward(rows, of_features))
            of_scales.append(of_own_scales)
            del up  # before the next experts are expanded
        return [_joined(of_rows), _joined(of_scales)]

    def _activated(self, features: Tensor, scales: Tensor) -> Tensor:
        return (self.activation(features) * scales).to(features.dtype)

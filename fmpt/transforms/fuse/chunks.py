"""The output layer's matrix products for a chunk of rows: the logits, and the gradients that follow from theirs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fmpt._compat import is_fake
from fmpt.ops import kernels
from fmpt.runtime.lazy.tensor import fetched
from fmpt.runtime.pool import recycled
from fmpt.transforms.fuse.classes import AllClasses, classes_of
from fmpt.transforms.fuse.formula import Formula

# Each chunk passes over the whole weight and its gradient, so small ones are slow. Large ones cost memory.
_FEWEST_ROWS = 256
_FEWEST_CHUNKS = 4
_MOST_HALF_TERMS = 4  # so many roundings of a 16-bit sum cost about one bit
_MOST_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}
# On the CPU a chunk's memory is kept for the next step, so it adds to every peak. In fp32 a further chunk costs little,
# since the weight's gradient is added up in place.
_ENOUGH_FP32_LOGITS = 1 << 23
# cuBLAS is several times slower unless the number of classes, and the distance between rows, are multiples of this.
_ALIGNMENT = {"cpu": 1, "cuda": 64}


class Head(NamedTuple):
    """This rank's operands of an output layer."""

    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    factors: Tensor | None  # of the products, where those are 16-bit and the logits fp32
    bias: Tensor | None
    classes: AllClasses
    width: int  # the classes of all ranks

    @classmethod
    def of(cls, formula: Formula) -> "Head":
        """Take this rank's part of a formula's operands, in the dtypes that it computes in."""
        classes = classes_of(formula.weights[0])
        dtype = formula.inputs[0].dtype
        inputs = tuple(map(classes.shared, formula.inputs))
        weights = tuple(classes.own(weight).to(dtype) for weight in formula.weights)
        factors = None
        if formula.factors is not None:
            factors = classes.shared(formula.factors)
            dtype = torch.float32
        bias = None
        if formula.bias is not None:
            bias = classes.own(formula.bias).to(dtype)
        return cls(inputs, weights, factors, bias, classes, formula.classes)

    @property
    def operands(self) -> list[Tensor | None]:
        """The tensors that can get a gradient: the inputs, the weights, the factors and the bias."""
        return [*self.inputs, *self.weights, self.factors, self.bias]

    def spans(self, rows: int) -> list[slice]:
        """Cut so many rows into chunks of about one size."""
        if not rows:
            return []
        chunks = math.ceil(rows / self.most_rows(rows))
        each = math.ceil(rows / chunks)
        return [slice(start, min(start + each, rows)) for start in range(0, rows, each)]

    def most_rows(self, rows: int) -> int:
        """Give the most rows that a chunk may have, of so many."""
        wanted = max(math.ceil(rows / _FEWEST_CHUNKS), _FEWEST_ROWS)
        if self.inputs[0].is_cpu and self.inputs[0].dtype == torch.float32:
            wanted = min(wanted, max(_ENOUGH_FP32_LOGITS // self.width, _FEWEST_ROWS))
        allowed = max(_MOST_LOGITS[self.inputs[0].device.type] // self.width, 1)
        return min(wanted, allowed)

    def buffer(self, rows: int, like: Tensor | None = None) -> Tensor:
        """Give room for so many rows of logits. On the host it is a power of two, so that batches share a few."""
        if like is None:
            like = self.inputs[0] if self.factors is None else self.factors
        classes = len(self.weights[0])
        alignment = _ALIGNMENT[like.device.type]
        stride = math.ceil(classes / alignment) * alignment
        room = size = rows * stride
        if like.is_cpu:
            room = 1 << (size - 1).bit_length()
        return recycled([room], like)[:size].view(rows, stride)[:, :classes]


class Chunker:
    """Makes a head's logits for up to so many `rows` at a time, always in the same memory."""

    def __init__(self, head: Head, rows: int) -> None:
        self.head = head._replace(weights=tuple(map(fetched, head.weights)))
        self.memory = head.buffer(rows)
        self.products = []  # of a widened head, in 16 bits
        if head.factors is not None:
            self.products = [head.buffer(rows, inputs) for inputs in head.inputs]

    def logits(self, rows: Tensor) -> Tensor:
        """Give the sum of the products and the bias, for these rows."""
        head = self.head
        logits = self.memory[: len(rows)]
        if head.factors is not None:
            return self._widened_sum(rows, head.factors, logits)
        start = head.bias
        for inputs, weight in zip(head.inputs, head.weights, strict=True):
            _product(inputs.index_select(0, rows), weight, start, logits)
            start = logits
        return logits

    def _widened_sum(self, rows: Tensor, factors: Tensor, logits: Tensor) -> Tensor:
        """Make each product in 16 bits, and add them up in fp32."""
        head = self.head
        if head.bias is None:
            logits.zero_()
        else:
            logits.copy_(head.bias)
        for inputs, weight, factor, memory in zip(head.inputs, head.weights, factors, self.products, strict=True):
            product = memory[: len(rows)]
            _product(inputs.index_select(0, rows), weight, None, product)
            logits.addcmul_(product, factor)
        return logits


def _runs(weight: Tensor) -> Iterator[slice]:
    """Cut the classes into an aligned run, and the few that are left."""
    classes = len(weight)
    aligned = classes - classes % _ALIGNMENT[weight.device.type]
    if aligned:
        yield slice(0, aligned)
    if aligned < classes:
        yield slice(aligned, classes)


def _product(inputs: Tensor, weight: Tensor, start: Tensor | None, out: Tensor) -> None:
    for run in _runs(weight):
        if start is None:
            torch.mm(inputs, weight[run].T, out=out[:, run])
        else:
            torch.addmm(start[..., run], inputs, weight[run].T, out=out[:, run])


class Gradients:
    """Sums the gradients of a head's operands, from the logits' gradient a chunk at a time."""

    def __init__(self, chunker: Chunker, needs: tuple[bool, ...], chunks: int) -> None:
        self.chunker = chunker
        self.head = chunker.head
        self.needs = needs
        self.chunks = chunks
        self.terms = len(self.head.inputs)
        self._found: dict[int, Tensor] = {}  # by the operand's place
        self._half: dict[int, Tensor] = {}  # one chunk's 16-bit gradient of a weight

    def add(self, rows: Tensor, grad: Tensor) -> None:
        """Add what follows from the gradient of the logits that were made last."""
        factors_at = 2 * self.terms
        bias_at = factors_at + 1
        products = [memory[: len(rows)] for memory in self.chunker.products]
        if self.needs[bias_at]:
            self._found[bias_at] = self._found.get(bias_at, 0) + grad.sum(0, dtype=torch.float32)
        if self.needs[factors_at]:
            of_factors = torch.stack([(grad * product).sum() for product in products])
            self._found[factors_at] = self._found.get(factors_at, 0) + of_factors
        for at, inputs in enumerate(self.head.inputs):
            of_product = grad
            if self.head.factors is not None:
                of_product = torch.mul(grad, self.head.factors[at], out=products[at])
            if self.needs[at]:
                self._add_to_inputs(at, rows, of_product)
            if self.needs[self.terms + at]:
                self._add_to_weight(self.terms + at, of_product, inputs.index_select(0, rows))

    def _add_to_inputs(self, at: int, rows: Tensor, grad: Tensor) -> None:
        weight = self.head.weights[at]
        if at not in self._found:
            self._found[at] = torch.zeros_like(self.head.inputs[at])
        first, *others = _runs(weight)
        of_rows = torch.mm(grad[:, first], weight[first])
        for run in others:
            of_rows = torch.addmm(of_rows, grad[:, run], weight[run])
        self._found[at].index_add_(0, rows, of_rows)

    def _add_to_weight(self, at: int, grad: Tensor, inputs: Tensor) -> None:
        shape = (grad.shape[1], inputs.shape[1])
        first = at not in self._found
        is_half_sum = grad.dtype != torch.float32 and self.chunks > _MOST_HALF_TERMS
        if first:
            like = grad.new_empty(0, dtype=torch.float32) if is_half_sum else grad
            self._found[at] = recycled(shape, like)
        total = self._found[at]
        if first and is_half_sum:
            self._half[at] = recycled(shape, grad)
        for run in _runs(total):
            if is_half_sum:
                torch.mm(grad[:, run].T, inputs, out=self._half[at][run])
            elif first:
                torch.mm(grad[:, run].T, inputs, out=total[run])
            else:
                torch.addmm(total[run], grad[:, run].T, inputs, out=total[run])
        if is_half_sum and not is_fake(total):
            kernels(total.device).add(total.view(-1), [self._half[at]], first)

    def result(self) -> list[Tensor | None]:
        """Give each operand's gradient in its own dtype, or None if it needs none."""
        found: list[Tensor | None] = []
        for at, operand in enumerate(self.head.operands):
            if operand is None or not self.needs[at]:
                found.append(None)
            elif at in self._half:
                found.append(self._half.pop(at).copy_(self._found.pop(at)))
            elif at in self._found:
                found.append(self._found.pop(at).to(operand.dtype))
            else:
                found.append(torch.zeros(operand.shape, dtype=operand.dtype, device=operand.device))
        return found

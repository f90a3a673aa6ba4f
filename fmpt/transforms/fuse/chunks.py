"""Makes the logits a chunk of rows at a time, and turns each chunk into three numbers a row, or into gradients.

Under tensor parallelism the classes stay split, as the output layer's weight is.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fmpt._compat import is_fake
from fmpt.ops import kernels
from fmpt.ops.operands import Softmax, plain_memory
from fmpt.runtime.lazy.tensor import fetched
from fmpt.runtime.pool import recycled
from fmpt.sharding.collectives.split_weight import SplitWeight
from fmpt.sharding.layout.split import Cut

# Each chunk passes over the whole weight and its gradient, so small ones are slow. Large ones cost memory.
_FEWEST_ROWS = 256
_FEWEST_CHUNKS = 4
_MOST_HALF_TERMS = 4  # so many roundings of a 16-bit sum cost about one bit
_MOST_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}


class Head(NamedTuple):
    """This rank's operands, for the rows that count."""

    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    factors: Tensor | None  # of the products, where those are 16-bit and the logits fp32
    bias: Tensor | None
    labels: Tensor  # among this rank's classes; any other number picks none
    class_weights: Tensor | None
    scale: float
    cap: float | None
    classes: "AllClasses"

    @property
    def operands(self) -> list[Tensor | None]:
        """The tensors that can get a gradient: the inputs, the weights, the factors and the bias."""
        return [*self.inputs, *self.weights, self.factors, self.bias]

    def with_operands(self, operands: tuple) -> "Head":
        """Give the same head over other `operands`."""
        terms = len(self.inputs)
        return self._replace(
            inputs=operands[:terms], weights=operands[terms:-2], factors=operands[-2], bias=operands[-1]
        )


def sweep(
    head: Head, summary: Tensor | None, pull: Tensor | None, needs: tuple[bool, ...]
) -> tuple[Tensor, list[Tensor | None]]:
    """Give the rows' summaries, unless they are known. With `pull`, also the operands' gradients that it `needs`.

    `pull` is the gradient of the summaries. `fmpt.ops.operands.Softmax` says what they are.
    """
    head = head._replace(weights=tuple(map(fetched, head.weights)))
    like = head.inputs[0]
    classes = len(head.weights[0])
    known = summary is not None
    if summary is None:
        summary = like.new_empty(len(like), 3, dtype=torch.float32)
    spans = list(_spans(len(like), classes, like.device))
    gradients = _Gradients(head, needs, len(spans))
    kinds = [like] if head.factors is None else [head.factors, *head.inputs]
    memory = [recycled([_room(spans, classes, like)], kind) for kind in kinds]
    for span in spans:
        logits, *products = (each[: (span.stop - span.start) * classes].view(-1, classes) for each in memory)
        if head.factors is None:
            _sum_of_products(head, span, logits)
        else:
            _widened_sum(head, head.factors, span, logits, products)
        job = Softmax(logits, head.labels[span], summary[span], head.class_weights, head.scale, head.cap)
        if not known and head.classes.is_split:
            _run(job)
            summary[span] = head.classes.combined(summary[span])
        job = job._replace(summarise=not known and not head.classes.is_split)
        if pull is not None:
            _run(job._replace(pull=plain_memory(pull[span])))
            gradients.add(span, logits, products)
        elif job.summarise:
            _run(job)
    del memory
    if pull is None:
        return summary, []
    return summary, gradients.result()


def _spans(rows: int, classes: int, device: torch.device) -> Iterator[slice]:
    if not rows:
        return
    wanted = max(rows / _FEWEST_CHUNKS, _FEWEST_ROWS)
    allowed = max(_MOST_LOGITS[device.type] // classes, 1)
    chunks = math.ceil(rows / min(wanted, allowed))
    each = math.ceil(rows / chunks)
    for start in range(0, rows, each):
        yield slice(start, min(start + each, rows))


def _room(spans: list[slice], classes: int, like: Tensor) -> int:
    """Size a chunk's buffer. On the host it is a power of two, so that batches of changing shape share a few."""
    size = spans[0].stop * classes if spans else 1
    if like.is_cpu:
        return 1 << (size - 1).bit_length()
    return size


def _sum_of_products(head: Head, span: slice, logits: Tensor) -> None:
    start = head.bias
    for inputs, weight in zip(head.inputs, head.weights, strict=True):
        if start is None:
            torch.mm(inputs[span], weight.T, out=logits)
        else:
            torch.addmm(start, inputs[span], weight.T, out=logits)
        start = logits


def _widened_sum(head: Head, factors: Tensor, span: slice, logits: Tensor, products: list[Tensor]) -> None:
    """Make each of the `products` in 16 bits, and add them up in fp32."""
    if head.bias is None:
        logits.zero_()
    else:
        logits.copy_(head.bias)
    for inputs, weight, factor, product in zip(head.inputs, head.weights, factors, products, strict=True):
        torch.mm(inputs[span], weight.T, out=product)
        logits.addcmul_(product, factor)


def _run(job: Softmax) -> None:
    if not is_fake(job.logits):  # `fmpt.plan` traces with tensors that have no memory
        kernels(job.logits.device).softmax(job)


class _Gradients:
    """Sums the gradients of a head's operands, from the logits' gradient a chunk at a time."""

    def __init__(self, head: Head, needs: tuple[bool, ...], chunks: int) -> None:
        self.head = head
        self.needs = needs
        self.chunks = chunks
        self.terms = len(head.inputs)
        self._found: dict[int, Tensor] = {}  # by the operand's place
        self._half: dict[int, Tensor] = {}  # one chunk's 16-bit gradient of a weight

    def add(self, span: slice, grad: Tensor, products: list[Tensor]) -> None:
        """Add what follows from the gradient of one chunk's logits. A widened head's `products` are overwritten."""
        factors_at = 2 * self.terms
        bias_at = factors_at + 1
        if self.needs[bias_at]:
            self._found[bias_at] = self._found.get(bias_at, 0) + grad.sum(0, dtype=torch.float32)
        if self.needs[factors_at]:
            of_factors = torch.stack([(grad * product).sum() for product in products])
            self._found[factors_at] = self._found.get(factors_at, 0) + of_factors
        for at in range(self.terms):
            of_product = grad
            if self.head.factors is not None:
                of_product = torch.mul(grad, self.head.factors[at], out=products[at])
            self._add_to_term(at, span, of_product)

    def _add_to_term(self, at: int, span: slice, grad: Tensor) -> None:
        inputs = self.head.inputs[at]
        if self.needs[at]:
            if at not in self._found:
                self._found[at] = inputs.new_empty(inputs.shape)
            torch.mm(grad, self.head.weights[at], out=self._found[at][span])
        if self.needs[self.terms + at]:
            self._add_to_weight(self.terms + at, grad, inputs[span])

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
        if is_half_sum:
            torch.mm(grad.T, inputs, out=self._half[at])
            if not is_fake(total):
                kernels(total.device).add(total.view(-1), [self._half[at]], first)
        elif first:
            torch.mm(grad.T, inputs, out=total)
        else:
            torch.addmm(total, grad.T, inputs, out=total)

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


def classes_of(weight: Tensor) -> "AllClasses":
    """Choose how the ranks share out the classes of an output layer with this weight."""
    if isinstance(weight, SplitWeight) and _gives_each_rank_one_run(weight.cuts.get(0)):
        return SplitClasses(weight)
    return AllClasses()


def _gives_each_rank_one_run(cut: Cut | None) -> bool:
    return cut is not None and len(cut.sections) == 1 and cut.length * (cut.parts - 1) < cut.sections[0]


class AllClasses:
    """The classes of an output layer that is not split.

    Each method turns something that every rank of a grid has alike into this rank's part, or the reverse.
    """

    is_split = False
    first = 0

    def shared(self, inputs: Tensor) -> Tensor:
        """Give the inputs, for this rank to multiply by its classes' weights."""
        return inputs

    def own(self, by_class: Tensor) -> Tensor:
        """Give this rank's classes of a tensor that has a row for each class."""
        return by_class

    def joined(self, logits: Tensor) -> Tensor:
        """Give the logits of all classes, from this rank's."""
        return logits

    def combined(self, summary: Tensor) -> Tensor:
        """Give the rows' summaries over all classes, from this rank's over its own."""
        return summary


class SplitClasses(AllClasses):
    """The classes of an output layer of which each rank holds one run."""

    is_split = True

    def __init__(self, weight: SplitWeight) -> None:
        self.grid = weight.grid
        self.cut = weight.cuts[0]
        ((there, _),) = self.cut.runs(self.grid.mesh.cell[self.cut.axis])
        self.first = there.start
        self.count = there.stop - there.start

    def shared(self, inputs: Tensor) -> Tensor:
        """Give the inputs, and all-reduce their gradient."""
        return self.grid.fan_out(inputs, self.cut.axis)

    def own(self, by_class: Tensor) -> Tensor:
        """Give this rank's classes, without the padding."""
        if isinstance(by_class, SplitWeight) and by_class.cuts.get(0) == self.cut:
            part = by_class.local()
            if 1 in by_class.cuts:
                part = self.grid.join(part, by_class.cuts[1])
        else:
            part = self.grid.take(by_class, self.cut)
        if len(part) == self.count:
            return part
        return part[: self.count]

    def joined(self, logits: Tensor) -> Tensor:
        """All-gather the ranks' logits."""
        padded = torch.nn.functional.pad(logits, (0, self.cut.length - self.count))
        return self.grid.join(padded, self.cut._replace(dim=1))

    def combined(self, summary: Tensor) -> Tensor:
        """All-gather the ranks' summaries, and reduce them to one over all classes."""
        everyones = self.grid.collective("all_gather", self.cut.axis, summary)
        total = everyones.sum(0)
        total[:, 0] = everyones[:, :, 0].logsumexp(0)
        return total

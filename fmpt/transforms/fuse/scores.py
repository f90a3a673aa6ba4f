"""What a kernel takes from a `Formula`: cross-entropy, one class's value, the log-sum-exp and the sum.

Each is, for every row, a weighted sum of the three numbers that summarise the row. `mix` holds those weights.
A rule gives None for what the kernel cannot do, and for whatever torch would refuse.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import is_fake
from fmpt.errors import LossError
from fmpt.ops import kernels
from fmpt.ops.operands import Softmax, plain_memory
from fmpt.reductions.rules import expected_divisor
from fmpt.runtime import repeats
from fmpt.runtime.functions import keeps_none
from fmpt.runtime.scopes import autocast
from fmpt.step.call import current
from fmpt.transforms.fuse.chunks import Chunker, Gradients
from fmpt.transforms.fuse.formula import Formula
from fmpt.transforms.fuse.operators import Rule, dtype_of_a_loss, is_class_axis
from fmpt.transforms.fuse.positions import Compute, Reduction, Result
from fmpt.transforms.fuse.sweeps import Grads, Job, Places, Shared, Source, swept


class Scores(Job):
    """Gives each row's score. `fmpt.ops.operands.Softmax` says what the kernel does."""

    outputs = 1

    def __init__(
        self, formula: Formula, rows: Tensor, labels: Tensor | None, mix: Tensor, class_weights: Tensor | None = None
    ) -> None:
        shared = Shared.of(formula)
        self.sources = [Source(shared, rows, formula.needs_gradient)]
        self.operands = []
        self.mix = mix
        self._projection = shared.projection
        self._classes = shared.projection.head.classes
        self._shaping = formula.scale, formula.cap
        self._needs_only_normalisers = labels is None and class_weights is None
        self._labels = torch.full_like(rows, -1) if labels is None else labels - self._classes.first
        self._class_weights = None
        if class_weights is not None:
            self._class_weights = plain_memory(self._classes.own(class_weights))
        self._summary = mix.new_zeros(len(rows), 3)

    def known(self) -> list[Tensor]:
        """Give the log-sum-exps, if earlier jobs have passed over these rows."""
        normalisers = self._projection.normalisers.get(self._shaping)
        if normalisers is None or not self._needs_only_normalisers or is_fake(normalisers):
            return []
        own = normalisers[self.sources[0].rows]
        if own.isnan().any():
            return []
        self._summary[:, 0] = own
        return [self.mix[:, :1] * own[:, None]]

    def values(self, span: slice, logits: list[Tensor], pull: Tensor | None = None) -> list[Tensor]:
        """Give a chunk's scores. With their gradient `pull`, also overwrite the logits by theirs."""
        summary = self._summary[span]
        if self._classes.is_split:
            self._run(span, logits[0], True, None)
            if len(summary):
                summary.copy_(self._classes.combined(summary))
            if pull is not None:
                self._run(span, logits[0], False, pull)
        else:
            self._run(span, logits[0], True, pull)
        normalisers = self._projection.normalisers
        if self._shaping not in normalisers:
            normalisers[self._shaping] = summary.new_full([len(self._projection.head.inputs[0])], math.nan)
        normalisers[self._shaping][self.sources[0].rows[span]] = summary[:, 0]
        return [(self.mix[span] * summary).sum(1, keepdim=True)]

    def differentiate(self, places: Places, logits: list[Tensor], grads: Grads, at: int) -> None:
        """Overwrite the logits by their gradient."""
        self._run(places, logits[0], False, grads[0])

    def _run(self, places: Places, logits: Tensor, summarise: bool, grad: Tensor | None) -> None:
        if is_fake(logits) or not len(logits):  # `fmpt.plan` traces with tensors that have no memory
            return
        pull = None if grad is None else plain_memory(self.mix[places] * grad)
        labels = plain_memory(self._labels[places])
        job = Softmax(logits, labels, self._summary[places], self._class_weights, *self._shaping, summarise, pull)
        kernels(logits.device).softmax(job)


def scores_at(
    formula: Formula, labels: Tensor | None, weights: tuple[float, float, float], places: Tensor | None
) -> Scores:
    """Make the job for some places of a formula, or for all. Each row's summary is mixed by the same `weights`."""
    rows = formula.rows.reshape(-1)
    if places is not None:
        rows = rows[places]
        labels = None if labels is None else labels[places]
    ones = torch.ones_like(rows, dtype=torch.float32)
    mix = torch.stack([ones * weight for weight in weights], 1)
    class_weights = ones.new_ones(formula.classes) if weights[2] else None
    return Scores(formula, rows, labels, mix, class_weights)


def _for_each_row(
    formula: Formula, labels: Tensor | None, weights: tuple[float, float, float], keepdim: bool, dtype: torch.dtype
) -> Result:
    def compute(places: Tensor | None) -> list[Tensor]:
        return swept([scores_at(formula, labels, weights, places)])

    rows = formula.rows if keepdim else formula.rows.squeeze(formula.axis)
    return _result(formula, compute, rows.numel(), rows.shape, dtype)


def _result(formula: Formula, compute: Compute, count: int, shape: torch.Size, dtype: torch.dtype) -> Result:
    learns = formula.needs_gradient and torch.is_grad_enabled()
    return Result(shape, dtype, learns, Reduction(compute, count, learns), 0)


def _gather(formula: Any, dim: int, index: Any) -> Result | None:
    if not isinstance(formula, Formula) or not is_class_axis(formula, dim) or index.shape != formula.rows.shape:
        return None
    if not isinstance(index, Tensor) or index.dtype not in (torch.int32, torch.int64):
        return None
    labels = index.reshape(-1).long()
    require_classes(labels, formula.classes)
    normalisers = int(formula.normalised)  # how often the log-sum-exp is subtracted
    return _for_each_row(formula, labels, (-normalisers * formula.sign, formula.sign, 0), True, formula.dtype)


def _take_along_dim(formula: Any, indices: Any, dim: int | None = None) -> Result | None:
    if dim is None or not isinstance(indices, Tensor):
        return None
    return _gather(formula, dim, indices.where(indices >= 0, indices + formula.shape[dim]))


def _logsumexp(formula: Formula, dim: int, keepdim: bool = False) -> Result | None:
    if not is_class_axis(formula, dim) or formula.normalised:
        return None
    return _for_each_row(formula, None, (1, 0, 0), keepdim, dtype_of_a_loss(formula))


def _sum(formula: Formula, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Result | None:
    """Label smoothing that is written by hand takes this."""
    if not is_class_axis(formula, dim) or dtype not in (None, torch.float32):
        return None
    normalisers = formula.classes if formula.normalised else 0
    weights = -normalisers * formula.sign, 0, formula.sign
    return _for_each_row(formula, None, weights, keepdim, dtype or dtype_of_a_loss(formula))


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Result | None:
    if not isinstance(input, Formula) or not isinstance(target, Tensor) or (size_average, reduce) != (None, None):
        return None
    if input.negated or target.device != input.rows.device:
        return None
    if input.axis != min(1, input.rows.ndim - 1) or target.shape != input.rows.squeeze(input.axis).shape:
        return None
    if target.dtype != torch.int64 or reduction not in ("mean", "sum", "none") or not 0 <= label_smoothing <= 1:
        return None
    if weight is not None and (weight.shape != (input.classes,) or weight.requires_grad):
        return None
    loss = _CrossEntropy(input, target.reshape(-1), weight, ignore_index, label_smoothing)
    if reduction == "none":
        return _result(input, loss.of_each, target.numel(), target.shape, dtype_of_a_loss(input))
    compute = functools.partial(loss.total, reduction == "mean")
    return _result(input, compute, 1, torch.Size(), dtype_of_a_loss(input))


def _nll_loss(input: Any, *args: Any, **kwargs: Any) -> Result | None:
    if not isinstance(input, Formula) or not input.normalised:
        return None
    return _cross_entropy(input, *args, **kwargs)


class _CrossEntropy:
    """The cross-entropy as torch computes it. Only the rows that have a label are made."""

    def __init__(
        self, formula: Formula, labels: Tensor, class_weights: Tensor | None, ignored: int, smoothing: float
    ) -> None:
        self.formula = formula
        self.labels = labels
        self.class_weights = class_weights
        self.ignored = ignored
        self.smoothing = smoothing
        self.labelled = _labelled(labels, ignored, formula.classes)
        call = current.get(None)
        self.seed = 1.0 if call is None else call.seed  # None in a pass that has no backward
        self.divisor = expected_divisor.get()

    def of_each(self, places: Tensor | None) -> list[Tensor]:
        """Give the losses at these places, or at all."""
        count = len(self.labels)
        within = labelled = self.labelled
        if places is not None:
            count = len(places)
            within = (self.labels[places] != self.ignored).nonzero()[:, 0]
            labelled = places[within]
        job, _ = self._job(labelled)
        (losses,) = swept([job])
        return [losses.new_zeros(count, 1).index_put((within,), losses)]

    def total(self, is_mean: bool, places: Tensor | None) -> list[Tensor]:
        """Give the sum or the mean of all losses."""
        job, count = self._job(self.labelled)
        shared = job.sources[0].shared
        has_a_sweep = shared.link is not None  # in backward anyway, for another job
        if not torch.is_grad_enabled() or self.seed is None or has_a_sweep:
            total = swept([job])[0].sum()
        else:
            divisor = count if self.divisor is None else torch.zeros_like(count) + self.divisor
            expected = self.seed / divisor.where(divisor != 0, 1)
            with autocast(count.device, torch.float32):
                total = _Total.apply(job, expected, *shared.projection.head.operands)
        if is_mean:
            total = total / count
        return [total.view(1, 1)]

    def _job(self, places: Tensor) -> tuple[Scores, Tensor]:
        """Make the job for some labelled places. Also gives their weight."""
        formula = self.formula
        labels = self.labels[places]
        if self.class_weights is None:
            own = torch.ones_like(labels, dtype=torch.float32)
        else:
            own = self.class_weights[labels].float()
        of_label = (1 - self.smoothing) * own
        of_all = torch.full_like(own, self.smoothing / formula.classes)
        of_normaliser = of_label
        spread = None  # the weights of the classes that smoothing spreads a label over
        if self.smoothing:
            spread = own.new_ones(formula.classes) if self.class_weights is None else self.class_weights.float()
            of_normaliser = of_label + of_all * spread.sum()
        mix = torch.stack([of_normaliser, -of_label, -of_all], 1)
        return Scores(formula, formula.rows.reshape(-1)[places], labels, mix, spread), own.sum()


def _labelled(labels: Tensor, ignored: int, classes: int) -> Tensor:
    """Give the places of the labels that count. On a GPU, the host waits once to learn how many there are."""
    if is_fake(labels) or not len(labels):
        return torch.arange(len(labels), device=labels.device)
    counts = labels != ignored
    least, most = labels.where(counts, 0).aminmax()
    count, *extremes = torch.stack([counts.sum(), least, most]).tolist()
    _require_within(extremes, classes)
    return counts.nonzero_static(size=count)[:, 0]


def require_classes(labels: Tensor, classes: int) -> None:
    """Refuse a label that names no class, even at a position that will never be computed."""
    if labels.numel() and not is_fake(labels):
        _require_within(torch.stack(labels.aminmax()).tolist(), classes)


def _require_within(labels: list[int], classes: int) -> None:
    for label in labels:
        if not 0 <= label < classes:
            raise LossError(
                f"The label {label} is out of bounds for {classes} classes. Mark a position that has none with the "
                "loss's ignore_index, which is -100 by default."
            )


@keeps_none
class _Total(torch.autograd.Function):
    """Gives the sum of a job's scores.

    Its gradient is one number, so the operands' gradients are made in forward, while each chunk is at hand. They are
    made for the `expected` gradient, which has the loss scale in it, and backward multiplies by what is left.
    """

    @staticmethod
    def forward(ctx: Any, job: Scores, expected: Tensor, *operands: Tensor | None) -> Tensor:
        total, ctx.ready = _total_and_gradients(job, expected, ctx.needs_input_grad[2:])
        ctx.job = job
        ctx.expected = expected
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        ready = ctx.ready
        ctx.ready = None
        if ready is not None and len(ctx.job.mix):
            return None, None, *_times(ready, grad / ctx.expected)
        with autocast(grad.device, torch.float32):
            _, found = _total_and_gradients(ctx.job, grad, ctx.needs_input_grad[2:])
        return None, None, *found


def _total_and_gradients(job: Scores, grad: Tensor, needs: tuple[bool, ...]) -> tuple[Tensor, Grads]:
    ((shared, rows, _),) = job.sources
    spans = shared.projection.head.spans(len(rows))
    chunker = Chunker(shared.projection.head, spans[0].stop if spans else 0)
    gradients = Gradients(chunker, needs, len(spans))
    scores = [job.mix.new_zeros(0, 1)]
    for span in repeats.alike(spans):
        logits = shared.projection.logits(chunker, rows[span])
        scores += job.values(span, [logits], grad)
        gradients.add(rows[span], logits)
    shared.projection.forget()
    return torch.cat(scores).sum(), gradients.result()


def _times(grads: Grads, factor: Tensor) -> Grads:
    if factor.is_cpu and not is_fake(factor) and abs(factor.item() - 1) < 1e-6:
        return grads
    for grad in grads:
        if grad is not None:
            grad.mul_(factor)
    return grads


RULES: dict[str, Rule] = {
    "sum": _sum,
    "cross_entropy": _cross_entropy,
    "nll_loss": _nll_loss,
    "gather": _gather,
    "take_along_dim": _take_along_dim,
    "logsumexp": _logsumexp,
}

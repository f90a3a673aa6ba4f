"""What losses take from logits, computed from a `Formula`: cross-entropy, one class's value, and the log-sum-exp.

Each is, for every row, a weighted sum of the three numbers that summarise the row. `mix` holds those weights.
"""

from typing import Any

import torch
from torch import Tensor

from fmpt._compat import is_fake
from fmpt.errors import LossError
from fmpt.ops.operands import plain_memory
from fmpt.reductions.rules import expected_divisor
from fmpt.runtime.functions import keeps_none
from fmpt.runtime.scopes import autocast, grad_mode
from fmpt.step.call import current
from fmpt.transforms.fuse.chunks import Head, classes_of, sweep
from fmpt.transforms.fuse.formula import Formula, every_class, needed_gradients


def cross_entropy(
    formula: Formula, labels: Tensor, class_weights: Tensor | None, ignored: int, reduction: str, smoothing: float
) -> Tensor:
    """Compute the cross-entropy as torch does. Only the rows that have a label are made."""
    flat = labels.reshape(-1)
    places = _labelled(flat, ignored, formula.classes)
    kept = flat[places]
    if class_weights is None:
        own = torch.ones_like(kept, dtype=torch.float32)
    else:
        own = class_weights[kept].float()
    of_label = (1 - smoothing) * own
    of_all = torch.full_like(own, smoothing / formula.classes)
    of_normaliser = of_label
    spread = None  # the weights of the classes that smoothing spreads a label over
    if smoothing:
        spread = own.new_ones(formula.classes) if class_weights is None else class_weights.float()
        of_normaliser = of_label + of_all * spread.sum()
    mix = torch.stack([of_normaliser, -of_label, -of_all], 1)
    rows = formula.rows.reshape(-1)[places]
    if reduction == "none":
        losses = _scores(formula, rows, kept, mix, spread)
        return losses.new_zeros(len(flat)).index_put((places,), losses).view(labels.shape)
    total = _scores(formula, rows, kept, mix, spread, mean_over=own.sum())
    if reduction == "mean":
        return total / own.sum()
    return total


def picked(formula: Formula, index: Tensor) -> Tensor:
    """Give the value of one class in each row, as `gather` does."""
    labels = index.reshape(-1)
    if len(labels) and not is_fake(labels):
        _require_classes(torch.stack(labels.aminmax()).tolist(), formula.classes)
    normalisers = 1.0 if formula.normalised else 0.0  # how often the log-sum-exp is subtracted
    mix = _same_for_all(labels, -normalisers, 1, 0) * formula.sign
    return _scores(formula, formula.rows.reshape(-1), labels, mix).view(index.shape)


def log_sum_exp(formula: Formula) -> Tensor:
    """Give each row's log-sum-exp over the classes."""
    rows = formula.rows.reshape(-1)
    return _scores(formula, rows, torch.full_like(rows, -1), _same_for_all(rows, 1, 0, 0)).view(formula.rows.shape)


def summed(formula: Formula) -> Tensor:
    """Sum each row over the classes, as label smoothing that is written by hand does."""
    rows = formula.rows.reshape(-1)
    normalisers = formula.classes if formula.normalised else 0
    mix = _same_for_all(rows, -normalisers, 0, 1) * formula.sign
    no_labels = torch.full_like(rows, -1)
    return _scores(formula, rows, no_labels, mix, mix.new_ones(formula.classes)).view(formula.rows.shape)


def _same_for_all(rows: Tensor, of_normaliser: float, of_label: float, of_all: float) -> Tensor:
    ones = torch.ones_like(rows, dtype=torch.float32)
    return torch.stack([ones * of_normaliser, ones * of_label, ones * of_all], 1)


def _labelled(labels: Tensor, ignored: int, classes: int) -> Tensor:
    """Give the places of the labels that count. On a GPU, the host waits once to learn how many there are."""
    if is_fake(labels) or not len(labels):
        return torch.arange(len(labels), device=labels.device)
    counts = labels != ignored
    least, most = labels.where(counts, 0).aminmax()
    count, *extremes = torch.stack([counts.sum(), least, most]).tolist()
    _require_classes(extremes, classes)
    return counts.nonzero_static(size=count)[:, 0]


def _require_classes(labels: list[int], classes: int) -> None:
    for label in labels:
        if not 0 <= label < classes:
            raise LossError(
                f"The label {label} is out of bounds for {classes} classes. Mark a position that has none with the "
                "loss's ignore_index, which is -100 by default."
            )


def _scores(
    formula: Formula,
    rows: Tensor,
    labels: Tensor,
    mix: Tensor,
    class_weights: Tensor | None = None,
    mean_over: Tensor | None = None,
) -> Tensor:
    """Give a score for each row. With `mean_over`, give their sum, which the loss is expected to divide by that."""
    learns = formula.learns and torch.is_grad_enabled()
    with autocast(rows.device, torch.float32), grad_mode(learns):
        head = _head(formula, rows, labels, class_weights)
        expected = None
        if learns and mean_over is not None:
            expected = _expected_gradient(mean_over)
        return _Scores.apply(head, mix, mean_over is not None, expected, *head.operands)


def _head(formula: Formula, rows: Tensor, labels: Tensor, class_weights: Tensor | None) -> Head:
    classes = classes_of(formula.weights[0])
    dtype = formula.inputs[0].dtype
    inputs = tuple(classes.shared(each.index_select(0, rows)) for each in formula.inputs)
    weights = tuple(classes.own(weight).to(dtype) for weight in formula.weights)
    factors = None
    if formula.factors is not None:
        factors = classes.shared(formula.factors)
    bias = None
    if formula.bias is not None:
        bias = classes.own(formula.bias).to(dtype if factors is None else torch.float32)
    if class_weights is not None:
        class_weights = plain_memory(classes.own(class_weights))
    own_labels = plain_memory(labels - classes.first)
    return Head(inputs, weights, factors, bias, own_labels, class_weights, formula.scale, formula.cap, classes)


def _expected_gradient(count: Tensor) -> Tensor | None:
    """Guess what backward will give a sum of `count` values. A pass that has no backward gives nothing."""
    call = current.get(None)
    seed = 1.0 if call is None else call.seed
    if seed is None:
        return None
    divisor = expected_divisor.get()
    if divisor is not None:
        count = torch.zeros_like(count) + divisor
    return seed / count.where(count != 0, 1)


@keeps_none
class _Scores(torch.autograd.Function):
    """Gives the rows' scores, or their sum.

    A sum's gradient is one number, so the operands' gradients are made in forward, while each chunk is at hand.
    They are made for the `expected` gradient, which has the loss scale in it, and backward multiplies by what is left.
    Any other backward makes the logits a second time.
    """

    @staticmethod
    def forward(ctx: Any, head: Head, mix: Tensor, summed: bool, expected: Tensor | None, *operands: Tensor) -> Tensor:
        needs = ctx.needs_input_grad[4:]
        pull = None
        if expected is not None and any(needs):
            pull = mix * expected
        summary, ctx.ready = sweep(head, None, pull, needs)
        ctx.head = head.with_operands((None,) * len(operands))
        ctx.mix = mix
        ctx.summary = summary
        ctx.expected = expected
        ctx.save_for_backward(*operands)
        scores = (mix * summary).sum(1)
        return scores.sum() if summed else scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        head = ctx.head.with_operands(ctx.saved_tensors)
        needs = ctx.needs_input_grad[4:]
        with autocast(grad.device, torch.float32):
            if torch.is_grad_enabled() and len(ctx.mix):
                found = _differentiable(head, ctx.mix * grad[..., None], needs)
            elif ctx.ready and len(ctx.mix):
                found = _times(ctx.ready, grad / ctx.expected)
                ctx.ready = []
            else:
                found = _again(head, ctx.summary, ctx.mix * grad[..., None], needs)
        return None, None, None, None, *found


def _times(grads: list[Tensor | None], factor: Tensor) -> list[Tensor | None]:
    if factor.is_cpu and not is_fake(factor) and abs(factor.item() - 1) < 1e-6:
        return grads
    for grad in grads:
        if grad is not None:
            grad.mul_(factor)
    return grads


def _again(head: Head, summary: Tensor, pull: Tensor, needs: tuple[bool, ...]) -> list[Tensor | None]:
    """Make the logits a second time, for the gradients.

    Rows that the loss has masked out are left out, on the CPU, where finding them costs no wait.
    """
    if not pull.is_cpu or is_fake(pull) or pull.any(1).all():
        _, found = sweep(head, summary, pull, needs)
        return found
    live = pull.any(1).nonzero()[:, 0]
    fewer = head._replace(inputs=tuple(inputs[live] for inputs in head.inputs), labels=head.labels[live])
    _, found = sweep(fewer, summary[live], pull[live], needs)
    for at, inputs in enumerate(head.inputs):
        if (grad := found[at]) is not None:
            found[at] = torch.zeros_like(inputs).index_copy_(0, live, grad)
    return found


def _differentiable(head: Head, pull: Tensor, needs: tuple[bool, ...]) -> list[Tensor | None]:
    """Take the gradients from whole logits, for a second derivative."""
    aliases = head.operands  # which keep autograd from following an input back to a weight
    for at, operand in enumerate(aliases):
        if operand is not None:
            aliases[at] = operand.view_as(operand)
    own = head.with_operands(tuple(aliases))
    classes = head.classes
    logits = classes.joined(every_class(list(own.inputs), own.weights, own.factors, own.bias, head.scale, head.cap))
    labels = (head.labels + classes.first).clamp(min=0)
    summary = [logits.logsumexp(1), logits.gather(1, labels[:, None])[:, 0]]
    if head.class_weights is not None:
        summary.append((logits * classes.joined(head.class_weights[None])).sum(1))
    return needed_gradients(torch.stack(summary, 1), pull[:, : len(summary)], aliases, needs, create_graph=True)

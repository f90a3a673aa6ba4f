"""What losses take from logits, computed from a `Formula`: cross-entropy, one class's value, and the log-sum-exp.

Each is, for every row, a weighted sum of the three numbers that summarise the row. `mix` holds those weights.
"""

from typing import Any

import torch
from torch import Tensor

from fmpt._compat import is_fake
from fmpt.errors import LossError
from fmpt.ops.operands import plain_memory
from fmpt.runtime.functions import keeps_none
from fmpt.runtime.scopes import autocast, grad_mode
from fmpt.step.call import current
from fmpt.transforms.fuse.chunks import Head, classes_of, sweep
from fmpt.transforms.fuse.formula import Formula, every_class


def cross_entropy(
    formula: Formula, labels: Tensor, class_weights: Tensor | None, ignored: int, reduction: str, smoothing: float
) -> Tensor:
    """Only the rows that have a label are made."""
    flat = labels.reshape(-1)
    places = _labelled(flat, ignored, formula.classes)
    kept = flat[places]
    own = torch.ones_like(kept, dtype=torch.float32) if class_weights is None else class_weights[kept].float()
    spread = None
    if smoothing:
        spread = own.new_ones(formula.classes) if class_weights is None else class_weights.float()
    of_label, of_all = (1 - smoothing) * own, torch.full_like(own, smoothing / formula.classes)
    of_normaliser = of_label if spread is None else of_label + of_all * spread.sum()
    mix = torch.stack([of_normaliser, -of_label, -of_all], 1)
    rows = formula.rows.reshape(-1)[places]
    if reduction == "none":
        losses = _scores(formula, rows, kept, mix, spread)
        return losses.new_zeros(len(flat)).index_put((places,), losses).view(labels.shape)
    total = _scores(formula, rows, kept, mix, spread, mean_over=own.sum())
    return total / own.sum() if reduction == "mean" else total


def picked(formula: Formula, index: Tensor) -> Tensor:
    """`gather` of one class in each row."""
    labels = index.reshape(-1)
    if len(labels) and not is_fake(labels):
        _require_classes(torch.stack(labels.aminmax()).tolist(), formula.classes)
    mix = _same_for_all(labels, -float(formula.normalised), 1, 0) * formula.sign
    return _scores(formula, formula.rows.reshape(-1), labels, mix).view(index.shape)


def log_sum_exp(formula: Formula) -> Tensor:
    rows = formula.rows.reshape(-1)
    return _scores(formula, rows, torch.full_like(rows, -1), _same_for_all(rows, 1, 0, 0)).view(formula.rows.shape)


def summed(formula: Formula) -> Tensor:
    """Over the classes, as label smoothing that is written by hand takes it."""
    rows = formula.rows.reshape(-1)
    mix = _same_for_all(rows, -formula.classes * formula.normalised, 0, 1) * formula.sign
    return _scores(formula, rows, torch.full_like(rows, -1), mix, mix.new_ones(formula.classes)).view(
        formula.rows.shape
    )


def _same_for_all(rows: Tensor, of_normaliser: float, of_label: float, of_all: float) -> Tensor:
    ones = torch.ones_like(rows, dtype=torch.float32)
    return torch.stack([ones * of_normaliser, ones * of_label, ones * of_all], 1)


def _labelled(labels: Tensor, ignored: int, classes: int) -> Tensor:
    """Give the places of the labels that count. On a GPU, the host waits once to learn how many there are."""
    if is_fake(labels) or not len(labels):
        return torch.arange(len(labels), device=labels.device)
    counts = labels != ignored
    count, *extremes = torch.stack([counts.sum(), *(labels * counts).aminmax()]).tolist()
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
    """One for each row. With `mean_over`, their sum, which the loss is expected to divide by that."""
    classes, dtype = classes_of(formula.weights[0]), formula.inputs[0].dtype
    learns = formula.learns and torch.is_grad_enabled()
    with autocast(rows.device, torch.float32), grad_mode(learns):
        head = Head(
            tuple(classes.shared(inputs.index_select(0, rows)) for inputs in formula.inputs),
            tuple(classes.own(weight).to(dtype) for weight in formula.weights),
            None if formula.bias is None else classes.own(formula.bias).to(dtype),
            plain_memory(labels - classes.first),
            None if class_weights is None else plain_memory(classes.own(class_weights)),
            formula.scale,
            formula.cap,
            classes,
        )
        expected = None
        if learns and mean_over is not None:
            expected = _seed() / mean_over.where(mean_over != 0, 1)
        return _Scores.apply(head, mix, mean_over is not None, expected, *head.operands)


def _seed() -> Tensor | float:
    call = current.get(None)
    return 1.0 if call is None else call.seed


@keeps_none
class _Scores(torch.autograd.Function):
    """A sum's gradient is one number, so the operands' gradients are made in forward, while each chunk is at hand.

    They are made for the `expected` gradient, which has the loss scale in it, and backward multiplies by what is left.
    Any other backward makes the logits a second time.
    """

    @staticmethod
    def forward(ctx: Any, head: Head, mix: Tensor, summed: bool, expected: Tensor | None, *operands: Tensor) -> Tensor:
        needs = ctx.needs_input_grad[4:]
        pull = mix * expected if expected is not None and any(needs) else None
        summary, ctx.ready = sweep(head, None, pull, needs)
        ctx.head = head.with_operands((None,) * len(operands))
        ctx.mix, ctx.summary, ctx.expected = mix, summary, expected
        ctx.save_for_backward(*operands)
        scores = (mix * summary).sum(1)
        return scores.sum() if summed else scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        head, needs = ctx.head.with_operands(ctx.saved_tensors), ctx.needs_input_grad[4:]
        with autocast(grad.device, torch.float32):
            if torch.is_grad_enabled() and len(ctx.mix):
                found = _differentiable(head, ctx.mix * grad[..., None], needs)
            elif ctx.ready and len(ctx.mix):
                found, ctx.ready = _times(ctx.ready, grad / ctx.expected), []
            else:
                found = _again(head, ctx.summary, ctx.mix * grad[..., None], needs)
        return None, None, None, None, *found


def _times(grads: list[Tensor | None], factor: Tensor) -> list[Tensor | None]:
    if factor.is_cpu and not is_fake(factor) and abs(factor.item() - 1) < 1e-6:
        return grads
    return [None if grad is None else grad.mul_(factor) for grad in grads]


def _again(head: Head, summary: Tensor, pull: Tensor, needs: tuple[bool, ...]) -> list[Tensor | None]:
    """Rows that the loss has masked out are left out, on the CPU, where finding them costs no wait."""
    if not pull.is_cpu or is_fake(pull) or pull.any(1).all():
        return sweep(head, summary, pull, needs)[1]
    live = pull.any(1).nonzero()[:, 0]
    fewer = head._replace(inputs=tuple(inputs[live] for inputs in head.inputs), labels=head.labels[live])
    found = sweep(fewer, summary[live], pull[live], needs)[1]
    for at, inputs in enumerate(head.inputs):
        if (grad := found[at]) is not None:
            found[at] = torch.zeros_like(inputs).index_copy_(0, live, grad)
    return found


def _differentiable(head: Head, pull: Tensor, needs: tuple[bool, ...]) -> list[Tensor | None]:
    """For a second derivative, from whole logits. Aliases keep autograd from following an input back to a weight."""
    aliases: Any = tuple(None if operand is None else operand.view_as(operand) for operand in head.operands)
    own, classes = head.with_operands(aliases), head.classes
    logits = classes.joined(every_class(list(own.inputs), own.weights, own.bias, head.scale, head.cap))
    summary = [logits.logsumexp(1), logits.gather(1, (head.labels + classes.first).clamp(min=0)[:, None])[:, 0]]
    if head.class_weights is not None:
        summary.append((logits * classes.joined(head.class_weights[None])).sum(1))
    wanted = [alias for alias, needed in zip(aliases, needs, strict=True) if needed]
    found = iter(torch.autograd.grad(torch.stack(summary, 1), wanted, pull[:, : len(summary)], create_graph=True))
    return [next(found) if needed else None for needed in needs]

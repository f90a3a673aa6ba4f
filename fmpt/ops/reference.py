"""The kernels in plain PyTorch: their definition, and the path taken where no other loads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmpt._compat import foreach_add, foreach_copy
from fmpt.ops.operands import Coefficients, Rule, Update

_BLOCK = 1 << 20


def add(total: Tensor, sources: Sequence[Tensor], first: bool) -> None:
    """Add `sources`, in order, into the fp32 `total`, or overwrite it if these are the `first`.

    A source may hold several terms of the size of `total`, end to end.
    """
    for values in sources:
        for term in values.view(-1).split(len(total)):
            (total.copy_ if first else total.add_)(term)
            first = False


def pack(total: Tensor, starts: Sequence[int], sources: Sequence[Tensor], first: bool) -> None:
    """Add sources of one dtype into `total` at rising `starts`. If they are the `first`, the rest of it is zeroed.

    `total` is fp32, or for first values it may have their own dtype.
    """
    slots = [total[start : start + values.numel()] for start, values in zip(starts, sources, strict=True)]
    if first:
        total.zero_()
    write = foreach_copy if first else foreach_add
    write(slots, [values.view(-1) for values in sources])


def squares(buffers: Sequence[Tensor]) -> Tensor:
    """The sum of squares in fp64, which is finite exactly when every value is."""
    return torch.stack([block.double().square().sum() for values in buffers for block in values.split(_BLOCK)]).sum()


def update(shard: Update, rule: Rule, coefficients: Coefficients) -> None:
    """Apply the factor and the optimizer, and write master, moments and compute weights."""
    for old, new in zip(shard.old, shard.new, strict=True):
        new.copy_(old)
    coefficients = Coefficients(*(column.cpu() for column in coefficients))
    spans: dict[int, slice] = {}
    for start, length, weight in shard.tiles.tolist():
        spans[weight] = slice(spans[weight].start if weight in spans else start, start + length)
    for weight, span in spans.items():
        if coefficients.live[weight]:
            master, *moments = (new[span] for new in shard.new)
            _update_weight(master, moments, shard.grad[span].float() * coefficients.factor, rule, coefficients, weight)
    if shard.params is not None:
        shard.params.copy_(shard.new[0])


def _update_weight(
    master: Tensor, moments: list[Tensor], grad: Tensor, rule: Rule, coefficients: Coefficients, at: int
) -> None:
    lr, decay, count = (
        float(coefficients.lr * coefficients.lr_scale[at]),
        float(coefficients.decay[at]),
        int(coefficients.updates[at]),
    )
    if rule.decoupled:
        master.mul_(1 - lr * decay)
    else:
        grad.add_(master, alpha=decay)
    if rule.moments == 1:
        velocity = moments[0].mul_(rule.beta1).add_(grad)
        grad = grad.add_(velocity, alpha=rule.beta1) if rule.nesterov else velocity
    elif rule.moments == 2:
        mean = moments[0].lerp_(grad, 1 - rule.beta1)
        square = moments[1].mul_(rule.beta2).addcmul_(grad, grad, value=1 - rule.beta2)
        grad = mean / (square.sqrt() / (1 - rule.beta2**count) ** 0.5 + rule.eps)
        lr /= 1 - rule.beta1**count
    master.sub_(grad, alpha=lr)

"""The kernels in plain PyTorch: their definition, and the path taken where no other loads."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fmpt._compat import foreach_add, foreach_copy
from fmpt.ops.operands import Coefficients, Rule, Softmax, Update
from fmpt.ops.stored import Encoded, decoded, map_arrays, store

_BLOCK = 1 << 20


def add(total: Tensor, sources: Sequence[Tensor], first: bool) -> None:
    """Add `sources`, in order, into the fp32 `total`, or overwrite it if these are the `first`.

    A source may hold several terms of the size of `total`, end to end.
    """
    for values in sources:
        for term in values.view(-1).split(len(total)):
            if first:
                total.copy_(term)
            else:
                total.add_(term)
            first = False


def pack(total: Tensor, starts: Sequence[int], sources: Sequence[Tensor], first: bool) -> None:
    """Add sources of one dtype into `total` at rising `starts`. If they are the `first`, the rest of it is zeroed.

    `total` is fp32, or for first values it may have their own dtype.
    """
    targets = [total[start : start + values.numel()] for start, values in zip(starts, sources, strict=True)]
    flat = [values.view(-1) for values in sources]
    if first:
        total.zero_()
        foreach_copy(targets, flat)
    else:
        foreach_add(targets, flat)


def squares(buffers: Sequence[Tensor]) -> Tensor:
    """Give the sum of squares in fp64, which is finite exactly when every value is."""
    sums = []
    for values in buffers:
        for block in values.split(_BLOCK):
            sums.append(block.double().square().sum())
    return torch.stack(sums).sum()


def update(shard: Update, rule: Rule, coefficients: Coefficients) -> None:
    """Apply the factor and the optimizer, and write master, moments and compute weights."""
    old_master = shard.old[0]
    master, *moments = shard.new
    for old, new in zip(shard.old, shard.new, strict=True):
        map_arrays(Tensor.copy_, new, old)
    if isinstance(master, Encoded):
        master = replace(master, base=shard.params.copy_(old_master.base))  # type: ignore[union-attr, arg-type]
    coefficients = Coefficients._make(column.cpu() for column in coefficients)
    spans: dict[int, slice] = {}
    for start, length, weight in shard.tiles.tolist():
        first = spans[weight].start if weight in spans else start
        spans[weight] = slice(first, start + length)
    for weight, span in spans.items():
        if coefficients.live[weight]:
            slots = [slot[span] for slot in (master, *moments)]
            values = list(map(decoded, slots))
            _update_weight(values, shard.grad[span].float() * coefficients.factor, rule, coefficients, weight)
            for slot, changed in zip(slots, values, strict=True):
                store(slot, changed, coefficients.updates[weight])
    if isinstance(master, Tensor) and shard.params is not None:
        shard.params.copy_(master)


def _update_weight(values: list[Tensor], grad: Tensor, rule: Rule, coefficients: Coefficients, at: int) -> None:
    master, *moments = values
    lr_scale, decay, beta1, beta2, eps, nesterov, _, _ = coefficients.settings[at].tolist()
    lr = float(coefficients.lr) * lr_scale
    count = int(coefficients.updates[at])
    if rule in (Rule.ADAMW, Rule.LION):
        master.mul_(1 - lr * decay)
    else:
        grad.add_(master, alpha=decay)
    if rule == Rule.MOMENTUM:
        velocity = moments[0].mul_(beta1).add_(grad)
        grad = grad.add_(velocity, alpha=beta1) if nesterov else velocity
    elif rule == Rule.LION:
        mixed = moments[0] * beta1 + grad * (1 - beta1)
        moments[0].mul_(beta2).add_(grad * (1 - beta2))
        grad = mixed.sign()
    elif rule != Rule.SGD:
        mean = moments[0].lerp_(grad, 1 - beta1)
        square = moments[1].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        grad = mean / (square.sqrt() / (1 - beta2**count) ** 0.5 + eps)
        lr /= 1 - beta1**count
    master.sub_(grad, alpha=lr)


def softmax(job: Softmax) -> None:
    """Summarise each row of logits, or turn them into their gradient, or both."""
    z = job.logits.float() * job.scale
    slope = torch.full((), job.scale, device=job.logits.device)
    if job.cap is not None:
        slope = slope * job.cap * (1 - z.tanh().square())
        z = job.cap * z.tanh()
    is_label = torch.arange(z.shape[1], device=z.device) == job.labels[:, None]
    if job.summarise:
        job.summary[:, 0] = z.logsumexp(1)
        job.summary[:, 1] = z.where(is_label, 0).sum(1)
        job.summary[:, 2] = 0 if job.class_weights is None else (z * job.class_weights).sum(1)
    if job.pull is not None:
        grad = job.pull[:, :1] * (z - job.summary[:, :1]).exp() + job.pull[:, 1:2] * is_label
        if job.class_weights is not None:
            grad += job.pull[:, 2:] * job.class_weights
        job.logits.copy_(grad * slope)

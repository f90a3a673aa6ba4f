"""How each of torch's reductions is written as a function of sums and maxima, which pieces of a batch can share.

A rule takes a `Split`, and then the arguments of its function. It gives the term for the result.
"""

import contextvars
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmpt.reductions.terms import Formula, How, Part, Term, evaluate, widened

Rule = Callable[..., Term]

# While a cross-entropy is summed: what its sum will probably be divided by. A fused one makes its gradient for that.
expected_divisor: contextvars.ContextVar[Any] = contextvars.ContextVar("fmpt_divisor", default=None)


class Split:
    """One call of a reduction, which a rule splits into parts. `run` makes the call, with some keywords changed."""

    def __init__(self, key: int, run: Callable[..., Any], size: int, guess: Callable[[Part], Any]) -> None:
        self.key = key
        self.run = run
        self.size = size  # of the largest argument
        self.guess = guess  # this piece's share of what a total is expected to be, or None
        self.parts: list[Part] = []
        self.result: Any = None  # as this piece alone gives it

    def as_called(self) -> Any:
        """Make the call as the loss has made it."""
        self.result = self.run()
        return self.result

    def sum(self, value: Any) -> Part:
        """Make a part of a sum, from a tensor or a number."""
        return self._part(How.SUM, value)

    def max(self, value: Tensor) -> Part:
        """Make a part of a maximum."""
        return self._part(How.MAX, value)

    def _part(self, how: How, value: Any) -> Part:
        size = self.size
        if isinstance(value, Tensor):
            size //= max(value.numel(), 1)
            value = widened(value).clone()  # the loss may go on to change its result in place
        else:
            size = value
        self.parts.append(Part(how, value, hash((self.key, len(self.parts))), size))
        return self.parts[-1]


def divided(total: Term, count: Term) -> Formula:
    """Make the term for a mean."""
    return Formula("div", operator.truediv, [total, count])


def _sum(split: Split, *args: Any, **kwargs: Any) -> Term:
    return split.sum(split.as_called())


def _added_into(split: Split, start: Tensor, *args: Any, **kwargs: Any) -> Term:
    """What `start` held before counts once."""
    before = Part(How.OWN, start.clone())
    added = split.sum(split.run(torch.zeros_like(start)))
    split.as_called()
    return Formula("add", operator.add, [before, added])


def _mean_of(split: Split, count: Any) -> Term:
    """The mean of nothing is NaN, and its sum is 0."""
    mean = widened(split.as_called())
    if isinstance(count, Tensor):
        total = torch.where(count != 0, mean, 0) * count
    elif count:
        total = mean * count
    else:
        total = mean.nan_to_num()
    return divided(split.sum(total), split.sum(count))


def _mean(split: Split, input: Tensor, *args: Any, **kwargs: Any) -> Term:
    return _mean_of(split, _reduced_count(input, *args, **kwargs))


def _reduced_count(input: Tensor, dim: Any = None, *args: Any, axis: Any = None, **kwargs: Any) -> int:
    if dim is None:
        dim = axis
    if type(dim) is int:
        dim = [dim]
    if not dim or type(dim) is bool:
        return input.numel()
    return math.prod(input.shape[each] for each in dim)


def _nanmean(split: Split, input: Tensor, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Term:
    split.as_called()
    total = widened(input).nansum(dim, keepdim)
    return divided(split.sum(total), split.sum((input == input).sum(dim, keepdim)))


def _spread(name: str) -> Rule:
    """Make the rule for a variance or a deviation. Its sums are in float64, where the difference loses nothing."""

    def rule(split: Split, input: Tensor, *args: Any, **kwargs: Any) -> Term:
        split.as_called()
        dtype = widened(input.new_empty(0)).dtype
        dim, correction, keepdim = _spread_arguments(*args, **kwargs)

        def spread(total: Tensor, squares: Tensor, count: Any) -> Any:
            mean, variance = mean_and_variance(total, squares, count)
            found = variance * count / (count - correction)
            if name.startswith("std"):
                found = found.sqrt()
            if name.endswith("mean"):
                return found.to(dtype), mean.to(dtype)
            return found.to(dtype)

        return Formula(name, spread, moments(split, input, dim, keepdim), [correction])

    return rule


def _spread_arguments(
    dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None, axis: Any = None
) -> tuple[Any, float, bool]:
    if type(dim) is bool:
        return None, int(dim), keepdim
    if dim is None:
        dim = axis
    if correction is None:
        correction = int(unbiased)
    return dim, correction, keepdim


def moments(split: Split, input: Tensor, dim: Any, keepdim: bool) -> list[Part]:
    """Make the parts of the sum along `dim`, the sum of squares, and the count."""
    count = _reduced_count(input, dim)
    if count:
        variance, mean = torch.var_mean(widened(input), dim, correction=0, keepdim=keepdim)
    else:
        variance = mean = input.sum(dim, keepdim)
    mean = mean.double()
    return [split.sum(mean * count), split.sum((variance + mean.square()) * count), split.sum(count)]


def mean_and_variance(total: Tensor, squares: Tensor, count: Any) -> tuple[Tensor, Tensor]:
    """Give the mean and the biased variance, from the totals of `moments`."""
    mean = total / count
    return mean, (squares / count - mean.square()).clamp(min=0)


def _norm(split: Split, input: Tensor, p: Any = None, *args: Any, ord: Any = None, **kwargs: Any) -> Term:
    norm = widened(split.as_called())
    power = p if ord is None else ord
    if power in (None, "fro"):
        power = 2
    if power == math.inf:
        return split.max(norm)
    if power in (0, 1):
        return split.sum(norm)
    return Formula("root", lambda total: total ** (1 / power), [split.sum(norm**power)], [power])


def _dist(split: Split, input: Tensor, other: Tensor, p: float = 2) -> Term:
    return _norm(split, input, p)


def _logsumexp(split: Split, *args: Any, **kwargs: Any) -> Term:
    """float64 has room for the exponentials."""
    total = split.sum(split.as_called().double().exp())
    return Formula("log", lambda whole: whole.log().float(), [total])


def _extreme(sign: int) -> Rule:
    """Make the rule for a maximum or a minimum. An index that comes with it stays this piece's own."""

    def rule(split: Split, *args: Any, **kwargs: Any) -> Term:
        if not args[0].numel() and len(args) == 1 and not kwargs and args[0].is_floating_point():
            split.result = args[0].sum() - sign * math.inf  # on a path that other pieces' rows have chosen
        else:
            split.as_called()
        result = split.result
        values, *indices = [result] if isinstance(result, Tensor) else result
        dtype = values.dtype
        if dtype == torch.bool:
            values = values.long()

        def extreme(total: Tensor) -> Any:
            found = (total * sign).to(dtype)
            return (found, *indices) if indices else found

        return Formula("max", extreme, [split.max(values * sign)], [sign])

    return rule


def _aminmax(split: Split, *args: Any, **kwargs: Any) -> Term:
    least, most = split.as_called()
    return Formula("aminmax", lambda low, high: (-low, high), [split.max(-least), split.max(most)])


def _loss(count: Callable[..., Any]) -> Rule:
    """Make the rule for a loss function whose mean is over `count(*args, **kwargs)` values, or a multiple of that."""

    def rule(split: Split, *args: Any, **kwargs: Any) -> Term:
        if _reduction(kwargs) == "sum":
            return split.sum(split.as_called())
        return _mean_of(split, count(*args, **kwargs))

    return rule


def _reduction(kwargs: dict) -> str:
    if kwargs.get("size_average") is False:
        return "sum"
    return kwargs.get("reduction", "mean")


def _count_values(*args: Any, **kwargs: Any) -> int:
    if kwargs.get("reduction") == "batchmean":
        return len(args[0])
    return max(arg.numel() for arg in args if isinstance(arg, Tensor))


def _count_weights(*args: Any, weight: Tensor | None = None, **kwargs: Any) -> Any:
    if weight is None:
        return _count_values(*args)
    return weight.sum()


def _count_sequences(log_probs: Tensor, *args: Any, **kwargs: Any) -> int:
    return log_probs.shape[1:-1].numel()


def _cross_entropy(split: Split, input: Tensor, target: Tensor, **kwargs: Any) -> Term:
    """It is taken as a sum, since the mean of a piece without a label has no finite gradient."""
    split.size = target.numel()
    if _reduction(kwargs) == "sum":
        return split.sum(split.as_called())
    if target.is_floating_point():
        return _mean_of(split, target.numel() // input.shape[min(1, input.ndim - 1)])
    is_labelled = target != kwargs.get("ignore_index", -100)
    weight = kwargs.get("weight")
    if weight is None:
        count = split.sum(is_labelled.sum())
    else:
        count = split.sum((widened(weight)[target.long() * is_labelled] * is_labelled).sum())
    count.is_a_count = True
    token = expected_divisor.set(split.guess(count))
    try:
        total = split.run(reduction="sum", size_average=None, reduce=None)
    finally:
        expected_divisor.reset(token)
    mean = divided(split.sum(total), count)
    split.result = evaluate(mean, {}).to(total.dtype)
    return mean


def _named(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


LOSSES = {
    **_named("cross_entropy nll_loss", _cross_entropy),
    **_named("mse_loss l1_loss", _loss(_count_weights)),
    **_named("binary_cross_entropy binary_cross_entropy_with_logits kl_div huber_loss", _loss(_count_values)),
    **_named("smooth_l1_loss soft_margin_loss poisson_nll_loss gaussian_nll_loss", _loss(_count_values)),
    **_named(
        "margin_ranking_loss hinge_embedding_loss cosine_embedding_loss triplet_margin_loss", _loss(_count_values)
    ),
    **_named("triplet_margin_with_distance_loss multi_margin_loss multilabel_margin_loss", _loss(_count_values)),
    **_named("multilabel_soft_margin_loss", _loss(_count_values)),
    "ctc_loss": _loss(_count_sequences),
}
RULES: dict[str, Rule] = {
    **LOSSES,
    **_named("sum nansum", _sum),
    "mean": _mean,
    "nanmean": _nanmean,
    **_named("count_nonzero bincount histc", _sum),
    **_named("matmul __matmul__ __rmatmul__ mm bmm mv dot vdot inner einsum tensordot linalg_vecdot", _sum),
    **_named("index_add index_add_ scatter_add scatter_add_", _added_into),
    **{name: _spread(name) for name in ("var", "std", "var_mean", "std_mean")},
    **_named("norm linalg_norm linalg_vector_norm", _norm),
    **_named("max amax any", _extreme(1)),
    **_named("min amin all", _extreme(-1)),
    "aminmax": _aminmax,
    "dist": _dist,
    "logsumexp": _logsumexp,
}


def reduces(name: str, kwargs: dict) -> bool:
    """Tell whether a call is one that can be split, if it turns out to reduce over rows."""
    if name == "batch_norm":
        return bool(kwargs.get("training"))
    if name in LOSSES:
        return kwargs.get("reduction") != "none" and kwargs.get("reduce") is not False
    return name in RULES and kwargs.get("out") is None

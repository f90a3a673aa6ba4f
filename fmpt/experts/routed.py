"""One autograd node that sorts tokens by expert, has a task run on them, and adds up each token's results.

It saves only the tokens and their routing. Where the experts are spread, their ranks add up the weights' gradients, so
autograd sees none. What needs more than that, such as a hook on a weight or a second derivative, fetches the weights.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt._compat import (
    as_plain_tensors,
    copy_on_write,
    has_gradient_hooks,
    is_accumulated_into,
    outside_function_modes,
)
from fmpt.positions.sandbox import is_open
from fmpt.runtime.functions import keeps_none
from fmpt.runtime.lazy.tensor import LazyTensor, fetched
from fmpt.runtime.scopes import without_autocast
from fmpt.sharding.collectives.dispatch import Dispatcher, Form, Job, Task
from fmpt.sharding.layout import split
from fmpt.sharding.layout.layout import ParamInfo
from fmpt.step.call import current


class Remote(NamedTuple):
    """Where a task's weights are, if other ranks hold some of the experts."""

    dispatcher: Dispatcher
    model: int
    infos: Sequence[ParamInfo]
    fan_outs: dict[int, Callable[[Tensor], Tensor]]  # by number, for the weights that a grid shares


class Work(NamedTuple):
    """A task with its weights, which are by their numbers in it."""

    task: Task
    weights: Sequence[Tensor]
    width: int  # of its result
    remote: Remote | None


class Routing(NamedTuple):
    """Which expert each token goes to."""

    counts: Tensor  # on the host, for each expert of each rank
    order: Tensor | None = None  # the tokens' choices, sorted by expert. Without it, the tokens are sorted already.
    choices: int = 1  # of each token

    def rows(self, tokens: Tensor) -> Tensor:
        """Give a row for each choice, from one for each token."""
        if self.order is None:
            return tokens.contiguous()
        return tokens.index_select(0, self.order // self.choices)

    def scales(self, by_token: Tensor) -> Tensor:
        """Give a column with the value of each choice."""
        assert self.order is not None
        return by_token.reshape(-1, 1).index_select(0, self.order)

    def unsorted(self, rows: Tensor, tokens: int) -> Tensor:
        """Give the rows as [token, choice, width]. A choice of no expert has zeros."""
        assert self.order is not None
        make = rows.new_empty if len(rows) == tokens * self.choices else rows.new_zeros
        by_choice = make(tokens * self.choices, rows.shape[1]).index_copy_(0, self.order, rows)
        return by_choice.view(tokens, self.choices, rows.shape[1])

    def sums(self, rows: Tensor, tokens: int) -> Tensor:
        """Add up each token's rows, in an order that does not depend on the device."""
        if self.order is None:
            return rows
        return self.unsorted(rows, tokens).sum(1)


def run(work: Work, routing: Routing, tokens: Tensor, scales: Tensor | None = None) -> Tensor:
    """Give each token the sum of its experts' results. `scales` has a routing weight for each choice."""
    with as_plain_tensors(), without_autocast(tokens.device):
        # A recomputation ends once all is saved. So the work comes second, and is not repeated at the end of a block.
        result = _Routed.apply(work, routing, _as_it_is_now(tokens), scales, *work.weights)
        with torch.no_grad():
            inputs = _inputs(routing, tokens, scales)
            (rows,) = _do(work, routing, inputs, [(work.width, tokens.dtype)], _Local(work.weights, {}))
            result.data = routing.sums(rows, len(tokens))
    return result


def _as_it_is_now(tokens: Tensor) -> Tensor:
    """The model may write to them before backward, as in `x += experts(x)`."""
    if type(tokens) is Tensor and torch.is_grad_enabled():
        return copy_on_write(tokens)
    return tokens


def _inputs(routing: Routing, tokens: Tensor, scales: Tensor | None) -> list[Tensor]:
    if scales is None:
        return [routing.rows(tokens)]
    return [routing.rows(tokens), routing.scales(scales)]


class _Local(NamedTuple):
    """A task's weights where this rank has all the experts."""

    weights: Sequence[Tensor]
    gradients: dict[int, Tensor]

    def read(self, number: int, span: slice) -> Tensor:
        return fetched(self.weights[number].reshape(-1)[span], LazyTensor.values_for_a_kernel)

    def gradient(self, number: int) -> Tensor | None:
        return self.gradients[number].view(-1) if number in self.gradients else None


def _do(
    work: Work,
    routing: Routing,
    inputs: list[Tensor],
    results: Sequence[Form],
    local: _Local,
    learning: Sequence[int] | None = None,
) -> list[Tensor]:
    """Run the task's forward, or its backward for the weights that are `learning`, wherever the experts are."""
    counts = routing.counts.tolist()
    if work.remote is not None:
        dispatcher, model, infos, _ = work.remote
        forms = tuple((each.shape[1], each.dtype) for each in inputs)
        job = Job(work.task, model, tuple(info.index for info in infos), forms, tuple(results))
        if learning is not None:
            job = job._replace(is_backward=True, learning=tuple(infos[number].index for number in learning))
        return dispatcher.run(job, counts, inputs, is_usual=not is_open.get())
    if not len(inputs[0]):
        return [inputs[0].new_empty(0, width, dtype=dtype) for width, dtype in results]
    method = work.task.forward if learning is None else work.task.backward
    return method(local, counts[0], *inputs)


@keeps_none
class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Work, routing: Routing, tokens: Tensor, scales: Tensor | None, *weights: Any) -> Tensor:
        """Save the inputs, and give memory that `run` replaces."""
        ctx.work = work
        ctx.choices = routing.choices
        ctx.save_for_backward(tokens, scales, routing.counts, routing.order)
        return tokens.new_empty(len(tokens), work.width)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        """Give the gradients of the tokens and the scales, and those of the weights unless their ranks add them up."""
        tokens, scales, counts, order = ctx.saved_tensors
        routing = Routing(counts.cpu(), order, ctx.choices)
        work: Work = ctx.work
        with outside_function_modes(), without_autocast(tokens.device):
            wanted = _wanted(ctx, len(work.weights))
            learning = [number for number, how in wanted.items() if how is not False]
            if torch.is_grad_enabled() or (work.remote and not _may_stay_there(work, wanted)):
                return None, None, *_by_autograd(work, routing, tokens, scales, grad, learning)
            summed_here = learning if work.remote is None else []
            local = _Local(work.weights, {number: _zeros_for(work.weights[number]) for number in summed_here})
            inputs = _inputs(routing, tokens, scales)
            forms = [(each.shape[1], each.dtype) for each in inputs]
            rows, *others = _do(work, routing, [*inputs, routing.rows(grad)], forms, local, learning)
            of_scales = None
            if scales is not None:
                of_scales = routing.unsorted(others[0], len(tokens)).view(scales.shape)
            of_weights = map(local.gradients.get, range(len(work.weights)))
            return None, None, routing.sums(rows, len(tokens)), of_scales, *of_weights


def _zeros_for(weight: Tensor) -> Tensor:
    return torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)


def _wanted(ctx: Any, count: int) -> dict[int, bool | None]:
    """Say, for each weight that has a gradient, what `is_accumulated_into` says of it."""
    nodes = [node for node, _ in ctx.next_functions[-count:]]
    return {number: is_accumulated_into(node) for number, node in enumerate(nodes) if node is not None}


def _may_stay_there(work: Work, wanted: dict[int, bool | None]) -> bool:
    """Tell whether nothing on this rank is to see the weights' gradients."""
    assert work.remote is not None
    call = current.get()
    trained = len(call.layout.trained) if call.training and work.remote.model == 0 else 0
    for number, how in wanted.items():
        is_ordinary = work.remote.infos[number].index < trained and not has_gradient_hooks(work.weights[number])
        if how is None or (how and not is_ordinary):
            return False
    return True


def _by_autograd(
    work: Work, routing: Routing, tokens: Tensor, scales: Tensor | None, grad: Tensor, learning: list[int]
) -> list[Tensor | None]:
    """Run forward again on this rank, with all of the weights, and differentiate that."""
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad():
        given = [each if each is None else each.view_as(each) for each in (tokens, scales, *work.weights)]
        own_tokens, own_scales, *weights = given
        assert own_tokens is not None
        wanted = [at for at in (0, 1) if (each := given[at]) is not None and each.requires_grad]
        wanted += [2 + number for number in learning]
        rows = _on_this_rank(work, weights, routing, _inputs(routing, own_tokens, own_scales))
        result = routing.sums(rows, len(tokens))
    grads: list[Tensor | None] = [None] * len(given)
    if wanted and result.requires_grad:
        inputs: list[Any] = [given[at] for at in wanted]
        found = torch.autograd.grad(result, inputs, grad, create_graph=is_differentiated, materialize_grads=True)
        for at, each in zip(wanted, found, strict=True):
            grads[at] = each
    return grads


def _on_this_rank(work: Work, weights: list[Any], routing: Routing, inputs: list[Tensor]) -> Tensor:
    """Do each rank's part of the task in turn."""
    weights = [weight.clone() for weight in weights]
    cuts: list[split.Split] = [()] * len(weights)
    if work.remote is not None:
        cuts = [info.expert_split for info in work.remote.infos]
        for number, fan_out in work.remote.fan_outs.items():
            weights[number] = fan_out(weights[number])
    counts = routing.counts.tolist()
    by_rank = zip(*(each.split(list(map(sum, counts))) for each in inputs), strict=True)
    results = [inputs[0].new_empty(0, work.width)]
    for rank, own in enumerate(by_rank):
        if len(own[0]):
            take = functools.partial(split.take, cell=(0, 0, rank))
            parts = list(itertools.starmap(take, zip(weights, cuts, strict=True)))
            results += work.task.forward(_Local(parts, {}), counts[rank], *own)
    return torch.cat(results)

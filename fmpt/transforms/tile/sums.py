"""Joins the tiles' outputs so that the gradients of 16-bit weights are summed over the tiles in fp32.

Autograd would add them in the weight's dtype, and round once for each tile. Here a hook takes each tile's gradient on
its way to the weight, and one node, which backward reaches after all tiles, gives the weight their sum.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import backward_number, node_number, outside_function_modes, set_node_number
from fmpt.runtime.functions import keeps_none

Join = Callable[[Sequence[Tensor], int], Tensor]  # takes the tiles of one output, and their dimension
_HALF = torch.float16, torch.bfloat16


def joiner(outputs: Sequence[Sequence[Any]], first_node: int) -> Join:
    """Give the function that joins these `outputs` of the tiles, whose nodes are numbered from `first_node` on."""
    weights, edges = _edges_to_half_weights([leaf for leaves in outputs for leaf in leaves], first_node)
    if not weights:
        return torch.cat  # type: ignore[return-value]
    sums = _Sums()
    for node, targets in edges.items():
        node.register_hook(functools.partial(sums.take, targets))
    link = _HandOver.apply(sums, *weights)
    set_node_number(link.grad_fn, first_node - 1)  # of the nodes that are ready, backward runs the highest first
    return lambda tiles, dim: _Join.apply(sums, link, dim, *tiles)


def _edges_to_half_weights(outputs: Iterable[Any], first_node: int) -> tuple[list[Tensor], dict[Any, dict[int, int]]]:
    """List the weights. Give each node that leads to some, with the number of the weight by that of the edge."""
    numbers: dict[Any, int] = {}  # by a weight's own node
    edges: dict[Any, dict[int, int]] = {}
    seen = set()
    waiting = [output.grad_fn for output in outputs if isinstance(output, Tensor)]
    while waiting:
        node: Any = waiting.pop()
        if node is None or node in seen or node_number(node) < first_node:
            continue
        seen.add(node)
        for at, (child, _) in enumerate(node.next_functions):
            if not hasattr(child, "variable"):
                waiting.append(child)
            elif _dtype_of(child.variable) in _HALF:
                edges.setdefault(node, {})[at] = numbers.setdefault(child, len(numbers))
    return [node.variable for node in numbers], edges


def _dtype_of(weight: Tensor) -> torch.dtype:
    """Where a model turns autocast off, amp shows 16-bit weights as fp32."""
    with outside_function_modes():
        return weight.dtype


class _Sums:
    """The sums of one backward. A backward that has not come through the join will not hand them over, and has none."""

    def __init__(self) -> None:
        self._backward: int | None = None
        self._totals: dict[int, Tensor] = {}  # by the number of the weight

    def begin(self) -> None:
        if self._backward != backward_number():
            self._backward = backward_number()
            self._totals = {}

    def take(self, targets: dict[int, int], grads: tuple, given: tuple) -> tuple | None:
        if self._backward != backward_number():
            return None
        left = list(grads)
        for at, number in targets.items():
            if left[at] is not None and left[at].layout == torch.strided:
                self._add(number, left[at])
                left[at] = None
        return tuple(left)

    def end(self) -> dict[int, Tensor]:
        totals = self._totals
        self._backward = None
        self._totals = {}
        return totals

    def _add(self, number: int, grad: Tensor) -> None:
        if number not in self._totals:
            self._totals[number] = grad.float()
        elif torch.is_grad_enabled():  # this backward is itself differentiated
            self._totals[number] = self._totals[number] + grad
        else:
            self._totals[number].add_(grad)


class _HandOver(torch.autograd.Function):
    """Gives the weights their sums. Its output is empty, and only links it to the joins."""

    @staticmethod
    def forward(ctx: Any, sums: _Sums, *weights: Tensor) -> Tensor:
        ctx.sums = sums
        ctx.dtypes = list(map(_dtype_of, weights))
        return torch.empty(0, device=weights[0].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        totals = ctx.sums.end()
        grads: list[Tensor | None] = [None] * len(ctx.dtypes)
        while totals:
            number, total = totals.popitem()
            grads[number] = total.to(ctx.dtypes[number])
        return None, *grads


@keeps_none
class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: _Sums, link: Tensor, dim: int, *tiles: Tensor) -> Tensor:
        ctx.sums = sums
        ctx.dim = dim
        ctx.sizes = [tile.shape[dim] for tile in tiles]
        joined = torch.cat(tiles, dim)
        if not any(ctx.needs_input_grad[3:]):
            ctx.mark_non_differentiable(joined)
        return joined

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        ctx.sums.begin()
        return None, None, None, *grad.split(ctx.sizes, ctx.dim)

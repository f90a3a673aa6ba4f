"""The backward of one turn. Each stage differentiates what it ran, and all get the gradients of what that read.

Two nodes stand in every stage's graph: `_Results` after the turn's own nodes, and `_Sources` before them. Autograd runs
nodes in the reverse of the order in which they were made, so all stages come to all turns' `_Sources` in one order.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt._compat import backward_number, has_gradient_hooks, node_number, renumber_node
from fmpt.errors import ModelError
from fmpt.sharding.collectives.lockstep import Lockstep, Message


class Crossing(NamedTuple):
    """An edge along which a gradient leaves the nodes of a turn."""

    node: Any
    at: int  # among the node's inputs
    edge: Any  # as `edge_of` names it
    leaf: Tensor | None  # that it ends in, if it does


class Graph:
    """The part of this stage's graph that one turn makes. It is made before the turn runs."""

    def __init__(self, lockstep: Lockstep, what: str, stage: int) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            self._start = torch.zeros((), requires_grad=True, device="cpu").clone()
        self._number = node_number(self._start.grad_fn)
        self._captured = _Captured()
        self._partial: list[weakref.ref[Tensor]] = []
        self._backward = functools.partial(_exchange_gradients, lockstep, what, stage, self._captured, self._partial)

    def made(self, tensor: Tensor) -> bool:
        """Tell whether this turn has made a tensor that takes a gradient."""
        return tensor.grad_fn is not None and node_number(tensor.grad_fn) > self._number

    def crossings(self, tensors: Sequence[Tensor]) -> Iterator[Crossing]:
        """Walk back from `tensors`, which the turn has made, to all that it has read with gradients."""
        seen = {tensor.grad_fn for tensor in tensors if tensor.requires_grad}
        nodes: list[Any] = list(seen)
        while nodes:
            node = nodes.pop()
            for at, (before, output) in enumerate(node.next_functions):
                if before is None or before in seen:
                    continue
                leaf = getattr(before, "variable", None)
                if leaf is not None:
                    yield Crossing(node, at, id(leaf), leaf)
                elif node_number(before) < self._number:
                    yield Crossing(node, at, (before, output), None)
                else:
                    seen.add(before)
                    nodes.append(before)

    def capture(self, crossing: Crossing, source: int) -> None:
        """Have what crosses in backward go to the other stages too, as a gradient of this stage's `source`."""
        crossing.node.register_hook(functools.partial(self._captured.add, source, crossing.at))

    def note_inner(self, tensors: Sequence[Tensor]) -> None:
        """Note tensors from inside another stage's block. They lack the gradient that the rest of it gives them."""
        self._partial += map(weakref.ref, tensors)

    def join(self, sources: list[list[Tensor | None]], results: list[Tensor], own: range) -> list[Tensor]:
        """Give `results` that depend on each stage's `sources`. Those at `own` were made here, and not received."""
        flat = [source for of_a_stage in sources for source in of_a_stage]
        backward = functools.partial(self._backward, list(map(len, sources)))
        with torch.enable_grad():
            token = _Sources.apply(backward, self._start.new_zeros((), requires_grad=True), *flat)
            renumber_node(token.grad_fn, self._number)
            return list(_Results.apply(results, own, token, *(results[at] for at in own)))


class _Captured:
    """The gradients that have crossed in the backward that is running, by the number of their source."""

    def __init__(self) -> None:
        self._grads: dict[int, Tensor] = {}
        self._backward = -1

    def add(self, source: int, at: int, grads: Sequence[Tensor | None], _: Any) -> None:
        grad = grads[at]
        if grad is None:
            return
        earlier = self.take()
        grad = grad.to_dense()
        if source in earlier:
            grad = earlier[source] + grad
        self._grads = earlier | {source: grad}

    def take(self) -> dict[int, Tensor]:
        grads = self._grads if self._backward == backward_number() else {}
        self._grads = {}
        self._backward = backward_number()
        return grads


def _exchange_gradients(
    lockstep: Lockstep, what: str, own_stage: int, captured: _Captured, partial: list[Any], counts: list[int]
) -> list[Tensor | None]:
    """Give the gradients of other stages' sources. Those of this stage's have reached them through its own nodes."""
    if torch.is_grad_enabled():
        raise ModelError(
            f"A gradient was taken through {what} with create_graph=True, as for a gradient penalty, and only one "
            "stage has that graph. Use zero=3 in the place of pp."
        )
    for reference in partial:
        if (tensor := reference()) is not None and is_watched(tensor):
            raise sees_a_gradient(f"The script asks for the gradient of a tensor from inside {what}")
    own = captured.take()
    messages = lockstep.exchange(f"the backward of {what}", Message(list(own), list(own.values())))
    found: list[Tensor | None] = []
    for stage, (count, message) in enumerate(zip(counts, messages, strict=True)):
        grads = {}
        if stage != own_stage:
            grads = dict(zip(message.note, message.tensors, strict=True))
        found += map(grads.get, range(count))
    return found


def is_watched(tensor: Tensor) -> bool:
    """Tell whether a script has asked for a tensor's gradient."""
    return tensor.retains_grad or has_gradient_hooks(tensor)


def sees_a_gradient(cause: str) -> ModelError:
    """Make the error for a script that would see a gradient which this stage does not have."""
    return ModelError(
        f"{cause}, and under pp only one stage has the gradients inside a block. Hook the block itself or a "
        "parameter, or use zero=3 in the place of pp."
    )


class _Sources(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Any, start: Tensor, *sources: Tensor | None) -> Tensor:
        """Give a token, on which the results will depend."""
        ctx.set_materialize_grads(False)
        ctx.exchange_gradients = backward
        return torch.zeros_like(start)

    @staticmethod
    def backward(ctx: Any, grad: None) -> tuple:
        """Exchange gradients with the other stages."""
        return None, None, *ctx.exchange_gradients()


class _Results(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], own: range, token: Tensor, *made: Tensor) -> tuple:
        """Give the results, over the same memory."""
        ctx.set_materialize_grads(False)
        ctx.own = own
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        """Pass on the gradients of this stage's results. Each other stage has computed those of its own too."""
        return None, None, None, *(grads[at] for at in ctx.own)


class Copy(torch.autograd.Function):
    """Gives an ordinary tensor with a node of its own. A subclass that puts off its values gives them to a Function."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        """Copy the values."""
        ctx.set_materialize_grads(False)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        """Pass the gradient on."""
        return grad

"""Whether the copies of a token may be computed once: their values are equal, and nobody reads their gradients."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmpt._compat import has_gradient_hooks, is_in_backward, is_inside_an_autograd_function, wrapping_differentiation
from fmpt.model.guards import nodes_behind
from fmpt.runtime.scopes import ProcessWide
from fmpt.transforms.unpad.tokens import Tokens

_IN_FP32 = 1e-5  # by which copies may differ, as a share of their size, after kernels that round by position
_APART = 0.05  # of a gradient, what is left where those of copies should cancel
_MOST_LEAVES = 16


def copies_differ(positions: Tensor, tokens: Tokens) -> Tensor:
    """Tell whether any copy of a token has other values than its first, in a tensor that runs along the positions."""
    copies, firsts = (positions.detach().index_select(0, places) for places in tokens.copies)
    if not positions.is_floating_point():
        return (copies != firsts).any()
    tolerance = max(torch.finfo(positions.dtype).eps, _IN_FP32)
    errors = _sizes(copies.sub_(firsts))
    return ~(errors <= tolerance * _sizes(firsts)).all()


def _sizes(positions: Tensor) -> Tensor:
    return torch.linalg.vector_norm(positions.reshape(len(positions), -1), dim=1, dtype=torch.float32)


def fingerprints(positions: Tensor) -> Tensor:
    """Give a number for each member of dimension 0 that is equal where the values are."""
    values = positions.detach().reshape(len(positions), -1).float()
    return (values * torch.arange(values.shape[1], device=values.device).cos()).sum(1)


def as_keys(numbers: Tensor) -> np.ndarray:
    """Give the bits of fingerprints, on the host."""
    return numbers.view(torch.int32).cpu().numpy()


def has_a_blank_image(positions: Tensor, tokens: Tokens) -> bool:
    """Tell whether three positions in a row are equal, as where a projector of zeros hides that images differ."""
    keys = as_keys(fingerprints(positions)).reshape(tokens.kept.shape)
    repeats = (keys[:, 1:] == keys[:, :-1]) & tokens.kept[:, 1:]
    return bool((repeats[:, 1:] & repeats[:, :-1]).any())


def copies_learn_apart(
    positions: Tensor, tokens: Tokens, known: set[Any], counts: Callable[[Tensor], bool]
) -> Tensor | None:
    """Tell whether equal copies depend on different weights, as where a row's own vector starts at 0.

    Only the graph since the `known` nodes is looked at, and the leaves that `counts` accepts. Gives None if there is
    nothing to ask, or so much that it would cost as much as a backward.
    """
    reached = [node.variable for node in nodes_behind(positions, up_to=known) if hasattr(node, "variable")]
    leaves = [leaf for leaf in reached if not has_gradient_hooks(leaf) and counts(leaf)]
    if not 0 < len(leaves) <= _MOST_LEAVES:
        return None
    copies, firsts = tokens.copies
    generator = torch.Generator(positions.device).manual_seed(0)
    noise = torch.randn(len(copies), *positions.shape[1:], generator=generator, device=positions.device)
    at_copies = torch.zeros_like(positions, dtype=noise.dtype).index_copy(0, copies, noise)
    sizes = []
    for seed in (at_copies, at_copies.index_add(0, firsts, -noise)):
        grads = torch.autograd.grad(positions, leaves, seed.to(positions), retain_graph=True, materialize_grads=True)
        sizes.append(torch.stack([grad.to_dense().float().norm() for grad in grads]))
    return (sizes[1] > _APART * sizes[0]).any()


class GradientReaders:
    """Calls `found` if the loss asks for single positions' gradients. A token's first gets those of all copies."""

    def __init__(self, found: Callable[[], None]) -> None:
        self._found = found
        self._new: list[Tensor] = []
        self._older: list[weakref.ref[Tensor]] = []

    def watch(self, tensor: Any) -> None:
        """Watch a tensor of the rows for hooks. It is held until the next `look`, since a hook outlives the object."""
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            self._new.append(tensor)

    def look(self) -> None:
        """Look at the new tensors."""
        new = self._new
        self._new = []
        self._older += map(weakref.ref, new)
        if any(map(_shows_its_gradient, new)):
            self._found()

    def look_again(self) -> None:
        """Look at all tensors that somebody still holds."""
        self.look()
        alive = [tensor for tensor in (reference() for reference in self._older) if tensor is not None]
        self._older = []
        if any(map(_shows_its_gradient, alive)):
            self._found()

    def differentiating(self, inputs: Sequence[Any]) -> None:
        """See a call of `torch.autograd.grad`. Weights get the right gradients, and the compiler's tensors none."""
        if any(type(each) in (Tensor, torch.autograd.graph.GradientEdge) for each in inputs):
            self._found()


def _shows_its_gradient(tensor: Tensor) -> bool:
    return has_gradient_hooks(tensor) or tensor.retains_grad


_watcher: contextvars.ContextVar[Callable[[Sequence[Any]], None] | None]
_watcher = contextvars.ContextVar("fmpt_differentiation", default=None)


@contextlib.contextmanager
def showing_differentiation(watcher: Callable[[Sequence[Any]], None] | None) -> Iterator[None]:
    """Show `watcher` the inputs of each `torch.autograd.grad` in this thread."""
    token = _watcher.set(watcher)
    try:
        with _patch:
            yield
    finally:
        _watcher.reset(token)


def _show(differentiate: Callable[[], tuple], inputs: Sequence[Any]) -> tuple:
    """An autograd Function differentiates tensors of its own."""
    watcher = _watcher.get()
    if watcher is not None and not is_in_backward() and not is_inside_an_autograd_function():
        watcher(inputs)
    return differentiate()


_patch = ProcessWide(lambda: wrapping_differentiation(_show))

"""Finds out whether a block's call may be put off and cut by rows, from one that was made at once and on all rows.

The trial runs when the module that calls the blocks is about to return. So it also shows whether that module has
changed anything that the block reads.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fmpt._compat import pytree
from fmpt.model.blocks import run_block
from fmpt.model.recompute import BlockSnapshot
from fmpt.positions.sandbox import Sandbox
from fmpt.runtime import rng
from fmpt.runtime.scopes import compiler_stance
from fmpt.transforms.pipeline.lockstep.calls import KeptCall

_ROWS = 3  # of the sample, which is cut into its first row and the rest
_LOUD = 4  # times the noise in the rest, so that any statistic of all rows changes


class Form(NamedTuple):
    """An output that has one tensor, shaped like the hidden states that the block was given."""

    leaves: list[Any]  # with None for that tensor
    at: int
    structure: Any
    dtype: torch.dtype

    @classmethod
    def of(cls, output: Any, hidden: Tensor) -> Self | None:
        """Describe an output, if it is of this form."""
        leaves, structure = pytree.tree_flatten(output)
        places = [at for at, leaf in enumerate(leaves) if leaf is not None]
        if len(places) != 1:
            return None
        tensor = leaves[places[0]]
        if type(tensor) is not Tensor or tensor is hidden or not tensor.is_contiguous():
            return None
        if (tensor.shape, tensor.device) != (hidden.shape, hidden.device) or not tensor.is_floating_point():
            return None
        return cls([None] * len(leaves), places[0], structure, tensor.dtype)

    def around(self, tensor: Tensor) -> Any:
        """Make such an output."""
        return pytree.tree_unflatten([*self.leaves[: self.at], tensor, *self.leaves[self.at + 1 :]], self.structure)

    def within(self, output: Any) -> Tensor:
        """Give the tensor of such an output."""
        return pytree.tree_leaves(output)[self.at]


class Trial:
    """A sample of one call's rows, with what the block gave for them."""

    def __init__(self, call: KeptCall, form: Form, output: Any) -> None:
        self._call = call
        self._form = form
        self._snapshot = BlockSnapshot(call.block.module)
        self._output = form.within(output)[:_ROWS].detach().clone()
        call.leaves = [_copy(leaf) for leaf in call.on_rows(slice(_ROWS))]
        self._hidden: Tensor = call.leaves[call.hidden]
        self._sandbox = Sandbox(call.block.module, call.block.forward, call.leaves, self._hidden)

    def passes(self) -> bool:
        """Tell whether each row's output and gradients depend on that row alone, and the block does nothing else."""
        return not self._snapshot.has_changed() and self._call.as_then(self._in_the_sandbox)

    def _in_the_sandbox(self) -> bool:
        checks = self._gives_the_same_later, self._agrees_on_noise, self._agrees_in_a_crowd
        with compiler_stance("force_eager"), self._sandbox.opened():
            return all(self._sandbox.attempt(functools.partial(self._without_a_trace, check)) for check in checks)

    def _without_a_trace(self, check: Callable[[], bool], has_changed: Callable[[], bool]) -> bool:
        """Rows that are cut would draw other random numbers than the whole batch does."""
        has_drawn = rng.watch(self._hidden.device)
        return check() and not has_drawn() and not has_changed()

    @torch.no_grad()
    def _gives_the_same_later(self) -> bool:
        return self._sandbox.are_close([self._in_parts(self._hidden)], [self._output])

    def _agrees_on_noise(self) -> bool:
        noise = self._sandbox.noise_as_large_as(self._hidden)
        noise[1:] *= _LOUD
        hidden = (self._hidden + noise).to(self._hidden.dtype).requires_grad_()
        whole = self._on(slice(None), hidden)
        parts = self._in_parts(hidden)
        seed = self._sandbox.noise(whole, seed=1).to(whole.dtype)
        want = self._sandbox.gradients([whole], [seed], hidden)
        got = self._sandbox.gradients([parts], [seed], hidden)
        # A backward that adds a gradient of its own, as for a router's balance, would add it for each piece.
        unasked = self._sandbox.gradients([whole], [torch.zeros_like(seed)], hidden)
        if any(grad.any() for grad in unasked):
            return False
        return self._sandbox.are_close([parts], [whole]) and self._sandbox.are_close(got, want)

    @torch.no_grad()
    def _agrees_in_a_crowd(self) -> bool:
        """Equal tokens fill any expert that has a capacity."""
        token = self._hidden.flatten(0, -2)[0]
        hidden = token.expand_as(self._hidden).contiguous()
        return self._sandbox.are_close([self._in_parts(hidden)], [self._on(slice(None), hidden)])

    def _in_parts(self, hidden: Tensor) -> Tensor:
        return torch.cat([self._on(slice(1), hidden), self._on(slice(1, None), hidden)])

    def _on(self, rows: slice, hidden: Tensor) -> Tensor:
        given = hidden[rows].clone()
        before = given.detach().clone()
        output = self._form.within(self._call.run(self._call.on_rows(rows), given, run_block))
        if output.shape != given.shape or not torch.equal(given, before):
            raise ValueError("the block has other rows than it was given, or has changed those")
        return output


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return leaf

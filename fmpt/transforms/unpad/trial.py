"""Finds out whether a module gives on the packed row what it gives on the rows, forward and backward.

The trial's packed row is shuffled and has further tokens, so whatever depends on a token's neighbours, on its place or
on the other tokens shows. Gradients show what a weight of zeros still hides. No trace of either run remains.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import optree
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fmpt.positions.sandbox import Sandbox
from fmpt.runtime import rng
from fmpt.transforms.unpad.packed import Along, Arguments, OnTokens, PackedRun, along, by_position
from fmpt.transforms.unpad.tokens import Tokens

_LOUD = 4  # times the noise in the further tokens, so that any statistic of all tokens changes
_COINS = {"rand", "rand_like", "bernoulli", "bernoulli_", "uniform_"}  # which may choose another path next time


class Verdict(NamedTuple):
    """What a trial has shown of a module."""

    is_position_wise: bool  # apart from its attention and dropout
    may_share: bool  # it computes the same function at all copies of a token
    ignores_holes: bool  # no other position's result or gradient depends on what is there
    length: int = 0  # of the longest packed row that this holds for


class _Result(NamedTuple):
    leaves: list[Any]  # of the output, for the rows
    gradients: list[Tensor]
    generators: list[Tensor]


class Trial:
    """One module's runs on noisy hidden states."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], arguments: Arguments, tokens: Tokens) -> None:
        assert arguments.hidden is not None
        self._forward = forward
        self._arguments = arguments.detached()
        self._tokens = tokens.shuffled()
        hidden = self._tokens.pack(self._arguments.by_position(arguments.hidden))
        self._sandbox = Sandbox(module, forward, arguments.leaves, hidden)
        noise = self._sandbox.noise_as_large_as(hidden)
        noise[self._tokens.on_device(self._tokens.spares)] *= _LOUD
        self._hidden = (hidden + noise).to(hidden.dtype).requires_grad_()
        self.length = self._tokens.length

    def verdict(self) -> Verdict:
        """Run the module on the packed row and on the rows, and compare."""
        with self._sandbox.opened():
            verdict = self._compared()
        if self._sandbox.has_leaked():
            return Verdict(is_position_wise=False, may_share=False, ignores_holes=False)
        return verdict

    def _compared(self) -> Verdict:
        packed = self._sandbox.attempt(self._on_the_packed_row)
        rows = self._sandbox.attempt(functools.partial(self._on_the_rows, packed=packed))
        if rows is None:
            return Verdict(is_position_wise=False, may_share=False, ignores_holes=False)
        result, verdict = rows
        if verdict.is_position_wise and not self._sandbox.attempt(self._agree_in_a_crowd):
            verdict = verdict._replace(is_position_wise=False)
        if verdict.is_position_wise or not self._tokens.has_holes:
            return verdict
        other = self._sandbox.attempt(self._with_other_holes)
        has_one_gradient = other is not None and self._sandbox.are_close(other, result)
        return verdict._replace(ignores_holes=has_one_gradient and self._holes_take_no_room())

    def _on_the_packed_row(self, has_changed: Callable[[], bool]) -> _Result | None:
        run = PackedRun(self._arguments, self._tokens, self._hidden.clone())
        mode = _WithoutDropout(self._tokens, self._sandbox, is_packed=True)
        with mode:
            output = run.run(self._forward)
        if has_changed() or mode.has_tossed_a_coin:
            return None
        return self._result(run.unpacked(output, self._tokens.unpack))

    def _on_the_rows(self, has_changed: object, packed: _Result | None) -> tuple[list[Tensor], Verdict]:
        mode = _WithoutDropout(self._tokens, self._sandbox, is_packed=False)
        result = self._result(self._output(self._tokens.unpack(self._hidden), mode))
        is_position_wise = packed is not None and self._agree(packed, result)
        may_share = not mode.drops_out
        if may_share and self._tokens.shares and not is_position_wise:
            may_share = self._sandbox.are_small(self._gradients(result.leaves, self._between_copies), result.gradients)
        return result.gradients, Verdict(is_position_wise, may_share, ignores_holes=True)

    def _crowd(self) -> Tensor:
        """Give one token's values for all, so that they go to the same experts, and fill any that has a capacity."""
        return self._hidden.detach()[:1].expand_as(self._hidden).contiguous()

    def _agree_in_a_crowd(self, has_changed: object) -> bool:
        """The further tokens are first part of the crowd, and then stand out, which changes any maximum."""
        rows = self._in_a_crowd(has_changed, sign=1)
        spares = self._tokens.on_device(self._tokens.spares)
        for hidden in (self._crowd(), self._crowd().index_copy(0, spares, self._hidden.detach()[spares])):
            with torch.no_grad(), _WithoutDropout(self._tokens, self._sandbox, is_packed=True):
                run = PackedRun(self._arguments, self._tokens, hidden)
                packed = run.unpacked(run.run(self._forward), self._tokens.unpack)
            if not all(map(self._are_alike, optree.tree_leaves(packed, none_is_leaf=True), rows)):
                return False
        return True

    def _in_a_crowd(self, has_changed: object, sign: int) -> list[Any]:
        """Run on the rows, with `sign` times the crowd's values in the holes."""
        positions = self._tokens.unpack(self._crowd())
        positions[self._tokens.holes] *= sign
        with torch.no_grad():
            output = self._output(positions, _WithoutDropout(self._tokens, self._sandbox, is_packed=False))
        return optree.tree_leaves(output, none_is_leaf=True)

    def _holes_take_no_room(self) -> bool:
        first, second = (self._sandbox.attempt(functools.partial(self._in_a_crowd, sign=sign)) for sign in (1, -1))
        if first is None or second is None:
            return False
        pairs = [pair for pair in zip(first, second, strict=False) if self._by_position(pair[0]) is not None]
        return all(itertools.starmap(self._are_alike, pairs))

    def _with_other_holes(self, has_changed: object) -> list[Tensor]:
        positions = self._tokens.unpack(self._hidden)
        others = self._tokens.other_values(positions)
        mode = _WithoutDropout(self._tokens, self._sandbox, is_packed=False)
        return self._result(self._output(positions.index_copy(0, self._tokens.holes, others), mode)).gradients

    def _output(self, positions: Tensor, mode: "_WithoutDropout") -> Any:
        at = self._arguments.hidden
        assert at is not None
        args, kwargs = self._arguments.changed({at: positions.view(self._arguments.leaves[at].shape).clone()})
        with mode:
            return self._forward(*args, **kwargs)

    def _result(self, output: Any) -> _Result:
        leaves = optree.tree_leaves(output, none_is_leaf=True)
        generators = rng.torch_states(self._tokens.device)
        return _Result(leaves, self._gradients(leaves, self._where_kept), generators)

    def _gradients(self, leaves: list[Any], seed: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Give samples of the gradients of the hidden states and of each weight."""
        outputs = [each for each in map(self._by_position, leaves) if each is not None and each.requires_grad]
        seeds = [seed(output).to(output.dtype) for output in outputs]
        return self._sandbox.gradients(outputs, seeds, self._hidden)

    def _where_kept(self, positions: Tensor) -> Tensor:
        return self._sandbox.noise(positions, seed=1).index_fill(0, self._tokens.holes, 0)

    def _between_copies(self, positions: Tensor) -> Tensor:
        """Give a gradient that adds up to 0 over the copies of each token."""
        copies, firsts = self._tokens.copies
        noise = self._sandbox.noise(positions, seed=1)[copies]
        return torch.zeros_like(positions, dtype=noise.dtype).index_add(0, firsts, -noise).index_copy(0, copies, noise)

    def _agree(self, packed: _Result, rows: _Result) -> bool:
        if len(packed.leaves) != len(rows.leaves) or not all(map(torch.equal, packed.generators, rows.generators)):
            return False
        if not all(map(self._are_alike, packed.leaves, rows.leaves)):
            return False
        return self._sandbox.are_close(packed.gradients, rows.gradients)

    def _are_alike(self, got: Any, want: Any) -> bool:
        """A result that does not run along the positions may be a statistic of them, however near it comes."""
        if got is want:
            return True
        positions = self._by_position(got)
        if positions is None or not isinstance(want, Tensor) or (got.shape, got.dtype) != (want.shape, want.dtype):
            return False
        holes = self._tokens.holes
        want = want.detach().reshape(positions.shape).float().index_fill(0, holes, 0)
        return self._sandbox.are_small([positions.detach().float().index_fill(0, holes, 0) - want], [want])

    def _by_position(self, leaf: Any) -> Tensor | None:
        tokens = self._tokens
        how = along(leaf, tokens.rows, tokens.width)
        if how is None or how == Along.ONE_ROW:
            return None
        return by_position(leaf, how, tokens.rows)


class _WithoutDropout(OnTokens):
    """Leaves out dropout, which the packed row gets from the rows anyway. Shows the sandbox each activation."""

    def __init__(self, tokens: Tokens, sandbox: Sandbox, is_packed: bool) -> None:
        super().__init__(tokens)
        self._sandbox = sandbox
        self._is_packed = is_packed
        self.has_tossed_a_coin = False
        self.drops_out = False

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = self._call(function, types, args, kwargs or {})
        self._sandbox.note(result)
        return result

    def _call(self, function: Any, types: Any, args: tuple, kwargs: dict) -> Any:
        self.has_tossed_a_coin |= getattr(function, "__name__", "") in _COINS
        if function is F.dropout:
            self.drops_out |= bool(kwargs["training"] and kwargs["p"])
            return args[0]
        if function is not F.scaled_dot_product_attention:
            return function(*args, **kwargs)
        self.drops_out |= bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
        if len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        else:
            kwargs = kwargs | {"dropout_p": 0.0}
        if not self._is_packed:
            return function(*args, **kwargs)
        return super().__torch_function__(function, types, args, kwargs)

"""Finds out whether a module gives on some positions what it gives on all, forward and backward.

It runs on a few positions from all over the row, and on two scattered parts of those. Every operator's result is
compared, and gradients show what a weight of zeros still hides. Then it runs on a longer *crowd* of equal tokens, which
fills any expert that has a capacity.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, nn

from fmpt._compat import (
    version,
    without_function_modes,
)
from fmpt.model.guards import nodes_behind
from fmpt.model.huggingface import caches
from fmpt.positions.arguments import Arguments
from fmpt.positions.attention import intercepted
from fmpt.positions.flow import Flow, Unfit
from fmpt.positions.observer import Observer
from fmpt.positions.sandbox import Sandbox
from fmpt.positions.verdict import Axis, Passed, Verdict
from fmpt.runtime import rng
from fmpt.runtime.functions import around_functions, is_of_a_library
from fmpt.runtime.recomputations import only_around_recomputations
from fmpt.runtime.scopes import compiler_stance

_FEWEST = 5  # positions in a part
_LOUD = 4  # times the noise in the second part, so that any statistic of all positions changes
_MASKED = 1e4  # a value that is as large stands for an infinite one
_SCALE = 8  # of a second gradient
_CROWD = 4096  # tokens, but at least so many positions in each row:
_SHORTEST_CROWD = 512
_GROWTH = 1.25  # of rows, that a crowd allows for. One of twice their length would take more memory than they do.


def needed_crowd(arguments: Arguments) -> int:
    """Give the length of the shortest crowd whose verdict holds for these arguments."""
    return min(arguments.length, max(_CROWD // arguments.rows, _SHORTEST_CROWD))


class _Run(NamedTuple):
    """What one run has given and done."""

    length: int
    outputs: list[Any]  # a leaf, or `Passed`
    structure: optree.PyTreeSpec
    observer: Observer
    cache_layers: tuple[int, ...]
    generators: list[Tensor]


class Trial:
    """One module's runs, with its bare `forward`."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], arguments: Arguments, may_attend: bool) -> None:
        self._forward = forward
        self._buffers = list(module.buffers())
        self._may_attend = may_attend
        self._arguments = arguments
        self._thresholds: list[float] = []
        self._dim = arguments.dims[arguments.hidden]
        self._sandbox = Sandbox(module, forward, arguments.leaves, arguments.leaves[arguments.hidden])
        self._sizes: set[int] = set()  # which a run's length must not be mistaken for
        for tensor in (*arguments.leaves, *module.parameters()):
            if isinstance(tensor, Tensor):
                self._sizes.update(tensor.shape)

    def verdict(self) -> Verdict:
        """Run the module on the sample, and then on the crowd."""
        with without_function_modes(), compiler_stance("force_eager"), intercepted, self._sandbox.opened():
            verdict = self._on_a_sample()
            if verdict.is_position_wise:
                verdict = self._on_a_crowd(verdict)
        if self._sandbox.has_leaked():
            return Verdict()
        return verdict

    def _on_a_sample(self) -> Verdict:
        first, second = self._two_lengths(_FEWEST)
        positions = self._spread(first + second)
        places = torch.arange(first + second, device=positions.device)
        parts = [places[1::2], places[0::2]]
        hidden = self._hidden_at(positions)
        noise = self._sandbox.noise_as_large_as(hidden)
        noise.index_copy_(self._dim, parts[1], _LOUD * noise.index_select(self._dim, parts[1]))
        return self._compared(positions, (hidden + noise).to(hidden.dtype).requires_grad_(), parts)

    def _on_a_crowd(self, verdict: Verdict) -> Verdict:
        """The crowd is longer than it needs to be, so that rows which grow do not each call for a trial."""
        longest = max(_CROWD // self._arguments.rows, _SHORTEST_CROWD)
        first, second = self._two_lengths(min(math.ceil(_GROWTH * self._arguments.length), longest) // 2)
        positions = self._spread(first + second)
        hidden = self._hidden_at(positions[-1:].expand_as(positions))
        fewest, _ = self._two_lengths(_FEWEST)
        places = torch.arange(first + second, device=positions.device)
        parts = [*places.split([first, second]), places[:fewest]]  # the last is below any threshold
        self._thresholds.clear()
        with torch.no_grad():
            is_alike = self._compared(positions, hidden, parts) == verdict
        if not is_alike:
            return Verdict()
        beyond = [threshold for threshold in self._thresholds if threshold >= first + second]
        return verdict._replace(length=first + second, threshold=min(beyond, default=math.inf))

    def _two_lengths(self, least: int) -> tuple[int, int]:
        """Choose the lengths of two parts. Neither they nor their sum is a size in the module, or a round number."""
        for first in itertools.count(max(least, _FEWEST)):
            if self._sizes.isdisjoint([first, first + 1, 2 * first + 1]) and first % 8 in (1, 5):
                return first, first + 1
        raise AssertionError

    def _spread(self, count: int) -> Tensor:
        """Choose so many positions, from the row's first to its last."""
        steps = torch.arange(count, device=self._arguments.device)
        return steps * (self._arguments.length - 1) // (count - 1)

    def _hidden_at(self, positions: Tensor) -> Tensor:
        """One batch that is not finite must not decide the verdict for all later ones."""
        hidden = self._arguments.leaves[self._arguments.hidden].detach()
        return hidden.index_select(self._dim, positions).nan_to_num(0, 0, 0)

    def _compared(self, positions: Tensor, hidden: Tensor, parts: Sequence[Tensor]) -> Verdict:
        """Run on all `positions`, which have these hidden states, and on each part of them."""
        runs: list[_Run] = []
        everything = torch.arange(len(positions), device=positions.device)
        for places in (everything, *parts):
            own = functools.partial(self._run, positions, places, hidden.index_select(self._dim, places))
            run = self._sandbox.attempt(own)
            if run is None or (runs and not _go_one_way(runs[0], run)):
                return Verdict()
            runs.append(run)
        if all(run.observer.flow.numbers_its_positions for run in runs):  # in one, a size may be its length by chance
            return Verdict()
        self._thresholds += runs[0].observer.thresholds
        forms = [self._form_of(runs, leaves) for leaves in zip(*(run.outputs for run in runs), strict=True)]
        outputs = tuple(form for form in forms if form is not None)
        if len(outputs) < len(forms) or not any(isinstance(form, Axis) for form in outputs):
            return Verdict()
        if not self._sandbox.attempt(lambda _: self._agree(runs, outputs, hidden, torch.cat(list(parts)))):
            return Verdict()
        observer = runs[0].observer
        return Verdict(True, outputs, tuple(observer.forms), runs[0].cache_layers, observer.drops_out)

    def _run(self, positions: Tensor, places: Tensor, hidden: Tensor, has_changed: Callable[[], bool]) -> _Run:
        arguments = self._arguments
        leaves = arguments.cut(
            lambda leaf, dim: self._stirred(leaf.index_select(dim, positions)).index_select(dim, places)
        )
        length = len(places)
        for at, leaf in enumerate(leaves):
            if arguments.leaves[at] is arguments.leaves[arguments.hidden]:
                leaves[at] = hidden
            elif isinstance(leaf, Tensor) and leaf.requires_grad:
                leaves[at] = leaf.detach()
        for at in arguments.caches:
            leaves[at] = caches.Postponed()
        dims = {id(leaves[at]): dim for at, dim in arguments.dims.items()}
        flow = Flow(length, [leaves[at] for at in arguments.dims], self._buffers, keeps=torch.is_grad_enabled())
        observer = Observer(self._sandbox, length, dims, self._may_attend, flow)
        args, kwargs = arguments.unflatten(leaves)
        before = _marks(leaves)
        with (
            observer,
            only_around_recomputations(observer.around_a_recomputation),
            around_functions(operator.call, observer.through_our_function),
        ):
            output = self._forward(*args, **kwargs)
        if has_changed() or _marks(optree.tree_leaves((args, kwargs))) != before:
            raise Unfit
        layers: list[int] = []
        for at in arguments.caches:
            layers += leaves[at].layers()
            if not all(states.ndim == 4 and states.shape[2] == length for states in leaves[at].states()):
                raise Unfit
        outputs, structure = optree.tree_flatten(output)
        passed = {id(leaf): Passed(at) for at, leaf in enumerate(leaves)}
        outputs = [passed.get(id(leaf), leaf) for leaf in outputs]
        return _Run(length, outputs, structure, observer, tuple(layers), rng.torch_states(hidden.device))

    def _stirred(self, leaf: Tensor) -> Tensor:
        """Set half of a mask that has nothing set, as that of the images has in a batch of text."""
        if leaf.any():
            return leaf
        return (self._sandbox.noise(leaf) > 0).to(leaf.dtype)

    def _form_of(self, runs: list[_Run], leaves: Sequence[Any]) -> Axis | Passed | None:
        """A result that does not run along the positions may be a statistic of them, however near it comes."""
        if all(isinstance(leaf, Passed) for leaf in leaves) and len(set(leaves)) == 1:
            return leaves[0]
        if not all(type(leaf) is Tensor and leaf.layout == torch.strided for leaf in leaves):
            return None
        rows = self._arguments.rows
        for dim in range(leaves[0].ndim):
            if all(leaf.shape[dim : dim + 1] == (run.length,) for leaf, run in zip(leaves, runs, strict=True)):
                return Axis(dim)
        if all(leaf.shape[:1] == (rows * run.length,) for leaf, run in zip(leaves, runs, strict=True)):
            return Axis(1, is_flat=True)
        return None

    def _agree(self, runs: list[_Run], forms: Sequence[Axis | Passed], hidden: Tensor, order: Tensor) -> bool:
        """Compare the first run with the others. Those have its positions in this `order`."""
        outputs = []
        for at, form in enumerate(forms):
            if isinstance(form, Axis):
                outputs.append(self._side_by_side(form, [run.outputs[at] for run in runs], order))
        inner = list(self._inner_results(runs, order))
        for got, want in [*outputs, *inner]:
            if got.shape != want.shape or not self._sandbox.are_close([got.detach()], [want.detach()]):
                return False
        if not hidden.requires_grad:
            return True
        if not self._has_a_linear_backward([want for _, want in outputs], hidden):
            return False
        return self._have_one_gradient(outputs, hidden, 1) and self._have_one_gradient(inner, hidden, 1 / _SCALE)

    def _side_by_side(self, axis: Axis, results: Sequence[Tensor], order: Tensor) -> tuple[Tensor, Tensor]:
        """Give what the parts have, and what the first run has at the same positions."""
        whole, *parts = (axis.opened(result, self._arguments.rows) for result in results)
        return torch.cat(parts, axis.dim).float(), whole.index_select(axis.dim, order).float()

    def _inner_results(self, runs: list[_Run], order: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the operators' results side by side, as long as the runs take one path. Masked scores count as 0."""
        for kept in zip(*(run.observer.flow.kept for run in runs), strict=False):
            names, results = zip(*kept, strict=True)
            if len(set(names)) > 1:
                return
            axis = self._form_of(runs, results)
            if isinstance(axis, Axis):
                got, want = self._side_by_side(axis, results, order)
                got, want = (each.where(each.abs() < _MASKED, 0) for each in (got, want))
                size = want.detach().norm() + 1  # so that the gradients of all of them together fit in fp16
                yield got / size, want / size

    def _have_one_gradient(self, pairs: Sequence[tuple[Tensor, Tensor]], hidden: Tensor, scale: float) -> bool:
        got = self._gradients([got for got, _ in pairs], hidden, scale)
        return self._sandbox.are_close(got, self._gradients([want for _, want in pairs], hidden, scale))

    def _has_a_linear_backward(self, outputs: list[Tensor], hidden: Tensor) -> bool:
        """One that adds a penalty's gradient, or clips, would depend on the scale at which a part gets its gradient."""
        if not any(is_of_a_library(node) for output in outputs for node in nodes_behind(output)):
            return True
        if any(gradient.any() for gradient in self._gradients(outputs, hidden, scale=0)):
            return False
        scaled = [gradient / _SCALE for gradient in self._gradients(outputs, hidden, _SCALE)]
        return self._sandbox.are_close(scaled, self._gradients(outputs, hidden))

    def _gradients(self, outputs: list[Tensor], hidden: Tensor, scale: float = 1) -> list[Tensor]:
        learning = [output for output in outputs if output.requires_grad]
        seeds = [scale * self._sandbox.noise(each, seed=1) for each in learning]
        return self._sandbox.gradients(learning, seeds, hidden)


def _marks(leaves: Sequence[Any]) -> list[tuple[int, int]]:
    """Give what tells whether a module has changed its arguments, which would be lost on a part of them."""
    return [(id(leaf), version(leaf) if isinstance(leaf, Tensor) and not leaf.is_inference() else 0) for leaf in leaves]


def _go_one_way(first: _Run, second: _Run) -> bool:
    if first.structure != second.structure or not all(map(torch.equal, first.generators, second.generators)):
        return False
    return first.observer.is_like(second.observer)

"""Stands in front of a call's blocks, and decides for each module whether it gets this rank's positions or all."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt._compat import is_in_backward, is_inside_an_autograd_function, without_function_mode, wrapping_differentiation
from fmpt.model.blocks import Block, Diversion, blocks_through
from fmpt.positions.arguments import Arguments
from fmpt.positions.attention import intercepted
from fmpt.positions.verdicts import may_try
from fmpt.runtime.recomputations import AroundRecomputations
from fmpt.runtime.scopes import NOTHING, ProcessWide, Scope, holding
from fmpt.sharding.collectives.peers import Peers
from fmpt.state import template_of
from fmpt.step.call import Call
from fmpt.transforms.context_parallel.cut import run_cut
from fmpt.transforms.context_parallel.modes import OnOwnPositions, OnWholeRow, Spreading
from fmpt.transforms.context_parallel.outline import Outline, outline_of
from fmpt.transforms.context_parallel.share import Share


class _Model(NamedTuple):
    """One state's model, in one call."""

    outline: Outline
    front: Diversion  # of its blocks, and of the norms beside them
    forwards: dict[str, Callable[..., Any]]  # of those, before any hook
    module: Callable[[str], torch.nn.Module]  # by name


class _Where(NamedTuple):
    """What is running. A recomputation starts from this."""

    spreader: "Spreader"
    mode: Spreading | None = None
    is_cut: bool = False
    parts: Callable[[], Scope] = contextlib.nullcontext  # in which those of a block that has the whole row are tried


_where: contextvars.ContextVar[_Where | None] = contextvars.ContextVar("fmpt_context_parallel", default=None)


class Spreader:
    """Spreads the positions in all models of one call. It is made before the blocks go through any hook."""

    def __init__(self, call: Call) -> None:
        self.peers = Peers(call.layout.mesh, call.collectives.sequencer, call.layout.device)
        self.has_cut = False
        self.whole: dict[str, None] = {}  # the names of the blocks that have run on the whole row
        self.parts: dict[str, None] = {}  # and of their parts that have not
        self._models = [_model_of(call, number) for number in range(len(call.states))]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Open the scope of the call's passes."""
        with contextlib.ExitStack() as stack, intercepted, _replayed, _averaging, holding(_where, _Where(self)):
            for model in self._models:
                stack.enter_context(model.front)
            yield

    def run_block(self, block: Block, args: tuple, kwargs: dict) -> Any:
        """Run a block on this rank's positions, or else as many of its parts as can."""
        models = [model for model in self._models if block.module in model.front.modules]
        arguments = Arguments(args, kwargs)
        if not models or not self._may_cut(arguments):  # a copy that was made during the call has no model
            return block.forward(*args, **kwargs)
        model = models[0]
        if run := self._cut_run(model, block, model.forwards[block.name], arguments):
            return run()
        if block.name not in model.outline.parts:
            return block.forward(*args, **kwargs)
        self.whole[block.name] = None
        modules = {name: model.module(name) for name in model.outline.parts[block.name]}
        parts = functools.partial(blocks_through, modules, functools.partial(_run_part, model))
        with _at(_Where(self, OnWholeRow(self.peers, model.outline.functions), parts=parts)):
            return block.forward(*args, **kwargs)

    def run_part(self, model: _Model, part: Block, args: tuple, kwargs: dict) -> Any:
        """Run a part of a block that has the whole row."""
        arguments = Arguments(args, kwargs)
        if self._may_cut(arguments) and (run := self._cut_run(model, part, part.forward, arguments)):
            self.parts[part.name] = None
            return run()
        return part.forward(*args, **kwargs)

    def _may_cut(self, arguments: Arguments) -> bool:
        if not Share.is_worth_it(self.peers, arguments.length):
            return False
        return all(type(arguments.leaves[at]) is Tensor for at in arguments.dims)

    def _cut_run(self, model: _Model, part: Block, bare: Callable[..., Any], arguments: Arguments) -> Any:
        """Give a function that runs the module on this rank's positions, or None if that would not be exact."""
        verdict = model.outline.verdicts.of(part.name, part.module, bare, arguments, self.peers.all_have)
        if not verdict.is_position_wise:
            return None
        self.has_cut = True
        share = Share(self.peers, arguments.length)
        mode = None
        if verdict.attends or verdict.drops_out:
            mode = OnOwnPositions(part.name, share, verdict.attention, model.outline.functions)
        forward = functools.partial(_run_at, _Where(self, mode, is_cut=True), part.forward)
        return functools.partial(run_cut, forward, arguments, verdict, share)


def _model_of(call: Call, number: int) -> _Model:
    """A pipeline follows what flows between its blocks, and could not follow an exchange there."""
    runnable = call.bound[number].runnable
    outline = outline_of(template_of(call.states[number]).index)
    names = list(outline.blocks)
    if call.layout.mesh.stages == 1:
        names += outline.norms
    fronts = runnable.kept.setdefault(_Model, {})
    if len(names) not in fronts:
        fronts[len(names)] = Diversion({name: runnable.module(name) for name in names}, _run_block)
    front = fronts[len(names)]
    return _Model(outline, front, front.forwards(front.earlier()), runnable.module)


def _spreader() -> Spreader | None:
    """Give the spreader, unless the module that is called must run as it is."""
    where = _where.get()
    if where is None or where.is_cut or not may_try():
        return None
    return where.spreader


def _run_block(block: Block, args: tuple, kwargs: dict) -> Any:
    if not torch.compiler.is_compiling() and (spreader := _spreader()):
        return spreader.run_block(block, args, kwargs)
    return block.forward(*args, **kwargs)


def _run_part(model: _Model, part: Block, args: tuple, kwargs: dict) -> Any:
    if not torch.compiler.is_compiling() and (spreader := _spreader()):
        return spreader.run_part(model, part, args, kwargs)
    return part.forward(*args, **kwargs)


@contextlib.contextmanager
def _at(where: _Where) -> Iterator[None]:
    outer = _where.get()
    with without_function_mode(outer and outer.mode), holding(_where, where), where.parts(), where.mode or NOTHING:
        yield


def _run_at(where: _Where, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _at(where):
        return function(*args, **kwargs)


def _as_it_is_now(where: _Where) -> _Where:
    return where._replace(mode=where.mode and where.mode.now())


def _from_here(recompute: Callable[..., Any]) -> Callable[..., Any]:
    where = _where.get()
    if where is None:
        return recompute
    then = _as_it_is_now(where)
    return lambda *args: _run_at(_as_it_is_now(then), recompute, *args)


def _averaged(differentiate: Callable[[], tuple], inputs: Sequence[Any]) -> tuple:
    """Give a loss that calls `torch.autograd.grad` the true gradients of weights, which each rank has a part of."""
    grads = differentiate()
    if grads is None:  # a script's own backward
        return grads
    spreader = _spreader()
    if spreader is None or is_in_backward() or is_inside_an_autograd_function():
        return grads
    return tuple(spreader.peers.mean(grad) if type(grad) is Tensor else grad for grad in grads)


_replayed = AroundRecomputations(_from_here)
_averaging = ProcessWide(lambda: wrapping_differentiation(_averaged))

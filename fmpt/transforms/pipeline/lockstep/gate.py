"""Stands in front of each staged module of a call's models, and has it run on its own stage."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fmpt._compat import any_transform_is_on, is_in_a_compiled_call, is_inside_an_autograd_function, never_compiled
from fmpt.errors import ModelError
from fmpt.model.blocks import Block, blocks_through
from fmpt.model.runnable import Bound
from fmpt.runtime.recomputations import AroundRecomputations
from fmpt.runtime.scopes import both
from fmpt.step.call import Call, current
from fmpt.step.transform import Context, RunInContext
from fmpt.transforms.pipeline.lockstep.overlap import Overlap, may_overlap
from fmpt.transforms.pipeline.lockstep.turns import Task, take_turn

_gate: contextvars.ContextVar["_Gate | None"] = contextvars.ContextVar("fmpt_gate", default=None)


def in_lockstep(inner: RunInContext, context: Context) -> None:
    """Run the blocks in turns, if the call's stages are in lockstep. This is the pipeline's `context` hook."""
    call = current.get()
    if not call.layout.policy.lockstep:
        inner(context)
        return
    gate = _Gate(call)
    inner(context._replace(block_scope=lambda: both(context.block_scope(), gate.installed())))


class _Gate:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._stage = call.layout.mesh.stage
        self._stages: dict[nn.Module, int] = {}
        self._callers: dict[nn.Module, list[nn.Module]] = {}  # each with the blocks that it calls
        self._overlap: Overlap | None = None  # while one of those runs
        self._is_inside = False
        self._is_recomputing = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(_gate.reset, _gate.set(self))
            stack.enter_context(AroundRecomputations(self._for_a_checkpoint))
            for bound in self._call.bound:
                stages = _staged_modules(bound)
                modules = {name: bound.runnable.module(name) for name in stages}
                self._stages |= {modules[name]: stage for name, stage in stages.items()}
                stack.enter_context(blocks_through(modules, _through_the_gate))
                if may_overlap(self._call.layout):
                    stack.enter_context(blocks_through(self._find_callers(bound), _around_the_blocks))
            yield

    def run(self, block: Block, args: tuple, kwargs: dict) -> Any:
        stage = self._stages.get(block.module)
        if stage is None or self._is_inside or (self._is_recomputing and stage == self._stage):
            return block.forward(*args, **kwargs)
        if self._is_recomputing:
            raise ModelError(
                f"The model recomputes {block.name} together with other work, and under pp only one stage can. Use "
                "remat=True, or checkpoint each block alone."
            )
        if any_transform_is_on():
            raise ModelError(f"{block.name} was called under torch.func. Use zero=3 in the place of pp.")
        at_once = functools.partial(self._take_turn, block, args, kwargs, stage)
        if self._overlap is None:
            return at_once()
        return self._overlap.run(block, args, kwargs, stage, at_once)

    def run_caller(self, caller: Block, args: tuple, kwargs: dict) -> Any:
        outer = self._overlap
        if caller.module not in self._callers or self._is_inside or self._is_recomputing:
            return caller.forward(*args, **kwargs)
        if outer is not None:
            outer.catch_up()
        self._overlap = Overlap(self._call, self._callers[caller.module], self._inside)
        try:
            with self._overlap.opened():
                return caller.forward(*args, **kwargs)
        finally:
            self._overlap = outer

    def _find_callers(self, bound: Bound) -> dict[str, nn.Module]:
        """Find the nearest module with a forward above each block."""
        found = {}
        for block in bound.binding.layout.policy.staged:
            name = block.rpartition(".")[0]
            while name and type(bound.runnable.module(name)).forward is nn.Module.forward:
                name = name.rpartition(".")[0]
            found[name] = bound.runnable.module(name)
            self._callers.setdefault(found[name], []).append(bound.runnable.module(block))
        return found

    def _take_turn(self, block: Block, args: tuple, kwargs: dict, stage: int) -> Any:
        run = functools.partial(self._inside, functools.partial(block.forward, *args, **kwargs))
        task = Task(block.name, block.module, (args, kwargs), run)
        return take_turn(self._call.bound[0].binding, {stage: task})[stage]

    def _inside(self, function: Callable[[], Any]) -> Any:
        self._is_inside = True
        try:
            return function()
        finally:
            self._is_inside = False

    def _for_a_checkpoint(self, recompute: Callable[..., Any]) -> Callable[..., Any]:
        """Only a stage that has saved tensors recomputes them. A reentrant checkpoint runs again on all."""
        if self._is_inside or is_inside_an_autograd_function():
            return recompute
        return functools.partial(self._recompute, recompute)

    def _recompute(self, recompute: Callable[..., Any], /, *args: Any) -> Any:
        before = self._is_recomputing
        self._is_recomputing = True
        try:
            return recompute(*args)
        finally:
            self._is_recomputing = before


@never_compiled
def _through_the_gate(block: Block, args: tuple, kwargs: dict) -> Any:
    gate = _gate.get()
    if gate is None:  # a copy of the model, made during a call that has ended
        return block.forward(*args, **kwargs)
    return gate.run(block, args, kwargs)


def _around_the_blocks(caller: Block, args: tuple, kwargs: dict) -> Any:
    """A script's `torch.compile` could not trace a tensor that is pending."""
    if torch.compiler.is_compiling() or is_in_a_compiled_call():
        return caller.forward(*args, **kwargs)
    gate = _gate.get()
    if gate is None:
        return caller.forward(*args, **kwargs)
    return gate.run_caller(caller, args, kwargs)


def _staged_modules(bound: Bound) -> dict[str, int]:
    """Give the blocks, and the embeddings that one stage holds. Their outputs are smaller than their tables."""
    layout = bound.binding.layout
    stages = dict(layout.policy.staged)
    inside = tuple(f"{block}." for block in stages)
    for name in layout.policy.stages:
        owner = name.removesuffix(".weight")
        if owner == name or name.startswith(inside) or not isinstance(bound.runnable.module(owner), nn.Embedding):
            continue
        holders = layout.bucket_of(name).stages
        if len(holders) == 1:
            stages[owner] = holders[0]
    return stages

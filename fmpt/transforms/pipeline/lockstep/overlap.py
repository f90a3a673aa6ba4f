"""Decides for each call of a block whether it is put off, to run on pieces of its rows beside other stages' calls."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from fmpt._compat import (
    before_compiled_calls,
    compiler_is_loaded,
    is_in_a_checkpoint,
    is_in_backward,
    is_inside_an_autograd_function,
    saved_tensors_hooks_in_force,
)
from fmpt.model.blocks import Block
from fmpt.model.index import ModelIndex
from fmpt.positions.verdicts import may_try
from fmpt.runtime.functions import around_functions
from fmpt.runtime.scopes import NOTHING, ProcessWide
from fmpt.sharding.collectives.grid import Grid
from fmpt.sharding.collectives.lockstep import Message
from fmpt.sharding.layout.layout import Layout
from fmpt.state import template_of
from fmpt.step.call import Call
from fmpt.transforms.pipeline.lockstep.calls import KeptCall
from fmpt.transforms.pipeline.lockstep.chains import Chain, Inside, count_pieces, resolve
from fmpt.transforms.pipeline.lockstep.trial import Form, Trial

# For each kind of call that has been tried: the form of its output, or None if it must be made at once.
_verdicts: "weakref.WeakKeyDictionary[ModelIndex, dict[Hashable, Form | None]]" = weakref.WeakKeyDictionary()
_resolved_for_the_compiler = ProcessWide(lambda: before_compiled_calls(resolve))


class _Untried(NamedTuple):
    form: Form
    trial: Trial | None  # on the block's own stage


def may_overlap(layout: Layout) -> bool:
    """Tell whether a layout allows it. Backward holds a stage's whole gradient until its last piece is done."""
    return "grads" not in layout.sharded and layout.mesh.cp == 1


class Overlap:
    """The calls of `blocks` during one forward of the module that calls them."""

    def __init__(self, call: Call, blocks: list[nn.Module], inside: Inside) -> None:
        self._call = call
        self._blocks = blocks
        self._inside = inside
        self._verdicts = _verdicts.setdefault(template_of(call.states[0]).index, {})
        self._saving_hooks = saved_tensors_hooks_in_force()
        self._chain = self._new_chain()
        self._untried: dict[Hashable, _Untried] = {}
        self._pays: dict[torch.Size, bool] = {}  # by the shape of the hidden states

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Open the scope of that forward. Nothing is put off beyond it."""
        for_the_compiler = _resolved_for_the_compiler if compiler_is_loaded() else NOTHING
        try:
            with around_functions(_on_real_tensors, _on_real_tensors), for_the_compiler:
                yield
            self.catch_up()
        finally:
            self._chain.abandon()
        if self._untried:
            self._try()

    def catch_up(self) -> None:
        """Make the calls that have been put off."""
        if self._chain.is_pending:
            self._chain.run()

    def run(self, block: Block, args: tuple, kwargs: dict, stage: int, at_once: Callable[[], Any]) -> Any:
        """Give the output of a call, which is put off if that is known to be exact, and else made `at_once`."""
        call = self._kept(block, args, kwargs)
        form = self._verdicts.get(call.kind) if call else None
        if call is not None and form is not None:
            if not self._chain.goes_on_with(call, stage):
                self.catch_up()
                self._chain = self._new_chain()
            return self._chain.add(call, stage, form, saved_tensors_hooks_in_force() != self._saving_hooks)
        self.catch_up()
        output = at_once()
        if call is not None and call.kind not in self._verdicts:
            self._keep_for_a_trial(call, stage, output)
        return output

    def _new_chain(self) -> Chain:
        return Chain(self._call.bound[0].binding, self._inside, self._saving_hooks)

    def _kept(self, block: Block, args: tuple, kwargs: dict) -> KeptCall | None:
        if is_in_backward() or is_inside_an_autograd_function() or torch.is_inference_mode_enabled() or not may_try():
            return None
        if saved_tensors_hooks_in_force() != self._saving_hooks and not is_in_a_checkpoint():
            return None
        call = KeptCall.of(block, args, kwargs)
        if call is None:
            return None
        hidden = call.leaves[call.hidden]
        if hidden.shape not in self._pays:
            self._pays[hidden.shape] = count_pieces(hidden, self._blocks, self._call.layout.mesh.stages) > 1
        return call if self._pays[hidden.shape] else None

    def _keep_for_a_trial(self, call: KeptCall, stage: int, output: Any) -> None:
        form = Form.of(output, call.leaves[call.hidden])
        if form is None:
            self._verdicts[call.kind] = None
        elif call.kind not in self._untried:
            is_own = stage == self._call.layout.mesh.stage
            self._untried[call.kind] = _Untried(form, Trial(call, form, output) if is_own else None)

    def _try(self) -> None:
        """Each stage tries its own blocks, and all learn the verdicts."""
        objections = []
        for _, trial in self._untried.values():
            objections.append(trial is not None and not self._inside(trial.passes))
        lockstep = self._call.collectives.lockstep
        assert lockstep is not None
        messages = lockstep.exchange(f"a trial of {len(objections)} block(s)", Message(self._of_the_grid(objections)))
        for at, (kind, (form, _)) in enumerate(self._untried.items()):
            self._verdicts[kind] = None if any(message.note[at] for message in messages) else form

    def _of_the_grid(self, objections: list[bool]) -> list[float]:
        layout = self._call.layout
        grid = Grid(layout.mesh, self._call.collectives.sequencer)
        counts = torch.tensor(objections, dtype=torch.float32, device=layout.device)
        for axis, size in enumerate(grid.shape):
            if size > 1:
                counts = grid.collective("sum", axis, counts)
        return counts.tolist()


def _on_real_tensors(apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """torch does not ask a subclass of tensor before it applies an autograd Function."""
    resolve(args)
    return apply(*args, **kwargs)

"""Stands in front of a call's models, and decides for each call of one what it need not compute."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fmpt._compat import (
    forward_hooks,
    forward_pre_hooks,
    has_backward_hooks,
    is_in_backward,
    version,
    without_function_mode,
)
from fmpt.model.blocks import Block, Diversion, blocks_through
from fmpt.model.huggingface import caches
from fmpt.model.index import dotted
from fmpt.reductions.dry import DryPiece
from fmpt.runtime.scopes import NOTHING, Scope, both, compiler_stance
from fmpt.sharding.collectives.peers import Peers
from fmpt.state import layout_of, template_of
from fmpt.step.call import Call
from fmpt.transforms.unpad import sharing
from fmpt.transforms.unpad.calls import Inputs, Rows, are_full_and_unlike
from fmpt.transforms.unpad.evidence import Attempt, Reads, Use
from fmpt.transforms.unpad.outline import Outline, outline_of, pays
from fmpt.transforms.unpad.passage import Model, Passage
from fmpt.transforms.unpad.routing import (
    At,
    Describe,
    Where,
    here,
    is_under_a_transform,
    replayed,
    run_block,
    run_embedding,
    run_entry,
    sealed,
)
from fmpt.transforms.unpad.twins import Twins

_TOO_FEW = "computes all positions, since the last batch had too few to skip"


class _Front(NamedTuple):
    """What stands in front of one copy of a model."""

    outline: Outline
    entries: Diversion
    blocks: Diversion


def _front_of(call: Call, number: int) -> _Front:
    runnable = call.bound[number].runnable
    if _Front not in runnable.kept:
        outline = outline_of(template_of(call.states[number]).index)
        entries = Diversion({name: runnable.module(name) for name in outline.entries}, run_entry)
        blocks = Diversion({name: runnable.module(name) for name in outline.entry_of}, run_block)
        runnable.kept[_Front] = _Front(outline, entries, blocks)
    return runnable.kept[_Front]


class Skipper:
    """Skips work in some models of one call. Without an `attempt` it only shares prefixes, where nothing learns."""

    def __init__(self, call: Call, numbers: Sequence[int], attempt: Attempt | None, mask: str, is_forced: bool) -> None:
        self.attempt = attempt
        self.twins = attempt.twins if attempt else None
        self.reports: dict[str, str] = {}  # by the name of a model's class
        self.obstacles: list[str] = []
        self._call = call
        self._mask = mask
        self._is_forced = is_forced
        self._fronts = {number: _front_of(call, number) for number in numbers}
        self._earlier = {number: front.blocks.earlier() for number, front in self._fronts.items()}
        self._passages: list[Passage] = []  # of the loss that is running
        self._while_it_runs = contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Open the scope of the call's passes."""
        with contextlib.ExitStack() as stack, replayed, At(Where(self)):
            for front in self._fronts.values():
                stack.enter_context(front.entries)
                stack.enter_context(front.blocks)
            yield

    def run_loss(self, describe: Describe, loss: Callable[[], Any]) -> Any:
        """Run the loss on one microbatch."""
        try:
            with At(here()._replace(batch=describe)), self._following_twins(), self._while_it_runs:
                result = loss()
            for passage in self._passages:
                with self.unobserved():
                    passage.readers.look_again()
            return result
        finally:
            self._passages = []

    def unobserved(self) -> Scope:
        """Give a scope in which fmpt's own operators are not taken for the loss's."""
        observer = self._call.piece or self.twins  # a step has only the one, and a front end only the other
        if observer is None:
            return NOTHING
        return without_function_mode(observer)

    def enter(self, entry: Block, args: tuple, kwargs: dict) -> Any:
        """Run a module that is given tokens."""
        where = here()
        numbers = [number for number, front in self._fronts.items() if entry.module in front.entries.modules]
        if not numbers:  # a copy, made during the call
            return entry.forward(*args, **kwargs)
        with self.unobserved():
            inputs = Inputs.of(entry.module, args, kwargs, self._mask, where.inputs)
            passage = self._passage(numbers[0], entry, inputs, where)
        with At(where._replace(inputs=inputs, passage=passage, block=None)):
            if passage is None:
                return entry.forward(*args, **kwargs)
            return self._pass(passage, entry, args, kwargs)

    def _following_twins(self) -> Scope:
        if self.twins is None:
            return NOTHING
        heads: list[nn.Module] = []
        for number, front in self._fronts.items():
            heads += map(self._call.bound[number].runnable.module, front.outline.heads)
        return both(compiler_stance("force_eager"), self.twins.following(heads))

    def _model(self, number: int) -> Model:
        layout = layout_of(self._call.states[number])
        peers = None
        mesh = self._call.layout.mesh
        if mesh.cp > 1 or any(weight.grid_split for weight in layout.weights):
            peers = Peers(mesh, self._call.collectives.sequencer, layout.device)
        front = self._fronts[number]
        forwards = front.blocks.forwards(self._earlier[number])
        module = self._call.bound[number].runnable.module
        return Model(front.outline, layout, module, forwards, self._token_table(number), peers, self._is_forced, sealed)

    def _token_table(self, number: int) -> set[int]:
        name = self._fronts[number].outline.token_table
        binding = self._call.bound[number].binding
        weight = binding.layout.named.get(dotted(name or "", "weight"))
        if weight is None:
            return set()
        return set(map(id, binding.parts_of(weight)))

    def _passage(self, number: int, entry: Block, inputs: Inputs, where: Where) -> Passage | None:
        outline = self._fronts[number].outline
        if entry.name not in outline.innermost or inputs.shape is None:
            return None
        name = type(entry.module).__name__
        positions = inputs.shape[0] * inputs.shape[1]
        if not positions or not (self._is_forced or pays(outline.largest, positions, 0, self._call.layout.device)):
            self.reports[name] = "computes all positions, since skipping would not pay at this size"
            return None
        if inputs.has_a_past or is_under_a_transform() or isinstance(self._call.piece, DryPiece):
            return None
        if self.attempt is None and (torch.is_grad_enabled() or self._is_before_a_scripts_first_update()):
            return None
        if not self._is_forced and inputs.ids is not None and are_full_and_unlike(inputs.ids, inputs.mask):
            self.reports[name] = _TOO_FEW
            return None
        of_the_batch, labels = where.batch() if where.batch else (0, ())
        rows = Rows(inputs, labels)
        traits = name, of_the_batch, inputs.mask is None, bool(rows.is_needed.all()), rows.has_padding_before_tokens
        kind = zlib.crc32(repr((*traits, self.attempt and self.attempt.job.training)).encode())
        kept, keys = self._what_is_needed(entry, rows, kind)
        passage = Passage(self._model(number), rows, kept, keys, self.attempt, kind)
        if not passage.may_skip:
            self.reports[name] = _TOO_FEW
            return None
        if self.attempt is not None and not kept.all():
            self.attempt.padded.add(kind)
        return passage

    def _is_before_a_scripts_first_update(self) -> bool:
        """A reference's results from then must round as those of the policy's first update, which skips nothing."""
        state = self._call.states[0]
        return bool(template_of(state).live) and not state.step

    def _what_is_needed(self, entry: Block, rows: Rows, kind: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Give the positions to compute, and the keys by which they may be shared."""
        attempt = self.attempt
        everything = np.ones_like(rows.is_needed)
        if attempt is None:  # the caller gets all outputs
            return everything, rows.keys()
        kept = rows.is_needed
        if attempt.reads(kind, Reads.PADDING):
            kept = everything
            self._object("computes the padding, since the model or the loss reads it")
        elif attempt.reads(kind, Reads.UNKNOWN):
            kept = everything
            self._object("computes the padding, since no gradient reaches the blocks to show whether the loss reads it")
        elif attempt.is_final and not kept.all() and _has_a_scripts_hooks(entry.module):
            kept = everything
            self._object("computes the padding, since a forward hook sees it")
        elif attempt.reads(kind, Reads.BORDERS) or (attempt.is_final and not rows.has_labels):
            kept = kept | rows.is_border
        if attempt.reads(kind, Reads.GRADIENTS) or any(map(has_backward_hooks, entry.module.modules())):
            self._object(f"shares no prefixes, since the loss or a hook reads {Reads.GRADIENTS}")
            return kept, None
        return kept, rows.keys()

    def _pass(self, passage: Passage, entry: Block, args: tuple, kwargs: dict) -> Any:
        model = passage.model
        if here().batch is not None and not is_in_backward():
            if not self._passages:
                self._while_it_runs.enter_context(sharing.showing_differentiation(self._differentiating))
            self._passages.append(passage)
        embeddings = {name: model.module(name) for name in model.outline.embeddings}
        buffers = _marks_of_buffers(entry.module)
        with blocks_through(embeddings, run_embedding):
            output = entry.forward(*args, **kwargs)
        with self.unobserved():
            passage.end()
        uses = {use for tokens, use in passage.computed.values() if tokens.has_holes}
        if self.attempt and uses & {Use.WATCH, Use.PROBE} and _marks_of_buffers(entry.module) != buffers:
            self.attempt.note(passage.kind, Reads.PADDING, is_too_late=False)
        self.reports[type(entry.module).__name__] = passage.described()
        return output

    def _object(self, obstacle: str) -> None:
        if obstacle not in self.obstacles:
            self.obstacles.append(obstacle)

    def _differentiating(self, inputs: Sequence[Any]) -> None:
        for passage in self._passages:
            passage.readers.differentiating(inputs)


def _has_a_scripts_hooks(entry: nn.Module) -> bool:
    """An embedding comes before all holes."""
    for module in entry.modules():
        hooks = [*forward_pre_hooks(module), *(hook for hook, _ in forward_hooks(module))]
        if not isinstance(module, nn.Embedding) and not all(map(_is_a_librarys, hooks)):
            return True
    return False


def _is_a_librarys(hook: Any) -> bool:
    return caches.is_their_hook(hook) or isinstance(getattr(hook, "__self__", None), Twins)


def _marks_of_buffers(entry: nn.Module) -> list[tuple[int, int]]:
    buffers: list[Tensor] = list(entry.buffers())
    return [(id(buffer), version(buffer)) for buffer in buffers if not buffer.is_inference()]

"""Stands in front of a call's models and their blocks, and sends each block to the passage that it belongs to."""

import contextlib
import contextvars
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fmpt._compat import (
    any_transform_is_on,
    forward_hooks,
    forward_mode_is_on,
    forward_pre_hooks,
    has_backward_hooks,
    is_in_backward,
    is_in_force,
    version,
    without_function_mode,
)
from fmpt.model.blocks import Block, Diversion, blocks_through
from fmpt.model.huggingface import caches
from fmpt.model.index import dotted
from fmpt.reductions.dry import DryPiece
from fmpt.runtime.recomputations import AroundRecomputations
from fmpt.runtime.scopes import NOTHING, Scope, both, compiler_stance
from fmpt.sharding.collectives.grid import Grid
from fmpt.state import layout_of, template_of
from fmpt.step.call import Call
from fmpt.transforms.unpad import sharing
from fmpt.transforms.unpad.calls import Inputs, Named, Rows, are_full_and_unlike
from fmpt.transforms.unpad.evidence import Attempt, Reads, Use
from fmpt.transforms.unpad.outline import Outline, outline_of, pays
from fmpt.transforms.unpad.packed import OnTokens
from fmpt.transforms.unpad.passage import ON_THE_ROWS, Model, Passage
from fmpt.transforms.unpad.twins import Twins

Describe = Callable[[], tuple[int, Sequence[Named]]]  # gives a microbatch's kind, and its labels


class Where(NamedTuple):
    """What is running. A recomputation starts from this."""

    skipper: "Skipper | None" = None
    batch: Describe | None = None
    inputs: Inputs | None = None
    passage: Passage | None = None
    block: str | None = None  # whose parts come through `_run_part`
    is_sealed: bool = False  # all modules run as they are
    mode: OnTokens | None = None


_NOWHERE = Where()
_where = contextvars.ContextVar("fmpt_unpad", default=_NOWHERE)


class _At:
    """The scope in which `where` is running."""

    def __init__(self, where: Where) -> None:
        self._where = where

    def __enter__(self) -> None:
        self._token = _where.set(self._where)

    def __exit__(self, *error: object) -> None:
        _where.reset(self._token)


class _Front(NamedTuple):
    """What stands in front of one copy of a model."""

    outline: Outline
    entries: Diversion
    blocks: Diversion


def _front_of(call: Call, number: int) -> _Front:
    runnable = call.bound[number].runnable
    if _Front not in runnable.kept:
        outline = outline_of(template_of(call.states[number]).index)
        entries = Diversion({name: runnable.module(name) for name in outline.entries}, _enter)
        blocks = Diversion({name: runnable.module(name) for name in outline.entry_of}, _run_block)
        runnable.kept[_Front] = _Front(outline, entries, blocks)
    return runnable.kept[_Front]


def current_skipper() -> "Skipper | None":
    """Give the skipper of the call that this thread is in, if it has one."""
    return _where.get().skipper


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
        with contextlib.ExitStack() as stack, _replayed, _At(Where(self)):
            for front in self._fronts.values():
                stack.enter_context(front.entries)
                stack.enter_context(front.blocks)
            yield

    def run_loss(self, describe: Describe, loss: Callable[[], Any]) -> Any:
        """Run the loss on one microbatch."""
        try:
            with _At(_where.get()._replace(batch=describe)), self._following_twins(), self._while_it_runs:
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
        where = _where.get()
        numbers = [number for number, front in self._fronts.items() if entry.module in front.entries.modules]
        if not numbers:  # a copy, made during the call
            return entry.forward(*args, **kwargs)
        with self.unobserved():
            inputs = Inputs.of(entry.module, args, kwargs, self._mask, where.inputs)
            passage = self._passage(numbers[0], entry, inputs, where)
        with _At(where._replace(inputs=inputs, passage=passage, block=None)):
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
        grid = None
        if layout.mesh.tp > 1 and any(weight.split for weight in layout.weights):
            grid = Grid(layout.mesh, self._call.collectives.sequencer)
        front = self._fronts[number]
        forwards = front.blocks.forwards(self._earlier[number])
        module = self._call.bound[number].runnable.module
        return Model(front.outline, layout, module, forwards, self._token_table(number), grid, self._is_forced, _sealed)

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
        if inputs.has_a_past or _is_under_a_transform() or isinstance(self._call.piece, DryPiece):
            return None
        if self.attempt is None and (torch.is_grad_enabled() or self._is_before_a_scripts_first_update()):
            return None
        if not self._is_forced and inputs.ids is not None and are_full_and_unlike(inputs.ids, inputs.mask):
            self.reports[name] = "computes all positions, since the last batch had too few to skip"
            return None
        of_the_batch, labels = where.batch() if where.batch else (0, ())
        rows = Rows(inputs, labels)
        traits = name, of_the_batch, inputs.mask is None, bool(rows.is_needed.all()), rows.has_padding_before_tokens
        kind = zlib.crc32(repr((*traits, self.attempt and self.attempt.job.training)).encode())
        kept, keys = self._what_is_needed(entry, rows, kind)
        passage = Passage(self._model(number), rows, kept, keys, self.attempt, kind)
        if not passage.may_skip:
            self.reports[name] = "computes all positions, since the last batch had too few to skip"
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
        if _where.get().batch is not None and not is_in_backward():
            if not self._passages:
                self._while_it_runs.enter_context(sharing.showing_differentiation(self._differentiating))
            self._passages.append(passage)
        embeddings = {name: model.module(name) for name in model.outline.embeddings}
        buffers = _marks_of_buffers(entry.module)
        with blocks_through(embeddings, _run_embedding):
            output = entry.forward(*args, **kwargs)
        with self.unobserved():
            passage.end()
        uses = {use for tokens, use in passage.computed.values() if tokens.has_holes}
        if self.attempt and uses & {Use.WATCH, Use.PROBE} and _marks_of_buffers(entry.module) != buffers:
            self.attempt.note(passage.kind, Reads.PADDING, is_too_late=False)
        self.reports[type(entry.module).__name__] = _described(passage)
        return output

    def _object(self, obstacle: str) -> None:
        if obstacle not in self.obstacles:
            self.obstacles.append(obstacle)

    def _differentiating(self, inputs: Sequence[Any]) -> None:
        for passage in self._passages:
            passage.readers.differentiating(inputs)


def _enter(entry: Block, args: tuple, kwargs: dict) -> Any:
    if torch.compiler.is_compiling():
        return entry.forward(*args, **kwargs)
    where = _where.get()
    if where.skipper is None or where.is_sealed:
        return entry.forward(*args, **kwargs)
    return where.skipper.enter(entry, args, kwargs)


def _run_embedding(embedding: Block, args: tuple, kwargs: dict) -> Any:
    output = embedding.forward(*args, **kwargs)
    if not torch.compiler.is_compiling() and (passage := _where.get().passage):
        passage.readers.watch(output)
    return output


def _run_block(block: Block, args: tuple, kwargs: dict) -> Any:
    """Run a block on the packed row, or else as many of its parts as can."""
    if torch.compiler.is_compiling():
        return block.forward(*args, **kwargs)
    where = _where.get()
    if where.passage is None or where.is_sealed or block.name not in where.passage.model.forwards:
        return block.forward(*args, **kwargs)
    assert where.skipper is not None
    twins = where.skipper.twins
    with where.skipper.unobserved():
        where.passage.before_a_block(args, kwargs)
    with without_function_mode(twins) if twins else NOTHING:
        output = _run_whole_or_in_parts(where, block, args, kwargs)
    with where.skipper.unobserved():
        where.passage.after_a_block(output, twins)
    return output


def _run_whole_or_in_parts(where: Where, block: Block, args: tuple, kwargs: dict) -> Any:
    assert where.passage is not None
    output = _packed(where, block, args, kwargs)
    if output is not ON_THE_ROWS:
        return output
    with _through_the_parts(where.passage.model, block.name), _At(where._replace(block=block.name)):
        return block.forward(*args, **kwargs)


def _run_part(part: Block, args: tuple, kwargs: dict) -> Any:
    if torch.compiler.is_compiling():
        return part.forward(*args, **kwargs)
    where = _where.get()
    if where.passage is not None and not where.is_sealed:
        output = _packed(where, part, args, kwargs)
        if output is not ON_THE_ROWS:
            return output
    return part.forward(*args, **kwargs)


def _packed(where: Where, part: Block, args: tuple, kwargs: dict) -> Any:
    assert where.skipper is not None and where.passage is not None
    if _is_under_a_transform():
        return ON_THE_ROWS
    passage = where.passage
    entry = passage.model.outline.entry_of[where.block or part.name]
    place = passage.kind, part.name.removeprefix(entry).lstrip(".")  # alike with an adapter around the model
    with where.skipper.unobserved():
        return passage.run(part, place, args, kwargs)


def _through_the_parts(model: Model, block: str) -> Scope:
    return blocks_through({name: model.module(name) for name in model.outline.parts[block]}, _run_part)


@contextlib.contextmanager
def _sealed(mode: OnTokens | None) -> Iterator[None]:
    with _At(_where.get()._replace(is_sealed=True, mode=mode)), mode or NOTHING:
        yield


def _from_here(recompute: Callable[..., Any]) -> Callable[..., Any]:
    where = _where.get()
    if where.passage is not None:
        where = where._replace(passage=where.passage.now())
    return functools.partial(_recompute_at, where, recompute)


def _recompute_at(where: Where, recompute: Callable[..., Any], /, *args: Any) -> Any:
    with contextlib.ExitStack() as stack:
        if passage := where.passage:
            where = where._replace(passage=passage.now())
            if where.block is not None and not where.is_sealed:
                stack.enter_context(_through_the_parts(passage.model, where.block))
        if where.mode is not None and not is_in_force(where.mode):
            stack.enter_context(where.mode)
        with _At(where):
            return recompute(*args)


_replayed = AroundRecomputations(_from_here)


def _is_under_a_transform() -> bool:
    return any_transform_is_on() or forward_mode_is_on() or torch.is_inference_mode_enabled()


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


def _described(passage: Passage) -> str:
    if not passage.computed:
        return "computes all positions, since no module of the last call was position-wise and large enough to pay"
    tokens, use = min(passage.computed.values(), key=lambda each: each[0].count)
    savings = ["skips the padding"] * tokens.has_holes + ["shares prefixes"] * tokens.shares
    blocks = passage.computed.keys() & passage.model.forwards.keys()
    places = [f"{len(blocks)} whole block(s)"] * bool(blocks)
    places += [f"{len(passage.computed) - len(blocks)} part(s) of blocks"] * (len(passage.computed) > len(blocks))
    since = " from the next update on" * (use == Use.WATCH)
    return (
        f"{' and '.join(savings)}{since}, in {' and '.join(places)}: the last call needed {tokens.count} of its "
        f"{tokens.kept.size} positions"
    )

"""Sends each module's call to the skipper or the passage that it belongs to, in a recomputation too."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fmpt._compat import (
    any_transform_is_on,
    forward_mode_is_on,
    is_in_force,
    without_function_mode,
)
from fmpt.model.blocks import Block, blocks_through
from fmpt.runtime.recomputations import AroundRecomputations
from fmpt.runtime.scopes import NOTHING, Scope
from fmpt.transforms.unpad.calls import Inputs, Named
from fmpt.transforms.unpad.packed import OnTokens
from fmpt.transforms.unpad.passage import ON_THE_ROWS, Model, Passage

if TYPE_CHECKING:  # it installs these functions, so it imports this file
    from fmpt.transforms.unpad.skipper import Skipper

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


class At:
    """The scope in which `where` is running."""

    def __init__(self, where: Where) -> None:
        self._where = where

    def __enter__(self) -> None:
        self._token = _where.set(self._where)

    def __exit__(self, *error: object) -> None:
        _where.reset(self._token)


def here() -> Where:
    """Say what this thread is running."""
    return _where.get()


def run_entry(entry: Block, args: tuple, kwargs: dict) -> Any:
    """Run a module that is given tokens."""
    if torch.compiler.is_compiling():
        return entry.forward(*args, **kwargs)
    where = _where.get()
    if where.skipper is None or where.is_sealed:
        return entry.forward(*args, **kwargs)
    return where.skipper.enter(entry, args, kwargs)


def run_embedding(embedding: Block, args: tuple, kwargs: dict) -> Any:
    """Run an embedding, and watch its output for gradient hooks."""
    output = embedding.forward(*args, **kwargs)
    if not torch.compiler.is_compiling() and (passage := _where.get().passage):
        passage.readers.watch(output)
    return output


def run_block(block: Block, args: tuple, kwargs: dict) -> Any:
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
    with _through_the_parts(where.passage.model, block.name), At(where._replace(block=block.name)):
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
    if is_under_a_transform():
        return ON_THE_ROWS
    passage = where.passage
    entry = passage.model.outline.entry_of[where.block or part.name]
    place = passage.kind, part.name.removeprefix(entry).lstrip(".")  # alike with an adapter around the model
    with where.skipper.unobserved():
        return passage.run(part, place, args, kwargs)


def _through_the_parts(model: Model, block: str) -> Scope:
    return blocks_through({name: model.module(name) for name in model.outline.parts[block]}, _run_part)


@contextlib.contextmanager
def sealed(mode: OnTokens | None) -> Iterator[None]:
    """Open a scope in which all modules run as they are, under `mode`."""
    with At(_where.get()._replace(is_sealed=True, mode=mode)), mode or NOTHING:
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
        with At(where):
            return recompute(*args)


replayed = AroundRecomputations(_from_here)


def is_under_a_transform() -> bool:
    """Tell whether torch.func, forward-mode differentiation or inference mode is on. No trial can run there."""
    return any_transform_is_on() or forward_mode_is_on() or torch.is_inference_mode_enabled()

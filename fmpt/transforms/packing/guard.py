"""Stands between a model's heads and its backbones during one call, and chooses a route for each packed batch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fmpt._compat import never_compiled
from fmpt.model.blocks import Block, Diversion
from fmpt.model.huggingface import packed as names
from fmpt.model.runnable import Runnable
from fmpt.runtime.scopes import NOTHING
from fmpt.state import State, layout_of, template_of
from fmpt.transforms.packing.arguments import BORDERS, Arguments, parameters_of
from fmpt.transforms.packing.backbones import Backbones
from fmpt.transforms.packing.documents import Documents, find_documents
from fmpt.transforms.packing.probe import Form, Verdict, probe
from fmpt.transforms.packing.routes import refusal, run_in_rows, run_packed
from fmpt.transforms.packing.twin import twin_of

Route = Callable[[Callable[..., Any], Arguments, Documents], Any]
Listener = Callable[[str, str], None]  # is told a topic, and what the guard does
_SIGNS = (names.POSITIONS, *BORDERS)  # a call without any of these is not looked at


class Guard:
    """Keeps the documents apart in one copy of a model. It lasts as long as that, and holds a state only in a call."""

    def __init__(self, runnable: Runnable, found: Backbones) -> None:
        self._found = found
        self._modules = {name: runnable.module(name) for name in (*found.heads, *found.backbones)}
        self._parameters = {name: parameters_of(type(module).forward) for name, module in self._modules.items()}
        self._diversion = Diversion(self._modules, self._guarded)
        self._calls: list[tuple[State, Listener]] = []  # each state of a call may bring the transform
        self._of_the_head: Arguments | None = None  # of the outermost one that is running and was given a sign
        self._is_in_a_backbone = False

    @contextlib.contextmanager
    def wrapping(self, state: State, listener: Listener) -> Iterator[None]:
        """Give the scope in which the heads and the backbones go through this guard."""
        self._calls.append((state, listener))
        try:
            with self._diversion if len(self._calls) == 1 else NOTHING:
                yield
        finally:
            self._calls.pop()

    def _guarded(self, called: Block, args: tuple, kwargs: dict) -> Any:
        parameters = self._parameters[called.name]
        if self._is_in_a_backbone or len(args) > len(parameters):
            return called.forward(*args, **kwargs)
        arguments = Arguments(dict(zip(parameters, args, strict=False)) | kwargs, parameters)
        method = self._head if called.name in self._found.heads else self._backbone
        return method(called.name, called.forward, arguments, args, kwargs)

    def _head(self, name: str, forward: Callable[..., Any], arguments: Arguments, args: tuple, kwargs: dict) -> Any:
        if self._of_the_head is not None or not _has_a_sign(arguments):
            return forward(*args, **kwargs)
        self._of_the_head = arguments
        try:
            return forward(*args, **kwargs)
        finally:
            self._of_the_head = None

    def _backbone(self, name: str, forward: Callable[..., Any], arguments: Arguments, args: tuple, kwargs: dict) -> Any:
        choice = None
        if self._of_the_head is not None or _has_a_sign(arguments):
            choice = self._choose(name, arguments)
        self._is_in_a_backbone = True
        try:
            if choice is None:
                return forward(*args, **kwargs)
            route, documents = choice
            return route(forward, arguments, documents)
        finally:
            self._is_in_a_backbone = False

    @never_compiled
    def _choose(self, name: str, arguments: Arguments) -> tuple[Route, Documents] | None:
        """Find the call's documents, and the route that keeps them apart. None leaves the call as it is."""
        if not self._calls:  # this is a deep copy that was made during a call
            return None
        module = self._modules[name]
        if arguments.name_of_tokens is None or arguments.has_its_own_mask():
            return None
        if _is_generating(module, self._of_the_head or arguments):  # a head may make a cache of its own
            return None
        documents = self._documents(module, arguments)
        if documents is None:
            return None
        _refuse_cached_tokens(arguments)

        kind = type(module).__name__
        verdict = self._verdict(name, module, arguments, documents)
        if not verdict.is_causal and not verdict.failure and documents.are_segments(arguments):
            self._say(kind, f"{kind} is an encoder whose positions restart with each segment, so those see each other.")
            return None
        if verdict.is_right_packed and documents.show_without_a_mask():
            self._say(kind, f"{kind} keeps packed documents apart by itself, with no cache and no attention mask.")
            return run_packed, documents
        _require_rows(module, arguments, verdict)
        self._say(kind, f"{kind} runs each packed document in a padded row of its own: {_why_in_rows(verdict)}.")
        return run_in_rows, documents

    def _documents(self, module: nn.Module, arguments: Arguments) -> Documents | None:
        """Read the backbone's own arguments, or else those of a head that has kept the positions to itself."""
        head = self._of_the_head
        if head is None or head.name_of_tokens is None or arguments.get(names.POSITIONS) is not None:
            return _documents_of(arguments)
        if head.has_its_own_mask():
            return None
        documents = _documents_of(head)
        if documents is None:
            return None
        if head.shape != arguments.shape:
            raise refusal(f"{type(module).__name__} gets other tokens than the model was given, as in prompt tuning")
        return dataclasses.replace(documents, positions=None)

    def _verdict(self, name: str, module: nn.Module, arguments: Arguments, documents: Documents) -> Verdict:
        form = Form.of(arguments, documents, names.attention_of(module))
        verdicts = self._found.verdicts
        if (name, form) not in verdicts:
            state, _ = self._calls[0]
            device = layout_of(state).device
            make_twin = functools.partial(twin_of, template_of(state), name, state.buffers, device)
            verdicts[name, form] = probe(make_twin, form, device)
        return verdicts[name, form]

    def _say(self, topic: str, text: str) -> None:
        for _, listener in self._calls:
            listener(topic, text)


def _has_a_sign(arguments: Arguments) -> bool:
    return any(arguments.get(name) is not None for name in _SIGNS)


def _documents_of(arguments: Arguments) -> Documents | None:
    rows, length = arguments.shape
    if not rows or length < 2:
        return None
    return find_documents(arguments)


def _is_generating(module: nn.Module, arguments: Arguments) -> bool:
    """Tell whether the caller keeps a cache from call to call, outside training."""
    if module.training and torch.is_grad_enabled():
        return False
    return any(arguments.get(name) is not None for name in names.CACHES)


def _refuse_cached_tokens(arguments: Arguments) -> None:
    for name in names.CACHES:
        if arguments.get(name) is not None and names.has_tokens(arguments.get(name)):
            raise refusal(f"all documents of a row would go on from the tokens in `{name}`")


def _require_rows(module: nn.Module, arguments: Arguments, verdict: Verdict) -> None:
    """Refuse a call whose documents cannot run in separate rows."""
    kind = type(module).__name__
    for name, value in arguments.values.items():
        if value is not None and names.is_of_another_sequence(name):
            raise refusal(f"{kind} does not do that by itself, and `{name}` is given for whole rows")
    if verdict.failure and not arguments.takes_a_mask:
        raise refusal(f"{kind} takes no attention mask, and could not be tried on other documents ({verdict.failure})")
    if not verdict.failure and not verdict.is_right_in_rows:
        raise refusal(f"{kind} does not do that by itself, and padding changes its results, so separate rows would too")


def _why_in_rows(verdict: Verdict) -> str:
    if verdict.failure:
        return f"it could not be tried on made-up documents ({verdict.failure})"
    if verdict.is_right_packed:
        return "the positions, the mask and the offsets do not show the same documents to it"
    return "in one row they would affect each other"

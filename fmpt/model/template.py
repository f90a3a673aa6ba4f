"""A weightless copy of the user's model, and the list of what it is made of."""

import weakref
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import NormWithStatistics, is_persistent
from fmpt.model.copying import copy_model, translated
from fmpt.model.index import ModelIndex
from fmpt.model.refusals import check_model
from fmpt.sharding.packing import Entry

# Their kernels want fp32 weights and statistics beside 16-bit activations.
NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, NormWithStatistics)
_KINDS_OF_COPY = 8


class Template:
    """Static data of a state. Two templates are equal when their weights have the same names and shapes."""

    def __init__(self, index: ModelIndex, entries: tuple[Entry, ...]) -> None:
        self.index, self.entries = index, entries
        self.buffer_names = _ties(index.buffers)  # each buffer's first name, and all its names
        self._callers: dict[str, weakref.ref[Tensor]] = {}  # the weights of the model that this was made from
        self._idle: dict[Hashable, list[Any]] = {}

    @classmethod
    def of(cls, model: Any) -> "Template":
        index = ModelIndex(model)
        check_model(index)
        entries = _entries(index)
        copied, memo = copy_model(index, _blanks(index, entries), torch.device("cpu"))
        template = cls(copied, entries)
        for name, weight in index.weights.items():
            if vars(weight):
                memo[id(weight)].__dict__.update(translated(vars(weight), memo, Tensor.detach))
            if weight.requires_grad or isinstance(weight, nn.Parameter):  # a plain tensor may well be meant as data
                template._callers[name] = weakref.ref(weight)
        return template

    def with_trainable(self, chosen: Callable[[str], bool]) -> "Template":
        """The same model, training the floating-point weights for which any name is `chosen`."""
        entries = []
        for entry in self.entries:
            floating = self.index.weights[entry.name].is_floating_point()
            entries.append(entry._replace(trainable=floating and any(map(chosen, entry.names))))
        template = Template(self.index, tuple(entries))
        template._callers = self._callers
        return template

    def idle_copies(self, kind: Hashable) -> list[Any]:
        """The working copies of one kind that no call is using."""
        if kind not in self._idle and len(self._idle) >= _KINDS_OF_COPY:
            self._idle.pop(next(iter(self._idle)), None)
        return self._idle.setdefault(kind, [])

    @cached_property
    def originals(self) -> dict[str, "weakref.ref[Tensor]"]:
        """The caller's own weights that are trained here, and which therefore are out of date there."""
        trained = {entry.name for entry in self.entries if entry.trainable}
        return {name: reference for name, reference in self._callers.items() if name in trained}

    @cached_property
    def transient(self) -> set[str]:
        """The buffers that a `state_dict` leaves out."""
        return {slot.name for slot in self.index.buffer_slots() if not is_persistent(slot.module, slot.key)}

    @cached_property
    def saved_buffers(self) -> dict[str, tuple[str, ...]]:
        """Like `buffer_names`, with only the names that a `state_dict` has."""
        saved = {}
        for first, names in self.buffer_names.items():
            if kept := tuple(name for name in names if name not in self.transient):
                saved[first] = kept
        return saved

    @cached_property
    def text(self) -> str:
        """What must be equal on all ranks besides the layout."""
        buffers = self.index.buffers.items()
        return "\n".join(f"buffer {name} of shape {list(buffer.shape)}, {buffer.dtype}" for name, buffer in buffers)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Template) and self.entries == other.entries)

    def __hash__(self) -> int:
        return len(self.entries)

    def __reduce__(self) -> tuple:
        return _restore, (self.index.model, self.entries)


def _restore(model: Any, entries: tuple[Entry, ...]) -> Template:
    return Template(ModelIndex(model), entries)


def _entries(index: ModelIndex) -> tuple[Entry, ...]:
    owners = {slot.name: slot.module for slot in index.weight_slots()}
    ties = {name: names for names in _ties(index.weights).values() for name in names}
    # A pytree in which nothing asks for gradients is trained whole, as in JAX.
    train_all = not index.roots and not any(weight.requires_grad for weight in index.weights.values())
    entries = []
    for name, weight in index.weights.items():
        dtype = None
        if not weight.is_floating_point():
            dtype = weight.dtype
        elif any(isinstance(owners.get(tie), NORMS) for tie in ties[name]):
            dtype = torch.float32
        trainable = weight.is_floating_point() and (weight.requires_grad or train_all)
        lookup = isinstance(owners.get(name), nn.Embedding)
        entries.append(Entry(name, ties[name], tuple(weight.shape), trainable, dtype, lookup))
    return tuple(entries)


def _blanks(index: ModelIndex, entries: tuple[Entry, ...]) -> dict[int, Tensor]:
    """By the id of each weight and buffer, its stand-in on the meta device."""
    blanks: dict[int, Tensor] = {}
    for entry in entries:
        weight = index.weights[entry.name]
        blank = torch.empty(entry.shape, dtype=entry.dtype or torch.float32, device="meta")
        blanks[id(weight)] = nn.Parameter(blank, entry.trainable)
    for _, module, _, buffer in index.buffer_slots():
        is_statistic = isinstance(module, NORMS) and buffer.is_floating_point()
        dtype = torch.float32 if is_statistic else buffer.dtype
        blanks[id(buffer)] = torch.empty(buffer.shape, dtype=dtype, device="meta")
    return blanks


def _ties(tensors: dict[str, Tensor]) -> dict[str, tuple[str, ...]]:
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return {ties[0]: tuple(ties) for ties in names.values()}

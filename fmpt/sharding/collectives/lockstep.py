"""Messages between stages that are in *lockstep*: each runs the whole loss, but of the blocks only its own.

An exchange starts after a vote of all ranks. So a stage that waits for another still serves that one's collectives,
and hears of its errors.
"""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt.errors import ModelError
from fmpt.ops.copies import to_device
from fmpt.sharding.comm.mesh import PIPE
from fmpt.sharding.comm.sequencer import Kind, Op, Sequencer
from fmpt.sharding.comm.vote import PeerFailed
from fmpt.sharding.layout.layout import Layout


class Message(NamedTuple):
    """What one stage tells all others."""

    note: Any = None  # for their hosts
    tensors: Sequence[Tensor] = ()


class _Form(NamedTuple):
    """A tensor without its values. The order of its memory travels too, since dropout's mask depends on it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: list[int]  # of its dimensions, the outermost first
    is_cpu: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Form":
        order = list(range(tensor.ndim))
        if not tensor.is_contiguous():
            order.sort(key=tensor.stride, reverse=True)
        return cls(tuple(tensor.shape), tensor.dtype, order, tensor.is_cpu)


class _Head(NamedTuple):
    """The part of a message that goes first, from host to host."""

    what: str
    note: Any
    forms: list[_Form]


class Lockstep:
    """The exchanges of one call, between this rank and its counterparts at the other stages."""

    def __init__(self, layout: Layout, sequencer: Sequencer) -> None:
        self._sequencer = sequencer
        self._group = layout.mesh.group(PIPE)
        self._device = layout.device
        self._head = b""  # unless this rank is waiting for an exchange
        self._outgoing: list[Tensor] = []
        self._incoming: list[tuple[_Head, list[Tensor]]] = []
        self._error: Exception | None = None

    def exchange(self, what: str, message: Message) -> list[Message]:
        """Tell all stages `message`, and give what each has told. All must have come for the same `what`."""
        forms = list(map(_Form.of, message.tensors))
        try:
            self._outgoing = list(map(self._as_sent, message.tensors, forms))
            self._head = pickle.dumps(_Head(what, message.note, forms))
            self._sequencer.need(Op(Kind.HANDOVER))
            if self._error is not None:
                raise self._error
            messages = [_as_received(head, tensors) for head, tensors in self._incoming]
        finally:
            self.drop()
        messages[self._group.rank] = message
        return messages

    def start(self, op: Op) -> None:
        """Carry out the exchange that any of the stages is waiting for. Every rank comes here, whichever has asked."""
        pickled = self._group.all_gather_bytes(self._head)
        if not self._head:
            return
        heads = [pickle.loads(each) if each else _Head("", None, []) for each in pickled]
        if len({head.what for head in heads}) > 1:
            self._error = _parted(heads)
            return
        try:
            self._incoming = [(head, self._room_for(head, stage)) for stage, head in enumerate(heads)]
        except (MemoryError, RuntimeError) as error:
            self._error = error
        if self._group.anywhere(self._error is not None):
            self._error = self._error or PeerFailed("another stage failed")
            return
        for stage, (head, tensors) in enumerate(self._incoming):
            if stage == self._group.rank:
                in_memory_order = self._outgoing
            else:
                in_memory_order = [each.permute(form.order) for each, form in zip(tensors, head.forms, strict=True)]
            for values in in_memory_order:
                self._group.broadcast(values, stage)

    def issue_dummy(self, op: Op) -> None:
        """Do nothing. No exchange is expected, and one that has started does not raise."""

    def drop(self) -> None:
        """Let go of the last exchange."""
        self._head = b""
        self._outgoing = []
        self._incoming = []
        self._error = None

    def _as_sent(self, tensor: Tensor, form: _Form) -> Tensor:
        values = to_device(tensor.detach(), self._device).resolve_conj().resolve_neg()
        return values.permute(form.order).contiguous()

    def _room_for(self, head: _Head, stage: int) -> list[Tensor]:
        if stage == self._group.rank:
            return []
        return [
            torch.empty_permuted(form.shape, form.order, dtype=form.dtype, device=self._device) for form in head.forms
        ]


def _as_received(head: _Head, tensors: list[Tensor]) -> Message:
    placed = []
    for tensor, form in zip(tensors, head.forms, strict=False):
        placed.append(tensor.cpu() if form.is_cpu else tensor)
    return Message(head.note, placed)


def _parted(heads: list[_Head]) -> ModelError:
    places = [f"stage {stage} is {f'at {head.what}' if head.what else 'elsewhere'}" for stage, head in enumerate(heads)]
    return ModelError(
        f"The stages took different paths: {', and '.join(places)}. Under pp, all ranks must call the model alike. "
        "And only its own stage runs a block, which can therefore make no collective, as SyncBatchNorm does. Move "
        "that out of the block, or use zero=3 in the place of pp."
    )

"""Messages between the stages: activations and gradients during a call, and the vote and the buffers at its end.

Each message is a note for the host, which names the tensors that follow it. No sender waits for its receiver, and one
that fails sends a last, empty note. So a failure reaches both ends.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fmpt.ops.copies import to_device
from fmpt.runtime.pool import Pool
from fmpt.sharding.collectives.expected import Collectives
from fmpt.sharding.collectives.totals import SharedBuffers
from fmpt.sharding.comm.group import Group, VoteResult, Wait
from fmpt.sharding.comm.mesh import STAGE, Mesh
from fmpt.sharding.comm.order import DummyBuffer
from fmpt.sharding.comm.sequencer import Op
from fmpt.sharding.comm.vote import PeerFailed, issue_dummy, raise_together
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import Layout
from fmpt.transforms.pipeline.remote import Missing, plain
from fmpt.transforms.pipeline.route import form_of

Message = tuple[Any, dict[str, Tensor]]  # JSON, and tensors by name
_DONE, _STOPPED, _MISSED, _FAILED = range(4)  # how a rank has ended. The worst counts.


class StageCollectives(Collectives):
    """The collectives of one call on one stage, and its channels.

    The sequencer has only the ranks of this stage. All ranks meet in one more vote at the end.
    """

    def __init__(
        self,
        models: Sequence[Flat],
        pool: Pool,
        dummy_buffer: DummyBuffer,
        order: Sequence[Op],
        recorded: bool,
        microbatches: int,
    ) -> None:
        self._layout = layout = models[0].layout
        super().__init__(layout.mesh.world, models, pool, dummy_buffer, order, recorded, layout.mesh.group(*STAGE))
        self.before, self.after = channels_of(layout.mesh, layout.device, microbatches)
        self._channels = list(filter(None, [self.before, self.after]))
        self._worst: float | None = None

    def end_action(self) -> None:
        """Free the all-gathered parameters, and wait for the stage's other ranks if they must keep in step."""
        self.gatherer.drop()
        if votes_after_each_action(self._layout):
            self.sequencer.go_on()

    def finish(self, **numbers: float) -> VoteResult:
        """End the call with a vote of all stages on `numbers`. Raise if another has failed."""
        super().finish()
        result = self._meet(_DONE, **numbers)
        if self._worst != _DONE:
            raise PeerFailed("another stage failed")
        return result

    def fail(self, call: str, error: BaseException) -> NoReturn:
        """End the call on all stages. If the worst that happened is a missing tensor, all ranks raise `Missing`."""
        if self._worst is None:
            try:
                issue_dummy(self.world, self._wind_down, error)
            finally:
                self.sequencer.close()
            self._meet(_ending_of(error))
        if self._worst != _MISSED:
            raise_together(self.world, call, error)
        own = []
        if isinstance(error, Missing):
            own.append((error.microbatch, str(error)))
        number, message = self.world.union(own)[0]
        missing = Missing(message)
        missing.microbatch = number
        raise missing

    def _wind_down(self) -> None:
        for channel in self._channels:
            channel.abandon()
        self.sequencer.give_up()
        for channel in self._channels:
            channel.drain()

    def _meet(self, ending: int, **numbers: float) -> VoteResult:
        for channel in self._channels:
            channel.close()
        result = self.world.all_reduce_host(ending=ending, **numbers)
        self._worst = result.max("ending")
        return result


def _ending_of(error: BaseException) -> int:
    if isinstance(error, PeerFailed):
        return _STOPPED
    if isinstance(error, Missing):
        return _MISSED
    return _FAILED


def channels_of(mesh: Mesh, device: torch.device, count: int) -> "tuple[P2PChannel | None, P2PChannel | None]":
    """Give the channels to the stages before and after this one."""
    before = after = None
    if mesh.stage > 0 and (channels := mesh.channels(mesh.stage - 1)):
        down, up = channels
        before = P2PChannel(up, down, device, count)
    if mesh.stage < mesh.stages - 1 and (channels := mesh.channels(mesh.stage)):
        down, up = channels
        after = P2PChannel(down, up, device, count)
    return before, after


class P2PChannel:
    """The messages to and from one neighbouring stage.

    In one call, `count` messages go each way. Each direction has its own group, so neither holds up the other.
    """

    def __init__(self, there: Group, back: Group, device: torch.device, count: int) -> None:
        self._there = there
        self._back = back
        self._device = device
        self._count = count
        self._sending: deque[list[Wait]] = deque()  # they keep their tensors until the neighbour has read them
        self._sent = self._read = 0
        self._announced: deque[list[Any]] = deque()  # the tensors of a note that have yet to be received

    def send(self, text: Any, tensors: dict[str, Tensor]) -> None:
        """Start to send a message, without waiting for the neighbour."""
        forms = []
        values = []
        for name, tensor in tensors.items():
            forms.append([name, tensor.requires_grad, *form_of(tensor)])
            if tensor.numel():
                values.append(self._as_plain_memory(tensor))
        waits = [self._there.send_object([self._read, text, forms])]
        waits += map(self._there.send, values)
        self._sending.append(waits)
        self._sent += 1

    def receive(self) -> Message:
        """Wait for the neighbour's next message. Raise if it has failed."""
        note = self._back.recv_object()
        if note is None:
            self._read = self._count
            raise PeerFailed("another stage failed")
        has_read, text, forms = note
        self._read += 1
        self._announced += forms
        self._release(self._sent - has_read)
        return text, self._tensors()

    def abandon(self) -> None:
        """Tell the neighbour that no more will come. After a failure, this goes before waiting for anyone."""
        if self._sent < self._count:
            self._sending.append([self._there.send_object(None)])
            self._sent += 1

    def drain(self) -> None:
        """Read what the neighbour still sends, so that nothing is left for the next call to find."""
        self._tensors()
        while self._read < self._count:
            try:
                self.receive()
            except PeerFailed:
                return

    def close(self) -> None:
        """Wait until all that was sent has left."""
        self._release(0)

    def _as_plain_memory(self, tensor: Tensor) -> Tensor:
        return to_device(tensor.detach(), self._device).resolve_conj().resolve_neg().contiguous()

    def _tensors(self) -> dict[str, Tensor]:
        found = {}
        while self._announced:
            name, requires_grad, shape, dtype, is_cpu = self._announced[0]
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)
            if tensor.numel():
                self._back.receive(tensor)()
            self._announced.popleft()
            if is_cpu:
                tensor = tensor.cpu()
            found[name] = tensor.requires_grad_(requires_grad)
        return found

    def _release(self, most: int) -> None:
        while len(self._sending) > most:
            for wait in self._sending.popleft():
                wait()


class StageBuffers:
    """The model's buffers after a call, put together from all stages.

    A block's are those of its stage. Each value of another is that of the last stage which has really changed it.
    """

    def __init__(self, layout: Layout, old: Mapping[str, Tensor], new: Mapping[str, Tensor], data_rank: int) -> None:
        self._old = old
        self._stages: list[SharedBuffers] = []
        owners = {name: _stage_of(layout, name) for name in new}
        for stage, ranks in enumerate(layout.mesh.members(*STAGE)):
            own = {}
            for name, buffer in new.items():
                if owners[name] in (stage, None):
                    own[name] = plain(buffer)
            self._stages.append(SharedBuffers(layout, own, ranks[data_rank * layout.mesh.team]))

    def broadcast(self) -> None:
        """Send each stage's buffers from one of its ranks to all."""
        for stage in self._stages:
            stage.broadcast()

    @property
    def by_name(self) -> dict[str, Tensor]:
        """The buffers that all ranks have after `broadcast`."""
        found: dict[str, Tensor] = {}
        for stage in self._stages:
            for name, new in stage.by_name.items():
                if name in found:
                    is_void = new.isnan() | (new == self._old[name])  # NaN comes of a remote tensor
                    new = torch.where(is_void, found[name], new)
                found[name] = new
        return {name: found[name] for name in self._old}


def _stage_of(layout: Layout, name: str) -> int | None:
    while name and name not in layout.policy.staged:
        name = name.rpartition(".")[0]
    return layout.policy.staged.get(name)


def votes_after_each_action(layout: Layout) -> bool:
    """Tell whether a stage's ranks must keep in step, as where actions have collectives.

    One that ran ahead would block its neighbour.
    """
    return layout.mesh.team > 1 or layout.mesh.ep > 1 or "grads" in layout.sharded

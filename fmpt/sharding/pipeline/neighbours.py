"""Messages between neighbouring stages. Each is a note for the host, which names the tensors that follow it.

No sender waits for its receiver, and one that fails sends a last, empty note. So a failure reaches both ends.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from fmpt.ops.copies import to_device
from fmpt.sharding.comm.agree import PeerFailed
from fmpt.sharding.comm.group import Group, Wait
from fmpt.sharding.mesh import Mesh
from fmpt.sharding.pipeline.route import form_of

Message = tuple[Any, dict[str, Tensor]]  # JSON, and tensors by name


class Neighbour:
    """In one call, `count` messages go each way. Each direction has its own group, so neither holds up the other."""

    def __init__(self, there: Group, back: Group, device: torch.device, count: int) -> None:
        self._there, self._back, self._device, self._count = there, back, device, count
        self._sending: deque[list[Wait]] = deque()  # they keep their tensors until the neighbour has read them
        self._sent = self._read = 0
        self._announced: deque[list[Any]] = deque()  # the tensors of a note that have yet to be received

    def send(self, text: Any, tensors: dict[str, Tensor]) -> None:
        forms = [[name, tensor.requires_grad, *form_of(tensor)] for name, tensor in tensors.items()]
        values = [self._as_plain_memory(tensor) for tensor in tensors.values() if tensor.numel()]
        self._sending.append([self._there.tell([self._read, text, forms]), *map(self._there.send, values)])
        self._sent += 1

    def receive(self) -> Message:
        note = self._back.listen()
        if note is None:
            self._read = self._count
            raise PeerFailed("another stage failed")
        has_read, text, forms = note
        self._read += 1
        self._announced += forms
        self._release(self._sent - has_read)
        return text, self._tensors()

    def abandon(self) -> None:
        """After a failure, before waiting for anyone."""
        if self._sent < self._count:
            self._sending.append([self._there.tell(None)])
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
            found[name] = (tensor.cpu() if is_cpu else tensor).requires_grad_(requires_grad)
        return found

    def _release(self, most: int) -> None:
        while len(self._sending) > most:
            for wait in self._sending.popleft():
                wait()


def neighbours(mesh: Mesh, device: torch.device, count: int) -> tuple[Neighbour | None, Neighbour | None]:
    """Give the stages before and after this one."""
    before = after = None
    if mesh.stage > 0 and (channels := mesh.channels(mesh.stage - 1)):
        down, up = channels
        before = Neighbour(up, down, device, count)
    if mesh.stage < mesh.stages - 1 and (channels := mesh.channels(mesh.stage)):
        down, up = channels
        after = Neighbour(down, up, device, count)
    return before, after

"""What a view stands for: one weight, gradient or moment, which can be read and written whole or by parts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fmpt.attached.views.part import Part, total_norms
from fmpt.runtime.interrupts import uninterrupted

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

WAY_ROUND = (
    "do that on all ranks, or read weights inside `with attached.whole_weights():`, where attached is "
    "trainer.strategy.attached in Lightning and else trainer.attached"
)


class Value(ABC):
    """Something of one weight's shape. Tensors that it gives may be its own memory, and are only to be read."""

    successor: "Value | None" = None  # what its views stand for from now on

    def __init__(self, label: str, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        self.label = label
        self.shape = shape
        self.dtype = dtype
        self.device = device

    def latest(self) -> "Value":
        """Give what the views of this stand for now."""
        if self.successor is None:
            return self
        return self.successor.latest()

    @abstractmethod
    def whole(self) -> Tensor:
        """Give the exact values, contiguous. Collective, unless each rank holds them."""

    def read(self) -> Tensor:
        """Give the values to a script that may be reading on one rank alone."""
        return self.whole()

    @abstractmethod
    def write(self, whole: Tensor) -> None:
        """Take new values. It needs no other rank."""

    def write_drawn(self, whole: Tensor) -> None:
        """Take new values, which each rank has drawn at random."""
        self.write(whole)

    def lend(self, tensor: Tensor, memory: Tensor) -> None:  # noqa: B027
        """Note that `tensor` is given `memory`, a copy of the values, where plain PyTorch would share their own."""


class Plain(Value):
    """The values of an ordinary, contiguous tensor."""

    def __init__(self, label: str, tensor: Tensor) -> None:
        super().__init__(label, tensor.shape, tensor.dtype, tensor.device)
        self._tensor = tensor

    def whole(self) -> Tensor:
        """Give the tensor."""
        return self._tensor

    def write(self, whole: Tensor) -> None:
        """Copy into the tensor."""
        self._tensor.copy_(whole)


class Spread(Value):
    """A value that a layout places. `part` gives what this rank holds of it now."""

    def __init__(self, holder: "Holder", label: str, dtype: torch.dtype, part: Callable[[], Part]) -> None:
        first = part()
        super().__init__(label, first.weight.size, dtype, first.layout.device)
        self.holder = holder
        self._writes = holder.weights.writes
        self.mesh = first.layout.mesh
        self.is_spread = first.layout.is_spread  # else each rank has a model of its own, as under DDP
        self.part = part

    def at_hand(self) -> Tensor | None:
        """Give the exact values as they are held, if every rank holds them."""
        part = self.part()
        if part.is_whole:
            return part.read().view(self.shape)
        return None

    def alone(self) -> Tensor | None:
        """Give values for a read that does without the other ranks, or None if it needs them."""
        return self.at_hand()

    def whole(self) -> Tensor:
        """Give the exact values, contiguous. Collective, unless each rank holds them."""
        return self._or_gathered(self.at_hand())

    def read(self) -> Tensor:
        """Give the values to a script that may be reading on one rank alone."""
        return self._or_gathered(self.alone())

    def exact_part(self) -> Part | None:
        """Give this rank's part, unless the exact values are elsewhere."""
        return self.part()

    def part_to_change(self) -> Part | None:
        """Give this rank's part, if changing each rank's is all that a change takes. `write_part` follows."""
        return self.part()

    def before_a_write(self) -> None:
        """Make it safe to change this rank's part in place, or raise."""

    def write_part(self, values: Tensor) -> None:
        """Take new values for this rank's part."""
        self.part().write(values)

    def write(self, whole: Tensor) -> None:
        """Take new values. It needs no other rank."""
        self.write_part(self.part().cut(whole))
        self.note_whole(whole)

    @uninterrupted
    def write_drawn(self, whole: Tensor) -> None:
        """Take the values that rank 0 has drawn, since the ranks share one copy. Collective."""
        if self.is_spread:
            self.meet(f"a random fill of {self.label}", [])
            self.mesh.world.broadcast(whole)
        self.write(whole)

    def note_whole(self, whole: Tensor) -> None:
        """Note a write of all values, to compare it with those of the other ranks."""
        if self.is_spread:
            self._writes.note_values(self.label, whole)

    def note_change(self, change: str, operands: Sequence[Tensor]) -> None:
        """Note a change by parts, to compare it with those of the other ranks."""
        if self.is_spread:
            self._writes.note_change(self.label, change, operands)

    def meet(self, what: str, labels: Sequence[str]) -> None:
        """Wait for all ranks to come to `what`, which reads the values `labels`. Then collectives are safe."""
        self._writes.meet(f"{what} (each rank holds only a part: {WAY_ROUND})", labels)

    def snapshot(self) -> Value:
        """Copy the values as they are now. It needs no other rank."""
        label = f"the earlier data of {self.label}"
        at_hand = self.at_hand()
        if at_hand is not None:
            return Plain(label, at_hand.to(self.device, self.dtype, copy=True))
        part = self.part().copy()
        return Spread(self.holder, label, self.dtype, lambda: part)

    def _or_gathered(self, values: Tensor | None) -> Tensor:
        if values is None:
            values = self._gathered()
        return values.to(self.device, self.dtype)

    @uninterrupted
    def _gathered(self) -> Tensor:
        part = self.part()
        self.meet(f"a read of {self.label}", [self.label])
        return part.all_gather()


@uninterrupted
def norms_by_parts(values: Sequence[Spread], order: float) -> Tensor:
    """Give each value's norm in fp32, with one small collective for all of them."""
    first = values[0]
    terms = torch.stack([value.part().partial_norm(order) for value in values])
    others = f" and {len(values) - 1} more" if len(values) > 1 else ""
    first.meet(f"the {order:g}-norm of {first.label}{others}", [value.label for value in values])
    return total_norms(first.part().layout, terms, order)

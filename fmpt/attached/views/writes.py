"""Checks that all ranks write the same to a value of which each keeps a part.

A write sends nothing. It leaves a mark, and marks are compared when the value is next read and before an update.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fmpt.errors import RankError
from fmpt.sharding.comm.vote import Vote, digest
from fmpt.state import layout_of

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

_ROUNDING = 1e-5  # kernels on a GPU need not give every rank the same bits


class Writes:
    """What this rank has written since the ranks last compared, by the label of each value."""

    def __init__(self, holder: "Holder") -> None:
        self._holder = holder
        layout = layout_of(holder.stored)
        self._world = layout.mesh.world
        self._is_spread = layout.is_spread
        self._changes: dict[str, int] = {}  # a digest of the operators and their Python numbers
        self._checksums: dict[str, Tensor] = {}  # of the tensors that they took

    def note_change(self, label: str, change: str, operands: Sequence[Tensor]) -> None:
        """Note that the operator `change` has been applied with these whole `operands`."""
        self._changes[label] = digest(f"{self._changes.get(label)} {change}")
        for operand in operands:
            checksum = _checksum(operand)
            if label in self._checksums:
                checksum = checksum + self._checksums[label].to(checksum.device)
            self._checksums[label] = checksum

    def note_values(self, label: str, whole: Tensor) -> None:
        """Note that all values have been replaced, so that earlier changes no longer matter."""
        self._changes[label] = 0
        self._checksums[label] = _checksum(whole)

    def require_alike(self, what: str) -> None:
        """Raise on all ranks unless they have written the same before `what`. Collective if the layout is spread."""
        if self._is_spread:
            self.meet(what, None)

    def meet(self, what: str, labels: Sequence[str] | None) -> None:
        """Meet all ranks for `what`, and raise unless they have written the same to the values `labels`, or to all."""
        written = [label for label in (self._changes if labels is None else labels) if label in self._changes]
        with self._meeting(what) as vote:
            vote.same = "\n".join(labels or ())
            vote.submit(has_written=bool(written))
        if vote.result.any("has_written"):
            _require_alike(self._world.all_gather_object(self._taken(written)))

    def _meeting(self, what: str) -> AbstractContextManager[Vote]:
        if self._holder.is_attached:
            return self._holder.meeting(what)
        return Vote(self._world, what)  # a script may keep a view for longer

    def _taken(self, labels: Iterable[str]) -> dict[str, list[float]]:
        marks = {}
        for label in dict.fromkeys(labels):
            checksum = self._checksums.pop(label, None)
            numbers = [0.0, 0.0] if checksum is None else checksum.tolist()
            marks[label] = [self._changes.pop(label), *numbers]
        return marks


def _checksum(tensor: Tensor) -> Tensor:
    """Give a sum that depends on where each element is, and the norm that sets the size of its rounding."""
    values = tensor.reshape(-1).real.float().nan_to_num(1.0, 2.0, 3.0)
    factors = torch.arange(len(values), dtype=torch.float32, device=values.device).cos_()
    return torch.stack([factors.mul_(values).sum(), torch.linalg.vector_norm(values)])


def _require_alike(everyones: list[dict[str, Any]]) -> None:
    first = everyones[0]
    for rank, marks in enumerate(everyones):
        for label in first | marks:
            if not _are_alike(first.get(label), marks.get(label)):
                raise RankError(
                    f"Ranks 0 and {rank} made different changes to {label}, of which the ranks share one copy. Make "
                    "the same changes on all ranks: draw noise from a generator that has one seed, and broadcast "
                    "values that only one rank has before you write them."
                )


def _are_alike(first: list[float] | None, second: list[float] | None) -> bool:
    if first is None or second is None or first[0] != second[0]:
        return False
    if math.isinf(first[2]):
        return math.isinf(second[2])
    tolerance = _ROUNDING * first[2]
    return abs(first[1] - second[1]) <= tolerance and abs(first[2] - second[2]) <= tolerance

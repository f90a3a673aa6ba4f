"""Knows when memory has been donated. The count is kept on the storage, so it reaches all that share the memory."""

from collections.abc import Iterable

from torch import Tensor

from fmpt.errors import StateError


class Lease:
    """The right to read some tensors, which ends when any of them is donated."""

    __slots__ = ("_stamps",)

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._stamps: list[tuple[list[int], int]] = []
        for tensor in tensors:
            donations = vars(tensor.untyped_storage()).setdefault("fmpt_donations", [0])
            self._stamps.append((donations, donations[0]))

    def check(self) -> None:
        for donations, stamp in self._stamps:
            if donations[0] != stamp:
                raise StateError(
                    "This state was donated: a step built with donate=True has reused its memory. Use the state that "
                    "the step returned, which fmpt.recover(state) finds too, or build the step with donate=False to "
                    "keep old states."
                )

    def check_first(self) -> None:
        """Enough for tensors that are only ever donated together, and quick however many there are."""
        for donations, stamp in self._stamps:
            if donations[0] != stamp:
                self.check()
            return

    def end(self, count: int) -> None:
        """Donate the first `count` tensors."""
        for donations, stamp in self._stamps[:count]:
            donations[0] = stamp + 1

    def renewed(self) -> "Lease":
        new = object.__new__(Lease)
        new._stamps = [(donations, donations[0]) for donations, _ in self._stamps]
        return new

"""The gradients of an attached model, from a backward until they are zeroed."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from fmpt.step.gradients import Accumulator
from fmpt.step.grads import Grads

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder


class Gradients:
    """What `.grad` gives."""

    def __init__(self, holder: "Holder") -> None:
        self.holder = holder
        self.accumulator: Accumulator | None = None
        self.grads: Grads | None = None

    def names(self) -> set[str]:
        """Name the weights that may have a gradient."""
        return set(self.holder.stored.master) if self.grads else set()

    def take(self, names: Collection[str]) -> Grads | None:
        """Give the gradients for an update of the weights `names`. Collective."""
        return self.grads

    def drop(self, names: Collection[str]) -> None:
        """Set the gradients of the weights `names` to None."""
        self.accumulator = self.grads = None

"""What `fit` was asked to do."""

import dataclasses
from typing import Any

from fmpt.loop.run import Callback, Watcher
from fmpt.step.step import Step


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of `fit`, once they have been checked."""

    step: Step
    batches: Any
    args: tuple
    shard: bool
    steps: int | None
    epochs: int | None
    validation: Any
    validate_every: int | None
    checkpoint_every: int | None
    callbacks: dict[str, Callback]

    @property
    def last_epoch(self) -> int | None:
        """The number of the last pass, counted from 0."""
        return None if self.epochs is None else self.epochs - 1

    @property
    def watchers(self) -> list[Watcher]:
        """The callbacks that act on a validation score."""
        return [callback for callback in self.callbacks.values() if isinstance(callback, Watcher)]

    def prepare(self, batch: Any) -> Any:
        """Give this rank's rows of a batch that the loader gave."""
        if self.shard:
            return self.step.shard(batch)
        return batch

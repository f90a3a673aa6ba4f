"""Runs batches as the hooks cut them, and averages their pieces' results. `fmpt/whole/` has the subclass for a step."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fmpt.state import State, layout_of
from fmpt.step.cuts import Cutter
from fmpt.step.metrics import Means, means
from fmpt.step.microbatches import BatchPlan, plan_batch
from fmpt.step.passes import Job, Passes, run_passes
from fmpt.step.recipe import Recipe


class Batches:
    """Some calls' batches. After the last has run, the ranks `share`, add up their `values`, and `read` the sums.

    `has_many` says that each is a piece of the one batch that all make.
    """

    def __init__(self, recipe: Recipe, training: bool, has_many: bool = False) -> None:
        self.recipe = recipe
        self.training = training
        self.has_many = has_many
        self.counted = 0.0
        self._means: Means | None = None

    def run(self, call: str, state: State, batch: Any, args: tuple, make_job: Callable[[BatchPlan], Job]) -> Passes:
        """Run the passes over one batch, with the first vote and the second. `make_job` gives the job for a plan."""
        plan = plan_batch(self.recipe, call, state, args, self.training, Cutter(self.recipe, batch))
        return self.note(run_passes(make_job(plan)))

    def share(self, state: State) -> None:
        """Exchange what the ranks need of each other for their `values`."""
        if self._means is None:
            self._means = Means(layout_of(state).device)

    @property
    def size(self) -> int:
        """How many `values` there are."""
        assert self._means is not None
        return self._means.size

    def values(self) -> list[Tensor]:
        """List what the ranks add up."""
        assert self._means is not None
        return self._means.values()

    def read(self, values: list[Tensor]) -> tuple[Tensor, Any, Tensor | None]:
        """Give the loss and aux of the last batch, and a factor that its gradient lacks, if it lacks one."""
        assert self._means is not None
        return *means(values, self._means.paths), None

    @staticmethod
    def remarks(recipe: Recipe) -> list[str]:
        """Say what has been observed of a recipe's loss."""
        return []

    def note(self, passes: Passes) -> Passes:
        """Add the results of passes that have ended, and give those."""
        self.counted += passes.plan.counted
        self._means = passes.means
        return passes

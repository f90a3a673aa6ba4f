"""Runs a step's batches so that they give the whole batch's result, and brings all ranks' results together."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fmpt.sharding.comm.mesh import DATA, Mesh
from fmpt.sharding.comm.vote import or_hang_up
from fmpt.state import State, layout_of
from fmpt.step.batches import Batches
from fmpt.step.metrics import Path, means
from fmpt.step.microbatches import BatchPlan
from fmpt.step.passes import Job, Passes
from fmpt.step.recipe import Recipe
from fmpt.whole.attempts import Attempts
from fmpt.whole.cutter import Share
from fmpt.whole.pieces import Pieces
from fmpt.whole.results import Others, Results
from fmpt.whole.summary import what_was_observed
from fmpt.whole.verdict import Verdict


class WholeBatches(Batches):
    """A batch that turns out to be in one piece has no `Results`, and is taken as it is."""

    _results: Results | None = None
    _others: Others | None = None
    _verdict: Verdict
    _paths: list[Path]
    _weight = 0.0

    def run(self, call: str, state: State, batch: Any, args: tuple, make_job: Callable[[BatchPlan], Job]) -> Passes:
        """Run as many passes over one batch as its result takes."""
        share = Share.ALL
        if self.has_many:
            share = Share.LATER if self.counted else Share.FIRST
        passes = self.run_attempts(
            Attempts(self.recipe, call, state, batch, args, self.training, share), state, make_job
        )
        if isinstance(passes.pieces, Pieces):
            self._add_results(passes, passes.pieces.results)
        return self.note(passes)

    def run_attempts(self, attempts: Attempts, state: State, make_job: Callable[[BatchPlan], Job]) -> Passes:
        """Run the attempts at one batch. A subclass may have them go on in another way when they fail."""
        return attempts.run(make_job)

    def share(self, state: State) -> None:
        """Add up the totals over the data ranks."""
        super().share(state)
        if self._results is not None:
            mesh = layout_of(state).mesh
            or_hang_up(mesh.world, lambda: self._share(mesh))

    @property
    def size(self) -> int:
        """How many `values` there are."""
        if self._results is None:
            return super().size
        return 1 + 2 * len(self._paths) + self._verdict.has_guessed

    def values(self) -> list[Tensor]:
        """Compute this rank's share of the results from the totals."""
        if self._results is None:
            return super().values()
        values = self._results.means(self._weight, self.counted, self._paths, self._others).values()
        if self._verdict.has_guessed:
            values.append(self._results.correction(self._weight))
        return values

    def read(self, values: list[Tensor]) -> tuple[Tensor, Any, Tensor | None]:
        """Give the loss, aux, and the factor for a gradient that was taken with guessed counts."""
        if self._results is None:
            return super().read(values)
        if not self._verdict.has_guessed:
            return *means(values, self._paths), None
        return *means(values[:-1], self._paths), values[-1]

    @staticmethod
    def remarks(recipe: Recipe) -> list[str]:
        """Say what has been observed of a recipe's loss, and what that costs."""
        return what_was_observed(recipe)

    def _add_results(self, passes: Passes, results: Results) -> None:
        self._weight += passes.plan.weight
        if self._results is None:
            self._results = results
            self._verdict = Verdict.of(passes.vote)
            self._paths = passes.means.paths
            return
        self._results.include(results)
        self._verdict = self._verdict._replace(has_alike_forms=False, has_alike_results=False)
        self._paths = list(dict.fromkeys([*self._paths, *passes.means.paths]))

    def _share(self, mesh: Mesh) -> None:
        assert self._results is not None
        self._results.tally.sum_over(mesh.group(*DATA), self._verdict.has_alike_forms)
        if not self._verdict.has_alike_results:
            self._others = Others(self._results.outcomes, mesh.group(*DATA))

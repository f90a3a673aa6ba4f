"""Brings the results of all ranks' pieces together, after the second vote."""

from typing import Any

from torch import Tensor

from fmpt.sharding.comm.mesh import DATA
from fmpt.sharding.comm.vote import or_hang_up
from fmpt.sharding.layout.layout import Layout
from fmpt.step.metrics import Means, Path, means
from fmpt.step.whole.passes import Followed, pieces_of
from fmpt.step.whole.results import Others, Results


class Scores:
    """The loss and aux of some batches. The ranks `share` their totals, add up their `values`, and `read` the sums."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.counted = 0.0
        self._weight = 0.0
        self._paths: list[Path] = []
        self._means = Means(layout.device)  # as they are, for a batch in one piece
        self._results: Results | None = None
        self._others: Others | None = None
        self._has_alike_forms = self._has_alike_results = True
        self._has_guessed = False

    def add(self, followed: Followed) -> None:
        """Add a batch."""
        passes, verdict = followed
        self._weight += passes.plan.weight
        self.counted += passes.plan.counted
        self._paths = list(dict.fromkeys([*self._paths, *passes.means.paths]))
        if verdict is None:
            self._means = passes.means
        elif self._results is None:
            self._results = pieces_of(passes).results
            self._has_alike_forms = verdict.has_alike_forms
            self._has_alike_results = verdict.has_alike_results
            self._has_guessed = verdict.has_guessed
        else:
            self._results.include(pieces_of(passes).results)
            self._has_alike_forms = self._has_alike_results = False

    def share(self) -> None:
        """Add up the totals over the data ranks."""
        if self._results is not None:
            or_hang_up(self.layout.mesh.world, self._share)

    @property
    def size(self) -> int:
        """How many `values` there are."""
        return 1 + 2 * len(self._paths) + self._has_guessed

    def values(self) -> list[Tensor]:
        """List what the ranks add up."""
        if self._results is None:
            return self._means.values()
        values = self._results.means(self._weight, self.counted, self._paths, self._others).values()
        if self._has_guessed:
            values.append(self._results.correction(self._weight))
        return values

    def read(self, values: list[Tensor]) -> tuple[Tensor, Any, Tensor | None]:
        """Give the loss, aux, and the factor for a gradient that was taken with guessed counts."""
        if not self._has_guessed:
            return *means(values, self._paths), None
        return *means(values[:-1], self._paths), values[-1]

    def _share(self) -> None:
        assert self._results is not None
        group = self.layout.mesh.group(*DATA)
        self._results.tally.sum_over(group, self._has_alike_forms)
        if not self._has_alike_results:
            self._others = Others(self._results.outcomes, group)

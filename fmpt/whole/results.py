"""The loss and aux of the whole batch, computed from the totals once all pieces have run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fmpt.reductions.tally import Tally
from fmpt.reductions.terms import Formula, How, Part, Term, evaluate, parts_behind, terms_behind
from fmpt.reductions.wholes import guess
from fmpt.runtime.scalars import as_tensor
from fmpt.runtime.scopes import grad_mode
from fmpt.sharding.comm.group import Group
from fmpt.step.metrics import Means, Path, is_of_a_sum

LOSS: Path = (None, None)  # which is the path of nothing in aux


@dataclass
class Outcome:
    """One piece's results by path: terms, or plain values where no total is behind them."""

    weight: float
    counted: float
    values: dict[Path, Any]
    guessed: list[tuple[Term, dict[int, float]]] = field(default_factory=list)  # the loss's divisors, and their counts

    @property
    def signature(self) -> int:
        """A number that is equal for pieces whose results are the same functions of the totals."""
        return hash(tuple(value.signature for value in self.values.values() if isinstance(value, Term)))


class Results:
    """This rank's pieces, of one batch or of several."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tally = Tally(device)
        self.outcomes: list[Outcome] = []

    def include(self, other: "Results") -> None:
        """Add the pieces of another batch."""
        self.tally.include(other.tally)
        self.outcomes += other.outcomes

    def means(self, weight: float, counted: float, paths: list[Path], others: "Others | None") -> Means:
        """Give this rank's share of the results, from the tally of all. `others` is None if all pieces are alike."""
        means = Means(self.device)
        means.paths = paths
        with grad_mode(False):
            for path in (LOSS, *paths):
                for value, share in self._shares(path, weight, counted, others):
                    if path == LOSS:
                        means.add_loss(as_tensor(value, torch.float32, self.device), share)
                    else:
                        means.add_aux(path, value, share)
        return means

    def correction(self, weight: float) -> Tensor:
        """Give this rank's share of the factor that puts right a gradient which was taken with guessed counts."""
        factor: Any = sum(outcome.weight for outcome in self.outcomes) / weight
        for outcome in self.outcomes[:1]:
            for divisor, guesses in outcome.guessed:
                counts = {part.key: part.as_its_kind(guesses[part.key]) for part in parts_behind([divisor])}
                true = as_tensor(evaluate(divisor, self.tally.totals), torch.float64, self.device)
                factor = factor * evaluate(divisor, counts) / true
        return as_tensor(factor, torch.float64, self.device).reshape(())

    def _shares(self, path: Path, weight: float, counted: float, others: "Others | None") -> list[tuple[Any, float]]:
        having = [outcome for outcome in self.outcomes if path in outcome.values]
        is_of_totals = any(isinstance(each.values[path], Term) for each in having)
        if others is not None:
            is_of_totals = path in others.with_terms
        if not is_of_totals:
            counts = path != LOSS and is_of_a_sum(path)
            return [(each.values[path], each.counted / counted) for each in having if each.counted or counts]
        if others is not None and path not in others.fullest:
            return [
                (self._as_its_part(each.values[path], each.weight / weight), each.weight / weight) for each in having
            ]
        if others is not None:
            signature, weight = others.fullest[path]
            having = [each for each in having if getattr(each.values[path], "signature", None) == signature]
        if having and not self._has_own_values(having[0].values[path]):
            return [(evaluate(having[0].values[path], self.tally.totals), sum(each.weight for each in having) / weight)]
        return [(self._of_one_piece(each.values[path], each.weight / weight), each.weight / weight) for each in having]

    def _has_own_values(self, term: Term) -> bool:
        return any(isinstance(each, Part) and each.key not in self.tally.totals for each in terms_behind(term))

    def _of_one_piece(self, term: Term, share: float) -> Any:
        guesses = {part.key: guess(part, share) for part in parts_behind([term])}
        return evaluate(term, guesses | self.tally.totals)

    def _as_its_part(self, value: Any, share: float) -> Any:
        """Give the result that a piece's own sums and the whole batch's counts make. Those add up, if it is linear."""
        if not isinstance(value, Term):
            return value
        divisors = [each for term in terms_behind(value) if _divides(term) for each in term.inputs[1:]]
        totals = {part.key: guess(part, share) for part in parts_behind([value]) if part.how == How.SUM}
        for part in parts_behind(divisors):
            totals[part.key] = self.tally.totals.get(part.key, totals.get(part.key))
        return evaluate(value, self.tally.totals | totals)


class Others:
    """How the results of all ranks' pieces differ, as when one has no label and so leaves out a term. Collective.

    Where one function has all the totals that any has, it is the whole batch's: it is the `fullest`.
    """

    def __init__(self, outcomes: Sequence[Outcome], group: Group) -> None:
        own = []
        for outcome in outcomes:
            for path, value in outcome.values.items():
                if isinstance(value, Term):
                    own.append([path, value.signature, [part.key for part in parts_behind([value])], outcome.weight])
        keys: dict[Path, dict[int, frozenset[int]]] = {}  # by path and signature
        weights: dict[tuple[Path, int], float] = {}
        for of_one_rank in group.all_gather_object(own):
            for listed, signature, its_keys, weight in of_one_rank:
                path = tuple(listed)
                keys.setdefault(path, {})[signature] = frozenset(its_keys)
                weights[path, signature] = weights.get((path, signature), 0) + weight
        self.with_terms = set(keys)
        self.fullest: dict[Path, tuple[int, float]] = {}  # by path: its signature, and the weight of its pieces
        for path, by_signature in keys.items():
            for signature, its_keys in by_signature.items():
                if all(other < its_keys for each, other in by_signature.items() if each != signature):
                    self.fullest[path] = signature, weights[path, signature]


def _divides(term: Term) -> bool:
    return isinstance(term, Formula) and term.name.rstrip("_") in ("div", "true_divide", "divide")

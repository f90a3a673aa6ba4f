"""The batches whose gradients this rank has taken since the ranks last summed theirs."""

from collections.abc import Iterator

from torch import Tensor

from fmpt.sharding.collectives.reduce import Reducer
from fmpt.step.batches import Batches
from fmpt.step.grads import Grads
from fmpt.step.passes import Passes
from fmpt.step.recipe import Recipe


class Unsummed:
    """Gradients that are still in a reducer's buffers, times the loss scale."""

    def __init__(self, recipe: Recipe, reducer: Reducer) -> None:
        self.reducer = reducer
        self.batches = Batches(recipe, training=True)
        self.has_terms = False  # whether any backward has run
        self._unit = 0.0  # the weight of a batch whose backward starts from the loss scale
        self._weights: list[float] = []

    def count(self, passes: Passes) -> float:
        """Count the batch of `passes`. Gives the weight that its own is relative to."""
        weight = passes.plan.weight
        if weight:
            self.batches.note(passes)
            self._weights.append(weight)
            self._unit = self._unit or weight
        return self._unit

    def counted(self) -> tuple[float, float, int]:
        """Give what `go_back_to` needs to forget the batches that are counted from now on."""
        return self.batches.counted, self._unit, len(self._weights)

    def go_back_to(self, counted: tuple[float, float, int]) -> None:
        """Forget the weights of later batches, which will be counted again."""
        self.batches.counted, self._unit, length = counted
        del self._weights[length:]

    def weighted(self, grads: Grads) -> Grads:
        """Scale the sums so that the batches' weights have a mean of 1. Without `weight=` they all are 1."""
        total = sum(self._weights)
        equal = self._unit * len(self._weights)
        if total == equal:
            return grads
        return grads.times(equal / total)

    def take_out(self) -> Iterator[tuple[str, Tensor]]:
        """Take this rank's gradients out of the buffers, by name. None of them may have been sent."""
        local = self.reducer.local
        for index in list(local.open):
            bucket = local.layout.buckets[index]
            values = local.close(bucket)
            for weight in bucket.weights:
                if local.used[weight.index]:
                    local.used[weight.index] = False
                    yield weight.name, weight.within(values)

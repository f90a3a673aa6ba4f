"""Passes with backward whose gradients are thrown away."""

from collections.abc import Sequence

from torch import Tensor

from fmpt.sharding.layout.layout import ParamInfo
from fmpt.step.microbatches import Microbatch
from fmpt.step.passes import Job, Passes


class Rehearsal(Passes):
    """Forward and backward, for what they show. Backward starts from `seed` times what it would in the step."""

    has_backward = True
    reduces = False

    def __init__(self, job: Job, seed: float) -> None:
        super().__init__(job)
        self._seed = seed
        self._are_nonzero: list[Tensor] = []

    def _backward(self, microbatch: Microbatch, roots: dict[Tensor, Tensor]) -> None:
        if roots:
            self.run_backward(roots, self._look_at)

    def _look_at(self, weights: Sequence[ParamInfo], grads: Sequence[Tensor]) -> None:
        if not self._seed:
            self._are_nonzero += [grad.nan_to_num(0, 0, 0).any() for grad in grads]

    def _backward_seed(self, microbatch: Microbatch) -> Tensor:
        return super()._backward_seed(microbatch) * self._seed

    def _numbers(self) -> dict[str, float]:
        """Says whether a backward from 0 has reached a weight with anything else."""
        return super()._numbers() | {"reached": any(map(bool, self._are_nonzero))}

"""Runs a call's passes on the schedule that its layout asks for. A pipeline first rehearses what is new to it."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch

from fmpt.errors import ModelError
from fmpt.runtime.passes import Passes, Schedule
from fmpt.runtime.recipe import Recipe
from fmpt.runtime.staged import Rehearsal, Staged
from fmpt.runtime.workload import Workload, kind_of
from fmpt.sharding.pipeline.absent import Missing
from fmpt.sharding.pipeline.route import Route
from fmpt.state import layout_of

P = TypeVar("P", bound=Passes)
_ROUNDING = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}  # for kernels that are not deterministic


def run(recipe: Recipe, name: str, workload: Workload, training: bool, make: Callable[[Schedule], P]) -> P:
    """Gives the passes that `make` has made, once they have run."""
    mesh = layout_of(workload.states[0]).mesh
    if mesh.stages == 1:
        return _ran(make(Schedule()))
    route = recipe.fitted(workload.states[0]).routes[training]
    if workload.is_new:
        _Rehearsals(recipe, name, workload, route, training, 0).prove()
        route.rehearsed.add(kind_of(workload.microbatches, workload.args))
    while True:
        try:
            return _ran(make(Staged(route)))
        except Missing as missing:  # on all ranks. A step is pure, so it can start again.
            known, number, message = route.knowledge, missing.microbatch, str(missing)
        _Rehearsals(recipe, name, workload, route, training, number).whole()
        if not mesh.world.poll([route.knowledge != known]).most[0]:
            raise ModelError(message)


def _ran(passes: P) -> P:
    passes.run()
    return passes


class _Rehearsals:
    """Forward passes over the microbatch of that `number`, or else over the first."""

    def __init__(
        self, recipe: Recipe, name: str, workload: Workload, route: Route, training: bool, number: int
    ) -> None:
        self.recipe, self.name, self.route, self.training = recipe, name, route, training
        self.layout = layout_of(workload.states[0])
        sample = [each for each in workload.microbatches if each.number == number] or workload.microbatches[:1]
        self.workload = workload._replace(microbatches=sample, fewest=min(workload.fewest, 1), most=1)

    def whole(self) -> float:
        """Adds to the route. Gives the loss."""
        passes = self._run(Rehearsal(self.route))
        self.route.aux_paths = passes.means.paths
        for source, stage in self.layout.mesh.world.union(self.route.needs.items()):
            self.route.need(source, stage)
        return float(passes.means.values()[0])

    def prove(self) -> None:
        """A trace sees only tensors. So the stages must also give the whole model's loss, if that is repeatable."""
        want = self.whole()
        try:
            got = float(self._run(Staged(self.route)).means.values()[0])
        except Missing as missing:
            raise ModelError(str(missing)) from None
        is_last = self.layout.mesh.stage == self.layout.mesh.stages - 1
        if self._anywhere(is_last and self._differ(got, want)) and not self._anywhere(self._differ(self.whole(), want)):
            raise ModelError(
                "The pipeline's stages give another loss than the whole model does. One of the blocks from "
                f"{next(iter(self.layout.policy.staged))} on affects a later stage by other means than tensors, as by "
                "a number in a shared object. Pass that on in its output, or use zero=3 in the place of pp."
            )

    def _run(self, schedule: Schedule) -> Passes:
        workload = self.workload._replace(key=(self.workload.key, isinstance(schedule, Staged)))
        with torch.compiler.set_stance("force_eager"):  # a trace must see each operator
            return _ran(Passes(self.recipe, self.name, workload, schedule, self.training))

    def _differ(self, first: float, second: float) -> bool:
        return not math.isclose(first, second, rel_tol=_ROUNDING[self.layout.policy.dtype])

    def _anywhere(self, flag: bool) -> bool:
        return bool(self.layout.mesh.world.poll([flag]).most[0])

"""Runs a step's batches again, in another way, when they run out of memory."""

import functools
from collections.abc import Callable
from typing import ClassVar

from fmpt.state import State, layout_of
from fmpt.step.microbatches import BatchPlan
from fmpt.step.passes import Job, Passes
from fmpt.step.recipe import Recipe
from fmpt.transforms.budget import resident
from fmpt.transforms.budget.limit import update_bytes
from fmpt.transforms.budget.search import Experience, Search
from fmpt.transforms.budget.sizes import finer
from fmpt.transforms.budget.ways import Means, Way
from fmpt.whole.attempts import Attempts
from fmpt.whole.batches import WholeBatches


class RetriedBatches(WholeBatches):
    """The batches of every step. `build.py` has the subclass with the `means`."""

    means: ClassVar[Means]

    def run_attempts(self, attempts: Attempts, state: State, make_job: Callable[[BatchPlan], Job]) -> Passes:
        """Run the attempts at one batch in the first way that has room."""
        recipe = self.recipe
        key = Experience, self.training
        experience = recipe.observed(state).get(key) or Experience(self.means, recipe.transforms, state, self.training)
        search = Search(experience, state, attempts.call, recipe)

        def admitted(own: Recipe, plan: BatchPlan) -> Job:
            experience.draws = attempts.observed.draws
            experience.sets_attributes = attempts.observed.sets_attributes
            search.admit([microbatch.batch for microbatch in plan.microbatches])
            return make_job(plan)._replace(recipe=own)

        def attempt(way: Way) -> Passes:
            own = experience.recipe_for(way, recipe)
            attempts.go_on_with(own, functools.partial(finer, way.most) if way.most else None)
            return attempts.run(functools.partial(admitted, own))

        passes = search.run(attempt)
        recipe.observed(state)[key] = experience
        if experience.limit and self.training and not recipe.donate and layout_of(state).device.type == "cpu":
            resident.make_room(experience.limit, update_bytes(state))
        return passes

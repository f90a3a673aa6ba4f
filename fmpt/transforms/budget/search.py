"""Runs a call in one way after another, on all ranks together, until it fits."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from fmpt.errors import BatchError, LossError, ModelError, RowsBelongTogether
from fmpt.model.blocks import find_blocks, run_block
from fmpt.runtime import exhaustion
from fmpt.sharding.comm.vote import Vote, is_known_to_all
from fmpt.state import State, layout_of, template_of
from fmpt.step.recipe import Recipe
from fmpt.step.transform import RunBlock, Transform, hooks_of, nest, wrap
from fmpt.transforms.budget import failure
from fmpt.transforms.budget.limit import limit_of, releases, require_room
from fmpt.transforms.budget.sizes import tokens
from fmpt.transforms.budget.ways import PLAIN, Choice, Limits, Load, Means, Saving, Way

Result = TypeVar("Result")
# What a microbatch costs whatever its size, in tokens: the time for its launches, and to read the weights and add to
# the gradients, over that for a token's arithmetic.
_OVERHEAD = {"cpu": 32, "cuda": 512}
_MOST_RECIPES = 16
_MOST_RELEASES = 1  # in a call that is not tight. Free memory breaks up over many calls, however much room there is.
_SETS_ATTRIBUTES = (
    "The batch was not cut further, since the model sets attributes in forward, and each microbatch would see those of "
    "the last. If that does no harm, pass accum=."
)


class _AnotherWay(Exception):
    """The batch has turned out to call for another way. It is raised on all ranks, before any pass."""


class Experience:
    """What the calls of one kind have shown on one model. No result depends on it but for rounding, or as it warns."""

    def __init__(self, means: Means, transforms: Sequence[Transform], state: State, training: bool) -> None:
        self.means = means
        self.transforms = transforms
        self.training = training
        self.limit = limit_of(transforms)
        self.has_room = not self.limit  # for the state in the budget, as far as is known
        self.limits = Limits()
        self.draws = False  # whether the model has been seen to draw random numbers
        self.sets_attributes = False
        self.told: set[tuple[int, bool]] = set()  # the kinds of way that have been warned of
        self._index = template_of(state).index
        self._device = layout_of(state).device
        self._savings: list[Saving] = []
        self._recipes: dict[Way, Recipe] = {}

    @property
    def savings(self) -> list[Saving]:
        """The savings that there are for this model, after one that saves nothing. All of them act on blocks."""
        if not self._savings:
            self._savings = [Saving()]
            if find_blocks(self._index) or any("blocks" in each.settings for each in self.transforms):
                self._savings += self.means.savings(self.transforms, self._device, self.training)
        return self._savings

    def change_in(self, way: Way) -> str:
        """Say what the model does in this way that it would not with room, if anything."""
        if self.draws and (way.most or self.savings[way.level].redraws):
            return "draws other random numbers"
        return ""

    def block_hook(self, way: Way) -> RunBlock | None:
        """Give what runs a block in this way, for a call that has no recipe."""
        hooks = hooks_of(nest(self.savings[way.level].transforms), "block")
        return wrap(hooks, run_block) if hooks else None

    def recipe_for(self, way: Way, recipe: Recipe) -> Recipe:
        """Give the recipe that runs batches in this way."""
        if way == PLAIN:
            return recipe
        if way not in self._recipes:
            if len(self._recipes) == _MOST_RECIPES:
                self._recipes.clear()
            more = list(self.savings[way.level].transforms)
            if way.most:
                more += self.means.regrouping(self.transforms, way.most)
            self._recipes[way] = recipe.extended(more)
        return self._recipes[way]


def of_applying(means: Means, transforms: Sequence[Transform], state: State) -> Experience:
    """Make the experience of calls through `fmpt.apply`, which has none of a step's `block` and `schedule` hooks.

    Without the latter, a trial that fails on one rank of a grid would leave those knowing different things.
    """
    is_split = layout_of(state).mesh.tp > 1

    def savings(own: Sequence[Transform], device: torch.device, training: bool) -> list[Saving]:
        if is_split:
            return []
        return means.savings((), device, training)

    return Experience(means._replace(savings=savings), transforms, state, training=False)


class Search:
    """One call's search. The function that it runs must call `admit` once it has cut its batch, before any pass."""

    def __init__(self, experience: Experience, state: State, call: str, recipe: Recipe | None = None) -> None:
        self.way = PLAIN
        self.world = layout_of(state).mesh.world  # the ranks that make the call
        self.may_cut = True
        self.why_not_again: Callable[[], str] = str  # after a failure, on all ranks. It may also undo the attempt.
        self._experience = experience
        self._state = state
        self._call = call
        self._recipe = recipe
        self._choice: Choice | None = None  # without a budget or a lack of memory, there is nothing to choose
        self._pieces: Sequence[Any] | None = None  # that this way was admitted with
        self._load = Load()
        self._cause: Exception | None = None  # the last lack of memory
        self._last_pieces: Sequence[Any] = ()  # on which that came
        self._obstacle = ""  # to a finer cut

    def run(self, attempt: Callable[[Way], Result]) -> Result:
        """Give the result of the first `attempt` that has room on all ranks. Collective."""
        experience = self._experience
        if not experience.has_room:
            with Vote(self.world, self._call):
                donates = self._recipe is not None and self._recipe.donate
                require_room(experience.limit, self._state, experience.training, donates)
            experience.has_room = True
        if experience.limits.failed or self._seeks_room():
            self._choice = self._first_choice()
        while True:
            self._pieces = None
            before = self._releases()
            token = exhaustion.would_retry.set(True)
            try:
                result = attempt(self.way)
            except _AnotherWay:
                pass
            except Exception as error:
                if not self._learn_from(error):
                    raise
            else:
                self._cause = None  # its frames lead back here, and a cycle would keep the state alive
                self._keep(self._is_tight(self._releases() - before))
                return result
            finally:
                exhaustion.would_retry.reset(token)
            self._choose()

    def admit(self, pieces: Sequence[Any]) -> None:
        """Go on with these microbatches, unless their size calls for another way. Collective."""
        self._pieces = pieces
        choice = self._choice
        if choice is None:
            return
        self._measure(choice)
        if self._experience.sets_attributes:
            choice.may_cut = False
            self._obstacle = _SETS_ATTRIBUTES
        if not choice.limits.may_fit(self.way, self._load.largest) and self.way.most:
            choice.floor = self._load.largest
        if choice.best() != self.way:
            raise _AnotherWay

    def _seeks_room(self) -> bool:
        """Under a budget, a batch that only just fits is cut finer too."""
        return bool(self._experience.limit) and self.may_cut

    def _releases(self) -> int:
        if not self._seeks_room():
            return 0
        return releases(layout_of(self._state).device)

    def _is_tight(self, count: int) -> bool:
        """Tell whether any rank has had to release its free memory again and again. Collective."""
        return self._seeks_room() and self.world.anywhere(count > _MOST_RELEASES)

    def _first_choice(self) -> Choice:
        experience = self._experience
        overhead = 0
        if experience.limit:
            overhead = _OVERHEAD[layout_of(self._state).device.type]
        choice = Choice(experience.savings, experience.limits.copy(), overhead, experience.change_in)
        choice.may_cut = self.may_cut
        return choice

    def _measure(self, choice: Choice) -> None:
        assert self._pieces is not None
        with Vote(self.world, self._call) as vote:
            sizes = list(map(tokens, self._pieces))
            vote.submit(largest=max(sizes, default=0), total=sum(sizes), microbatches=len(sizes))
        self._load = Load(*(int(vote.result.max(name)) for name in Load._fields))
        if not self.way.most:
            choice.whole = self._load

    def _learn_from(self, error: Exception) -> bool:
        """Rule out the way that has raised, if another may do better."""
        if self.world.size > 1 and not is_known_to_all(error, self.world):
            return False
        if exhaustion.is_shared(error) or (self.world.size == 1 and exhaustion.is_out_of_memory(error)):
            self._note_a_lack_of_memory(error)
            return True
        refusals = (BatchError, LossError, ModelError) if self._pieces is None else (RowsBelongTogether,)
        if self._choice is None or not self.way.most or not isinstance(error, refusals):
            return False
        self._choice.may_cut = False  # if the cut is not at fault, the next way will raise this again
        self._obstacle = str(error)
        return True

    def _note_a_lack_of_memory(self, error: Exception) -> None:
        self._free(error)
        self._cause = error
        if self._choice is None:
            self._choice = self._first_choice()
            if self._pieces is not None:
                self._measure(self._choice)
        if self._pieces is not None:
            self._choice.limits.note_failure(self.way, self._load.largest)
            self._last_pieces = self._pieces
        elif self.way.most:  # in a trial run, which says nothing of the batch's size
            self._choice.may_cut = False
            self._obstacle = "The trial runs that must show that its rows are independent do not fit either."
        else:
            self._choice.least_level = self.way.level + 1
        if reason := self.why_not_again():
            self._experience.limits = self._choice.limits  # so a caller who tries again gets the next way
            raise failure.out_of_memory(error, reason) from error

    def _free(self, error: Exception) -> None:
        exhaustion.free_frames(error)
        if self._recipe is not None:
            self._recipe.pool.release()
        if layout_of(self._state).device.type == "cuda":
            torch.cuda.empty_cache()  # cuBLAS, cuDNN and NCCL allocate past torch's cache

    def _choose(self) -> None:
        assert self._choice is not None
        way = self._choice.best()
        if way is None and self._cause is None:  # by what earlier calls have found, perhaps with less room
            way = self._last_resort(self._choice)
        if way is None:
            assert self._cause is not None
            largest = max(self._last_pieces, key=tokens, default=None)
            advice = [each(self._state, self._recipe, largest, self._experience.limit) for each in failure.advisers]
            raise failure.out_of_memory(self._cause, self._what_was_tried(), *advice) from self._cause
        self.way = way

    def _last_resort(self, choice: Choice) -> Way | None:
        """Forget the limits of the last saving, so that no batch is refused without a try."""
        last = len(self._experience.savings) - 1
        for is_finer in (False, True):
            choice.limits.failed.pop((last, is_finer), None)
        return choice.best()

    def _keep(self, is_tight: bool) -> None:
        """A call that fails keeps nothing, since the batch's size may not have been the cause."""
        if self._choice is None:
            return
        experience = self._experience
        self._choice.limits.note_success(self.way, self._load.largest, is_tight)
        experience.limits = self._choice.limits
        if self.way == PLAIN:
            return
        line = self._line()
        if self._recipe is not None:
            self._recipe.remarks[Search, experience.training, self.way.kind] = line
        is_news = not experience.limit or experience.change_in(self.way)
        if is_news and self.way.kind not in experience.told:
            experience.told.add(self.way.kind)
            warnings.warn(line, stacklevel=9)

    def _line(self) -> str:
        assert self._choice is not None
        experience = self._experience
        how = []
        if self.way.most:
            how.append(f"in microbatches of {self._load.largest:,} tokens or so")
        if transforms := experience.savings[self.way.level].transforms:
            how.append(f"with {' and '.join(map(repr, transforms))}")
        lacks = f"exceeds the budget of {experience.limit}" if experience.limit else "runs out of memory"
        what = "batch" if experience.training else "batch to evaluate"
        result = "The result is the same."
        if change := experience.change_in(self.way):
            result = f"The model then {change}."
        size = self._choice.whole.largest
        return f"A {what} with {size:,} tokens at once {lacks}, so such batches run {', '.join(how)}. {result}"

    def _what_was_tried(self) -> str:
        assert self._choice is not None
        tried = []
        if self._choice.may_cut:
            tried.append("the smallest microbatches")
        tried += map(repr, self._experience.savings[-1].transforms)
        text = "Nothing saves memory in this call."
        if tried:
            text = f"It does so even with {' and '.join(tried)}."
        return f"{text} {self._obstacle}".strip()

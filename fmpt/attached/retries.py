"""Runs a script's function again, with recomputation or tiles, when it runs out of memory on any rank.

Its batch is never cut, since the function's own loss is the right one. What it has changed is put back (`rewind.py`).
The sums of an update's earlier batches cannot be, because a copy of them would take the memory that is lacking. So they
stay as they are, with whatever part of this batch's gradient has reached them, and the next try leaves that part out.
"""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from fmpt.attached.rewind import Modules, Rewind
from fmpt.build import StepBatches
from fmpt.model.collector import Take
from fmpt.runtime.batch import checksum
from fmpt.sharding.collectives.grad_buffers import LocalGradients
from fmpt.sharding.comm.group import Group
from fmpt.sharding.comm.mesh import TEAM
from fmpt.sharding.comm.sequencer import Sequencer
from fmpt.sharding.layout.layout import ParamInfo
from fmpt.state import layout_of
from fmpt.step.apply import ranks_needed
from fmpt.step.recipe import Recipe
from fmpt.step.step import recipe_of
from fmpt.step.transform import RunBlock
from fmpt.transforms.budget.failure import OutOfMemory
from fmpt.transforms.budget.search import Experience, Search, of_applying
from fmpt.transforms.budget.ways import Way

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

Result = TypeVar("Result")
_innermost: contextvars.ContextVar["Tries | None"] = contextvars.ContextVar("fmpt_tries", default=None)
_MIXED = "has added a part of its gradient to that of earlier batches, and that part is not known to be right"


def note_a_collective() -> None:
    """Note that the script makes a collective. A rank that is in a call by itself could not make that again."""
    tries = _innermost.get()
    if tries is not None and tries.world.size == 1:
        tries.obstacle = "has made a collective, which the other ranks would not make again"


class Retries:
    """What an attached model keeps from call to call for running one again."""

    def __init__(self, holder: "Holder") -> None:
        self.running: Tries | None = None
        self.other_leaves: list[weakref.ref[Tensor]] | None = None  # that a backward has reached besides the weights
        self._holder = holder
        self._owners: Sequence[Any] = ()
        self._batches: Sequence[Any] = ()
        self._recipe: Recipe | None = None  # for which the next two hold
        self._experience: dict[bool, Experience] = {}
        self._modules: Modules | None = None

    @contextlib.contextmanager
    def knowing(self, owners: Sequence[Any], *batches: Any) -> Iterator[None]:
        """Tell a call of a library's objects that its function changes, and of its batch if it is not given that."""
        before = self._owners, self._batches
        self._owners = owners
        self._batches = batches
        try:
            yield
        finally:
            self._owners, self._batches = before

    def forbid(self, reason: str) -> None:
        """Note, as a clause, that the running call has done what cannot be undone."""
        if self.running is not None:
            self.running.obstacle = self.running.obstacle or reason

    def train(self, call: str, fn: Any, batch: Any, attempt: Callable[[Recipe], Result]) -> Result:
        """Give `attempt(recipe)`, which runs the script's `fn` on `batch`, for the first recipe that has room."""
        recipe = recipe_of(self._holder.step)
        return self._run(call, fn, batch, True, lambda known, way: attempt(known.recipe_for(way, recipe)))

    def apply(self, fn: Any, arguments: Any, attempt: Callable[[RunBlock | None], Result]) -> Result:
        """Do likewise outside training, where `attempt` takes a hook for the blocks."""
        return self._run("fmpt.apply", fn, arguments, False, lambda known, way: attempt(known.block_hook(way)))

    def _run(
        self, call: str, fn: Any, batch: Any, training: bool, attempt: Callable[[Experience, Way], Result]
    ) -> Result:
        """Give the result of `attempt`, which runs the script's `fn`, in the first way that has room. Collective."""
        holder = self._holder
        recipe = recipe_of(holder.step)
        if recipe is not self._recipe or self._modules is None:
            self._recipe = recipe
            given = StepBatches.means, recipe.transforms, holder.stored
            self._experience = {True: Experience(*given, training=True), False: of_applying(*given)}
            self._modules = Modules(holder.model)
        experience = self._experience[training]
        batches = self._batches or [batch]
        roots = [fn, *(self._batches if training else batches)]  # in training, `fn` gets a copy of `batch`
        rewind = Rewind(layout_of(holder.stored).device, self._modules, roots, self._owners)
        search = Search(experience, holder.stored, call, recipe)
        search.may_cut = False
        if not training:
            search.world = ranks_needed(holder.stored, holder.companions())

        def in_a_way(way: Way) -> Result:
            search.admit(batches)
            return attempt(experience, way)

        self.running = tries = Tries(holder, rewind, experience, search.world)
        search.why_not_again = tries.undo
        token = _innermost.set(tries)
        try:
            return search.run(in_a_way)
        except OutOfMemory as error:
            if training:
                holder.gradients.drop_after_an_error(error, tries.had_gradients)
            raise
        finally:
            _innermost.reset(token)
            self.running = None


class Tries:
    """The tries of one call."""

    def __init__(self, holder: "Holder", rewind: Rewind, experience: Experience, world: Group) -> None:
        self.obstacle = ""
        self.read: set[str] = set()  # the weights whose `.grad` the script has been given, and has not dropped since
        self.sequencer: Sequencer | None = None  # of the last try
        self._holder = holder
        self._rewind = rewind
        self.world = world
        self._experience = experience
        self._asking = holder.weights.asking_for_gradients()
        self._earlier = holder.gradients.unsummed if holder.gradients.has_unsummed and experience.training else None
        self.had_gradients = self._earlier is not None
        self._counted = self._earlier.counted() if self._earlier else (0.0, 0.0, 0)
        self._additions = list(self._earlier.reducer.local.additions) if self._earlier else []
        self._left_out: dict[int, int] = {}  # by weight, how many of this try's gradients are in the sums already
        self._inputs: Any = None  # of the first module that this try has called
        self._checksum: int | None = None  # of those in an earlier try
        self._grads: dict[Tensor, Tensor | None] = {}  # of the other leaves
        self._late_leaves: list[weakref.ref[Tensor]] = []
        self._keep_other_gradients()
        outer = _innermost.get()
        if outer is not None and experience.training:
            outer.obstacle = self.obstacle = "trains another attached model too"

    def see_inputs(self, args: tuple, kwargs: dict) -> None:
        """Note what a module is called with. A function that fetches its own batch would get another this time."""
        if self._inputs is not None:
            return
        self._inputs = args, kwargs
        if self._checksum is not None and self._checksum != checksum([self._inputs]):
            self.obstacle = "gives the model other inputs each time"
            raise torch.OutOfMemoryError("The batch that ran out of memory is gone.")

    @contextlib.contextmanager
    def in_backward(self, find_other_leaves: Callable[[], list[Tensor]]) -> Iterator[None]:
        """Open the scope of a backward. To walk its graph is slow, so only the first is, and one that fails."""
        retries = self._holder.retries
        if retries.other_leaves is None:
            retries.other_leaves = list(map(weakref.ref, find_other_leaves()))
            self._keep_other_gradients()
        try:
            yield
        except Exception:
            self._late_leaves = [weakref.ref(leaf) for leaf in find_other_leaves() if leaf not in self._grads]
            retries.other_leaves += self._late_leaves
            raise

    def without_what_was_added(self, take: Take) -> Take:
        """Give a `take` that leaves out the gradients which an earlier try has added."""
        if not self._left_out:
            return take
        return functools.partial(self._take_the_rest, take)

    def undo(self) -> str:
        """Make ready for another try, after one that has failed on all ranks. Or say why not. Collective."""
        gradients = self._holder.gradients
        if gradients.unsummed is not self._earlier:  # the script has set them to None
            self._earlier = None
        obstacle = self._own_obstacle()
        if self._experience.training and self._has_used_dummies() and self._earlier is not None:
            obstacle = obstacle or _MIXED
        obstacles = list(filter(None, self.world.all_gather_object(obstacle)))
        if obstacles:
            return (
                f"Its function cannot be run again, since it {obstacles[0]}. Later batches this large will save more."
            )
        self._experience.draws |= self.world.anywhere(self._rewind.has_drawn())
        if self._inputs is not None and self._checksum is None:
            self._checksum = checksum([self._inputs])
        self._inputs = None
        self._rewind.restore()
        self._restore_the_leaves()
        if self._earlier is None and self._experience.training:
            gradients.unsummed = None
        elif self._earlier is not None:
            self._earlier.go_back_to(self._counted)
            self._left_out = self._added_so_far(self._earlier.reducer.local)
        return ""

    def _own_obstacle(self) -> str:
        if self.obstacle:
            return self.obstacle
        if self.read:
            return "has used the gradients"
        if self._earlier is not None and not self._earlier.reducer.is_intact:
            return _MIXED
        for reference in self._late_leaves:
            leaf = reference()
            if leaf is not None and leaf.grad is not None:
                return "has given a gradient to a tensor outside the model that earlier batches gave none"
        return self._rewind.obstacle()

    def _has_used_dummies(self) -> bool:
        """Tell whether a rank has gone on with the worthless activations that one of its team sent. Collective."""
        mesh = layout_of(self._holder.stored).mesh
        sequencer = self.sequencer
        self.sequencer = None
        own = (sequencer.has_sent_dummy_activations, sequencer.completed_splits) if sequencer else (False, 0)
        by_rank = mesh.world.all_gather_object(own)
        for team in mesh.members(*TEAM):
            have_sent, counts = zip(*(by_rank[rank] for rank in team), strict=True)
            if any(have_sent) and len(set(counts)) > 1:
                return True
        return False

    def _added_so_far(self, local: LocalGradients) -> dict[int, int]:
        pairs = enumerate(zip(local.additions, self._additions, strict=True))
        return {index: now - before for index, (now, before) in pairs if now > before}

    def _take_the_rest(self, take: Take, weights: Sequence[ParamInfo], grads: Sequence[Tensor]) -> None:
        rest = []
        for at, weight in enumerate(weights):
            if self._left_out.get(weight.index):
                self._left_out[weight.index] -= 1
            else:
                rest.append(at)
        if rest:
            take([weights[at] for at in rest], [grads[at] for at in rest])

    def _keep_other_gradients(self) -> None:
        if not self._experience.training:
            return
        for reference in self._holder.retries.other_leaves or ():
            leaf = reference()
            if leaf is not None:
                self._grads[leaf] = None if leaf.grad is None else leaf.grad.clone()

    def _restore_the_leaves(self) -> None:
        for leaf, grad in self._grads.items():
            leaf.grad = None if grad is None else grad.clone()
        weights = self._holder.weights
        for name in set(self._asking) ^ set(weights.asking_for_gradients()):
            weights.parameters[name].requires_grad_(name in self._asking)

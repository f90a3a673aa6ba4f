"""Runs the loss on a few rows under a `Trace`. All ranks run each trial together, on rows of their own or on none."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt.errors import ConfigError, ModelError, StartAgain, StateError
from fmpt.model.blocks import Block, blocks_through
from fmpt.reductions.linear import linear_form
from fmpt.reductions.roles import Place, Roles
from fmpt.reductions.sites import as_a_root
from fmpt.reductions.sources import EarlierPasses
from fmpt.reductions.tally import Tally
from fmpt.reductions.terms import parts_behind
from fmpt.reductions.trace import Trace
from fmpt.reductions.wholes import Wholes
from fmpt.runtime import rng
from fmpt.runtime.batch import for_loss, shapes
from fmpt.runtime.exhaustion import is_out_of_memory
from fmpt.runtime.functions import around_functions
from fmpt.runtime.rows import rows
from fmpt.runtime.rows.leaves import leaves
from fmpt.runtime.scopes import ProcessWide, Scope, compiler_stance
from fmpt.sharding.comm.connections import Disconnected
from fmpt.sharding.comm.vote import Vote, digest
from fmpt.state import edits_of, layout_of
from fmpt.step.metrics import flatten, is_of_a_sum
from fmpt.step.microbatches import BatchPlan, Microbatch
from fmpt.step.passes import Averaged, Job, Passes, run_as_scheduled
from fmpt.whole.blocks import GraphIsNeeded, every_block, outside_the_compiler, without_a_graph
from fmpt.whole.zeros import as_if_trained


def says_nothing_of_the_rows(error: Exception) -> bool:
    """Tell whether an error must never be passed over. One that tells of a changed weight may not come again."""
    return isinstance(error, Disconnected | ModelError | StateError | ConfigError | StartAgain) or is_out_of_memory(
        error
    )


class Trial(NamedTuple):
    """What one run has shown."""

    trace: Trace
    buffers: dict[str, Tensor]  # those that it has changed
    has_drawn: bool  # random numbers, though dropout is off
    needs_totals: bool  # before the loss's gradient can be taken
    needed: set[int]  # the keys of the totals that forward and that gradient need
    counts: list[float]  # that the loss divides by
    has_set_attributes: bool = False  # of the model


class Failed(Exception):
    """The loss has raised on some rank, which is its right on rows that it was not written for."""


class NeedsItsWeights(Exception):
    """The loss has raised or has no value on some rank, where weights that start at 0 were given other values."""


class Trials:
    """Runs that are to be compared with each other. With `fills_zeros`, no weight that starts at 0 hides anything."""

    def __init__(self, job: Job, differentiates: bool, fills_zeros: bool) -> None:
        self.job = job
        self._world = layout_of(job.plan.states[0]).mesh.world
        self.fills_zeros = fills_zeros
        self.differentiates = differentiates
        self.roles = Roles()
        self.nudged: Collection[int] = ()
        self.totals = Tally(layout_of(job.plan.states[0]).device)  # which all runs take, once they are known
        self.keeps_positions = False
        self.decided: Mapping[Place, bool] = {}
        self.gathered: dict[Place, Tensor] = {}

    def run(self, batch: Any) -> Trial | None:
        """Trace the loss on a batch, or only serve the other ranks if that is None. Raises `Failed` on all ranks."""
        try:
            trial = self._run(batch)
        except Exception as error:
            if says_nothing_of_the_rows(error):
                raise
            if self._world.anywhere(isinstance(error, GraphIsNeeded)):
                self.differentiates = True
            elif self._has_filled:
                raise NeedsItsWeights from None
            else:
                raise Failed(f"{type(error).__name__}: {str(error)[:120]}") from error
        else:
            if self._has_filled and self._world.anywhere(trial is not None and not math.isfinite(trial.trace.loss)):
                raise NeedsItsWeights
            return trial
        return self.run(batch)

    @functools.cached_property
    def _has_filled(self) -> bool:
        return self._world.anywhere(self._plan.states[0] is not self.job.plan.states[0])

    @functools.cached_property
    def _plan(self) -> BatchPlan:
        state, *others = self.job.plan.states
        if self.fills_zeros:
            with Vote(self._world, self.job.call):
                state = as_if_trained(state)
        return self.job.plan._replace(states=[state, *others])

    def _run(self, batch: Any) -> Trial | None:
        plan = self._plan
        microbatches = [] if batch is None else [Microbatch(0, batch, 1, 1)]
        mesh = layout_of(plan.states[0]).mesh
        # A split weight's collectives have the sizes of the rows.
        sizes = mesh.world.all_reduce_host(sizes=digest(repr(shapes(batch)))).sum("sizes") if mesh.tp > 1 else 0
        plan = plan._replace(
            microbatches=microbatches, most=1, key=(plan.key, Trials, sizes), cut=plan.cut._replace(recomputed=())
        )
        job = self.job._replace(plan=plan, backward=None, pieces=functools.partial(_Traced, self))
        with compiler_stance("force_eager"), _without_warnings:
            passes = run_as_scheduled(job)
        assert isinstance(passes.pieces, _Traced)
        trial = passes.pieces.trial
        if trial is not None and job.training and passes.call.edits is not edits_of(passes.state):
            return trial._replace(has_set_attributes=True)
        return trial


@contextlib.contextmanager
def _ignoring_warnings() -> Iterator[None]:
    """Ignore what torch says of odd rows, such as a lone row's variance. A transform says each thing only once."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(?!fmpt\.(transforms|model|ops))")
        yield


_without_warnings = ProcessWide(_ignoring_warnings)


class _Traced(Averaged):
    def __init__(self, trials: Trials, passes: Passes) -> None:
        super().__init__(passes)
        self.trial: Trial | None = None
        self._trials = trials

    @contextlib.contextmanager
    def around_blocks(self, hooks: Scope) -> Iterator[None]:
        modules = every_block(self.passes)
        inside = blocks_through(modules, outside_the_compiler(self._in_a_block))
        with inside, hooks, blocks_through(modules, self._around_a_block):
            yield

    def forward(self, microbatch: Microbatch, run: Callable[[Any], tuple[Tensor, Any]]) -> tuple[Tensor, Any]:
        trials = self._trials
        call = self.passes.call
        runnable = call.bound[0].runnable
        batch = for_loss(microbatch.batch, self.passes.layout.device)
        share = min(rows(batch) / max(trials.job.plan.extent.rows, 1), 1)
        wholes = Wholes(EarlierPasses(trials.totals), 0, 1)
        call.piece = trace = Trace(trials.roles, wholes, share, trials.gathered, trials.nudged, trials.keeps_positions)
        trace.to_decide = trials.decided
        trace.begin([leaf for _, leaf in leaves(batch)], runnable.buffers())
        has_drawn = rng.watch(self.passes.layout.device)
        with around_functions(trace.through_function, trace.through_our_function), trace:
            loss, aux = as_a_root(run, batch)
        term = trace.result("loss", "", loss)
        for path, value in flatten(aux):
            if not is_of_a_sum(path):
                trace.result("aux", path, value)
        changed = {}
        for name, buffer in runnable.buffers().items():
            if isinstance(buffer, Tensor) and trace.has_made(buffer):
                trace.result("buffer", name, buffer)
                buffer = trace.whole(buffer)
            if isinstance(buffer, Tensor) and _has_changed(self.passes.state.buffers[name], buffer):
                changed[name] = buffer.detach()
        needs_totals = False
        needed = set(wholes.guessed)
        counts = []
        if term is not None:
            form = linear_form(term)
            needs_totals = form is None or (form.common is None and not form.is_on_the_host)
            needed.update(part.key for part in (form.counts if form else parts_behind([term])))
            counts = [float(torch.as_tensor(part.value).sum()) for part in form.counts] if form else []
        trace.close()
        self.trial = Trial(trace, changed, has_drawn() or trace.has_a_generator, needs_totals, needed, counts)
        return loss.detach(), None

    def _in_a_block(self, block: Block, args: tuple, kwargs: dict) -> Any:
        with without_a_graph(not self._trials.differentiates):
            return self.passes.call.piece.run_block(block, args, kwargs)

    def _around_a_block(self, block: Block, args: tuple, kwargs: dict) -> Any:
        return self.passes.call.piece.unseen_block(block, args, kwargs)


def _has_changed(old: Tensor, new: Tensor) -> bool:
    return old.shape != new.shape or not torch.equal(old.nan_to_num(), new.to(old).nan_to_num())

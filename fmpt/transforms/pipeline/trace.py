"""Trace runs: every rank runs the whole loss once, and notes what each stage would read of the others."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fmpt._compat import pytree, version, view_base
from fmpt.errors import ModelError, StateError
from fmpt.runtime.batch import kind_of
from fmpt.runtime.metadata import operands
from fmpt.runtime.scopes import without_compiler
from fmpt.sharding.layout.layout import Layout
from fmpt.state import layout_of
from fmpt.step.microbatches import BatchPlan
from fmpt.step.passes import Job, Passes, Schedule
from fmpt.step.transform import RunPasses
from fmpt.transforms.pipeline.remote import Missing, decides, is_continuous
from fmpt.transforms.pipeline.route import BlockCall, Route
from fmpt.transforms.pipeline.schedule import OneForwardOneBackward, intercepted

_ROUNDING = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}  # for kernels that are not deterministic
_OTHERWISE = "Or use zero=3 in the place of pp."


def run_in_stages(inner: RunPasses, job: Job) -> Passes:
    """Run a job as 1F1B, after tracing its kind of batch if that is new. This is the pipeline's `schedule` hook."""
    plan = job.plan
    world = layout_of(plan.states[0]).mesh.world
    _refuse_staged_arguments(plan)
    route = job.recipe.fitted(plan.states[0]).observed.setdefault((Route, job.training), Route())
    kind = kind_of(plan.microbatches[0].batch, plan.args) if plan.microbatches else None
    is_new = kind is not None and kind not in route.traced
    if world.anywhere(is_new):
        _Tracer(inner, job, route, 0).prove()
        route.traced.add(kind)
    while True:
        try:
            return inner(job._replace(schedule=OneForwardOneBackward(route)))
        except Missing as missing:  # on all ranks. No state has changed yet, so the passes can start again.
            number = missing.microbatch
            message = str(missing)
        known = route.knowledge
        _Tracer(inner, job, route, number).whole()
        if not world.anywhere(route.knowledge != known):
            raise ModelError(message)


def _refuse_staged_arguments(plan: BatchPlan) -> None:
    if any(layout_of(state).mesh.stages > 1 for state in plan.states[1:]):
        raise StateError(
            "A state among the arguments is laid out as a pipeline, and only the one being stepped can be. Make it "
            "with a step that has neither pp, tp nor zero=3."
        )


class _Tracer:
    """Forward passes over the microbatch of that `number`, or else over the first."""

    def __init__(self, inner: RunPasses, job: Job, route: Route, number: int) -> None:
        self.inner = inner
        self.route = route
        plan = job.plan
        self.layout = layout_of(plan.states[0])
        sample = [each for each in plan.microbatches if each.number == number]
        if not sample:
            sample = plan.microbatches[:1]
        plan = plan._replace(microbatches=sample, fewest=min(plan.fewest, 1), most=1)
        self.job = job._replace(plan=plan, backward=None)

    def whole(self) -> float:
        """Trace the whole model, add what it shows to the route, and give the loss."""
        passes = self._run(TraceRun(self.route))
        self.route.aux_paths = passes.means.paths
        for source, stage in self.layout.mesh.world.union(self.route.needs.items()):
            self.route.need(source, stage)
        return float(passes.means.values()[0])

    def prove(self) -> None:
        """Trace, and check that the stages give the whole model's loss, if that is repeatable.

        A trace alone is not enough, since it sees only tensors.
        """
        want = self.whole()
        try:
            got = float(self._run(OneForwardOneBackward(self.route)).means.values()[0])
        except Missing as missing:
            raise ModelError(str(missing)) from None
        is_last = self.layout.mesh.stage == self.layout.mesh.stages - 1
        world = self.layout.mesh.world
        if world.anywhere(is_last and self._differ(got, want)) and not world.anywhere(self._differ(self.whole(), want)):
            raise ModelError(
                "The pipeline's stages give another loss than the whole model does. One of the blocks from "
                f"{next(iter(self.layout.policy.staged))} on affects a later stage by other means than tensors, as by "
                "a number in a shared object. Pass that on in its output, or use zero=3 in the place of pp."
            )

    def _run(self, schedule: Schedule) -> Passes:
        plan = self.job.plan._replace(key=(self.job.plan.key, isinstance(schedule, OneForwardOneBackward)))
        with without_compiler():  # a trace must see each operator
            return self.inner(self.job._replace(plan=plan, schedule=schedule))

    def _differ(self, first: float, second: float) -> bool:
        return not math.isclose(first, second, rel_tol=_ROUNDING[self.layout.policy.dtype])


class TraceRun(Schedule):
    """Has every rank run all blocks, on parameters that the other stages send it."""

    def __init__(self, route: Route) -> None:
        self.route = route

    def run(self, passes: Passes) -> None:
        """Run each microbatch forward under a trace."""
        with intercepted(passes) as gate:
            for microbatch in passes.plan.microbatches:
                trace = Trace(self.route, passes.layout, gate.weights)
                with trace, gate.open_to(trace.block):
                    loss, aux = passes.forward(microbatch)
                trace.end((loss, aux))
                passes.count(microbatch, loss, aux)


class Source(NamedTuple):
    """A weight, or an input or an output of a block's call, that other tensors are computed from."""

    name: str
    stages: tuple[int, ...]  # that have it by themselves
    travels: bool = True
    is_an_effect: bool = False


Sources = frozenset[Source]
_NONE: Sources = frozenset()


class Trace(TorchFunctionMode):
    """Marks each tensor with the sources that it was computed from, and adds to `route` those that a stage lacks."""

    def __init__(self, route: Route, layout: Layout, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.route = route
        self._staged = layout.policy.staged
        self._last = layout.mesh.stages - 1
        self._marks = WeakIdKeyDictionary()  # by tensor: its sources, and its version then
        self._written = WeakIdKeyDictionary()  # by the base of views: the sources of what was written into any
        self._previous = ""  # the last block that was called
        self._stage = 0  # and its stage
        self._inside: Sources | None = None
        self._read_since: set[Source] = set()
        for name, weight in weights.items():
            holders = layout.bucket_of(name).stages
            if len(holders) < layout.mesh.stages:
                self._mark(weight, frozenset([Source(name, holders)]))

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        read = operands(function, args, kwargs or {})
        marked = [tensor for tensor in read if self._sources(tensor)]
        sources = _NONE.union(*map(self._sources, marked))
        versions = list(map(version, read))
        result = function(*args, **(kwargs or {}))
        if not sources:
            return result
        if self._inside is not None:
            self._need(sources, self._stage)
            sources = self._inside
        elif decides(result) or not all(map(is_continuous, marked)):
            self._need_from_here_on(sources)
            sources = _NONE
        else:
            self._read_since |= sources
        for tensor, before in zip(read, versions, strict=True):
            if version(tensor) != before:
                self._written[_base(tensor)] = self._written.get(_base(tensor), _NONE) | sources
        for leaf in pytree.tree_leaves(result):
            if isinstance(leaf, Tensor) and not any(leaf is tensor for tensor in read):
                self._mark(leaf, sources)
        return result

    def block(self, call: BlockCall) -> Any:
        """Run a block, note what its stage needs, and mark its results as new sources."""
        self._enter(call.block.name)
        stages = (self._stage,)
        given = call.input_sources()
        self._need(_NONE.union(*map(self._sources, given.values())), self._stage)
        self._inside = frozenset([Source(call.block.name, stages, travels=False)])
        marked = {name: tensor for name, tensor in given.items() if self._sources(tensor)}
        for name, tensor in marked.items():
            self._mark(tensor, frozenset([Source(name, stages)]))
        try:
            with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _refuse_backward):
                result = call.run(with_effects=True)
        finally:
            self._inside = None
        bare = result.without_effects()
        self.route.structures[result.key] = result.structure
        self.route.structures[bare.key] = bare.structure
        for at in result.new:
            source = Source(call.output_source(at), stages, is_an_effect=at >= len(bare.leaves))
            self._mark(result.leaves[at], frozenset([source]))
        return result.output

    def end(self, result: Any) -> None:
        """Note what the last stage needs: all that was read after the last block, since a fused loss reads unseen."""
        sources = set(self._read_since)
        for leaf in pytree.tree_leaves(result):
            if isinstance(leaf, Tensor):
                sources |= self._sources(leaf)
        self._need(sources, self._last)

    def _enter(self, block: str) -> None:
        if self._staged[block] < self._stage:
            raise ModelError(
                f"The loss calls {block} after {self._previous}, which is in a later stage, and a pipeline runs one "
                "way. If it runs the model twice, join the rows into one pass. If the model defines its blocks in "
                f"another order than it calls them, list them in order: fmpt.pipeline(n, blocks=[...]). {_OTHERWISE}"
            )
        self._previous = block
        self._stage = self._staged[block]
        self._read_since = set()

    def _need(self, sources: Iterable[Source], stage: int) -> None:
        for source in sorted(sources):
            if stage in source.stages:
                continue
            if not source.travels:
                raise ModelError(
                    f"Stage {stage} of the pipeline reads a tensor that the block {source.name} makes but does not "
                    f"return, so it cannot travel. Have the block return it, or cut elsewhere with cuts=. {_OTHERWISE}"
                )
            if stage < min(source.stages):
                raise ModelError(
                    f"Stage {stage} of the pipeline reads {source.name}, which only a later stage holds. Choose cuts= "
                    f"or blocks= in fmpt.pipeline so that it is with its first reader, or in no block. {_OTHERWISE}"
                )
            self.route.need(source.name, stage)
            if source.is_an_effect:
                self.route.has_effects = True

    def _need_from_here_on(self, sources: Sources) -> None:
        """Every later stage passes this place too."""
        for stage in range(self._stage, self._last + 1):
            self._need([source for source in sources if min(source.stages) <= stage], stage)

    def _mark(self, tensor: Tensor, sources: Sources) -> None:
        self._marks[tensor] = sources, version(tensor)

    def _sources(self, tensor: Tensor) -> Sources:
        sources, then = self._marks.get(tensor, (_NONE, None))
        if then == version(tensor):
            return sources
        return sources | self._written.get(_base(tensor), _NONE)


def _base(tensor: Tensor) -> Tensor:
    base = view_base(tensor)
    return tensor if base is None else base


def _refuse_backward(nothing: None) -> NoReturn:
    raise ModelError(
        "The loss differentiates through the model's blocks by itself, as a gradient penalty does, and a pipeline has "
        "them on different ranks. Use zero=3 in the place of pp."
    )

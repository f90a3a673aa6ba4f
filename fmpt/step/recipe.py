"""What a step is made of: its settings, its hooks, and what it keeps between calls for speed."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from fmpt.errors import ModelError, StateError
from fmpt.model import binding, working_copy
from fmpt.model.blocks import find_blocks, run_block
from fmpt.model.index import ModelIndex
from fmpt.model.template import Template
from fmpt.optim import Optimizer
from fmpt.optim.fused import Fused
from fmpt.optim.schedules import describe
from fmpt.optim.slots import assign
from fmpt.runtime.batch import LabelCheck, Microbatches
from fmpt.runtime.immutable import Frozen
from fmpt.runtime.pool import Pool
from fmpt.sharding.comm.devices import compute_device
from fmpt.sharding.comm.mesh import Mesh, join
from fmpt.sharding.comm.order import RecordedOrders
from fmpt.sharding.layout.bucketing import pack
from fmpt.sharding.layout.layout import Layout, Policy
from fmpt.state import State, layout_of, template_of, with_fields
from fmpt.step import health
from fmpt.step.by_weight import ByWeightGroup
from fmpt.step.metrics import loss_and_aux
from fmpt.step.shards import Shards
from fmpt.step.transform import (
    Adjust,
    Forward,
    Init,
    MakePolicy,
    ModelHooks,
    NextState,
    Reduce,
    Regroup,
    RunBlock,
    Split,
    Transform,
    Write,
    hooks_of,
    nest,
    wrap,
)
from fmpt.step.updater import FusedGroup, ParamGroup, Updater, write

if TYPE_CHECKING:  # they run a recipe, so they import this file
    from fmpt.step.batches import Batches


class Fitted(NamedTuple):
    """A recipe's parts for the states of one model."""

    layout: Layout
    blocks: tuple[str, ...]  # the modules to send through the `block` hook
    observed: dict[Hashable, Any]  # what hooks have found out about the model and the loss
    updater: Updater | None = None  # made when it is first needed: a step can evaluate a state of any optimizer


class Recipe:
    """A step's settings, and each plain function inside its hooks."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        transforms: Iterable[Transform],
        optimizer: Optimizer,
        weight: Callable[[Any], Any] | None,
        donate: bool,
        batches: "type[Batches]",
    ) -> None:
        self.loss_fn = loss_fn
        self.transforms = nest(transforms)
        self.optimizer = optimizer
        self.weight = weight
        self.donate = donate
        self.batches = batches
        self.text = "\n".join(map(repr, [*self.transforms, optimizer, f"weight={describe(weight)}"]))

        hooks = functools.partial(hooks_of, self.transforms)
        self.policy: MakePolicy = wrap(hooks("layout"), lambda index, policy: policy)
        self.init: Init = wrap(hooks("init"), _unchanged)
        self.split: Split = wrap(hooks("split"), lambda batch: [batch])
        self.regroup: Regroup = wrap(hooks("regroup"), lambda index, microbatches: list(microbatches))
        self.rearrange: Regroup = wrap(hooks("rearrange"), lambda index, microbatches: list(microbatches))
        self.rearranges = bool(hooks("rearrange"))
        self.model_hooks = ModelHooks(
            kind=hooks("prepare"),
            prepare=wrap(hooks("prepare"), working_copy.prepare),
            bind=wrap(hooks("bind"), binding.bind),
            context=hooks("context"),
        )
        self.forward: Forward = wrap(hooks("forward"), lambda *args: loss_and_aux(loss_fn(*args)))
        self.block: RunBlock = wrap(hooks("block"), run_block)
        self.reduce: Reduce = wrap(hooks("reduce"), _unchanged)
        modules = [str(getattr(hook, "__module__", "")) for hook in hooks("reduce")]
        self.has_a_users_reduce = not all(module.startswith("fmpt.") for module in modules)
        self.adjust: Adjust = wrap(hooks("adjust"), lambda state, grads: grads)
        self.write: Write = wrap(hooks("write"), write)
        self.finish: NextState = wrap(hooks("finish"), health.count_stuck)
        # The plain functions inside these are made for each call.
        self.gradients_hooks = hooks("gradients")
        self.schedule_hooks = hooks("schedule")
        self.update_hooks = hooks("update")

        self.pool = Pool()
        self.orders = RecordedOrders()
        self.labels = LabelCheck()
        self.shards = Shards()
        self.last_observed: dict[bool, Any] = {}  # for reports, in training and in evaluation
        self.remarks: dict[Hashable, str] = {}  # for reports, by topic
        self._fitted: dict[int, Fitted] = {}
        self._base: Recipe | None = None  # which this one extends

    def extended(self, more: Sequence[Transform]) -> "Recipe":
        """Make a recipe with `more` transforms, which replace those of their names and must not change the layout.

        It shares all that this one keeps between calls, and must not outlive it.
        """
        names = {transform.name for transform in more}
        kept = [transform for transform in self.transforms if transform.name not in names]
        other = Recipe(self.loss_fn, [*kept, *more], self.optimizer, self.weight, self.donate, self.batches)
        for name in ("pool", "orders", "labels", "shards", "last_observed", "remarks"):
            setattr(other, name, getattr(self, name))
        other._base = weakref.proxy(self)  # this one may keep it, and a cycle would keep the pool alive
        return other

    def pieces(self, batch: Any) -> list[Any]:
        """Split a batch as the hooks would. A `Microbatches` is split already."""
        return list(batch) if isinstance(batch, Microbatches) else self.split(batch)

    def microbatches(self, index: ModelIndex, batch: Any) -> Sequence[Any]:
        """Cut a batch as the hooks would, whether or not the loss allows it."""
        return self.regroup(index, self.rearrange(index, self.pieces(batch)))

    def observed(self, state: State) -> dict[Hashable, Any]:
        """Give what has been found out about the loss on the model of `state`, before the state has been checked."""
        if self._base is not None:
            return self._base.observed(state)
        known = self._fitted.get(id(template_of(state)))
        if known is None or (known.layout is not layout_of(state) and known.layout != layout_of(state)):
            return {}
        return known.observed

    def mesh(self) -> Mesh:
        """Give the mesh that the transforms make of the running ranks."""
        return self.policy(None, Policy(join(), compute_device())).mesh

    def layout(self, template: Template, mesh: Mesh | None = None, groups: Mapping[str, int] | None = None) -> Layout:
        """Lay out a model. The layout carries the hooks that the model needs to run on it."""
        policy = self.policy(template.index, Policy(mesh or join(), compute_device()))
        if groups is None:
            groups = assign(self.optimizer, template).groups
        return pack(template.specs, replace(policy, groups=groups, model_hooks=self.model_hooks))

    def blocks(self, template: Template, layout: Layout) -> tuple[str, ...]:
        """Name the modules to send through the `block` hooks. Without such a hook there are none."""
        if self.block is run_block:
            return ()
        return layout.policy.blocks or find_blocks(template.index)

    def fitted(self, state: State) -> Fitted:
        """Give the parts for `state`, which must be laid out as this recipe would lay it out."""
        template = template_of(state)
        layout = layout_of(state)
        known = self._fitted.get(id(template))
        if known is not None and known.layout is layout:
            return known
        wanted = self.layout(template, groups=layout.policy.groups)
        if wanted != layout:
            raise _misfit(f"it is laid out for [{layout.settings}] and the step for [{wanted.settings}]")
        lacking = set(self.init(with_fields(state, extras=Frozen())).extras) - set(state.extras)
        if lacking:
            raise _misfit(f"it lacks the extras {sorted(lacking)}")
        observed = {}
        if self._base is not None:
            observed = self._base.fitted(state).observed
        elif known is not None and known.layout == layout:
            observed = known.observed
        fitted = self._fitted[id(template)] = Fitted(layout, self.blocks(template, wanted), observed)
        weakref.finalize(template, _forget, weakref.ref(self), id(template))
        return fitted

    def updater(self, state: State) -> Updater:
        """Give the optimizer's update for the model of `state`."""
        if self._base is not None:
            return self._base.updater(state)
        fitted = self.fitted(state)
        if fitted.updater is not None:
            return fitted.updater
        template = template_of(state)
        assignment = assign(self.optimizer, template)
        if assignment.groups != fitted.layout.policy.groups:
            raise _misfit("it is of another optimizer, which sorts the weights in another way")
        groups: list[ParamGroup] = []
        for optimizer, names in assignment.parts:
            if isinstance(optimizer, Fused):
                groups.append(FusedGroup(fitted.layout, optimizer, names, self.write))
            else:
                groups.append(ByWeightGroup(fitted.layout, optimizer, names, assignment.slots))
        updater = Updater(fitted.layout, groups, assignment.slots, self.pool, self.donate)
        self._fitted[id(template)] = fitted._replace(updater=updater)
        return updater

    def require_trainable(self, state: State) -> None:
        """Refuse a state that has nothing to train, or another optimizer's slots."""
        if not layout_of(state).trainable:
            raise ModelError(
                "The model has nothing to train: every weight is frozen. Set requires_grad on some, or choose them "
                "with step.init(model, trainable=...). A frozen state can still be an argument of another step."
            )
        if cause := self.updater(state).misfit(state):
            raise _misfit(cause)


def _unchanged(value: Any) -> Any:
    return value


def _misfit(cause: str) -> StateError:
    return StateError(f"The state does not fit this step: {cause}. Carry it over with state = step.init(state).")


def _forget(owner: "weakref.ref[Recipe]", key: int) -> None:
    recipe = owner()
    if recipe is not None:
        recipe._fitted.pop(key, None)

"""What a step is made of: its settings, each hook inside its wrappers, and what it keeps between calls for speed."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fmpt.errors import ModelError, StateError
from fmpt.model import binding, working_copy
from fmpt.model.blocks import Block, find_blocks
from fmpt.model.index import ModelIndex
from fmpt.model.template import Template
from fmpt.optim import Optimizer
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
from fmpt.step.groups import write
from fmpt.step.metrics import loss_and_aux
from fmpt.step.transform import (
    Adjust,
    Forward,
    Init,
    MakePolicy,
    ModelHooks,
    NextState,
    Regroup,
    RunBlock,
    Split,
    Transform,
    Write,
    hooks_of,
    nest,
    wrap,
)
from fmpt.step.updater import Updater


class Fitted(NamedTuple):
    """A recipe's parts for the states of one model."""

    layout: Layout
    blocks: tuple[str, ...]  # the modules to send through the `block` hook
    observed: dict[Hashable, Any]  # what hooks have found out about the model and the loss
    updater: Updater | None = None  # made when it is first needed: a step can evaluate a state of any optimizer


class Recipe:
    def __init__(
        self,
        loss_fn: Callable[..., Any],
        transforms: Iterable[Transform],
        optimizer: Optimizer,
        weight: Callable[[Any], Any] | None,
        donate: bool,
    ) -> None:
        self.loss_fn, self.transforms, self.optimizer = loss_fn, nest(transforms), optimizer
        self.weight, self.donate = weight, donate
        self.text = "\n".join(map(repr, [*self.transforms, optimizer, f"weight={describe(weight)}"]))

        of = functools.partial(hooks_of, self.transforms)
        self.policy: MakePolicy = wrap(of("layout"), lambda index, policy: policy)
        self.init: Init = wrap(of("init"), _unchanged)
        self.split: Split = wrap(of("split"), lambda batch: [batch])
        self.regroup: Regroup = wrap(of("regroup"), lambda index, microbatches: microbatches)
        self.forward: Forward = wrap(of("forward"), lambda *args: loss_and_aux(loss_fn(*args)))
        self.block: RunBlock = wrap(of("block"), _run_block)
        self.reduce = wrap(of("reduce"), _unchanged) if of("reduce") else None
        self.adjust: Adjust = wrap(of("adjust"), lambda state, grads: grads)
        self.write: Write = wrap(of("write"), write)
        self.finish: NextState = wrap(of("finish"), health.count_stuck)
        self.model_hooks = ModelHooks(
            of("prepare"), wrap(of("prepare"), working_copy.prepare), wrap(of("bind"), binding.bind), of("context")
        )
        # The plain functions inside these are made for each call.
        self.gradients_hooks = of("gradients")
        self.schedule_hooks = of("schedule")
        self.update_hooks = of("update")

        self.pool, self.orders, self.labels = Pool(), RecordedOrders(), LabelCheck()
        self._fitted: dict[int, Fitted] = {}

    def microbatches(self, index: ModelIndex, batch: Any) -> Sequence[Any]:
        return self.regroup(index, list(batch) if isinstance(batch, Microbatches) else self.split(batch))

    def mesh(self) -> Mesh:
        return self.policy(None, Policy(join(), compute_device())).mesh

    def layout(self, template: Template, mesh: Mesh | None = None, groups: Mapping[str, int] | None = None) -> Layout:
        """The layout that this recipe gives a model. It carries the hooks that the model needs to run on it."""
        policy = self.policy(template.index, Policy(mesh or join(), compute_device()))
        if groups is None:
            groups = assign(self.optimizer, template).groups
        return pack(template.specs, replace(policy, groups=groups, model_hooks=self.model_hooks))

    def blocks(self, template: Template, layout: Layout) -> tuple[str, ...]:
        """None if nothing wraps the hook, since the plain one only calls the block."""
        if self.block is _run_block:
            return ()
        return layout.policy.blocks or find_blocks(template.index)

    def fitted(self, state: State) -> Fitted:
        """The parts for `state`, which must be laid out as this recipe would lay it out."""
        template, layout = template_of(state), layout_of(state)
        known = self._fitted.get(id(template))
        if known is not None and known.layout is layout:
            return known
        wanted = self.layout(template, groups=layout.policy.groups)
        if wanted != layout:
            raise _misfit(f"it is laid out for [{layout.settings}] and the step for [{wanted.settings}]")
        lacking = set(self.init(with_fields(state, extras=Frozen())).extras) - set(state.extras)
        if lacking:
            raise _misfit(f"it lacks the extras {sorted(lacking)}")
        observed = known.observed if known and known.layout == layout else {}
        known = self._fitted[id(template)] = Fitted(layout, self.blocks(template, wanted), observed)
        weakref.finalize(template, _forget, weakref.ref(self), id(template))
        return known

    def updater(self, state: State) -> Updater:
        fitted, template = self.fitted(state), template_of(state)
        if fitted.updater is not None:
            return fitted.updater
        assignment = assign(self.optimizer, template)
        if assignment.groups != fitted.layout.policy.groups:
            raise _misfit("it is of another optimizer, which sorts the weights in another way")
        updater = Updater(fitted.layout, assignment, self.write, self.pool, self.donate)
        self._fitted[id(template)] = fitted._replace(updater=updater)
        return updater

    def require_trainable(self, state: State) -> None:
        if not layout_of(state).trainable:
            raise ModelError(
                "The model has nothing to train: every weight is frozen. Set requires_grad on some, or choose them "
                "with step.init(model, trainable=...). A frozen state can still be an argument of another step."
            )
        if cause := self.updater(state).misfit(state):
            raise _misfit(cause)


def _unchanged(value: Any) -> Any:
    return value


def _run_block(block: Block, args: tuple, kwargs: dict) -> Any:
    return block.forward(*args, **kwargs)


def _misfit(cause: str) -> StateError:
    return StateError(f"The state does not fit this step: {cause}. Carry it over with state = step.init(state).")


def _forget(owner: "weakref.ref[Recipe]", key: int) -> None:
    recipe = owner()
    if recipe is not None:
        recipe._fitted.pop(key, None)

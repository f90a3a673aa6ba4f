"""The plain `update` hook: each optimizer writes its buckets, and the ranks commit to the result together."""

from typing import Any

import torch
from torch import Tensor

from fmpt.errors import listing
from fmpt.ops.copies import to_device
from fmpt.ops.operands import plain_memory
from fmpt.ops.stored import Stored, codec_of, decoded, form_of, store
from fmpt.optim import slots
from fmpt.optim.fused import Fused
from fmpt.optim.protocol import COUNT, WHOLE
from fmpt.optim.slots import Assignment
from fmpt.runtime import pool
from fmpt.runtime.immutable import Frozen
from fmpt.runtime.pool import Pool
from fmpt.runtime.scalars import as_number_on_cpu, as_tensor, negated
from fmpt.sharding.layout import masters
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import Layout
from fmpt.state import State, with_fields
from fmpt.step import health
from fmpt.step.by_weight import ByWeightGroup
from fmpt.step.grads import Grads, raw_sums
from fmpt.step.groups import FusedGroup, UpdateBuffers, UpdateInputs
from fmpt.step.transaction import StepTransaction
from fmpt.step.transform import Write


class Updater:
    """The update of one layout by one optimizer, which may be made of several."""

    def __init__(self, layout: Layout, assignment: Assignment, write: Write, pool: Pool, donate: bool) -> None:
        self.layout, self.pool, self.donate = layout, pool, donate
        self._slots, self._forms = assignment.slots, slots.forms(layout, assignment.slots)
        self._codecs = {key: [form.codec for form in forms] for key, forms in self._forms.items()}
        self._unsharded_slots = slots.unsharded_slots(assignment.slots)
        self._keys = {COUNT, *self._forms, *[WHOLE] * bool(self._unsharded_slots)}
        self.param_groups: list[FusedGroup | ByWeightGroup] = []
        for optimizer, names in assignment.parts:
            if isinstance(optimizer, Fused):
                self.param_groups.append(FusedGroup(layout, optimizer, names, write))
            else:
                self.param_groups.append(ByWeightGroup(layout, optimizer, names, assignment.slots))

    def misfit(self, state: State) -> str | None:
        """Why the state's slots are not this optimizer's, if they are not."""
        opt_state = state.opt_state
        if opt_state.keys() != self._keys:
            return f"it holds the moments {sorted(opt_state.keys() - {COUNT})} of another optimizer"
        if len(self.param_groups) > 1 or self._unsharded_slots:
            held = slots.slots_in(self.layout, opt_state)
            for name, wanted in self._slots.items():
                if missing := slots.lacking(held[name], wanted):
                    return f"it is of another optimizer, and has no {listing(missing)} for {name}"
        return None

    def __call__(self, state: State, grads: Grads, transaction: StepTransaction) -> State:
        layout, opt_state, step = self.layout, state.opt_state, health.counters(state).step
        old = UpdateBuffers(
            state.params, state.master, {key: self._encoded(key, opt_state[key]) for key in self._forms}
        )
        new = old if self.donate else self._unwritten(old)
        factor = plain_memory(to_device(grads.factor, layout.device).float())
        inputs = UpdateInputs(
            old, new, raw_sums(grads), factor, opt_state[COUNT], dict(opt_state.get(WHOLE, {})), state.rng
        )
        rates = [grads.lr, *(group.learning_rate(state) for group in self.param_groups[1:])]

        # Whatever may raise, or needs the other ranks, comes before the commit.
        not_skipped = negated(as_number_on_cpu(grads.skipped))
        tables: list[Any] = [group.table(step) for group in self.param_groups]
        for group, lr, table in zip(self.param_groups, rates, tables, strict=True):
            if isinstance(group, ByWeightGroup):
                group.write(inputs, lr, table, grads.used & not_skipped, transaction)

        commit = transaction.commit(state)
        applied = not_skipped & commit.begin(new.params)
        live = grads.used if applied is True else grads.used & applied
        count = inputs.updates + live
        for group, lr, table in zip(self.param_groups, rates, tables, strict=True):
            for _ in group.write(inputs, lr, table, live, count) if isinstance(group, FusedGroup) else group.held:
                commit.publish_next()  # each bucket's new weights travel while the next is written
        commit.end()

        others = {COUNT: count, WHOLE: Frozen(inputs.unsharded_slots)} if inputs.unsharded_slots else {COUNT: count}
        return with_fields(
            state,
            master=new.master,
            params=new.params,
            opt_state=Frozen(new.moments, **others),
            step=as_tensor(as_number_on_cpu(state.step) + applied, torch.int64, layout.device),
        )

    def learning_rate(self, state: State) -> Tensor:
        return self.param_groups[0].learning_rate(state)

    def _encoded(self, key: str, moment: Flat) -> Flat:
        """A `tree_map` leaves a moment's values decoded."""
        if list(map(codec_of, moment.stored)) == self._codecs[key]:
            return moment
        buckets = [form.make(pool.zeros) for form in self._forms[key]]
        for target, given in zip(buckets, moment.stored, strict=True):
            store(target, decoded(given))
        return Flat(self.layout, "master", buckets)

    def _unwritten(self, old: UpdateBuffers) -> UpdateBuffers:
        """Memory for all that is trained. Frozen weights are shared with the old state."""
        layout, trained = self.layout, len(self.layout.trainable)
        params = Flat(layout, "params", [*map(self._like, old.params.stored[:trained]), *old.params.stored[trained:]])
        master = masters.over(params, lambda bucket: self._like(old.master.stored[bucket.index]))
        moments = {key: Flat(layout, "master", map(self._like, each.stored)) for key, each in old.moments.items()}
        return UpdateBuffers(params, master, moments)

    def _like(self, old: Stored) -> Stored:
        return form_of(old).make(self.pool.empty)

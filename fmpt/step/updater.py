"""The optimizer's update: each parameter group writes its buckets, and the ranks commit to the result together."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt.errors import listing
from fmpt.ops import kernels
from fmpt.ops.copies import to_device
from fmpt.ops.operands import Coefficients, Rule, Update, plain_memory
from fmpt.ops.stored import Stored, codec_of, decoded, form_of, store
from fmpt.optim import slots
from fmpt.optim.fused import Fused
from fmpt.optim.protocol import COUNT, WHOLE, Optimizer
from fmpt.optim.settings import Settings
from fmpt.optim.slots import SlotsByWeight
from fmpt.runtime import pool
from fmpt.runtime.immutable import Frozen
from fmpt.runtime.pool import Pool
from fmpt.runtime.scalars import as_number_on_cpu, as_tensor, negated
from fmpt.sharding.layout import masters
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import HOST, Layout
from fmpt.state import State, with_fields
from fmpt.step import health
from fmpt.step.grads import Grads, raw_sums
from fmpt.step.transaction import StepTransaction
from fmpt.step.transform import Write


class UpdateBuffers(NamedTuple):
    """The memory that an update reads, or that it writes."""

    params: Flat
    master: Flat
    moments: dict[str, Flat]


class UpdateInputs(NamedTuple):
    """One update. If it donates, `new` is `old`."""

    old: UpdateBuffers
    new: UpdateBuffers
    sums: Flat
    factor: Tensor  # the gradient is sums * factor
    used: Tensor  # for each weight, whether it has a gradient
    not_skipped: Any  # a flag
    updates: Tensor  # for each weight, how many it has had
    unsharded_slots: dict[str, Any]  # by weight. An update replaces them here.
    key: Tensor
    transaction: StepTransaction


class GroupSettings(NamedTuple):
    """A group's settings for one update."""

    lr: Tensor
    table: Any  # the others, in the form that the group works with


class Updater:
    """The update of one layout by one optimizer, which has a group for each optimizer that it is made of."""

    def __init__(
        self, layout: Layout, groups: Sequence["ParamGroup"], by_weight: SlotsByWeight, pool: Pool, donate: bool
    ) -> None:
        self.layout = layout
        self.groups = groups
        self.pool = pool
        self.donate = donate
        self._slots = by_weight
        self._specs = slots.forms(layout, by_weight)
        self._codecs = {}
        for key, specs in self._specs.items():
            self._codecs[key] = [spec.codec for spec in specs]
        self._keys = {COUNT, *self._specs}
        if slots.unsharded_slots(by_weight):
            self._keys.add(WHOLE)

    def __call__(self, state: State, grads: Grads, transaction: StepTransaction) -> State:
        """Apply `grads`. This is the plain function inside the `update` hooks."""
        inputs = self._inputs(state, grads, transaction)
        settings = self._settings(state, grads)
        for group in self.groups:
            group.before_commit(inputs, settings[group])  # may raise, or need other ranks

        commit = transaction.commit(state)
        applied = inputs.not_skipped & commit.begin(inputs.new.params)
        live = grads.used
        if applied is not True:
            live = live & applied
        count = inputs.updates + live
        for group in self.groups:
            for _ in group.after_commit(inputs, settings[group], live, count):
                commit.publish_next()  # each bucket's all-gather travels while the next is written
        commit.end()

        opt_state: dict[str, Any] = {**inputs.new.moments, COUNT: count}
        if inputs.unsharded_slots:
            opt_state[WHOLE] = Frozen(inputs.unsharded_slots)
        step = as_tensor(as_number_on_cpu(state.step) + applied, torch.int64, self.layout.device)
        return with_fields(
            state, master=inputs.new.master, params=inputs.new.params, opt_state=Frozen(opt_state), step=step
        )

    def learning_rate(self, state: State) -> Tensor:
        """Give the first group's rate, which is the one that a step reports."""
        return self.groups[0].learning_rate(state)

    def misfit(self, state: State) -> str | None:
        """Say why the state's slots are not this optimizer's, if they are not."""
        opt_state = state.opt_state
        if opt_state.keys() != self._keys:
            return f"it holds the moments {sorted(opt_state.keys() - {COUNT})} of another optimizer"
        if len(self.groups) == 1 and WHOLE not in self._keys:
            return None
        held = slots.slots_in(self.layout, opt_state)
        for name, wanted in self._slots.items():
            if missing := slots.lacking(held[name], wanted):
                return f"it is of another optimizer, and has no {listing(missing)} for {name}"
        return None

    def _inputs(self, state: State, grads: Grads, transaction: StepTransaction) -> UpdateInputs:
        opt_state = state.opt_state
        moments = {key: self._encoded(key, opt_state[key]) for key in self._specs}
        old = UpdateBuffers(state.params, state.master, moments)
        return UpdateInputs(
            old=old,
            new=old if self.donate else self._unwritten(old),
            sums=raw_sums(grads),
            factor=plain_memory(to_device(grads.factor, self.layout.device).float()),
            used=grads.used,
            not_skipped=negated(as_number_on_cpu(grads.skipped)),
            updates=opt_state[COUNT],
            unsharded_slots=dict(opt_state.get(WHOLE, {})),
            key=state.rng,
            transaction=transaction,
        )

    def _settings(self, state: State, grads: Grads) -> dict["ParamGroup", GroupSettings]:
        """A user's schedule may raise, so all are read before any group writes."""
        step = health.counters(state).step
        first, *others = self.groups
        found = {first: GroupSettings(grads.lr, first.table(step))}  # an `adjust` hook may have changed that rate
        for group in others:
            found[group] = GroupSettings(group.learning_rate(state), group.table(step))
        return found

    def _encoded(self, key: str, moment: Flat) -> Flat:
        """A `tree_map` leaves a moment's values decoded."""
        if list(map(codec_of, moment.stored)) == self._codecs[key]:
            return moment
        buckets = [spec.make(pool.zeros) for spec in self._specs[key]]
        for target, given in zip(buckets, moment.stored, strict=True):
            store(target, decoded(given))
        return Flat(self.layout, "master", buckets)

    def _unwritten(self, old: UpdateBuffers) -> UpdateBuffers:
        """Allocate all that is trained. Frozen weights are shared with the old state."""
        trained = len(self.layout.trainable)
        fresh = map(self._like, old.params.stored[:trained])
        params = Flat(self.layout, "params", [*fresh, *old.params.stored[trained:]])
        master = masters.over(params, lambda bucket: self._like(old.master.stored[bucket.index]))
        moments = {}
        for key, moment in old.moments.items():
            moments[key] = Flat(self.layout, "master", map(self._like, moment.stored))
        return UpdateBuffers(params, master, moments)

    def _like(self, old: Stored) -> Stored:
        return form_of(old).make(self.pool.empty)


class ParamGroup(abc.ABC):
    """The buckets that one optimizer trains."""

    def __init__(self, layout: Layout, optimizer: Optimizer, names: Sequence[str]) -> None:
        self.layout = layout
        self.optimizer = optimizer
        weights = [layout.named[name] for name in names]
        indices = {weight.bucket for weight in weights}
        self.buckets = [layout.buckets[index] for index in sorted(indices)]
        self.held = [bucket for bucket in layout.updated if bucket.index in indices]  # by this rank
        self.settings = Settings(optimizer, weights)

    def learning_rate(self, state: State) -> Tensor:
        """Give the schedule's rate for the next update, times the state's `lr_factor`."""
        rate = self.settings.rate(health.counters(state).step)
        return as_tensor(as_number_on_cpu(state.lr_factor) * rate, torch.float32, self.layout.device)

    @abc.abstractmethod
    def table(self, step: int) -> Any:
        """Give each weight's other settings at `step`."""

    @abc.abstractmethod
    def before_commit(self, inputs: UpdateInputs, settings: GroupSettings) -> None:
        """Do whatever may raise, or needs the other ranks."""

    @abc.abstractmethod
    def after_commit(self, inputs: UpdateInputs, settings: GroupSettings, live: Tensor, count: Tensor) -> Iterable[Any]:
        """Write the `live` weights. Yields once for each bucket that is `held`, when it has been written."""


class FusedGroup(ParamGroup):
    """The fast kind of update: one kernel for each bucket writes masters, moments and compute weights."""

    def __init__(self, layout: Layout, optimizer: Fused, names: Sequence[str], write: Write) -> None:
        super().__init__(layout, optimizer, names)
        self._rule = optimizer.rule
        self._write = write
        self._moments = list(optimizer.slots)  # type: ignore[arg-type]
        rows = [self.settings.row_of.get(weight.index, 0) for weight in layout.trained]
        self._row_of = torch.tensor(rows, device=HOST)
        self._fixed: Tensor | None = None
        if self.settings.are_fixed:
            self._fixed = self.table(0)

    def table(self, step: int) -> Tensor:
        """Give a row of settings for each weight, on the masters' device."""
        if self._fixed is not None:
            return self._fixed
        rows = [self.optimizer.update(**row).row() for row in self.settings.rows(step)]
        table = torch.tensor(rows, dtype=torch.float64, device=HOST)[self._row_of]
        return to_device(table, self.layout.master_device)

    def before_commit(self, inputs: UpdateInputs, settings: GroupSettings) -> None:
        """Do nothing, since a kernel needs no other rank."""

    def after_commit(self, inputs: UpdateInputs, settings: GroupSettings, live: Tensor, count: Tensor) -> Iterable[int]:
        """Launch the kernels, through the `write` hooks."""
        if not self.held:
            return ()
        shards = []
        for bucket in self.held:
            at = bucket.index
            params = None
            if not self.layout.master_is_view(bucket):
                params = masters.own_part(self.layout, bucket, inputs.new.params.stored[at])
            old = self._operands(inputs.old, at)
            new = self._operands(inputs.new, at)
            shards.append(Update(self.layout.tiles[at], inputs.sums.stored[at], old, new, params))
        return self._write(shards, self._rule, Coefficients(inputs.factor, settings.lr, live, count, settings.table))

    def _operands(self, buffers: UpdateBuffers, bucket: int) -> tuple[Stored, ...]:
        found = [buffers.master.stored[bucket]]
        for key in self._moments:
            found.append(buffers.moments[key].stored[bucket])
        return tuple(found)


def write(shards: Iterable[Update], rule: Rule, coefficients: Coefficients) -> Iterator[int]:
    """Run the fused kernel on each shard, and yield its index. This is the plain function inside the `write` hooks."""
    for index, shard in enumerate(shards):
        kernels(shard.grad.device).update(shard, rule, coefficients)
        yield index

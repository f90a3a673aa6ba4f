"""The plain `write` and `update` stages: one fused pass over masters, moments and compute weights."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from fmpt.ops import kernels
from fmpt.ops.operands import Rule, Table, Update
from fmpt.ops.pool import Pool
from fmpt.ops.scalars import held, negated, read
from fmpt.optim import Optimizer
from fmpt.sharding import flat
from fmpt.sharding.comm.agree import StandIn, Together
from fmpt.sharding.comm.group import Wait
from fmpt.sharding.flat import Flat
from fmpt.sharding.layout import Layout
from fmpt.stages import Grads, Stage
from fmpt.state import Frozen, State, tree_map


def write(shards: Iterable[Update], rule: Rule, table: Table) -> Iterator[int]:
    for index, shard in enumerate(shards):
        kernels(shard.grad.device).update(shard, rule, table)
        yield index


class Commit:
    """The collectives of one update, which a rank that fails on the way to it must join all the same.

    The first is a sum on the device, which no host waits for, of the ranks that have failed. If any has, the update
    is void everywhere, so even a donated state survives. The all-gathers of the new weights follow.
    """

    def __init__(self, state: State, debts: deque[StandIn]) -> None:
        self.layout, self.debts = state._layout, debts
        self.failures: Tensor | None = None
        self._wholes: Sequence[Tensor] = state.params.buckets
        self._begun = False
        self._unpublished = deque(self.layout.trainable if flat.is_partial(self.layout) else ())
        self._waits: list[Wait] = []
        debts.append(self._stand_in)

    def begin(self, wholes: Sequence[Tensor]) -> Any:
        """From here on `wholes` are written. Gives whether every rank has come this far."""
        if self.layout.place.ranks > 1:
            self.failures = self._count_failures(0)
        self._wholes, self._begun = wholes, True
        return self.failures is None or read(self.failures) == 0

    def publish_next(self) -> None:
        if self._unpublished:
            self._waits.append(self.layout.groups.data.gather(self._wholes[self._unpublished[0].index]))
            self._unpublished.popleft()

    def end(self) -> None:
        self.debts.pop()
        self._publish_the_rest()

    def wrote(self) -> bool:
        """After an error: whether any rank may have changed a value. On a GPU this waits for the device."""
        return self._begun and not self.failures

    def renewed(self, state: State) -> "Commit":
        """For an update that comes after this one was made or stood in for, as when a transform has held a vote."""
        with Together(self.layout.groups.world, "step"):
            pass
        return Commit(state, self.debts)

    def _count_failures(self, own: int) -> Tensor:
        return self.layout.groups.world.sum(held(own, torch.int64, self.layout.device))

    def _publish_the_rest(self) -> None:
        while self._unpublished:
            self.publish_next()
        while self._waits:
            self._waits.pop()()

    def _stand_in(self) -> None:
        if self.failures is None:
            self.failures = self._count_failures(1)
            if self.failures == self.layout.place.ranks:
                return
        self._publish_the_rest()  # of a void update: the old weights, over themselves


class Updater:
    """The update of one layout by one optimizer."""

    def __init__(self, layout: Layout, optimizer: Optimizer, write: Stage, pool: Pool, donate: bool) -> None:
        self.layout, self.optimizer, self.write, self.pool, self.donate = layout, optimizer, write, pool, donate
        self._columns = [
            torch.tensor(
                [optimizer.setting(name, weight.name, torch.Size(weight.shape)) for weight in layout.trained],
                dtype=torch.float32,
                device=layout.device,
            )
            for name in ("lr_scale", "weight_decay")
        ]

    def __call__(self, state: State, grads: Grads, commit: "Commit") -> State:
        layout, names, opt_state = self.layout, self.optimizer.moments, state.opt_state
        olds = state.params, state.master, *[opt_state[name] for name in names]
        params, master, *moments = news = olds if self.donate else self._outputs(*olds)
        before, after = (zip(*[part.buckets for part in parts[1:]], strict=True) for parts in (olds, news))
        wholes, shards = params.buckets, []
        for bucket, grad, old, new in zip(layout.trainable, grads._sums.buckets, before, after, strict=True):
            cast = None if layout.master_is_view(bucket) else flat.master_part(layout, bucket, wholes[bucket.index])
            shards.append(Update(layout.tiles[bucket.index], grad, old, new, cast))

        applied = negated(read(grads.skipped)) & commit.begin(wholes)
        live = grads.used if applied is True else grads.used & applied
        count = opt_state["count"] + live
        table = Table(grads.factor.to(layout.device, torch.float32), grads.lr, live, count, *self._columns)
        for _ in self.write(shards, self.optimizer.rule, table):
            commit.publish_next()  # each bucket's new weights travel while the next is written
        commit.end()

        return state._with(
            master=master,
            params=params,
            opt_state=Frozen(zip(names, moments, strict=True), count=count),
            step=held(read(state.step) + applied, torch.int64, layout.device),
        )

    def _outputs(self, params: Flat, master: Flat, *moments: Flat) -> tuple[Flat, ...]:
        """Unwritten memory for all that is trained."""
        layout, trained = self.layout, len(self.layout.trainable)
        wholes = [*map(self._like, params.buckets[:trained]), *params.buckets[trained:]]
        masters = [
            flat.master_part(layout, bucket, wholes[bucket.index]) if layout.master_is_view(bucket) else self._like(old)
            for bucket, old in zip(layout.trainable, master.buckets, strict=True)
        ]
        fresh = (Flat(layout, "master", map(self._like, moment.buckets)) for moment in moments)
        return Flat(layout, "params", wholes), Flat(layout, "master", masters), *fresh

    def _like(self, old: Tensor) -> Tensor:
        return self.pool.empty(old.numel(), old.dtype, old.device)


def void_on_skip(skipped: Tensor, old: State, plain: State, new: State) -> State:
    """Undo on a skip what transforms did around the update. `plain`, the fused update's result, is void already."""
    void = {id(leaf) for leaf in optree.tree_leaves(plain, namespace="fmpt")} - {
        id(leaf) for leaf in optree.tree_leaves(plain.extras, namespace="fmpt")
    }

    def choose(before: Tensor, after: Tensor) -> Tensor:
        return after if after is before or id(after) in void else torch.where(skipped.to(after.device), before, after)

    return new._with(**tree_map(choose, old, new)._fields)


def donated(old: State, new: State) -> State:
    """End the life of `old`. Gives `new`, which shares its memory, with a life of its own."""
    for part in old._flats():
        part.donate()
    fields = new._fields
    opt_state = {name: part.renewed() if type(part) is Flat else part for name, part in fields["opt_state"].items()}
    live = new._with(master=fields["master"].renewed(), params=fields["params"].renewed(), opt_state=Frozen(opt_state))
    live._notes.update(new._notes)
    return live

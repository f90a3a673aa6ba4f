"""The plain `write` and `update` stages: one fused pass over masters, moments and compute weights."""

from collections.abc import Iterable, Iterator

import optree
import torch
from torch import Tensor

from fmpt.ops import kernels
from fmpt.ops.operands import Rule, Table, Update
from fmpt.ops.pool import Pool
from fmpt.ops.scalars import held, negated, read
from fmpt.optim import Optimizer
from fmpt.sharding import flat
from fmpt.sharding.flat import Flat
from fmpt.sharding.layout import Layout
from fmpt.stages import Grads, Stage
from fmpt.state import Frozen, State, tree_map


def write(shards: Iterable[Update], rule: Rule, table: Table) -> Iterator[int]:
    for index, shard in enumerate(shards):
        kernels(shard.grad.device).update(shard, rule, table)
        yield index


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

    def __call__(self, state: State, grads: Grads) -> State:
        layout, names, opt_state = self.layout, self.optimizer.moments, state.opt_state
        applied = negated(read(grads.skipped))
        live = grads.used if applied is True else grads.used & applied
        count = opt_state["count"] + live
        table = Table(grads.factor.to(layout.device, torch.float32), grads.lr, live, count, *self._columns)
        olds = state.params, state.master, *[opt_state[name] for name in names]
        params, master, *moments = news = olds if self.donate else self._outputs(*olds)
        before, after = (zip(*[part.buckets for part in parts[1:]], strict=True) for parts in (olds, news))
        wholes, shards = params.buckets, []
        for bucket, grad, old, new in zip(layout.trainable, grads._sums.buckets, before, after, strict=True):
            cast = None if layout.master_is_view(bucket) else flat.master_part(layout, bucket, wholes[bucket.index])
            shards.append(Update(layout.tiles[bucket.index], grad, old, new, cast))

        # Each bucket's new weights travel while the next is written.
        written = self.write(shards, self.optimizer.rule, table)
        for wait in [layout.groups.data.gather(wholes[index]) for index in written if flat.is_partial(layout)]:
            wait()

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
        return self.pool.empty(old.numel(), old.dtype, old.device, pinned=old.device != self.layout.device)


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
    return new._with(master=fields["master"].renewed(), params=fields["params"].renewed(), opt_state=Frozen(opt_state))

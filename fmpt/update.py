"""The plain `write` and `update` stages: one fused pass over masters, moments and compute weights."""

from collections.abc import Iterable, Iterator

import optree
import torch
from torch import Tensor

from fmpt.ops import kernels
from fmpt.ops.operands import Rule, Table, Update
from fmpt.ops.pool import Pool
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
        layout, names, applied = self.layout, self.optimizer.moments, ~grads.skipped
        live = grads.used & applied
        count = state.opt_state["count"] + live
        table = Table(grads.factor.to(count.device, torch.float32), grads.lr, live, count, *self._columns)
        params = list(state.params.buckets)
        olds = zip(state.master.buckets, *(state.opt_state[name].buckets for name in names), strict=True)
        shards = []
        for bucket, tiles, grad, old in zip(layout.trainable, layout.tiles, grads.sums.buckets, olds, strict=True):
            params[bucket.index] = self._output(params[bucket.index])
            part = flat.master_part(layout, bucket, params[bucket.index])
            view = layout.master_is_view(bucket)
            new = (part if view else self._output(old[0]), *map(self._output, old[1:]))
            shards.append(Update(tiles, grad, old, new, None if view else part))

        # Each bucket's new weights travel while the next is written.
        written = self.write(shards, self.optimizer.rule, table)
        for wait in [layout.groups.data.gather(params[index]) for index in written if flat.is_partial(layout)]:
            wait()

        master, *moments = (Flat(layout, "master", new) for new in zip(*(s.new for s in shards), strict=True))
        return state._with(
            master=master,
            params=Flat(layout, "params", params),
            opt_state=Frozen(zip(names, moments, strict=True), count=count),
            step=state.step + applied,
        )

    def _output(self, old: Tensor) -> Tensor:
        pinned = old.device != self.layout.device
        return old if self.donate else self.pool.empty(old.numel(), old.dtype, old.device, pinned)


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
    opt_state = dict(new.opt_state)
    for part in old._flats():
        part.donate()
    opt_state = {name: part.renewed() if isinstance(part, Flat) else part for name, part in opt_state.items()}
    return new._with(
        master=new._fields["master"].renewed(), params=new._fields["params"].renewed(), opt_state=Frozen(opt_state)
    )

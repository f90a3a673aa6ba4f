"""The plain `update` and `write` stages: one fused pass over masters, moments and compute weights."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fmpt.ops import kernels
from fmpt.ops.operands import Coefficients, Rule, Update
from fmpt.optim import Optimizer
from fmpt.runtime.frozen import Frozen
from fmpt.runtime.grads import Grads, raw_sums
from fmpt.runtime.pool import Pool
from fmpt.runtime.scalars import as_number_on_cpu, as_tensor, negated
from fmpt.runtime.stages import Stage
from fmpt.sharding import flat
from fmpt.sharding.flat import Flat
from fmpt.sharding.layout import Layout
from fmpt.sharding.zero.commit import Commit
from fmpt.state import State, with_fields


class FusedUpdate:
    """The update of one layout by one optimizer."""

    def __init__(self, layout: Layout, optimizer: Optimizer, write: Stage, pool: Pool, donate: bool) -> None:
        self.layout, self.optimizer, self.write, self.pool, self.donate = layout, optimizer, write, pool, donate
        self._lr_scale, self._decay = self._by_weight("lr_scale"), self._by_weight("weight_decay")

    def __call__(self, state: State, grads: Grads, commit: Commit) -> State:
        layout, names, opt_state = self.layout, self.optimizer.moments, state.opt_state
        olds = [state.params, state.master, *[opt_state[name] for name in names]]
        news = olds if self.donate else self._unwritten(*olds)
        params, master, *moments = news
        shards = self._shards(raw_sums(grads), olds[1:], news[1:], params)

        applied = negated(as_number_on_cpu(grads.skipped)) & commit.begin(params)
        live = grads.used if applied is True else grads.used & applied
        count = opt_state["count"] + live
        factor = grads.factor.to(layout.device, torch.float32)
        coefficients = Coefficients(factor, grads.lr, live, count, self._lr_scale, self._decay)
        for _ in self.write(shards, self.optimizer.rule, coefficients):
            commit.publish_next()  # each bucket's new weights travel while the next is written
        commit.end()

        return with_fields(
            state,
            master=master,
            params=params,
            opt_state=Frozen(zip(names, moments, strict=True), count=count),
            step=as_tensor(as_number_on_cpu(state.step) + applied, torch.int64, layout.device),
        )

    def _shards(self, sums: Flat, olds: list[Flat], news: list[Flat], params: Flat) -> list[Update]:
        """The kernel's operands for each bucket. `olds` and `news` are the masters, then the moments."""
        layout, wholes, shards = self.layout, params.buckets, []
        before = zip(*[part.buckets for part in olds], strict=True)
        after = zip(*[part.buckets for part in news], strict=True)
        for bucket, grad, old, new in zip(layout.trainable, sums.buckets, before, after, strict=True):
            rounded = None
            if not layout.master_is_view(bucket):
                rounded = flat.master_part(layout, bucket, wholes[bucket.index])
            shards.append(Update(layout.tiles[bucket.index], grad, old, new, rounded))
        return shards

    def _unwritten(self, params: Flat, master: Flat, *moments: Flat) -> list[Flat]:
        """Memory for all that is trained. Frozen weights are shared with the old state."""
        trained = len(self.layout.trainable)
        wholes = [*map(self._like, params.buckets[:trained]), *params.buckets[trained:]]
        new_params = Flat(self.layout, "params", wholes)
        new_master = flat.masters_for(new_params, lambda bucket: self._like(master.buckets[bucket.index]))
        return [new_params, new_master, *[moment.map_buckets(self._like) for moment in moments]]

    def _like(self, old: Tensor) -> Tensor:
        return self.pool.empty(old.numel(), old.dtype, old.device)

    def _by_weight(self, setting: str) -> Tensor:
        values = [
            self.optimizer.setting(setting, weight.name, torch.Size(weight.shape)) for weight in self.layout.trained
        ]
        return torch.tensor(values, dtype=torch.float32, device=self.layout.device)


def write(shards: Iterable[Update], rule: Rule, coefficients: Coefficients) -> Iterator[int]:
    for index, shard in enumerate(shards):
        kernels(shard.grad.device).update(shard, rule, coefficients)
        yield index

"""The general kind of update: an optimizer's own function runs on a decoded copy of each piece of a weight.

Several weights go together, so that their requests share messages and each rank has a whole weight to work on.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fmpt.errors import ConfigError
from fmpt.ops.stored import map_arrays, store
from fmpt.optim.protocol import Optimizer, Slots
from fmpt.optim.settings import Row
from fmpt.optim.slots import SlotsByWeight
from fmpt.optim.weight import Weight
from fmpt.runtime.immutable import Frozen
from fmpt.sharding.collectives import requests
from fmpt.sharding.collectives.requests import OnFullTensors, Sum
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout import masters
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import Bucket, Layout
from fmpt.sharding.layout.shard import Piece
from fmpt.step.updater import GroupSettings, ParamGroup, UpdateBuffers, UpdateInputs

_MOST_AT_ONCE = 1 << 27  # values on one rank, beyond which no further bucket joins a batch


class ByWeightGroup(ParamGroup):
    """Runs the user's code and needs the other ranks, so it does all its work before the commit."""

    def __init__(self, layout: Layout, optimizer: Optimizer, names: Sequence[str], slots: SlotsByWeight) -> None:
        super().__init__(layout, optimizer, names)
        self._slots = slots
        self._pieces = {name: Piece(layout, layout.named[name]) for name in names}

    def table(self, step: int) -> list[Row]:
        """Give the different rows of settings that the weights have."""
        return self.settings.rows(step)

    @torch.no_grad()
    def before_commit(self, inputs: UpdateInputs, settings: GroupSettings) -> None:
        """Update the weights, a batch of buckets at a time."""
        transaction = inputs.transaction
        live = inputs.used & inputs.not_skipped
        for buckets in self._batches():
            with Vote(self.layout.mesh.world, transaction.call):
                updates = list(self._updates(buckets, inputs, settings, live))
            self._run(updates, transaction.call, int(inputs.key))
            transaction.has_written |= bool(updates)
            if inputs.new is not inputs.old:
                for bucket in buckets:
                    _copy_bucket(inputs.old, inputs.new, bucket)
            while updates:
                updates.pop().write_back()
            for bucket in buckets:
                masters.round_into(inputs.new.params, inputs.new.master, bucket)

    def after_commit(self, inputs: UpdateInputs, settings: GroupSettings, live: Tensor, count: Tensor) -> list[Bucket]:
        """Give the buckets, which are written already."""
        return self.held

    def _batches(self) -> Iterator[list[Bucket]]:
        """Each has work for all ranks, which go through them together though they may hold different buckets."""
        by_holder: dict[int, list[Bucket]] = {}
        for bucket in self.buckets:
            by_holder.setdefault(bucket.stages[0], []).append(bucket)
        each_holders_runs = [self._runs(by_holder[holder]) for holder in sorted(by_holder)]
        for runs in itertools.zip_longest(*each_holders_runs, fillvalue=[]):
            yield list(itertools.chain.from_iterable(runs))

    def _runs(self, buckets: list[Bucket]) -> Iterator[list[Bucket]]:
        holders = self.layout.mesh.summed_ranks * self.layout.mesh.tp
        run = []
        for bucket in buckets:
            run.append(bucket)
            has_a_weight_for_each_rank = sum(len(each.weights) for each in run) >= holders
            own_values = sum(each.size // self.layout.parts(each, "master") for each in run)
            if has_a_weight_for_each_rank or own_values > _MOST_AT_ONCE:
                yield run
                run = []
        if run:
            yield run

    def _updates(
        self, buckets: list[Bucket], inputs: UpdateInputs, settings: GroupSettings, live: Tensor
    ) -> Iterator["_Update"]:
        """A GPU updates every weight, and then chooses. So the host need not wait to learn which are `live`."""
        for bucket in buckets:
            for weight in bucket.weights:
                is_live = live[weight.index]
                if is_live.is_cpu and not is_live:
                    continue
                row = dict(settings.table[self.settings.row_of[weight.index]])
                row["lr"] = settings.lr * row.pop("lr_scale")
                yield _Update(self._pieces[weight.name], inputs, self._slots[weight.name], is_live, self.optimizer, row)

    def _run(self, updates: list["_Update"], call: str, key: int) -> None:
        """In rounds: each update goes on to its next requests, the ranks vote, and all requests are served."""
        mesh = self.layout.mesh
        totals: Callable[[], list[Tensor]] = list
        while True:
            answers = iter(totals())
            with Vote(mesh.world, call) as vote:
                asked = []
                for update in updates:
                    asked += update.go_on(answers)
                sums = [each for each in asked if isinstance(each, Sum)]
                jobs = [each for each in asked if isinstance(each, OnFullTensors)]
                totals = requests.add_up(mesh, sums)
                run_on_full_tensors = requests.run_on_full_tensors(mesh, jobs, call, key)
                vote.same = "\n".join(f"an optimizer that asks for {each}" for each in asked)
            if not asked:
                return
            run_on_full_tensors()


def _copy_bucket(old: UpdateBuffers, new: UpdateBuffers, bucket: Bucket) -> None:
    """Start a new state's bucket as a copy of the old one's."""
    sources = [old.params, old.master, *old.moments.values()]
    targets = [new.params, new.master, *new.moments.values()]
    for source, target in zip(sources, targets, strict=True):
        map_arrays(Tensor.copy_, target.stored[bucket.index], source.stored[bucket.index])


class _Update:
    """One weight's, from reading its piece to writing it back."""

    def __init__(
        self, piece: Piece, inputs: UpdateInputs, slots: Slots, live: Tensor, optimizer: Optimizer, settings: Row
    ) -> None:
        self.piece = piece
        self.inputs = inputs
        self.live = live
        self.name = optimizer.name
        info = piece.weight
        pieces = {}
        self._unsharded = {}
        for key, slot in slots.items():
            if slot.shape is None:
                pieces[key] = self._read(inputs.old.moments[key])
            else:
                old = inputs.unsharded_slots[info.name][key]
                self._unsharded[key] = old.to(piece.layout.device, slot.dtype, copy=True)
        grad = self._read(inputs.sums).mul_(inputs.factor)
        if not live.is_cpu:
            grad.masked_fill_(~live, 0)
        master = self._read(inputs.old.master)
        count = inputs.updates[info.index] + 1
        unsharded = list(self._unsharded.values())
        self.weight = Weight(info.name, info.size, master, grad, pieces | self._unsharded, count, piece, unsharded)
        self._steps = self._each_step(optimizer.update, settings)
        self._asked: list[Any] = []
        self._asked_for_several = False

    def go_on(self, totals: Iterator[Tensor]) -> list[Any]:
        """Answer the last requests, taking the sums from `totals`. Gives the next ones."""
        try:
            yielded = self._steps.send(self._answer(totals))
        except StopIteration:
            self._asked = []
            self._asked_for_several = False
            return []
        self._asked_for_several = type(yielded) in (tuple, list)
        self._asked = list(yielded) if self._asked_for_several else [yielded]
        if not self._asked or not all(isinstance(each, Sum | OnFullTensors) for each in self._asked):
            raise ConfigError(
                f"The update of {self.name} yielded a {type(yielded).__name__}. Yield what weight.sum or "
                "weight.whole gives, or several of those in a tuple."
            )
        return self._asked

    def write_back(self) -> None:
        """Put the changed master and slots into the new state."""
        inputs = self.inputs
        weight = self.weight
        self._write(inputs.new.master, weight.master)
        for key in weight.slots.keys() - self._unsharded.keys():
            self._write(inputs.new.moments[key], weight.slots[key])
        if not self._unsharded:
            return
        chosen = {}
        for key, old in inputs.unsharded_slots[weight.name].items():
            chosen[key] = torch.where(self.live, weight.slots[key], old.to(self.live.device)).to(old)
        inputs.unsharded_slots[weight.name] = Frozen(chosen)

    def _answer(self, totals: Iterator[Tensor]) -> Any:
        answers: list[Tensor | None] = []
        for request in self._asked:
            answers.append(next(totals) if isinstance(request, Sum) else None)
        if self._asked_for_several:
            return answers
        return next(iter(answers), None)

    def _each_step(self, update: Callable[..., Any], settings: Row) -> Any:
        result = update(self.weight, **settings)
        if inspect.isgenerator(result):
            result = yield from result
        if result is not None:
            raise ConfigError(f"The update of {self.name} returned a value. Change weight.master in place instead.")

    def _read(self, source: Flat) -> Tensor:
        return self.piece.rows(source.read(self.piece.weight))

    def _write(self, target: Flat, changed: Tensor) -> None:
        values = self.piece.flat(self.piece.without_padding(changed))
        if not self.live.is_cpu:
            values = torch.where(self.live, values, target.read(self.piece.weight).to(values.device))
        store(target.held(self.piece.weight)[0], values, self.weight.count)

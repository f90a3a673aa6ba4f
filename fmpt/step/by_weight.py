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
from fmpt.optim.protocol import Optimizer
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
from fmpt.step.groups import ParamGroup, UpdateInputs
from fmpt.step.transaction import StepTransaction

_MOST_AT_ONCE = 1 << 27  # values on one rank, beyond which no further bucket joins a batch


class ByWeightGroup(ParamGroup):
    def __init__(self, layout: Layout, optimizer: Optimizer, names: Sequence[str], slots: SlotsByWeight) -> None:
        super().__init__(layout, optimizer, names)
        self._slots = slots
        self._pieces = {name: Piece(layout, layout.named[name]) for name in names}

    def table(self, step: int) -> list[Row]:
        return self.settings.rows(step)

    @torch.no_grad()
    def write(
        self, inputs: UpdateInputs, lr: Tensor, rows: list[Row], live: Tensor, transaction: StepTransaction
    ) -> None:
        """A GPU updates every weight, and then chooses. So the host need not wait to learn which are `live`."""
        wanted = live.tolist() if live.is_cpu else [True] * len(live)
        for buckets in self._batches():
            with Vote(self.layout.mesh.world, transaction.call):
                updates = []
                for piece in (self._pieces[w.name] for bucket in buckets for w in bucket.weights if wanted[w.index]):
                    settings = dict(rows[self.settings.row_of[piece.weight.index]])
                    settings["lr"] = lr * settings.pop("lr_scale")
                    updates.append(
                        _Update(piece, inputs, self._slots, live[piece.weight.index], self.optimizer, settings)
                    )
            self._run(updates, transaction.call, int(inputs.key))
            transaction.has_written |= bool(updates)
            for bucket in buckets if inputs.new is not inputs.old else ():
                _carry_over(inputs, bucket)
            while updates:
                updates.pop().write_back()
            for bucket in buckets:
                masters.round_into(inputs.new.params, inputs.new.master, bucket)

    def _batches(self) -> Iterator[list[Bucket]]:
        """Each has work for every stage, since all ranks go through them together."""
        stages = range(self.layout.mesh.stages)
        by_stage = [self._runs([each for each in self.buckets if each.stages[0] == stage]) for stage in stages]
        for runs in itertools.zip_longest(*by_stage, fillvalue=[]):
            yield list(itertools.chain(*runs))

    def _runs(self, buckets: list[Bucket]) -> Iterator[list[Bucket]]:
        mesh, run = self.layout.mesh, []
        for bucket in buckets:
            run.append(bucket)
            is_enough = sum(len(each.weights) for each in run) >= mesh.ranks // mesh.stages
            if is_enough or sum(each.size for each in run) > _MOST_AT_ONCE * self.layout.parts("master"):
                yield run
                run = []
        if run:
            yield run

    def _run(self, updates: list["_Update"], call: str, key: int) -> None:
        """In rounds: each update goes on to its next requests, the ranks vote, and all requests are served."""
        mesh = self.layout.mesh
        totals: Callable[[], list[Tensor]] = list
        while True:
            answers = iter(totals())
            with Vote(mesh.world, call) as vote:
                asked = [request for update in updates for request in update.go_on(answers)]
                totals = requests.add_up(mesh, [each for each in asked if isinstance(each, Sum)])
                jobs = [each for each in asked if isinstance(each, OnFullTensors)]
                run_on_full_tensors = requests.run_on_full_tensors(mesh, jobs, call, key)
                vote.same = "\n".join(f"an optimizer that asks for {each}" for each in asked)
            if not asked:
                return
            run_on_full_tensors()


def _carry_over(inputs: UpdateInputs, bucket: Bucket) -> None:
    """Start a new state's bucket as a copy of the old one's."""
    old, new = ([each.params, each.master, *each.moments.values()] for each in inputs[:2])
    for source, target in zip(old, new, strict=True):
        map_arrays(Tensor.copy_, target.stored[bucket.index], source.stored[bucket.index])


class _Update:
    """One weight's, from reading its piece to writing it back."""

    def __init__(
        self,
        piece: Piece,
        inputs: UpdateInputs,
        slots: SlotsByWeight,
        live: Tensor,
        optimizer: Optimizer,
        settings: Row,
    ) -> None:
        self.piece, self.inputs, self.live, self.name = piece, inputs, live, optimizer.name
        weight, device = piece.weight, piece.layout.device
        pieces, self._unsharded_slots = {}, {}
        for key, slot in slots[weight.name].items():
            if slot.shape is None:
                pieces[key] = self._read(inputs.old.moments[key])
            else:
                self._unsharded_slots[key] = inputs.unsharded_slots[weight.name][key].to(device, slot.dtype, copy=True)
        grad = self._read(inputs.sums).mul_(inputs.factor)
        if not live.is_cpu:
            grad.masked_fill_(~live, 0)
        own, count = (
            (self._read(inputs.old.master), grad, pieces | self._unsharded_slots),
            inputs.updates[weight.index] + 1,
        )
        self.weight = Weight(weight.name, weight.size, *own, count, piece, list(self._unsharded_slots.values()))
        self._steps = self._each_step(optimizer.update, settings)
        self._asked: Any = None

    def go_on(self, totals: Iterator[Tensor]) -> list[Any]:
        """Answer the last requests, taking the sums from `totals`. Gives the next ones."""
        answers = [next(totals) if isinstance(each, Sum) else None for each in _listed(self._asked)]
        try:
            self._asked = self._steps.send(answers if _is_several(self._asked) else next(iter(answers), None))
        except StopIteration:
            self._asked = None
            return []
        asked = _listed(self._asked)
        if not asked or not all(isinstance(each, Sum | OnFullTensors) for each in asked):
            raise ConfigError(
                f"The update of {self.name} yielded a {type(self._asked).__name__}. Yield what weight.sum or "
                "weight.whole gives, or several of those in a tuple."
            )
        return asked

    def write_back(self) -> None:
        inputs, weight = self.inputs, self.weight
        self._write(inputs.new.master, weight.master)
        for key in weight.slots.keys() - self._unsharded_slots.keys():
            self._write(inputs.new.moments[key], weight.slots[key])
        if self._unsharded_slots:
            old = inputs.unsharded_slots[weight.name]
            chosen = {key: torch.where(self.live, weight.slots[key], old[key].to(self.live.device)) for key in old}
            inputs.unsharded_slots[weight.name] = Frozen({key: value.to(old[key]) for key, value in chosen.items()})

    def _each_step(self, update: Callable[..., Any], settings: Row) -> Any:
        result = update(self.weight, **settings)
        if inspect.isgenerator(result):
            result = yield from result
        if result is not None:
            raise ConfigError(f"The update of {self.name} returned a value. Change weight.master in place instead.")

    def _read(self, slot: Flat) -> Tensor:
        return self.piece.rows(slot.read(self.piece.weight))

    def _write(self, slot: Flat, changed: Tensor) -> None:
        values = self.piece.flat(self.piece.without_padding(changed))
        if not self.live.is_cpu:
            values = torch.where(self.live, values, slot.read(self.piece.weight).to(values.device))
        store(slot.held(self.piece.weight)[0], values, self.weight.count)


def _is_several(asked: Any) -> bool:
    return type(asked) in (tuple, list)


def _listed(asked: Any) -> list[Any]:
    if asked is None:
        return []
    return list(asked) if _is_several(asked) else [asked]

"""The step: a pure function of a state and a batch, made of stages that transforms wrap."""

import math
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fmpt import batch as batches
from fmpt import divergence, passes, start, update
from fmpt.call import guests, spare_for
from fmpt.errors import ModelError, StateError, require_number
from fmpt.metrics import Evaluation, Metrics, loss_and_aux
from fmpt.model.template import Template
from fmpt.ops import rng
from fmpt.ops.pool import Pool
from fmpt.ops.scalars import held, negated, read, reciprocal
from fmpt.optim import Optimizer
from fmpt.passes import Work, profiled
from fmpt.schedules import describe, value_at
from fmpt.sharding.comm.agree import Owing, StandIn, Together, digest
from fmpt.sharding.comm.orders import LearntOrders
from fmpt.sharding.comm.startup import compute_device
from fmpt.sharding.layout import HOST, Layout, Policy
from fmpt.sharding.mesh import Place, join
from fmpt.sharding.packing import pack
from fmpt.stages import Grads, Transform, nest, wrap
from fmpt.state import Frozen, State, require_state
from fmpt.table import Report, Reported


class Step(Reported):
    """Made by `fmpt.build_step`. Call it as `state, metrics = step(state, batch)`."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        transforms: tuple[Transform, ...],
        optimizer: Optimizer,
        weight: Callable[[Any], Any] | None,
        donate: bool,
    ) -> None:
        self._loss_fn, self._transforms, self._optimizer = loss_fn, transforms, optimizer
        self._weight, self._donate = weight, donate
        self._policy = wrap(transforms, "layout", lambda parts, policy: policy)
        self._init = wrap(transforms, "init", lambda state: state)
        self._split = wrap(transforms, "split", lambda batch: [batch])
        self._forward = wrap(transforms, "forward", lambda *args: loss_and_aux(loss_fn(*args)))
        self._block = wrap(transforms, "block", lambda block, args, kwargs: block.forward(*args, **kwargs))
        self._adjust = wrap(transforms, "adjust", lambda state, grads: grads)
        self._updating = tuple(transform for transform in transforms if transform.update)
        self._write = wrap(transforms, "write", update.write)
        self._finish = wrap(transforms, "finish", divergence.count_stuck)
        self._text = "\n".join(map(repr, [*transforms, optimizer, f"weight={describe(weight)}"]))
        # Scratch memory and caches. No result depends on them.
        self._pool = Pool()
        self._fitted: dict[int, tuple[update.Updater, tuple[str, ...]]] = {}
        self._orders = LearntOrders()
        self._looked_at_labels = self._warned_of_labels = False

    def init(
        self,
        model: Any,
        *,
        seed: int | None = None,
        weights: str | os.PathLike | None = None,
        trainable: start.Trainable = None,
    ) -> State:
        """The first state for `model`: a module or a pytree of tensors. Given a state, lay it out for this step.

        `seed` keys dropout, and the initialisers of a model on the meta device; it defaults to torch's own seed.
        `weights` is a safetensors file or a Hugging Face folder. `trainable` overrides `requires_grad`: it is a
        function of a weight's name, or patterns of names. Collective.
        """
        target = start.Target(self._text, self._layout, self._optimizer.moments, self._init)
        return start.init(target, model, seed, weights, trainable)

    @property
    def data_rank(self) -> int:
        """Which part of the data this rank reads. Ranks of one tensor-parallel group read the same."""
        return self._place().data_rank

    @property
    def data_ranks(self) -> int:
        """How many different parts of the data the ranks read."""
        return self._place().data_ranks

    def shard(self, batch: Any) -> Any:
        """This rank's rows of a whole batch, or of each piece of a `Microbatches`."""
        if isinstance(batch, batches.Microbatches):
            return batches.Microbatches(map(self.shard, batch))
        place = self._place()
        return batches.cut(batch, place.data_ranks, [place.data_rank])[0]

    def __call__(self, state: State, batch: Any, *args: Any) -> tuple[State, Metrics]:
        work = self._agree("step", state, batch, args)
        given, state = state, work.states[0]
        commits: list[update.Commit] = []  # of the updates that have begun
        try:
            with Owing(state._layout.groups.world, "step") as together:
                new, metrics = self._step(given, work, together.debts, commits)
        except BaseException:
            if self._donate and any(commit.wrote() for commit in commits):
                update.donated(given, state)
            raise
        return update.donated(given, new) if self._donate else new, metrics

    def _step(
        self, given: State, work: Work, debts: deque[StandIn], commits: list[update.Commit]
    ) -> tuple[State, Metrics]:
        state = work.states[0]
        commit = update.Commit(state, debts)
        outcome = passes.differentiate(work, debts)
        with profiled("update"):
            grads = self._grads(given, state, work, outcome)
            divergence.check(given, grads, outcome.loss)
            weight = held(float(work.weight), torch.float32, state._layout.device)
            metrics = Metrics(
                outcome.loss, weight, grads.norm, state.scaler.scale, grads.skipped, grads.lr, outcome.aux
            )
            new = self._advance(state, self._adjust(state, grads), outcome.buffers, commit, commits)
            divergence.send_counters(new)
        return new, metrics

    def evaluate(self, state: State, batch: Any, *args: Any) -> Evaluation:
        """The weighted loss and aux over all ranks' rows, in eval mode and without gradients. Collective."""
        work = self._agree("step.evaluate", state, batch, args)
        with Owing(state._layout.groups.world, "step.evaluate") as together:
            loss, aux = passes.evaluate(work, together.debts)
            return Evaluation(loss, loss.new_full((), work.weight), aux)

    def _variant(self, transforms: Iterable[Transform], optimizer: Optimizer | None = None) -> "Step":
        """The same loss with other transforms, and without donating."""
        return Step(self._loss_fn, nest(transforms), optimizer or self._optimizer, self._weight, False)

    def _place(self) -> Place:
        return self._policy(None, Policy(join(), compute_device())).place

    def _layout(self, template: Template, place: Place | None = None) -> Layout:
        return pack(template.entries, self._policy(template.parts, Policy(place or join(), compute_device())))

    def _fit(self, state: State) -> tuple[update.Updater, tuple[str, ...]]:
        """This step's update and blocks for `state`, which must be laid out as this step would lay it out."""
        known = self._fitted.get(id(state._template))
        if known is None or known[0].layout is not state._layout:
            layout = self._layout(state._template)
            if layout != state._layout:
                raise _misfit(f"it is laid out for [{state._layout.settings}] and the step for [{layout.settings}]")
            extras = set(self._init(state._with(extras=Frozen())).extras)
            if extras - set(state.extras):
                raise _misfit(f"it lacks the extras {sorted(extras - set(state.extras))}")
            updater = update.Updater(state._layout, self._optimizer, self._write, self._pool, self._donate)
            known = self._fitted[id(state._template)] = updater, layout.policy.blocks
            weakref.finalize(state._template, _forget, weakref.ref(self), id(state._template))
        return known

    def _agree(self, name: str, state: State, batch: Any, args: tuple) -> Work:
        """Check and cut the batch, and learn in one vote what all ranks have."""
        layout = require_state(state, name)._layout
        place, world = layout.place, layout.groups.world
        with profiled("agree"), Together(world, name) as together:
            state = state._conformed()
            _, blocks = self._fit(state)
            if name != "step.evaluate":
                self._require_trainable(state)
            states = [state, *guests(state, args)]
            cut = batch if isinstance(batch, batches.Microbatches) else self._split(batch)
            weights = batches.weigh(self._weight, cut)
            pieces = [(at, cut[at], weight) for at, weight in enumerate(weights) if weight]
            self._look_at_labels(cut, layout)
            spare = spare_for(states)
            if place.ranks > 1:
                together.same = "\n".join([self._text, *(each._layout.text for each in states)])
            mark = shapes = 0
            if place.tp > 1:
                mark = digest(repr((place.data_rank, weights, batches.checksum(cut))))
                shapes = digest(repr((place.rank, batches.shapes([[piece for _, piece, _ in pieces], args]))))
            # Over a grid whose marks are equal, these add up to nothing.
            balance = (1 - place.tp) * mark if place.cell == (0, 0) else mark
            own_weight = sum(weights) if place.cell == (0, 0) else 0
            together.numbers = [own_weight, len(pieces), state._trusted, balance, shapes, self._orders.version]
        tally = together.tally
        if tally.total[3]:
            batches.check_alike(world.share(mark), place.tp)
        if not tally.least[2]:
            states[0] = State(state._template, state._republished()._fields)
        if not tally.agreed(5):
            self._orders.forget()
        counts = int(tally.least[1]), int(tally.most[1])
        key = digest(name + together.same), *counts, tally.total[4]
        stages = self._loss_fn, self._forward, self._block, blocks
        return Work(name, states, args, pieces, tally.total[0], counts, key, *stages, self._pool, spare, self._orders)

    def _require_trainable(self, state: State) -> None:
        if not state._layout.trainable:
            raise ModelError(
                "The model has nothing to train: every weight is frozen. Set requires_grad on some, or choose them "
                "with step.init(model, trainable=...). A frozen state can still be an argument of another step."
            )
        if set(state.opt_state) != {"count", *self._optimizer.moments}:
            raise _misfit(f"it holds the moments {sorted(set(state.opt_state) - {'count'})} of another optimizer")

    def _look_at_labels(self, pieces: Any, layout: Layout) -> None:
        if self._weight or self._warned_of_labels or len(pieces) * layout.place.data_ranks < 2:
            return
        # Reading a tensor that is on the GPU already would wait for it, so those are read in the first call only.
        path = next(filter(None, (batches.ignored_labels(piece, not self._looked_at_labels) for piece in pieces)), None)
        self._looked_at_labels, self._warned_of_labels = True, path is not None
        if path:
            warnings.warn(
                f"{path} holds -100, so the loss is probably a mean over tokens, but microbatches and ranks are being "
                "averaged by rows. Pass weight=fmpt.count_tokens to build_step.",
                stacklevel=4,
            )

    def _grads(self, given: State, state: State, work: Work, outcome: passes.Outcome) -> Grads:
        layout, rate = state._layout, self._optimizer.lr
        if callable(rate):
            count = divergence.counters(given).step
            rate = value_at(rate, count)
            require_number(f"lr({count})", rate)
        squares, device = read(outcome.squares), layout.device
        factor, finite = reciprocal(read(state.scaler.scale) * layout.place.data_ranks), squares < math.inf
        return Grads(
            outcome.sums,
            factor=held(factor, torch.float32, device),
            norm=held(squares**0.5 * factor, torch.float32, device),
            used=outcome.used,
            finite=held(finite, torch.bool, device),
            skipped=held(negated(finite) if work.weight else True, torch.bool, device),
            lr=held(read(state.lr_factor) * rate, torch.float32, device),
        )

    def _advance(
        self,
        state: State,
        grads: Grads,
        buffers: dict[str, Tensor],
        expected: update.Commit,
        commits: list[update.Commit],
    ) -> State:
        updater, _ = self._fit(state)
        plain: list[State] = []

        def fused(state: State, grads: Grads) -> State:
            commits.append(expected if expected.debts else expected.renewed(state))
            plain.append(updater(state, grads, commits[-1]))
            return plain[-1]

        new = wrap(self._updating, "update", fused)(state, grads)
        if self._updating:
            new = update.void_on_skip(grads.skipped, state, plain[0] if plain else state, new)
        new = new._with(
            buffers=Frozen({name: torch.where(grads.skipped, state.buffers[name], b) for name, b in buffers.items()}),
            calls=held(read(state.calls) + 1, torch.int64, updater.layout.device),
            rng=held(rng.derive(state.rng.item()), torch.int64, HOST),
        )
        return self._finish(new, grads)

    def _report(self) -> Report:
        rows = [(t.name, repr(t).removeprefix(t.name)[1:-1] or "on") for t in self._transforms]
        rows += [] if any(t.name == "amp" for t in self._transforms) else [("amp", "off: computes in fp32")]
        rows += [("optimizer", repr(self._optimizer)), ("weight", describe(self._weight) if self._weight else "rows")]
        return Report(f"Step of {describe(self._loss_fn)}", rows=[*rows, ("donate", str(self._donate))])

    def __reduce__(self) -> tuple:
        return Step, (self._loss_fn, self._transforms, self._optimizer, self._weight, self._donate)


def _misfit(cause: str) -> StateError:
    return StateError(f"The state does not fit this step: {cause}. Carry it over with state = step.init(state).")


def _forget(owner: "weakref.ref[Step]", key: int) -> None:
    step = owner()
    if step is not None:
        step._fitted.pop(key, None)

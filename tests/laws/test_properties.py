"""The laws, on drawn compositions. `make test-long` draws 5,000."""

import copy
import tempfile

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import fmpt
from fmpt.step import variant
from tests.laws import drawn
from tests.oracle import TOLERANCE, distance, plain, same_bits, trained
from tests.ranks import on

IDENTITIES = {"accumulate": (1,), "zero_shard": (0,), "tensor_parallel": (1, "1d")}


def train(step, state, batches):
    for batch in batches:
        state, metrics = step(state, step.shard(batch))
        assert bool(metrics.skipped) == (drawn.weight(batch) == 0)
    return state


def laws(shape, rows, optimizer, composition, variation):
    chosen, model, batches = dict(composition), drawn.Net(shape), [drawn.batch_of(*each) for each in rows]
    step, precision = drawn.build(composition, optimizer), chosen.get("amp", [None])[0]
    first = step.init(model, seed=0)
    kept, state = copy.deepcopy(first), train(step, first, batches)
    assert same_bits(first, kept), "purity"

    got, start = fmpt.state_dict(state), fmpt.state_dict(first)
    weighty = [batch for batch in batches if drawn.weight(batch)]
    want, _ = plain(
        drawn.Net(shape), drawn.loss_fn, weighty, drawn.optimizer_pair(optimizer)[1], *chosen.get("clip", ())
    )
    assert distance(got, trained(want), start) < TOLERANCE[precision] if weighty else same_bits(got, start)

    if variation == "order, identities and donation":
        identities = [each for each in IDENTITIES.items() if each[0] not in chosen]
        other = drawn.build([*identities, *composition[::-1]], optimizer, donate=True)
        assert same_bits(train(other, kept, batches), state)
    elif variation == "skip":
        bad = drawn.batch_of([1] * 5, 0)
        bad["x"][shape.seed % 5] = torch.nan
        after, metrics = step(state, step.shard(bad))
        assert metrics.skipped and same_bits(
            after.replace(scaler=state.scaler, calls=state.calls, rng=state.rng), state
        )
    elif precision != "fp16":  # a power of two changes no bit while nothing leaves the range
        assert same_bits(
            train(step, first.replace(scaler=first.scaler._replace(scale=4096)), batches).master, state.master
        )
    else:
        scaled = train(step, first.replace(scaler=first.scaler._replace(scale=64)), batches)
        assert not weighty or distance(fmpt.state_dict(scaled), got, start) < TOLERANCE[precision]


@given(st.data(), st.integers(1, 4), drawn.shapes, st.lists(drawn.batches, min_size=1, max_size=2), drawn.optimizers)
def test_laws(data, ranks, shape, rows, optimizer):
    variation = data.draw(st.sampled_from(["order, identities and donation", "skip", "loss scale"]))
    on(ranks, laws, shape, rows, optimizer, data.draw(drawn.compositions(ranks)), variation)


layouts = st.integers(1, 4).flatmap(lambda ranks: st.tuples(st.just(ranks), drawn.compositions(ranks, [None])))
_live = {}  # in each rank: the run that the machine below is driving


def _begin(shape, optimizer, composition, checkpoint):
    step = drawn.build([each for each in composition if each[0] != "clip"], optimizer, donate=len(composition) % 2 == 0)
    state = step.init(drawn.Net(shape))
    _live.update(step=step, state=fmpt.load(checkpoint, like=state) if checkpoint else state)


def _step(batch):
    _live["state"], metrics = _live["step"](_live["state"], _live["step"].shard(batch))
    return bool(metrics.skipped)


def _fork(batch):
    step = _live["step"]
    variant(step)(_live["state"].replace(lr_factor=9), step.shard(batch))


def _relayout(optimizer, composition):
    step = drawn.build([each for each in composition if each[0] != "clip"], optimizer)
    _live.update(step=step, state=step.init(_live["state"]))


def _save(folder):
    fmpt.save(_live["state"], folder)


def _read():
    return fmpt.state_dict(_live["state"]), int(_live["state"].step), int(_live["state"].calls)


class Run(RuleBasedStateMachine):
    """Steps, overflows, forks and changes of layout and of ranks in any order, beside one plain PyTorch run."""

    @initialize(shape=drawn.shapes, optimizer=drawn.optimizers, layout=layouts)
    def begin(self, shape, optimizer, layout):
        self.shape, self.name, self.ranks, self.counts = shape, optimizer, layout[0], [0, 0]
        self.model, self.start = drawn.Net(shape), drawn.Net(shape).state_dict()
        self.optimizer = drawn.optimizer_pair(optimizer)[1](self.model.parameters())
        on(self.ranks, _begin, shape, optimizer, layout[1], None)

    @rule(rows=drawn.batches)
    def step(self, rows):
        batch = drawn.batch_of(*rows)
        assert on(self.ranks, _step, batch) == [not any(rows[0])] * self.ranks
        self.counts = [self.counts[0] + any(rows[0]), self.counts[1] + 1]
        if any(rows[0]):
            self.optimizer.zero_grad()
            drawn.loss_fn(self.model, batch).backward()
            self.optimizer.step()

    @rule(row=st.integers(0, 4))
    def overflow(self, row):
        batch = drawn.batch_of([1] * 5, 0)
        batch["x"][row] = torch.inf
        assert all(on(self.ranks, _step, batch))
        self.counts[1] += 1

    @rule(rows=drawn.batches)
    def fork(self, rows):
        on(self.ranks, _fork, drawn.batch_of(*rows))

    @rule(data=st.data())
    def relayout(self, data):
        on(self.ranks, _relayout, self.name, data.draw(drawn.compositions(self.ranks, [None])))

    @rule(layout=layouts)
    def save_and_load(self, layout):
        with tempfile.TemporaryDirectory() as folder:
            on(self.ranks, _save, folder)
            self.ranks = layout[0]
            on(self.ranks, _begin, self.shape, self.name, layout[1], folder)

    @invariant()
    def equals_the_plain_run(self):
        weights, *counts = on(self.ranks, _read)[-1]
        assert counts == self.counts
        assert (
            distance(weights, self.model.state_dict(), self.start) < 1e-4
            if counts[0]
            else same_bits(weights, dict(self.start))
        )


Run.TestCase.settings = settings(max_examples=max(settings.default.max_examples // 25, 12), stateful_step_count=12)
TestRun = Run.TestCase

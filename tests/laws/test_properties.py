"""The laws, on drawn compositions. `make test-long` draws 5,000."""

import copy
import functools
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from torch import nn

import fmpt
from fmpt.step.step import variant
from tests import models
from tests.laws import drawn, grammar
from tests.laws.uses import USES, Use
from tests.optim import test_layouts as optimizers
from tests.oracle import TOLERANCE, densify, distance, law_on, obeys_law, plain, same_bits, trained
from tests.programs import LONG
from tests.ranks import on
from tests.transforms.test_fuse import HEADS, LOSSES, Words, on_words
from tests.transforms.unpad.test_trimming import padded

IDENTITIES = {"accumulate": (1,), "zero_shard": (0, None), "tensor_parallel": (1, "1d"), "pipeline": (1,)}
IDENTITIES["expert_parallel"] = (1,)


def train(step, state, batches):
    for batch in batches:
        state, metrics = step(state, step.shard(batch))
        assert bool(metrics.skipped) == (not len(batch["x"]))
    return state


def laws(shape, loss_fn, rows, optimizer, composition, variation):
    chosen, model, batches = dict(composition), drawn.Net(shape), [drawn.batch_of(*each) for each in rows]
    step, precision = drawn.build(composition, optimizer, loss_fn), chosen.get("amp", [None])[0]
    first = step.init(model, seed=0)
    kept, state = copy.deepcopy(first), train(step, first, batches)
    assert same_bits(first, kept), "purity"

    got, start = fmpt.state_dict(state), fmpt.state_dict(first)
    weighty = [batch for batch in batches if len(batch["x"])]
    want, _ = plain(drawn.Net(shape), loss_fn, weighty, drawn.optimizer_pair(optimizer)[1], *chosen.get("clip", ()))
    assert distance(got, trained(want), start) < TOLERANCE[precision] if weighty else same_bits(got, start)

    if variation == "order, identities and donation":
        identities = [each for each in IDENTITIES.items() if each[0] not in chosen]
        other = drawn.build([*identities, *composition[::-1]], optimizer, loss_fn, donate=True)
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


@settings(max_examples=settings.default.max_examples if LONG else 12)
@given(st.data(), st.integers(1, 4), drawn.shapes, st.lists(drawn.batches, min_size=1, max_size=2), drawn.optimizers)
def test_laws(data, ranks, shape, rows, optimizer):
    variation = data.draw(st.sampled_from(["order, identities and donation", "skip", "loss scale"]))
    composition = data.draw(drawn.compositions(ranks, most_stages=shape.blocks + 1, has_experts=True))
    rows = [(counts if any(counts) else [], seed) for counts, seed in rows]  # a mean over nothing has no value
    on(ranks, laws, shape, data.draw(grammar.losses(ranks)), rows, optimizer, composition, variation)


in_fp32 = functools.partial(drawn.compositions, precisions=[None], most_stages=2, has_experts=True)
layouts = st.integers(1, 4).flatmap(lambda ranks: st.tuples(st.just(ranks), in_fp32(ranks)))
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
            densify(self.model)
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
        on(self.ranks, _relayout, self.name, data.draw(in_fp32(self.ranks)))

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


Run.TestCase.settings = settings(max_examples=max(settings.default.max_examples // 25, 3), stateful_step_count=12)
TestRun = Run.TestCase


@pytest.mark.parametrize(
    ("ranks", "keywords"), [(1, {}), (2, {"zero": 3, "accum": 2, "remat": True}), (2, {"zero": 3, "amp": "bf16"})]
)
@pytest.mark.parametrize("use", USES)
@pytest.mark.sweep(every=2)
def test_each_use_of_a_weight_alone(use, ranks, keywords):
    """Among many weights, a wrong gradient of a small one could hide."""

    def make():
        return nn.Sequential(Use(use, 6), Use(use, 6))

    def loss_fn(model, batch):
        return (model(batch["x"]) - 1).square().mean() / 8

    law_on(ranks, make, loss_fn, models.points(1), decay=0, **keywords)


def fused_and_unpadded(head, loss, lengths, composition):
    chosen = dict(composition)
    pipeline = functools.partial(fmpt.pipeline, blocks=["embed", "body"])
    transforms = drawn.transforms(composition, ("amp", "clip"), pipeline)
    keywords = {"amp": chosen.get("amp", [None])[0], "clip": chosen.get("clip", [None])[0]}
    loss_fn, batches = on_words(LOSSES[loss]), [padded(lengths, 12)]
    obeys_law(lambda: Words(head), loss_fn, batches, *transforms, fuse=True, unpad=True, decay=0, **keywords)


@pytest.mark.any_device
@settings(max_examples=settings.default.max_examples // (20 if torch.cuda.is_available() else 5))
@given(st.data(), st.integers(1, 4), st.sampled_from(list(HEADS)), st.lists(st.integers(2, 12), min_size=1, max_size=9))
def test_the_law_with_fuse_and_unpad(data, ranks, head, lengths):
    loss = data.draw(st.sampled_from(["shifted", "smoothed"]))
    on(ranks, fused_and_unpadded, head, loss, lengths, data.draw(drawn.compositions(ranks, most_stages=2)))


def on_equal_gradients(name, composition):
    transforms = drawn.transforms(composition, ["clip"])
    step = fmpt.build_step(optimizers.linear_loss, *transforms, optimizer=optimizers.OPTIMIZERS[name][0]())
    optimizers.assert_plain(optimizers.run(step, step.init(optimizers.Net()), range(3)), name, 3)


@settings(max_examples=settings.default.max_examples // 5)
@given(st.data(), st.integers(1, 4), st.sampled_from(list(optimizers.OPTIMIZERS)))
def test_every_optimizer_on_gradients_that_no_precision_rounds(data, ranks, name):
    on(ranks, on_equal_gradients, name, data.draw(drawn.compositions(ranks)))

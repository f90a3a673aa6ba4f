"""Data that is a function of the state: it sees the newest one, and a resumed run makes no rollout again."""

import collections
import dataclasses
import itertools
import random

import pytest
import torch
from transformers import BatchEncoding

import fmpt
from tests import models
from tests.oracle import same_bits
from tests.ranks import on, rank

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor


def start(loss_fn=models.mse, **keywords):
    torch.manual_seed(0)
    step = fmpt.build_step(loss_fn, optimizer=fmpt.optim.sgd(0.1), donate=True, **keywords)
    return step, step.init(models.mlp(), seed=0)


def fit(step, state, data, **options):
    return fmpt.fit(step, state, data, progress=False, **options)[0]


def sampled(state):
    x = torch.randn(4, 6) + random.random()
    return {"x": x, "y": fmpt.apply(state, lambda model, x: model(x) + torch.randn(4, 3, device=x.device), x)}


def test_each_rollout_is_made_by_the_newest_state_as_in_a_plain_loop():
    x = models.points(1)[0]["x"]

    def halves(state):
        batch = {}
        for part in x.chunk(2):
            batch |= {"x": part, "y": fmpt.apply(state, lambda model, x: model(x).roll(1, 1), part)}
            yield batch

    step, want = start()
    for _ in range(3):
        for batch in [dict(batch) for batch in halves(want)]:
            want, _ = step(want, batch)
    assert same_bits(fit(*start(), halves, epochs=3), want)
    step, state = start()
    for _ in range(2):  # the second call of fit goes on inside a rollout
        state = fit(step, state, halves, steps=3)
    assert same_bits(state, want)


@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "keywords"), [(1, {}), (2, {"zero": 3}), (2, {"tp": 2})])
def test_it_resumes_to_the_same_bits_from_any_call(ranks, keywords, tmp_path):
    def run():
        made = {}

        def data(state):
            assert int(state.calls) not in made
            made[int(state.calls)] = batches = [sampled(state) for _ in range(2)]
            return batches + batches[: 1 - step.data_rank]  # one rank has fewer

        step, state = start(**keywords)
        want = fit(step, state, data, steps=7)
        first = made[0][0]["x"].sum().item(), made[0][0]["y"].sum().item()
        made.clear()
        for steps in (1, 3, 5, 7):
            torch.manual_seed(steps + rank())
            got = fit(*start(**keywords), data, steps=steps, checkpoint=tmp_path)
        assert list(made) == [0, 3, 6] and same_bits(got, want)
        return first

    assert len(set(on(ranks, run))) == (2 if "zero" in keywords else 1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, y: Pair(x, y),
        lambda x, y: Record(x, y),
        lambda x, y: BatchEncoding({"x": x, "y": y.bfloat16(), "texts": list("abcd")}),
        lambda x, y: fmpt.Microbatches([Pair(x, y), Pair(x[:2], y[:2])]),
    ],
)
def test_a_batch_keeps_its_classes_in_a_checkpoint_that_an_error_leaves(wrap, tmp_path):
    def data(state):
        return [wrap(**sampled(state)) for _ in range(3)]

    def fail(run):
        raise OSError

    def loss_fn(model, batch):
        return (model(batch.x) - batch.y).square().mean()

    with pytest.raises(OSError):
        fit(*start(loss_fn), data, steps=4, checkpoint=tmp_path, callbacks=[fail])
    assert same_bits(fit(*start(loss_fn), data, steps=4, checkpoint=tmp_path), fit(*start(loss_fn), data, steps=4))


def test_a_rollout_that_cannot_be_stored_or_shared_as_before_is_left(tmp_path):
    def data(state):
        made.append(int(state.calls))
        return [sampled(state) | extra] * 3

    made, extra = [], {"tool": object()}
    with pytest.warns(UserWarning, match="rest of the rollout is not saved"):
        fit(*start(), data, steps=1, checkpoint=tmp_path)
    extra = {}
    fit(*start(), data, steps=2, checkpoint=tmp_path)

    def run():
        fit(*start(), data, steps=3, checkpoint=tmp_path)
        return made

    assert on(2, run) == [[0, 1, 2]] * 2


def seen_in(*runs):
    """Give the first value of each batch that is trained on, by calls of `fit` with these data and counts of steps."""
    seen = []

    def loss_fn(model, batch):
        seen.append(int(batch[0, 0]))
        return model(batch).mean()

    step, state = start(loss_fn)
    for data, steps in runs:
        state = fit(step, state, data, steps=steps)
    return seen


class Counting:
    """Fills one tensor again for each batch, as an environment does."""

    def __init__(self, first):
        self.first = first
        self.buffer = torch.zeros(4, 6)

    def rollout(self, state):
        for value in range(self.first, self.first + 3):
            self.buffer.numpy().fill(value)
            yield self.buffer


def test_a_generator_may_fill_one_tensor_again():
    assert seen_in((Counting(1).rollout, 4)) == [1, 2, 3, 1]


def test_only_the_same_function_goes_on_inside_its_rollout():
    one, other = Counting(1), Counting(5)
    listed = [torch.full((4, 6), value) for value in (8.0, 9.0)]
    runs = [(one.rollout, 1), (one.rollout, 1), (other.rollout, 1), (listed, 1), (one.rollout, 1)]
    assert seen_in(*runs) == [1, 2, 5, 8, 1]


def test_what_counts_as_one_batch():
    x = torch.ones(4, 6)
    several = [([x, x], 2), (iter([x] * 3), 3), (collections.deque([x, x]), 2)]
    for result, calls in [(x, 1), ((x, x), 1), ([x, torch.arange(4)], 1), *several]:
        step, state = start(lambda model, batch: model(batch[0]).mean())
        assert fit(step, state, lambda state, result=result: result).calls == calls


def test_mistakes_are_named(tmp_path):
    for data, words in [
        (lambda: [], "does not take"),
        (lambda state: None, "returned None"),
        (lambda state: [], "gave none"),
        (lambda state: itertools.repeat(sampled(state)), "Let it end"),
    ]:
        with pytest.raises(fmpt.BatchError, match=words):
            fit(*start(), data, steps=2)
    fit(*start(), models.points(), steps=1, checkpoint=tmp_path)
    with pytest.raises(fmpt.CheckpointError, match="function of the state"):
        fit(*start(), sampled, steps=2, checkpoint=tmp_path)


def test_an_error_on_one_rank_stops_both():
    def run():
        step, state = start(zero=3)
        with pytest.raises(fmpt.RankError if rank() else ZeroDivisionError):
            fit(step, state, lambda state: 1 / rank() and sampled(state), steps=2)

    on(2, run)

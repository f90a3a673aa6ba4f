"""What a step changes in a plain attribute belongs to the new state, as a buffer does."""

import copy
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import fmpt
from tests import models
from tests.laws.test_unusual_models import Stack
from tests.oracle import obeys_law, same_bits, tree_map
from tests.ranks import on

BATCH = models.points(1)[0]


class Counts(Stack):
    """Each forward moves a counter of every kind, and the output depends on them all."""

    calls = 0

    def __init__(self):
        super().__init__()
        self.history, self.table, self.config = [], {"n": 0}, types.SimpleNamespace(n=0)
        self.tensor, self.hidden, self.array = torch.zeros(()), torch.zeros(2), np.zeros(2)
        self.torch_rng, self.python_rng = torch.Generator().manual_seed(0), random.Random(0)
        self.numpy_rng = np.random.default_rng(0)

    def middle(self, h, x):
        self.calls += 1
        self.history.append(self.calls)
        self.table["n"] += 1
        self.config.n += 1
        self.tensor += 1
        self.hidden.data.add_(1)
        self.array += 1
        self.made_later = [*getattr(self, "made_later", []), torch.ones((), device=h.device)]
        counts = [self.calls, len(self.history), self.table["n"], self.config.n, self.tensor, self.hidden[0]]
        counts += [float(self.array[0]), sum(self.made_later)]
        noise = float(torch.rand((), generator=self.torch_rng)) + self.python_rng.random() + self.numpy_rng.random()
        return super().middle(h, x) * (8 / sum(counts)) + noise


@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (2, {"zero": 3, "donate": True}), (2, {"tp": 2})], ids=str)
def test_counters_go_on_from_step_to_step_as_in_plain_pytorch(ranks, settings):
    on(ranks, lambda: obeys_law(Counts, models.mse, models.points(4), lr=0.02, **settings) and None)


def calls(state):
    return fmpt.apply(state, lambda model: (model.calls, len(model.history), int(model.tensor), int(model.array[0])))


@pytest.mark.any_device
def test_they_belong_to_the_state():
    step, model = fmpt.build_step(models.mse), Counts()
    first = step.init(model)
    second, _ = step(first, BATCH)
    third, _ = step(second, BATCH)
    step.evaluate(second, BATCH), fmpt.apply(second, models.mse, BATCH), step.gradients(second, BATCH)
    skipped, _ = step(second, models.poisoned(BATCH))
    assert [calls(state) for state in (first, second, skipped, third)] == [(n,) * 4 for n in (0, 1, 1, 2)]
    for same in (second, copy.deepcopy(second), tree_map(torch.clone, second), second.replace(lr_factor=1)):
        assert same_bits(step(same, BATCH)[0], third)
    assert calls(fmpt.build_step(models.mse, amp="bf16").init(third)) == (2,) * 4
    assert (model.calls, model.history, model.tensor) == (0, [], 0)


@pytest.mark.any_device
def test_a_checkpoint_holds_them(tmp_path):
    step = fmpt.build_step(models.mse)
    state, _ = step(step.init(Counts()), BATCH)
    loaded = fmpt.load(fmpt.save(state, tmp_path), like=step.init(Counts()))
    assert calls(loaded) == (1,) * 4 and same_bits(step(loaded, BATCH)[0], step(state, BATCH)[0])


def test_launch_carries_them_both_ways():
    def train(state):
        step = fmpt.build_step(models.mse, zero=3)
        return step(step.init(state), BATCH)[0]

    step = fmpt.build_step(models.mse)
    assert calls(fmpt.launch(train, 2, (step(step.init(Counts()), BATCH)[0],))) == (2,) * 4


def test_one_that_cannot_be_copied_is_shared_and_one_that_cannot_be_saved_draws_a_warning(tmp_path):
    def loss_fn(model, batch):
        model.lock = getattr(model, "lock", None) or threading.Lock()
        return models.mse(model, batch)

    step = fmpt.build_step(loss_fn)
    state, _ = step(step.init(models.mlp()), BATCH)
    assert fmpt.apply(step(state, BATCH)[0], lambda model: model.lock) is fmpt.apply(state, lambda model: model.lock)
    with pytest.warns(UserWarning, match=r"cannot hold \(lock\)"):
        fmpt.save(state, tmp_path)


def test_a_rotary_table_that_grows_with_the_input():
    def make():
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        return models.llama(max_position_embeddings=8, rope_parameters=rope, initializer_range=0.3)

    batches = [models.text(1, length=length)[0] for length in (20, 12, 24)]
    step, state = obeys_law(make, models.own_loss, batches, lr=0.01)
    longer = models.text(1, length=30)[0]
    assert same_bits(step(state, longer)[0], step(state, longer)[0])


def test_a_view_of_a_weight_from_an_earlier_step_and_a_new_parameter_are_refused():
    def caches_a_view(model, batch):
        if not hasattr(model, "turned"):
            model.turned = model[0].weight.T
        return (batch["x"] @ model.turned).mean()

    def grows(model, batch):
        model.extra = nn.Linear(3, 3)
        return model.extra(model(batch["x"])).mean()

    step = fmpt.build_step(caches_a_view)
    state, _ = step(step.init(models.mlp()), BATCH)
    with pytest.raises(fmpt.ModelError, match="take the view in every forward"):
        step(state, BATCH)
    with pytest.raises(fmpt.ModelError, match="made a new parameter"):
        fmpt.build_step(grows)(state, BATCH)

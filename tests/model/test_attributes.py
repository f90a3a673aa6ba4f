"""What a step changes in a plain attribute belongs to the new state, as a buffer does."""

import copy
import dataclasses
import itertools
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


@dataclasses.dataclass(slots=True)
class Slotted:
    n: int = 0


class Counts(Stack):
    """Each forward moves a counter of every kind, and the output depends on them all."""

    calls = 0

    def __init__(self):
        super().__init__()
        self.history, self.table, self.config = [], {"n": 0}, types.SimpleNamespace(n=0)
        self.tensor, self.hidden, self.array = torch.zeros(()), torch.zeros(2), np.zeros(2)
        self.torch_rng, self.python_rng = torch.Generator().manual_seed(0), random.Random(0)
        self.numpy_rng = np.random.default_rng(0)
        self.old_numpy_rng, self.slotted = np.random.RandomState(0), Slotted()

    def middle(self, h, x):
        self.calls += 1
        self.history.append(self.calls)
        self.table["n"] += 1
        self.config.n += 1
        self.tensor += 1
        self.hidden.data.add_(1)
        self.array += 1
        self.slotted.n += 1
        self.made_later = [*getattr(self, "made_later", []), torch.ones((), device=h.device)]
        counts = [self.calls, len(self.history), self.table["n"], self.config.n, self.tensor, self.hidden[0]]
        counts += [float(self.array[0]), sum(self.made_later), self.slotted.n]
        noise = float(torch.rand((), generator=self.torch_rng)) + self.python_rng.random() + self.numpy_rng.random()
        noise += self.old_numpy_rng.rand()
        return super().middle(h, x) * (8 / sum(counts)) + noise


@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (2, {"zero": 3, "donate": True}), (2, {"tp": 2})], ids=str)
@pytest.mark.sweep(every=2)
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
    with pytest.warns(UserWarning, match=r"cannot hold the model's lock \(it holds a lock\)"):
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


def iterates(model, batch):
    if not hasattr(model, "later"):
        model.later = itertools.count(1)
    return models.mse(model, batch) / (next(model.later) + next(model.from_the_start))


def hooks_once(model, batch):
    if not hasattr(model, "hidden"):
        model.hidden = None
        model[0].register_forward_hook(lambda module, args, output: setattr(model, "hidden", output))
    return models.mse(model, batch) + model.hidden.square().mean()


def keeps_odd_tensors(model, batch):
    if not hasattr(model, "mixing"):
        model.mixing = torch.eye(10).roll(1, 0).to_sparse_csr()
        model.copies = [copy.deepcopy(model[0])]
    torch.func.vmap(lambda row: setattr(model, "row", row) or row)(batch["x"])
    with torch.no_grad():
        target = model.mixing @ model.copies[0](batch["x"])
    return models.mse(model, batch) + (model[0](batch["x"]) - target).square().mean()


@pytest.mark.parametrize("loss_fn", [iterates, hooks_once, keeps_odd_tensors])
def test_what_a_loss_leaves_on_the_model_serves_any_working_copy(loss_fn):
    def make():
        model = models.mlp()
        model.from_the_start = itertools.count(1)
        return model

    step, state = obeys_law(make, loss_fn, models.points())
    want, _ = step(state, BATCH)
    with pytest.raises(KeyError):  # which discards the working copy
        step(state, {})
    assert same_bits(step(state, BATCH)[0], want)


def test_the_hooks_of_transformers_do_not_keep_a_counter_out_of_a_checkpoint(tmp_path):
    def loss_fn(model, batch):
        model.calls = getattr(model, "calls", 0) + 1
        return model(**batch, output_hidden_states=True).hidden_states[1].square().mean() / model.calls

    step, (batch,) = fmpt.build_step(loss_fn), models.text(1)
    state, _ = step(step.init(models.llama()), batch)
    loaded = fmpt.load(fmpt.save(state, tmp_path), like=step.init(models.llama()))
    assert same_bits(step(loaded, batch)[0], step(state, batch)[0])


def test_a_module_added_by_prepare_has_no_state_to_count_in():
    class Counting(nn.Sequential):
        def forward(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            return super().forward(x)

    wrap = fmpt.Transform("wrap", prepare=lambda inner, model, layout: inner(Counting(model), layout))
    step = fmpt.build_step(models.mse, wrap)
    with pytest.raises(fmpt.ModelError, match="that a prepare hook added"):
        step(step.init(models.mlp()), BATCH)

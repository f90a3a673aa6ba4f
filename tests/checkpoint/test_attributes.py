"""Each rank's plain attributes in a checkpoint."""

import collections
import dataclasses
import random
import threading
import types

import numpy as np
import pytest
import safetensors.torch
import torch

import fmpt
from tests import models
from tests.ranks import on, rank

BATCH = models.points(1)[0]


def test_each_rank_gets_its_own_and_what_they_share_is_stored_once(tmp_path):
    def loss_fn(model, batch):
        model.own = torch.full((3,), float(rank()))
        model.table = torch.ones(100)
        return models.mse(model, batch)

    def loaded():
        state = fmpt.load(tmp_path, fmpt.build_step(loss_fn).init(models.mlp()))
        return fmpt.apply(state, lambda model: (int(model.own[0]), int(model.table.sum())))

    def run():
        step = fmpt.build_step(loss_fn)
        fmpt.save(step(step.init(models.mlp()), BATCH)[0], tmp_path)
        return loaded()

    assert on(2, run) == [(0, 100), (1, 100)]
    assert on(3, loaded) == [(0, 100), (1, 100), (0, 100)] and loaded() == (0, 100)
    keys = [key for file in tmp_path.glob("*.safetensors") for key in safetensors.torch.load_file(file)]
    assert sum(key.startswith("attributes/") for key in keys) == 3


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0
    lock: object = None


def standard_values():
    return [
        *(1j, range(1, 9, 2), slice(3), frozenset([1]), b"bytes", torch.Size([2, 3]), torch.bfloat16),
        collections.deque([1, 2], maxlen=2),
        collections.OrderedDict(b=1, a=2),
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        types.SimpleNamespace(a=(1, 2)),
    ]


@pytest.mark.any_device
def test_one_that_cannot_be_stored_leaves_the_rest(tmp_path):
    def loss_fn(model, batch):
        model.lock, model.count, model.values = threading.Lock(), 5, standard_values()
        model.slotted.lock, model.slotted.count = threading.Lock(), 6
        model.place = batch["x"].device
        model.generators = torch.Generator().manual_seed(1), random.Random(2), np.random.default_rng(3)
        return models.mse(model, batch)

    def read(model):
        first, second, third = model.generators
        draws = float(torch.rand((), generator=first, device="cpu")), second.random(), third.random()
        return model.count, repr(model.values), model.slotted.count, model.place, draws

    step, model = fmpt.build_step(loss_fn), models.mlp()
    model.slotted = Slotted()
    state, _ = step(step.init(model), BATCH)
    with pytest.warns(UserWarning, match=r"cannot hold the model's lock \(it holds a lock\), slotted\.lock"):
        loaded = fmpt.load(fmpt.save(state, tmp_path), step.init(model))
    assert fmpt.apply(loaded, read) == fmpt.apply(state, read)
    assert fmpt.apply(loaded, read)[:3] == (5, repr(standard_values()), 6)

    with pytest.warns(UserWarning, match="no longer has slotted"):
        assert fmpt.apply(fmpt.load(tmp_path, step.init(models.mlp())), lambda model: model.count) == 5

"""What a model draws from the generators of torch, NumPy and Python is a function of the state."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fmpt
from tests import models
from tests.oracle import same_bits
from tests.ranks import on, rank


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def draws():
    return torch.rand(()).item(), random.gauss(0, 1), np.random.randn()


def noise():
    return 1 + (random.gauss(0, 1) + np.random.randn()) / 4


class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(6, 8), nn.Linear(8, 6), scale

    def forward(self, x):
        return x + self.down((self.up(x) * self.scale(self)).tanh())


class Noisy(nn.Module):
    """Scales by a random number before each block, in it, and after the last. Given a `script`, it scales by that."""

    def __init__(self, reentrant=None, in_blocks=True):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(6, 6)
        self.blocks = nn.ModuleList(Block(self.scale if in_blocks else lambda block: 1) for _ in range(3))
        self.reentrant, self.script = reentrant, None

    def scale(self, place):
        place = dict(zip(self.blocks, "abc", strict=True)).get(place, place)
        if self.script:
            return self.script[place]
        number = noise()
        DRAWN.setdefault(place, []).append(number)
        return number

    def forward(self, x):
        x = self.first(x)
        for at, block in enumerate(self.blocks):
            x = x * self.scale(at)
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x[:, :3] * self.scale("end")


DRAWN = {}


def assert_plain_gradient_for_one_draw(model, **settings):
    """Each place must have drawn one number, on whichever rank and however often it ran. Gives those numbers."""
    DRAWN.clear()
    seed_all(rank())
    step, (batch,) = fmpt.build_step(models.mse, optimizer=fmpt.optim.sgd(1.0), **settings), models.points(1)
    got = fmpt.state_dict(step(step.init(model, seed=0), batch)[0])
    everyones = [DRAWN]
    if torch.distributed.is_initialized():
        everyones *= 2
        torch.distributed.all_gather_object(everyones, DRAWN)
    script = {}
    for drawn in everyones:
        for place, numbers in drawn.items():
            assert set(numbers) == {script.setdefault(place, numbers[0])}, (place, settings)
    assert len(set(script.values())) == len(script)
    plain = copy.deepcopy(model)
    plain.script = script
    models.mse(plain, batch).backward()
    torch.testing.assert_close(got, {name: weight - weight.grad for name, weight in plain.named_parameters()})
    return script


@pytest.mark.any_device
def test_recomputation_draws_what_the_first_run_drew():
    script = assert_plain_gradient_for_one_draw(Noisy())
    assert assert_plain_gradient_for_one_draw(Noisy(), remat=True) == script
    assert assert_plain_gradient_for_one_draw(Noisy(reentrant=False)) == script
    assert assert_plain_gradient_for_one_draw(Noisy(reentrant=True), remat=True) == script
    assert assert_plain_gradient_for_one_draw(Noisy(reentrant=True)) == script


@pytest.mark.any_device
def test_ranks_that_share_a_model_draw_alike():
    alone = assert_plain_gradient_for_one_draw(Noisy())
    between_blocks = assert_plain_gradient_for_one_draw(Noisy(in_blocks=False))

    def run():
        assert assert_plain_gradient_for_one_draw(Noisy(), tp=2, remat=True) == alone
        assert assert_plain_gradient_for_one_draw(Noisy(in_blocks=False), pp=2) == between_blocks
        assert_plain_gradient_for_one_draw(Noisy(), pp=2, remat=True)
        assert_plain_gradient_for_one_draw(Noisy(reentrant=False), pp=2)

    on(2, run)


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("earlier", [0, 1])  # an odd number of normal numbers leaves one kept
def test_a_call_depends_on_the_state_alone_and_leaves_the_callers_generators(bits, earlier):
    def start(seed):
        seed_all(seed)
        np.random.set_bit_generator(bits(seed))
        return [draws() for _ in range(earlier)]

    def calls(seed):
        start(seed)
        want = draws()
        start(seed)
        results = step(state, batch)[0], step.evaluate(state, batch).loss
        with pytest.raises(ZeroDivisionError):
            fmpt.build_step(lambda model, batch: noise() / 0)(state, batch)
        assert draws() == want
        return results

    step, (batch,), own = fmpt.build_step(models.mse, remat=True), models.points(1), np.random.get_bit_generator()
    state = step.init(Noisy())
    try:
        assert same_bits(calls(1), calls(2))
    finally:
        np.random.set_bit_generator(own)


def test_steps_microbatches_data_ranks_and_libraries_each_have_their_own_numbers():
    def run():
        def loss_fn(model, batch):
            seen.add((int(torch.randint(1 << 16, ())), random.getrandbits(16), int(np.random.randint(1 << 16))))
            return models.mse(model, batch)

        seed_all(0)
        seen, step = set(), fmpt.build_step(loss_fn)
        state = step.init(models.mlp())
        for _ in range(2):
            state, _ = step(state, fmpt.Microbatches(models.points(2)))
        return [number for numbers in seen for number in numbers]

    first, second = on(2, run)
    assert len(first) >= 12 and len({*first, *second}) == len(first) + len(second)


def test_a_resumed_run_draws_as_an_uninterrupted_one(tmp_path):
    def fit(seed, epochs, folder):
        seed_all(seed)
        return fmpt.fit(step, state, models.points(2), epochs=epochs, checkpoint=tmp_path / folder, progress=False)[0]

    step = fmpt.build_step(models.mse)
    state = step.init(Noisy())
    fit(1, 1, "resumed")
    assert same_bits(fit(2, 2, "resumed"), fit(3, 2, "whole"))


def samples(**settings):
    """Three calls of `apply` and one of `predict`, which `torch.manual_seed` alone makes repeatable."""
    state = fmpt.build_step(models.mse, **settings).init(Noisy())
    runs = []
    for seed in range(2):
        seed_all(seed)
        outside = random.getstate(), np.random.get_state()[1].tolist()
        torch.manual_seed(rank() if settings else 0)
        before = torch.get_rng_state()
        fmpt.apply(state, lambda model: None)
        assert torch.equal(torch.get_rng_state(), before)
        numbers = [fmpt.apply(state, lambda model: np.random.rand()), *fmpt.apply(state, lambda model: draws())]
        numbers += fmpt.apply(state, lambda model: draws())
        runs.append((numbers, fmpt.predict(state, lambda model, batch: list(draws()), models.points(2))))
        assert (random.getstate(), np.random.get_state()[1].tolist()) == outside
    assert runs[0] == runs[1] and len({*numbers, *runs[0][1]}) == 13
    return numbers


@pytest.mark.any_device
def test_apply_samples_anew_apart_on_data_ranks_and_alike_within_one():
    samples()
    first, second = on(2, samples)
    assert not set(first) & set(second)
    for settings in ({"tp": 2}, {"pp": 2}):
        first, second = on(2, samples, **settings)
        assert first == second


def test_apply_on_one_rank_samples_what_plain_torch_does():
    state = fmpt.build_step(models.mse).init(models.mlp())
    torch.manual_seed(0)
    got = [fmpt.apply(state, lambda model: torch.rand(3)) for _ in range(2)]
    torch.manual_seed(0)
    assert same_bits(got, [torch.rand(3) for _ in range(2)])


def test_an_attached_model_draws_from_the_callers_generators_as_in_plain_torch():
    def run():
        model, (batch,) = Noisy(), models.points(1)
        plain = copy.deepcopy(model)
        attached = fmpt.attach(model, torch.optim.SGD(model.parameters(), 1.0), remat=True)
        seed_all(0)
        attached.backward(lambda batch: models.mse(model, batch), batch)
        attached.step()
        got = attached.apply(draws), draws()
        seed_all(0)
        models.mse(plain, batch).backward()
        assert got == (draws(), draws())
        want = {name: weight - weight.grad for name, weight in plain.named_parameters()}
        torch.testing.assert_close(fmpt.state_dict(attached.state), want)

    on(2, run)

"""Loops with more than one model, or that change as they go. Each equals its plain PyTorch loop."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fmpt
from tests import models
from tests.oracle import distance, obeys_law, same_bits
from tests.ranks import on

levels = pytest.mark.parametrize("zero", [0, 3])
ADAMW = {"lr": 1e-2, "eps": 1e-4}


def build(loss_fn, **settings):
    return fmpt.build_step(loss_fn, optimizer=fmpt.optim.adamw(**ADAMW), **settings)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def assert_equal(state, model, start, tolerance=1e-4):
    assert distance(fmpt.state_dict(state), model.state_dict(), start.state_dict()) < tolerance


def seeded(make=models.mlp, seed=0):
    torch.manual_seed(seed)
    return make()


@levels
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-4), ("bf16", 3e-2)])
def test_distillation_from_a_frozen_teacher(zero, precision, tolerance):
    def loss_fn(student, batch, teacher, temperature):
        target = teacher(batch["x"]).float()
        assert not target.requires_grad
        return F.mse_loss(student(batch["x"]), target * temperature)

    def run():
        student, teacher = seeded(), seeded(lambda: models.mlp(nn.Dropout(), width=24), 1).eval().requires_grad_(False)
        step = build(loss_fn, zero=zero, accum=2)
        state, held = step.init(student), build(loss_fn, zero=zero, amp=precision).init(teacher)
        assert held.params["3.weight"].dtype == (torch.bfloat16 if precision else torch.float32) and not held.master
        optimizer = torch.optim.AdamW(student.parameters(), **ADAMW)
        for batch in models.points():
            state, _ = step(state, step.shard(batch), held, 2.0)
            descend(optimizer, loss_fn(student, batch, teacher, 2.0))
        assert_equal(state, student, seeded(), tolerance)

    on(2, run)


@levels
def test_a_state_can_be_its_own_reference(zero):
    def loss_fn(model, batch, reference):
        return F.mse_loss(model(batch["x"]), reference(batch["x"]) + batch["y"])

    def run():
        model, step = seeded(), build(loss_fn, zero=zero)
        state = first = step.init(model)
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
        for batch in models.points():
            state, _ = step(state, step.shard(batch), first)
            descend(optimizer, loss_fn(model, batch, seeded()))
        assert_equal(state, model, seeded())

    on(2, run)


@levels
def test_a_gan_with_a_gradient_penalty(zero):
    def critic_loss(critic, batch, generator):
        fake = generator(batch["x"]).detach()
        between = ((fake + batch["y"]) / 2).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return (critic(fake) - critic(batch["y"]) / 2).mean() + (slope.norm(dim=1) - 1).square().mean()

    def generator_loss(generator, batch, critic):
        return -critic(generator(batch["x"])).mean()

    def make_critic():
        return nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))

    def run():
        nets, losses = [seeded(make_critic), seeded()], [critic_loss, generator_loss]
        steps = [build(loss_fn, zero=zero, accum=2) for loss_fn in losses]
        states, starts = [step.init(net) for step, net in zip(steps, nets, strict=True)], copy.deepcopy(nets)
        optimizers = [torch.optim.AdamW(net.parameters(), **ADAMW) for net in nets]
        for batch in models.points():
            for at in (0, 1):
                states[at], _ = steps[at](states[at], steps[at].shard(batch), states[1 - at])
                descend(optimizers[at], losses[at](nets[at], batch, nets[1 - at]))
        for at in (0, 1):
            assert_equal(states[at], nets[at], starts[at])

    on(2, run)


def contrastive(model, batch, gather=fmpt.gather):
    first, second = gather(model(batch["x"])), gather(model(batch["x"].roll(1, 1)))
    return F.cross_entropy(first @ second.T, torch.arange(len(first), device=first.device))


@pytest.mark.parametrize(("ranks", "settings"), [(2, {"zero": 0}), (2, {"zero": 3}), (4, {"tp": 2, "zero": 3})])
def test_a_contrastive_loss(ranks, settings):
    def run():
        batches, whole = models.points(rows=11), functools.partial(contrastive, gather=lambda x: x)
        for accum in (1, 2):
            obeys_law(models.mlp, contrastive, batches, whole_loss=whole, accum=accum, **settings)

    on(ranks, run)


@levels
def test_unfreezing_at_step_10(zero):
    def run():
        model, step = seeded(), build(models.mse, zero=zero)
        state, optimizer = step.init(model, trainable="4"), torch.optim.AdamW(model.parameters(), **ADAMW)
        model[:4].requires_grad_(False)
        for at, batch in enumerate(models.points(14)):
            if at == 10:
                state = step.init(state, trainable=lambda name: True)
                model.requires_grad_()
            state, _ = step(state, step.shard(batch))
            descend(optimizer, models.mse(model, batch))
        assert_equal(state, model, seeded())
        assert sorted(set(state.opt_state["count"].tolist())) == [4, 14]
        assert same_bits(fmpt.state_dict(step.init(state, trainable="0.bias")), fmpt.state_dict(state))

    on(2, run)


@levels
def test_a_rate_cut_on_a_plateau(zero):
    def run():
        model, step = seeded(), build(models.mse, zero=zero)
        state, optimizer, best = step.init(model), torch.optim.AdamW(model.parameters(), **ADAMW), float("inf")
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0)
        for batch in models.points(12):
            state, metrics = step(state, step.shard(batch))
            state, best = (
                state.replace(lr_factor=state.lr_factor / 2) if metrics.loss >= best else state,
                min(best, metrics.loss),
            )
            descend(optimizer, loss := models.mse(model, batch))
            plateau.step(loss.item())
        assert_equal(state, model, seeded())
        assert state.lr_factor < 1

    on(2, run)

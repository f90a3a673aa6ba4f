import functools

import pytest
import torch

import fmpt
from fmpt import schedules
from tests import models
from tests.optim.papers import Lamb
from tests.ranks import on

SHAPES = {"a": (5, 70), "b": (3,), "late": (9, 9), "c": ()}


def on_given_gradients(model, rows, grads):
    return sum((model[key] * grads[key]).sum() for key in grads)


@pytest.mark.parametrize(("ranks", "zero"), [(1, 0), (3, 2)])
@pytest.mark.parametrize(
    ("name", "theirs", "settings"),
    [
        ("sgd", torch.optim.SGD, {}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9}),
        ("sgd", torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
        ("adam", torch.optim.Adam, {}),
        ("adamw", torch.optim.AdamW, {}),
        ("adamw", torch.optim.AdamW, {"betas": (0.5, 0.9), "eps": 1e-3}),
    ],
)
def test_equals_torch_optim_on_equal_gradients(name, theirs, settings, ranks, zero):
    """With a schedule, rates and decays by weight, and a weight that has a gradient only now and then."""

    def run():
        torch.manual_seed(0)
        weights = {key: torch.randn(shape, requires_grad=True) for key, shape in SHAPES.items()}
        decay, scale = (lambda key, shape: 0.1 * len(shape)), (lambda key, shape: 3 if key == "a" else 1)
        rate = schedules.warmup(schedules.cosine(0.01, 30), 3, start=0.001)
        optimizer = getattr(fmpt.optim, name)(rate, weight_decay=decay, lr_scale=scale, **settings)
        step = fmpt.build_step(on_given_gradients, optimizer=optimizer, zero=zero)
        state = step.init(weights)
        groups = [{"params": [w], "weight_decay": decay(key, w.shape), "key": key} for key, w in weights.items()]
        reference = theirs(groups, lr=1, **settings)
        for at in range(30):
            grads = {key: torch.randn(shape) for key, shape in SHAPES.items() if key != "late" or at in (20, 27)}
            state, _ = step(state, torch.ones(1), grads)
            for group in reference.param_groups:
                group["lr"], group["params"][0].grad = rate(at) * scale(group["key"], ()), grads.get(group["key"])
            reference.step()
        torch.testing.assert_close(
            fmpt.state_dict(state), {k: w.detach() for k, w in weights.items()}, rtol=1e-5, atol=1e-6
        )
        assert dict(zip(state.master, state.opt_state["count"].tolist(), strict=True))["late"] == 2

    on(ranks, run)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Muon", "Adafactor"])
def test_defaults_are_torchs(name):
    settings = getattr(fmpt.optim, name.lower())().settings
    defaults = getattr(torch.optim, name)([torch.ones(1, 1)]).defaults
    assert settings == {key: defaults[key] for key in settings}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (schedules.cosine(1.0, 20, end=0.1), lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 20, 0.1)),
        (schedules.linear(1.0, 0.2, 10), lambda o: torch.optim.lr_scheduler.LinearLR(o, 1.0, 0.2, 10)),
        (schedules.exponential(1.0, 0.9), lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.9)),
        (schedules.warmup(1.0, 5, start=0.1), lambda o: torch.optim.lr_scheduler.LinearLR(o, 0.1, 1.0, 5)),
        (schedules.join([1.0, 0.1, 0.01], [4, 9]), lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [4, 9])),
    ],
)
def test_schedules_equal_torchs(ours, theirs):
    optimizer = torch.optim.SGD([torch.ones(1)], lr=1.0)
    scheduler = theirs(optimizer)
    for step in range(20):
        assert ours(step) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    "make",
    [
        lambda: fmpt.optim.sgd(-1),
        lambda: fmpt.optim.sgd(1, nesterov=True),
        lambda: fmpt.optim.adam(betas=(0.9, 1)),
        lambda: fmpt.optim.adamw("1e-3"),
        lambda: schedules.linear(1, 0, 0),
        lambda: schedules.join([1, 2], []),
    ],
)
def test_bad_settings(make):
    with pytest.raises(fmpt.ConfigError):
        make()


@pytest.mark.parametrize(("ranks", "zero"), [(1, 0), (2, 3)])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (fmpt.optim.adamw, torch.optim.AdamW),
        (fmpt.optim.sgd, torch.optim.SGD),
        (fmpt.optim.lamb, Lamb),
        (functools.partial(fmpt.optim.from_torch, torch.optim.RAdam), torch.optim.RAdam),
    ],
)
def test_one_cycle_with_a_rate_and_betas_for_each_group(ours, theirs, ranks, zero):
    def run():
        torch.manual_seed(0)
        weights = {key: torch.randn(shape, requires_grad=True) for key, shape in SHAPES.items()}
        is_sgd, history = theirs is torch.optim.SGD, []
        betas = {key: {} if is_sgd else {"betas": (0.9, 0.9 if key == "a" else 0.99)} for key in weights}
        reference = theirs([{"params": [weights[key]], **betas[key]} for key in weights])
        cycle = torch.optim.lr_scheduler.OneCycleLR(reference, [0.1, 0.02, 0.01, 0.03], total_steps=12)

        def recorded(setting):
            return lambda key, shape: lambda step: history[step][list(weights).index(key)][setting]

        settings = {setting: recorded(setting) for setting in ("lr", "momentum" if is_sgd else "betas")}
        history.append([dict(group) for group in reference.param_groups])
        step = fmpt.build_step(on_given_gradients, optimizer=ours(**settings), zero=zero)
        state = step.init(weights)
        for _ in range(11):
            grads = {key: torch.randn(shape) for key, shape in SHAPES.items()}
            state, metrics = step(state, torch.ones(1), grads)
            assert metrics.lr == pytest.approx(max(cycle.get_last_lr()))
            for key, weight in weights.items():
                weight.grad = grads[key]
            reference.step()
            cycle.step()
            history.append([dict(group) for group in reference.param_groups])
        torch.testing.assert_close(fmpt.state_dict(state), {key: w.detach() for key, w in weights.items()})

    on(ranks, run)


def test_a_bad_value_from_a_function_names_the_setting_and_spares_a_donated_state():
    batch, late = models.points(1)[0], (lambda step: 0.9 + step, 0.99)
    step = fmpt.build_step(models.mse, optimizer=fmpt.optim.adam(betas=late), donate=True)
    state, _ = step(step.init(models.mlp()), batch)
    with pytest.raises(fmpt.ConfigError, match=r"betas\(1\)\[0\]=1\.9"):
        step(state, batch)
    assert state.step == 1
    step = fmpt.build_step(models.mse, optimizer=fmpt.optim.lamb(eps=lambda name, shape: -1))
    with pytest.raises(fmpt.ConfigError, match=r"eps\('0\.weight', \.\.\.\)=-1"):
        step(step.init(models.mlp()), batch)


def test_partition_gives_each_optimizer_its_own_rate_and_says_what_does_not_fit(tmp_path):
    def build(parts):
        optimizer = fmpt.optim.partition(parts, fmpt.optim.sgd(schedules.linear(0, 1, 10)))
        return fmpt.build_step(models.mse, optimizer=optimizer)

    batch, model, sgd = models.points(1)[0], models.mlp(), fmpt.optim.sgd(0.5, momentum=0.9)
    step = build({"2": sgd})
    first = step.init(model).replace(lr_factor=0.5)
    state, metrics = step(first, batch)
    models.mse(model, batch).backward()
    assert metrics.lr == 0 and torch.equal(state.master["0.bias"], model[0].bias)
    torch.testing.assert_close(state.master["2.bias"], model[2].bias - 0.25 * model[2].bias.grad)
    assert fmpt.build_step(models.mse).evaluate(state, batch).loss < metrics.loss

    with pytest.raises(fmpt.StateError, match="another optimizer"):
        build({"0": sgd})(state, batch)
    with pytest.raises(fmpt.CheckpointError, match=r"another optimizer.*momentum_buffer/2\.weight"):
        fmpt.load(fmpt.save(state, tmp_path), build({"0": sgd}).init(model))
    counts = build({"2.bias": sgd, "0": sgd}).init(state)
    counts = dict(zip(counts.master, counts.opt_state["count"].tolist(), strict=True))
    assert (counts["2.bias"], counts["0.bias"]) == (1, 0)
    for parts, words in [({"biass": sgd}, "Did you mean 'bias'"), ({"2": sgd, "2.bias": sgd}, "earlier patterns")]:
        with pytest.raises(fmpt.ConfigError, match=words):
            build(parts).init(model)

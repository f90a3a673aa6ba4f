import pytest
import torch

import fmpt
from fmpt.optim import schedules
from tests.ranks import on

SHAPES = {"a": (5, 70), "b": (3,), "late": (9, 9), "c": ()}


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
        step = fmpt.build_step(
            lambda model, _, grads: sum((model[key] * grads[key]).sum() for key in grads),
            optimizer=optimizer,
            zero=zero,
        )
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


@pytest.mark.parametrize(
    ("name", "theirs"), [("sgd", torch.optim.SGD), ("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)]
)
def test_defaults_are_torchs(name, theirs):
    ours, defaults = getattr(fmpt.optim, name)(), theirs([torch.ones(1)]).defaults
    settings = {"lr": ours.lr, "weight_decay": ours.weight_decay, **ours.settings}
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

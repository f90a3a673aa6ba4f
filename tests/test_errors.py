"""Bad input gets a clear error on every rank, and the ranks can go on afterwards."""

import warnings

import pytest
import torch
from torch import nn

import fmpt
from tests import models
from tests.oracle import same_bits
from tests.ranks import on, rank


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"amp": "fp8"}, '"fp16", "bf16", or None'),
        ({"amp": True}, '"fp16", "bf16", or None'),
        ({"zero": 4}, "Use 0 .* or 3"),
        ({"zero": True}, "not a ZeRO level"),
        ({"accum": 0}, "accum=0 .* at least 1"),
        ({"accum": 2.5}, "whole number"),
        ({"clip": 0}, "above 0"),
        ({"clip": float("nan")}, "finite"),
        ({"tp": 2, "tp_mode": "2d"}, "not a square.* tp=1 or 4"),
        ({"tp_mode": "3d"}, '"1d" or "2d"'),
        ({"remat": "yes"}, "True or False"),
        ({"acum": 2}, "Did you mean 'accum'"),
        ({"amp": fmpt.clip(1)}, r"takes fmpt.amp\("),
        ({"optimizer": torch.optim.SGD}, "fmpt.optim.sgd"),
        ({"weight": 3}, "count_tokens"),
    ],
)
def test_bad_keywords(keywords, words):
    with pytest.raises(fmpt.ConfigError, match=words):
        fmpt.build_step(models.mse, **keywords)


def test_bad_positional_arguments():
    with pytest.raises(fmpt.ConfigError, match="clip was given twice"):
        fmpt.build_step(models.mse, fmpt.clip(1), clip=2)
    with pytest.raises(fmpt.ConfigError, match=r"step.init\(model\)"):
        fmpt.build_step(models.mlp())
    with pytest.raises(fmpt.StateError, match=r"step.init\(model\)"):
        fmpt.build_step(models.mse)(models.mlp(), {})


def backward_inside(model, batch):
    models.mse(model, batch).backward()


def clamps_a_weight(model, batch):
    with torch.no_grad():
        model[0].weight.clamp_(-9, 9)
    return models.mse(model, batch)


class FailsInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 1 / 0)


FAULTS = {
    "vector": (lambda model, batch: model(batch["x"]), fmpt.LossError, r"shape \[\d+, 3\].*\.mean\(\)"),
    "float": (lambda model, batch: 1.0, fmpt.LossError, "returned a float"),
    "aux": (
        lambda model, batch: (models.mse(model, batch), {"x": batch["x"]}),
        fmpt.LossError,
        r"aux\['x'\] has shape",
    ),
    "backward": (backward_inside, fmpt.LossError, r"called backward\(\)"),
    "in place": (clamps_a_weight, fmpt.ModelError, "changed the weight 0.weight in place"),
    "early": (lambda model, batch: 1 / 0, (ZeroDivisionError, fmpt.RankError), "division by zero"),
    "halfway": (
        lambda model, batch: model[0](batch["x"]).sum() + 1 / 0,
        (ZeroDivisionError, fmpt.RankError),
        "by zero",
    ),
    "late": (
        lambda model, batch: model[2:](FailsInBackward.apply(model[0](batch["x"]))).mean(),
        (ZeroDivisionError, fmpt.RankError),
        "division by zero",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(1, {}), (2, {}), (3, {"zero": 2}), (3, {"zero": 3}), (4, {"tp": 2, "zero": 3}), (4, {"tp": 4, "tp_mode": "2d"})],
)
@pytest.mark.sweep(every=3)
def test_a_fault_on_one_rank_is_raised_on_all(ranks, settings, fault):
    def run():
        bad, kind, words = FAULTS[fault]
        (batch,) = models.points(1, rows=12)
        good = fmpt.build_step(models.mse, accum=2, **settings)
        step = fmpt.build_step(lambda *args: (bad if rank() == ranks - 1 else models.mse)(*args), accum=2, **settings)
        state = good.init(models.mlp())
        before, _ = good(state, good.shard(batch))
        with pytest.raises(kind, match=words):
            step(state, step.shard(batch))
        assert same_bits(good(state, good.shard(batch))[0], before)

    on(ranks, run)


@pytest.mark.parametrize("ranks", [1, 2])
def test_bad_batches_and_models(ranks):
    def run():
        torch.manual_seed(0)
        step, model, (batch,) = fmpt.build_step(models.mse, accum=2), models.mlp(), models.points(1)
        state = step.init(model)
        patches = {**batch, "patches": torch.ones(37)} if rank() == ranks - 1 else batch
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.testing.assert_close(step(state, patches)[1].loss, models.mse(model, batch).detach(), msg="uncut")
        assert any("batch['patches'] has 37" in str(each.message) for each in caught) == (rank() == ranks - 1)
        with pytest.raises(fmpt.BatchError, match="gave -1"):
            fmpt.build_step(models.mse, weight=lambda batch: -rank() if ranks > 1 else -1)(state, batch)
        with pytest.raises(fmpt.LossError, match="no trainable weight"):
            fmpt.build_step(lambda *args: models.mse(*args).detach())(state, batch)
        with pytest.raises(fmpt.LossError, match=r"model that was given to step\.init"):
            fmpt.build_step(lambda _, batch: models.mse(model, batch))(state, batch)
        assert model[0].weight.grad is None
        with pytest.raises(fmpt.ModelError, match="nothing to train"):
            step.init(nn.ReLU())
        with pytest.raises(fmpt.ModelError, match="nothing to train"):
            step(step.init(models.mlp().requires_grad_(False)), batch)
        with pytest.raises(fmpt.ConfigError, match=r"lr\(0\)=-1.0"):
            fmpt.build_step(models.mse, optimizer=fmpt.optim.adamw(lambda step: step - 1))(state, batch)
        with pytest.raises(fmpt.ModelError, match="max_norm"):
            step.init(nn.Embedding(3, 3, max_norm=1))
        with pytest.raises(fmpt.ModelError, match="no shape yet"):
            step.init(nn.LazyLinear(3))
        with pytest.raises(fmpt.StateError, match=r"zero=0.*zero=1.*step.init\(state\)"):
            fmpt.build_step(models.mse, zero=1)(state, batch)
        with pytest.raises(fmpt.StateError, match=r"another optimizer.*step.init\(state\)"):
            fmpt.build_step(models.mse, optimizer=fmpt.optim.sgd(1))(state, batch)

    on(ranks, run)


def test_what_a_copy_of_the_model_would_lose_is_refused():
    step, (hooked, viewed, aliased) = fmpt.build_step(models.mse), (models.mlp() for _ in range(3))
    hooked[0].weight.register_hook(torch.triu)
    viewed[4].rows = viewed[2].weight[3:5]
    aliased[4].square = nn.Parameter(aliased[2].weight.T)
    cases = [
        (hooked, "0.weight has a gradient hook"),
        (viewed, "4.rows shares .* 2.weight"),
        (aliased, "2.weight shares"),
    ]
    for model, words in cases:
        with pytest.raises(fmpt.ModelError, match=words):
            step.init(model)
    step.init(models.mlp(nn.utils.spectral_norm(nn.Linear(16, 16))))


def test_ranks_that_differ():
    def run():
        step, (batch,) = fmpt.build_step(models.mse, zero=1), models.points(1)
        with pytest.raises(
            fmpt.ConfigError, match=r"rank 0 has trainable 0.bias of shape \[16\] where rank 1 .*\[17\]"
        ):
            step.init(models.mlp(width=16 + rank()))
        with pytest.raises(fmpt.ConfigError, match=r"level=1\) where rank 1 has zero_shard\(level=2"):
            fmpt.build_step(models.mse, zero=1 + rank()).init(models.mlp())
        state = step.init(models.mlp())
        with pytest.raises(fmpt.ConfigError, match=r"lr=1,.* where rank 1 has adam\(lr=2"):
            fmpt.build_step(models.mse, zero=1, optimizer=fmpt.optim.adam(1 + rank()))(state, batch)
        with pytest.raises(fmpt.RankError, match=r"rank 1 called fmpt\.state_dict.*loader ended early"):
            fmpt.state_dict(state) if rank() else step(state, batch)
        assert step(state, batch)[0].step == 1

    on(2, run)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("amp", "skips"), [(None, 20), (fmpt.amp("fp16", init_scale=8), 23)])
def test_twenty_incurable_skips_raise_and_leave_the_state_usable(ranks, amp, skips):
    def run():
        step, (batch,) = fmpt.build_step(models.mse, amp=amp, zero=2, donate=True), models.points(1)
        state, bad = step.init(models.mlp()), step.shard(models.poisoned(batch))
        for _ in range(skips):
            state, _ = step(state, bad)
        for _ in range(2):
            with pytest.raises(fmpt.DivergedError, match=r"loss itself is nan.*fmpt\.diagnose"):
                step(state, bad)
        state, metrics = step(state, step.shard(batch))
        assert not metrics.skipped and state.scaler.stuck == 0

    on(ranks, run)


def test_a_call_under_a_function_transform_is_refused_and_harms_no_state():
    def dual(function, rate):
        with torch.autograd.forward_ad.dual_level():
            return function(torch.autograd.forward_ad.make_dual(rate, rate))

    step, (batch,) = fmpt.build_step(models.mse, donate=True), models.points(1)
    state = step.init(models.mlp())
    grads = step.gradients(state, batch)
    calls = [
        lambda rate: step(state, {**batch, "x": batch["x"] * rate})[1].loss,
        lambda rate: step(state.replace(master={"0.bias": rate.expand(16)}), batch)[1].loss,
        lambda rate: step.gradients(state, {**batch, "x": batch["x"] * rate}).loss,
        lambda rate: step.update(state, grads)[1].loss * rate,
        lambda rate: step.update(state, grads.with_values({"0.bias": rate.expand(16)}))[1].loss,
        lambda rate: step.evaluate(state, {**batch, "x": batch["x"] * rate}).loss,
        lambda rate: fmpt.apply(state, lambda model: model(batch["x"] * rate).sum()),
        lambda rate: fmpt.predict(state, lambda model, x: model(x * rate), [batch["x"]]).sum(),
        lambda rate: fmpt.fit(step, state, [{**batch, "x": batch["x"] * rate}])[0].lr_factor,
    ]
    transforms = [
        lambda function, rate: torch.func.vmap(function)(rate.expand(2)),
        lambda function, rate: torch.func.grad(function)(rate),
        lambda function, rate: torch.func.jvp(function, (rate,), (rate,)),
        dual,
    ]
    for call in calls:
        for transform in transforms:
            with pytest.raises(fmpt.ConfigError, match=r"cannot run under torch\.func"):
                transform(call, torch.tensor(0.5))
    assert step(state, batch)[1].loss == grads.loss

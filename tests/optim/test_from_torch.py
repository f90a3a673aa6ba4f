import pytest
import torch
import transformers

import fmpt
from fmpt import optim
from tests import models
from tests.oracle import distance, plain, trained
from tests.ranks import on


class CountsInItsGroup(torch.optim.Optimizer):
    """With a list, a float and a counter for state, as classes outside torch have."""

    def __init__(self, params, lr=0.1):
        if lr <= 0:
            raise ValueError("lr must be positive")
        super().__init__(params, {"lr": lr, "k": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["k"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                state["last"] = [weight.grad.sum(-1), state.get("last", [weight.grad.sum(-1)])[0]]
                state["count"] = state.get("count", 1.5) * 0.9
                weight -= group["lr"] * (weight.grad / group["k"] + state["count"] * state["last"][1].mean())


class SharesANorm(torch.optim.SGD):
    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


class HidesACount(torch.optim.SGD):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        if self.steps % 5:
            super().step()


class NeedsAClosure(torch.optim.SGD):
    def step(self, closure=None):
        assert closure is not None, "give me a closure"


CLASSES = [
    *((getattr(torch.optim, name), {}) for name in ("Adadelta", "Adamax", "ASGD", "RAdam", "Rprop")),
    (torch.optim.Adagrad, {"initial_accumulator_value": 0.1}),
    (torch.optim.Adam, {"amsgrad": True}),
    (torch.optim.AdamW, {"fused": True}),
    (torch.optim.RMSprop, {"centered": True, "momentum": 0.5}),
    (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3, "lr": 0.1}),
    (transformers.optimization.Adafactor, {}),
    (CountsInItsGroup, {}),
]


@pytest.mark.parametrize(("ranks", "keywords"), [(1, {}), (2, {"zero": 3})])
def test_each_class_gives_its_own_result(ranks, keywords):
    def run():
        for cls, arguments in CLASSES:
            torch.manual_seed(0)
            model, batches = models.mlp(), models.points(6)
            step = fmpt.build_step(models.mse, optimizer=optim.from_torch(cls, **arguments), **keywords)
            state = step.init(model)
            start = fmpt.state_dict(state)
            for batch in batches:
                state, _ = step(state, step.shard(batch))
            want, _ = plain(model, models.mse, batches, lambda weights: cls(weights, **arguments))  # noqa: B023
            assert distance(fmpt.state_dict(state), trained(want), start) < 1e-3, cls

    on(ranks, run)


def test_a_rate_may_start_at_zero_and_the_classes_that_fmpt_has_are_fused():
    step = fmpt.build_step(models.mse, optimizer=optim.from_torch(CountsInItsGroup, lr=lambda step: 0.1 * step))
    first = step.init(models.mlp())
    second, _ = step(first, models.points(1)[0])
    third, _ = step(second, models.points(1)[0])
    assert torch.equal(first.master["0.bias"], second.master["0.bias"])
    assert not torch.equal(third.master["0.bias"], second.master["0.bias"])
    assert repr(optim.from_torch(torch.optim.AdamW, lr=0.1, foreach=True)) == repr(optim.adamw(0.1))


@pytest.mark.parametrize(
    ("cls", "arguments", "words"),
    [
        (torch.optim.LBFGS, {}, "LBFGS needs a closure"),
        (NeedsAClosure, {}, "NeedsAClosure .* without a closure: give me"),
        (SharesANorm, {}, "SharesANorm gives another result"),
        (HidesACount, {}, "HidesACount gives another result"),
        (torch.optim.SparseAdam, {}, "SparseAdam .* dense gradient"),
        (torch.optim.RAdam, {"beta": 1}, "RAdam .* 'beta'"),
        (torch.optim.RAdam, {"betas": (2.0, 0.9)}, "RAdam .* Invalid beta"),
    ],
)
def test_refusals_name_the_class(cls, arguments, words):
    with pytest.raises(fmpt.ConfigError, match=words):
        optim.from_torch(cls, **arguments)


def test_a_weight_that_a_class_cannot_take_is_named():
    for optimizer in (optim.from_torch(torch.optim.Muon), optim.muon()):
        with pytest.raises(fmpt.ConfigError, match=r"Muon .* 0\.bias"):
            fmpt.build_step(models.mse, optimizer=optimizer).init(models.mlp())

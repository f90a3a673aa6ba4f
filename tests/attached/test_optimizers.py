"""A script's optimizers under `fmpt.attach`, against the same script in plain PyTorch."""

import collections
import copy
import io
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fmpt
from tests import models
from tests.oracle import distance
from tests.ranks import on

BATCHES = models.points(3, 12)


class Loop:
    """What differs between a plain script and an attached one. Every rank has the same rows."""

    def __init__(self, keywords=None):
        torch.manual_seed(0)
        self.model, self.keywords, self.attached = models.mlp(), keywords, None
        self.seen, self.batches, self.scale = [], 0, 1

    def use(self, *given):
        if self.attached:
            self.attached.optimizers = list(given)
        elif self.keywords is not None:
            self.attached = fmpt.attach(self.model, list(given), **self.keywords)
        return given[0]

    def call(self, function, batch=None):
        return self.attached.run(function, batch) if self.attached else function(batch)

    def backward(self):
        def run(batch):
            loss = models.mse(self.model, batch) * self.scale
            loss.backward()
            return loss.detach()

        self.batches += 1
        return self.call(run, BATCHES[self.batches % 3])

    def train(self, optimizer, steps=2):
        for _ in range(steps):
            self.model.zero_grad()
            self.backward()
            optimizer.step()

    def see(self, *values):
        self.seen += [each.detach().float().norm().item() if torch.is_tensor(each) else each for each in values]

    def detach(self):
        if self.attached:
            self.attached.detach()

    def reattach(self):
        if self.attached:
            self.attached.reattach()


SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def two_groups(model, **first):
    return [{"params": model[0].parameters(), "lr": 0.03, **first}, {"params": model[2:].parameters()}]


def adamw(loop):
    return loop.use(AdamW(two_groups(loop.model), 0.01))


@script
def steps_twice_skips_steps_and_keeps_gradients(loop):
    optimizer = adamw(loop)
    optimizer.step()
    loop.see(len(optimizer.state))
    loop.backward(), optimizer.step(), optimizer.step()
    loop.backward(), loop.backward(), optimizer.step()
    optimizer.zero_grad(set_to_none=False), optimizer.step()
    optimizer.zero_grad(), optimizer.step()
    loop.see(loop.model[0].bias.grad is None, optimizer.state[loop.model[0].bias]["step"])


@script
def hooks_closures_and_schedulers(loop):
    optimizer = SGD(two_groups(loop.model, momentum=0), 0.1, momentum=0.9)
    early = lr_scheduler.StepLR(optimizer, 1, 0.9)
    optimizer.register_step_pre_hook(lambda own, args, kwargs: loop.see("pre", own is optimizer))
    loop.use(optimizer)
    late = lr_scheduler.ExponentialLR(optimizer, 0.8)
    optimizer.register_step_post_hook(lambda own, args, kwargs: loop.see("post", len(own.state)))
    with register_optimizer_step_pre_hook(lambda *args: loop.see("global")):
        for _ in range(2):
            optimizer.zero_grad()
            loop.see(optimizer.step(closure=loop.backward))
            early.step(), late.step()
    optimizer.param_groups[0]["momentum"] = 0.5
    loop.train(optimizer)


@script
def steps_inside_a_call(loop):
    def both(batch):
        for _ in range(2):
            optimizer.zero_grad()
            models.mse(loop.model, batch).backward()
            optimizer.step()
            optimizer.param_groups[0]["maximize"] = not optimizer.param_groups[0]["maximize"]

    optimizer = adamw(loop)
    loop.call(both, BATCHES[0])
    loop.train(optimizer)


@script
def reads_and_edits_the_state(loop):
    optimizer, (first, bias, second, *_) = adamw(loop), loop.model.parameters()
    loop.train(optimizer)
    entry = optimizer.state[first]
    step, mean = entry["step"], entry["exp_avg"]
    loop.see(sorted(entry), len(optimizer.state), mean, mean.shape)
    mean.mul_(0.5)
    entry["note"] = "kept"
    optimizer.state[bias]["step"].zero_()
    optimizer.state[second]["exp_avg"] = torch.full((16, 16), 0.01)
    optimizer.state[second]["exp_avg_sq"] = optimizer.state[second]["exp_avg_sq"] * 4
    optimizer.state[second]["step"] = torch.tensor(7.0)
    loop.train(optimizer)
    loop.see(step, mean, entry["exp_avg_sq"], optimizer.state[first]["note"], optimizer.state[bias]["step"])


@script
def drops_the_state_and_puts_it_back(loop):
    optimizer, (first, bias, *_) = adamw(loop), loop.model.parameters()
    loop.train(optimizer)
    del optimizer.state[bias]
    taken = optimizer.state.pop(first)
    loop.train(optimizer, 1)
    optimizer.state[first] = taken
    loop.train(optimizer, 1)
    earlier, optimizer.state = optimizer.state, collections.defaultdict(dict)
    loop.train(optimizer, 1)
    optimizer.state = earlier
    loop.train(optimizer, 1)
    optimizer.state.clear()
    loop.train(optimizer, 1)


@script
def saves_and_loads_between_backward_and_step(loop):
    optimizer = adamw(loop)
    optimizer.register_state_dict_post_hook(lambda own, saved: saved | {"mine": len(saved["state"])})
    optimizer.register_load_state_dict_pre_hook(lambda own, saved: loop.see(saved["mine"], len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda own: loop.see(len(own.state)))
    loop.train(optimizer)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    loop.train(optimizer)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loop.see(sorted(saved), saved["state"][2]["exp_avg"], saved["state"][2]["step"])
    loop.backward(), optimizer.load_state_dict(saved), optimizer.step()


@script
def freezes_in_turns_and_in_mid_accumulation(loop):
    loop.model[2].requires_grad_(False)
    optimizer = adamw(loop)
    for frozen in (2, 0, 4):
        for at in (0, 2, 4):
            loop.model[at].requires_grad_(at != frozen)
        loop.train(optimizer, 3)
    loop.backward()
    loop.model[4].requires_grad_(True), loop.model[0].requires_grad_(False)
    loop.backward(), optimizer.step()


@script
def replaces_the_optimizer_and_brings_it_back(loop):
    old = adamw(loop)
    loop.train(old)
    loop.train(adamw(loop))
    loop.train(loop.use(SGD(loop.model[2:].parameters(), 0.1, momentum=0.9)))
    loop.train(loop.use(old))


@script
def has_several_optimizers_that_share_weights(loop):
    first, second = Adam(loop.model[:3].parameters(), 0.01), SGD(loop.model[4].parameters(), 0.1, momentum=0.9)
    shared = Adam(loop.model[2].parameters(), 0.02)
    loop.use(first, second, shared)
    for optimizer in (first, first, first, second, shared, first, shared):
        loop.backward(), optimizer.step(), optimizer.zero_grad()


@script
def adds_moves_and_changes_groups(loop):
    optimizer = loop.use(Adam(loop.model[0].parameters(), 0.01))
    loop.train(optimizer)
    loop.backward()
    optimizer.add_param_group({"params": loop.model[2].parameters(), "lr": 0.03, "weight_decay": 0.1})
    optimizer.step()
    first, second = optimizer.param_groups
    first["params"][0], second["params"][0] = second["params"][0], first["params"][0]
    loop.train(optimizer)
    left_out = first["params"].pop()
    second["maximize"] = True
    loop.train(optimizer)
    first["params"].append(left_out)
    second["maximize"] = False
    loop.train(optimizer)


@script
def has_a_parameter_outside_the_model(loop):
    loop.scale = nn.Parameter(torch.tensor(2.0, device=fmpt_device()))
    optimizer = loop.use(AdamW([loop.scale, *loop.model.parameters()], 0.01))
    for _ in range(3):
        loop.backward(), optimizer.step(), optimizer.zero_grad()
    loop.see(loop.scale, optimizer.state[loop.scale]["exp_avg"], len(optimizer.state_dict()["state"]))


def fmpt_device():
    return torch.device("cpu")


@script
def goes_on_after_detach(loop):
    optimizer = adamw(loop)
    schedule = lr_scheduler.StepLR(optimizer, 1, 0.9)
    loop.train(optimizer), schedule.step(), loop.detach()
    loop.see(optimizer.state[loop.model[0].weight]["exp_avg"])
    loop.model.zero_grad(), models.mse(loop.model, BATCHES[0]).backward(), optimizer.step()
    loop.reattach(), loop.train(optimizer)


class Layerwise(torch.optim.Optimizer):
    """Reads a key that only some groups have, a mark on weights, and an attribute that is in no group."""

    def __init__(self, weights, lr, half=False):
        super().__init__(weights, {"lr": lr})
        self.factor = 0.5 if half else 1

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and closure()
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight)).lerp_(weight.grad, 0.5)
                ratio = weight.norm() / mean.norm() / 10 if group.get("adapt") else 1
                weight -= group["lr"] * self.factor * getattr(weight, "boost", 1) * ratio * mean
        return loss


class Clipping(torch.optim.Optimizer):
    """Shares a statistic between weights."""

    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self, closure=None):
        loss = closure and closure()
        weights = [each for group in self.param_groups for each in group["params"] if each.grad is not None]
        nn.utils.clip_grad_norm_(weights, 0.05)
        for weight in weights:
            weight.data = weight.data - weight.grad
        return loss


class Averaging(torch.optim.Optimizer):
    """Counts in its groups, and has other weights for evaluation, as schedule-free optimizers do."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1, "k": 0})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and closure()
        for group in self.param_groups:
            group["k"] += 1
            for weight in group["params"]:
                z = self.state[weight].setdefault("z", weight.clone()).sub_(weight.grad, alpha=group["lr"])
                weight.lerp_(z, 1 / group["k"])
        return loss

    @torch.no_grad()
    def eval(self):
        for weight, state in self.state.items():
            weight.lerp_(state["z"], -0.5)


@script
def reads_keys_of_groups_and_marks_on_weights(loop):
    loop.model[2].weight.boost = 3
    optimizer = loop.use(Layerwise(two_groups(loop.model, adapt=True), 0.1, half=True))
    loop.train(optimizer)
    optimizer.state[loop.model[2].weight]["mean"].neg_()
    loop.model[4].weight.boost = 2
    loop.train(optimizer)


@script
def shares_a_statistic_between_weights(loop):
    loop.train(loop.use(Clipping(loop.model.parameters())))
    loop.see(loop.model[0].weight.grad)


@script
def counts_in_its_groups_and_changes_weights_to_evaluate(loop):
    optimizer = loop.use(Averaging(loop.model.parameters()))
    loop.train(optimizer, 3)
    loop.see(optimizer.param_groups[0]["k"])
    optimizer.eval()


@script
def overrides_step_and_zero_grad(loop):
    class Noting(AdamW):
        def step(self, closure=None):
            loop.see("step")
            loop.model[0].weight.grad = None
            return super().step(closure)

        def zero_grad(self):
            loop.see("zero_grad")
            super().zero_grad()

    optimizer = loop.use(Noting(loop.model.parameters(), 0.01))
    for _ in range(2):
        loop.backward(), optimizer.step(), optimizer.zero_grad()


@script
def wraps_step_on_the_object(loop):
    optimizer = Adam(loop.model.parameters(), 0.01)
    inner = optimizer.step
    optimizer.step = lambda: (loop.see("wrapper"), inner())
    loop.train(loop.use(optimizer))


@script
def evaluates_its_closure_several_times(loop):
    def closure():
        optimizer.zero_grad()
        loop.batches = 0
        return loop.backward()

    optimizer = loop.use(torch.optim.LBFGS(loop.model.parameters(), 0.5, max_iter=3))
    loop.see(optimizer.step(closure), optimizer.step(closure))


@script
def computes_its_own_rate(loop):
    optimizer = transformers.Adafactor(loop.model.parameters(), lr=None, relative_step=True)
    schedule = transformers.optimization.AdafactorSchedule(optimizer)
    loop.train(loop.use(optimizer)), schedule.step()
    loop.see(float(schedule.get_last_lr()[0]), optimizer.state[loop.model[0].bias]["step"])
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    loop.train(optimizer)


@script
def starts_with_a_state(loop):
    optimizer = loop.use(torch.optim.Adagrad(two_groups(loop.model), 0.1, initial_accumulator_value=0.1))
    loop.train(optimizer)
    optimizer.state[loop.model[2].weight]["sum"].fill_(1)
    loop.train(optimizer)


def outcome(function, keywords=None):
    loop = Loop(keywords)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "No gradient has reached|Detected call of|Seems like")
        function(loop)
    loop.detach()
    return loop.model.state_dict(), loop.seen


def assert_as_plain(function, keywords, tolerance=2e-4):
    (want, wanted), (got, seen) = outcome(function), outcome(function, keywords)
    assert distance(got, want, Loop().model.state_dict()) < tolerance
    assert seen == [pytest.approx(each, rel=tolerance) if type(each) is float else each for each in wanted]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_on_one_rank(name):
    assert_as_plain(SCRIPTS[name], {})


LAYOUTS = {
    "level 0": {},
    "level 1": {"zero": 1},
    "level 2": {"zero": 2},
    "level 3": {"zero": 3},
    "tp": {"tp": 2},
    "offload": {"zero": 2, "offload": True},
    "no donation": {"zero": 3, "donate": False},
}


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sweep(every=4)
def test_a_script_on_two_ranks(name, layout):
    on(2, assert_as_plain, SCRIPTS[name], LAYOUTS[layout])

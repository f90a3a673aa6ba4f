"""A script's optimizers under `fmpt.attach`, against the same script in plain PyTorch."""

import collections
import copy
import io
import pickle
import warnings

import optree
import pytest
import torch
import transformers
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fmpt
from fmpt.attached.optimizers import moments, optimizers
from tests import models
from tests.oracle import distance
from tests.ranks import on, rank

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
    saved = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    loop.see(sorted(saved), saved["state"][2]["exp_avg"], saved["state"][2]["step"])
    loop.backward(), optimizer.load_state_dict(saved), optimizer.step()
    copied = copy.deepcopy(optimizer)
    loop.train(optimizer, 1)
    loop.see(*copied.state[copied.param_groups[1]["params"][0]].values())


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
    first["lr"], second["lr"] = 0, -0.01
    loop.train(optimizer, 1)


@script
def has_a_parameter_outside_the_model(loop):
    loop.scale = nn.Parameter(torch.tensor(2.0))
    optimizer = loop.use(AdamW([loop.scale, *loop.model.parameters()], 0.01))
    for _ in range(3):
        loop.backward(), optimizer.step(), optimizer.zero_grad()
    loop.see(loop.scale, optimizer.state[loop.scale]["exp_avg"], len(optimizer.state_dict()["state"]))


@script
def has_a_scaler_of_its_own(loop):
    optimizer, scaler = loop.use(Adam(loop.model.parameters(), 0.01, eps=0.1, fused=True)), torch.GradScaler("cpu", 8)
    loop.scale = scaler.scale(torch.ones(()))
    for _ in range(2):
        loop.backward(), scaler.step(optimizer), scaler.update(), optimizer.zero_grad()


@script
def lists_a_weight_twice(loop):
    loop.train(loop.use(SGD([*loop.model.parameters(), loop.model[2].weight], 0.1)))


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


class Sharpness(torch.optim.Optimizer):
    """Steps another optimizer outside its own `step`, as SAM does, and leaves `Optimizer.__init__` out."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, {}

    @torch.no_grad()
    def climb(self, sign):
        for weight in self.param_groups[0]["params"]:
            if sign > 0:
                self.state[weight] = {"offset": 0.1 * weight.grad}
            weight.add_(self.state[weight]["offset"], alpha=sign)


@script
def steps_an_optimizer_inside_another(loop):
    optimizer = loop.use(Sharpness(Adam(loop.model.parameters(), 0.01)))
    for _ in range(2):
        loop.backward(), optimizer.climb(1), optimizer.inner.zero_grad()
        loop.backward(), optimizer.climb(-1), optimizer.inner.step(), optimizer.inner.zero_grad()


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
        warnings.filterwarnings("ignore", "optimizer contains a parameter group with duplicate")
        function(loop)
    loop.detach()
    return loop.model.state_dict(), loop.seen


def assert_as_plain(function, keywords, tolerance=2e-4):
    (want, wanted), (got, seen) = outcome(function), outcome(function, keywords)
    assert distance(got, want, Loop().model.state_dict()) < tolerance
    assert seen == [pytest.approx(each, rel=tolerance) if type(each) is float else each for each in wanted]


@pytest.mark.any_device
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_on_one_rank(name):
    assert_as_plain(SCRIPTS[name], {})


LAYOUTS = {
    "zero0": {},
    "zero1": {"zero": 1},
    "zero2": {"zero": 2},
    "zero3": {"zero": 3},
    "tp": {"tp": 2},
    "pp": {"pp": 2},
    "offload": {"zero": 2, "offload": True},
}


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sweep(every=6)
def test_a_script_on_two_ranks(name, layout):
    on(2, assert_as_plain, SCRIPTS[name], LAYOUTS[layout])


# An optimizer for each route: a kernel, one weight at a time where the state is sharded, and its own step.
ROUTES = {
    "kernel": lambda model: AdamW(model.parameters(), 0.01, eps=1e-3),
    "by weight": lambda model: Layerwise(two_groups(model, adapt=True), 0.1),
    "own": lambda model: Averaging(model.parameters()),
}


@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "zero"), [(1, 0), (2, 2)])
def test_each_route_clips_skips_an_overflow_and_refreshes_16_bit_weights(ranks, zero):
    def run():
        for make in ROUTES.values():
            plain, loop = Loop(), Loop({"amp": fmpt.amp("fp16", init_scale=256), "clip": 0.2, "zero": zero})
            wanted, optimizer = make(plain.model), loop.use(make(loop.model))
            for at in range(5):
                loop.scale = 1e6 if at in (1, 2) else 1
                optimizer.zero_grad()
                if at % 2:
                    loop.backward(), optimizer.step()
                else:
                    optimizer.step(loop.backward)
                wanted.zero_grad(), plain.backward(), nn.utils.clip_grad_norm_(plain.model.parameters(), 0.2)
                assert bool(loop.attached.metrics.skipped) == (at in (1, 2))
                if at not in (1, 2):
                    wanted.step()
            assert (loop.attached.state.step, loop.attached.state.calls) == (3, 5)
            with pytest.raises(fmpt.ConfigError, match="SGD steps an attached model's weights"):
                SGD(loop.model.parameters()).step()
            found = loop.call(lambda batch, model=loop.model: model(batch["x"]).detach().cpu(), BATCHES[0])
            torch.testing.assert_close(found.float(), plain.model(BATCHES[0]["x"]), atol=3e-3, rtol=0)
            loop.detach()
            assert distance(loop.model.state_dict(), plain.model.state_dict(), Loop().model.state_dict()) < 1e-2

    on(ranks, run)


@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [(1, {}), (2, {"zero": 3}), (2, {"zero": 1, "compact": True}), (2, {"offload": True})],
    ids=str,
)
@pytest.mark.sweep(every=2)
def test_a_16_bit_model_resumes_to_the_same_bits(ranks, keywords):
    def run():
        for make in ROUTES.values():
            first, second = Loop(keywords), Loop(keywords)
            optimizer = first.use(make(first.model.bfloat16()))
            first.train(optimizer, 3)
            torch.save(first.attached.optimizer_state_dict(), file := io.BytesIO())
            second.model.bfloat16().load_state_dict(fmpt.state_dict(first.attached.state))
            resumed = second.use(make(second.model))
            resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            first.train(optimizer), second.train(resumed)
            got, want = fmpt.state_dict(second.attached.state), fmpt.state_dict(first.attached.state)
            torch.testing.assert_close(got, want, rtol=0, atol=0)

    on(ranks, run)


def test_moments_stay_sharded_or_encoded_and_can_be_edited_there():
    def run():
        for optimizer_of, key in [(ROUTES["kernel"], "exp_avg"), (ROUTES["by weight"], "mean")]:
            loop = Loop({"zero": 2, "amp": "bf16", "compact": True})
            optimizer, weight = loop.use(optimizer_of(loop.model)), loop.model[2].weight
            loop.train(optimizer)
            held = loop.attached.state.opt_state[key]
            assert sum(map(len, held.buckets)) < sum(bucket.size for bucket in held.layout.trainable)
            before = optimizer.state_dict()["state"]
            optimizer.state[weight][key].mul_(-2)
            optimizer.state[loop.model[0].weight][key] = torch.zeros(16, 6)
            after = optimizer.state_dict()["state"]
            assert before[2][key].any() and before[0][key].any() and not after[0][key].any()
            assert torch.equal(after[2][key], -2 * before[2][key]) and torch.equal(after[4][key], before[4][key])

    on(2, run)


def test_moments_that_do_not_fit_stay_sharded_until_they_are_attached_again():
    def leaves_and_comes_back(loop):
        optimizer = adamw(loop)
        loop.train(optimizer), loop.train(adamw(loop)), loop.train(loop.use(optimizer)), loop.detach()
        if loop.attached:
            with pytest.raises(fmpt.StateError, match=r"exp_avg for 0\.bias was left sharded"):
                optimizer.state[loop.model[0].bias]["exp_avg"].sum()
            with pytest.raises(fmpt.StateError, match="left sharded"):
                torch.save(optimizer.state_dict(), io.BytesIO())
        loop.reattach(), loop.train(optimizer), loop.detach()
        optimizer.param_groups[0]["maximize"] = True
        loop.reattach(), loop.train(optimizer)

    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(moments, "_SHARE_OF_FREE_MEMORY", 0)
            assert_as_plain(leaves_and_comes_back, {"zero": 3})

    on(2, run)


def test_only_all_ranks_together_can_save_sharded_moments():
    def run():
        loop = Loop({"zero": 1})
        loop.train(optimizer := adamw(loop))
        with pytest.raises(fmpt.Error, match=r"optimizer\.state_dict"):
            loop.backward() if rank() else optimizer.state_dict()

    on(2, run)


def test_a_large_optimizer_that_cannot_be_sharded_says_why():
    def run():
        for make, cause in [(Clipping, "shares a statistic"), (Averaging, "changes its groups")]:
            loop = Loop({"zero": 1})
            with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match=cause):
                patch.setattr(optimizers, "_WORTH_A_WARNING", 0)
                loop.use(make(loop.model.parameters()))

    on(2, run)


def test_copies_of_an_attached_optimizer_are_ordinary_ones():
    plain, loop = Loop(), Loop({"amp": None})
    wanted, optimizer = adamw(plain), adamw(loop)
    plain.train(wanted), loop.train(optimizer)
    pair = loop.model, optimizer
    copies = [copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))]
    loop.train(optimizer, 3), plain.train(wanted, 1)
    for model, copied in copies:
        assert type(copied.state) is collections.defaultdict and {type(each) for each in copied.state.values()} == {
            dict
        }
        models.mse(model, BATCHES[0]).backward(), copied.step()
        torch.testing.assert_close(model.state_dict(), plain.model.state_dict())


def test_without_donation_no_route_changes_an_earlier_state():
    for make in ROUTES.values():
        loop = Loop({"donate": False})
        loop.train(optimizer := loop.use(make(loop.model)))
        earlier = loop.attached.state
        copied = copy.deepcopy(earlier)
        loop.train(optimizer)
        assert are_equal(earlier, copied) and not are_equal(earlier.master, loop.attached.state.master)


def are_equal(first, second):
    return all(optree.tree_leaves(optree.tree_map(torch.equal, first, second, namespace="fmpt"), namespace="fmpt"))


def test_bitsandbytes_runs_itself():
    def in_8_bits(loop):
        optimizer = loop.use(bitsandbytes.optim.AdamW8bit(loop.model.parameters(), 0.01, min_8bit_size=64))
        loop.train(optimizer)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        loop.train(optimizer)
        loop.see(optimizer.state[loop.model[2].weight]["state1"].dtype)

    bitsandbytes = pytest.importorskip("bitsandbytes")
    assert_as_plain(in_8_bits, {})


def test_a_wrapper_of_accelerates_is_seen_through():
    def wrapped(loop):
        optimizer = AdamW(loop.model.parameters(), 0.01)
        before = loop.use(accelerate.optimizer.AcceleratedOptimizer(optimizer))
        loop.train(before)
        loop.train(accelerate.optimizer.AcceleratedOptimizer(optimizer))  # which saves and loads its state
        if loop.attached:
            assert "exp_avg" in loop.attached.state.opt_state

    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    try:
        assert_as_plain(wrapped, {})
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


def test_a_stored_checkpoint_with_flat_keys_loads():
    loop = Loop({})
    optimizer = loop.use(Averaging(loop.model[4].parameters()))
    own = {"z": torch.ones(3), "own.k": torch.tensor(4), "pair.0": torch.ones(1), "pair.1": torch.zeros(1)}
    ours = {"step": 4, "calls": 5, "rng": 6, "counts": {0: 0, 1: 4}, "masters": {}}
    groups = [{"lr": 0.1, "k": 0, "params": [0, 1]}]
    loop.attached.load_optimizer_state_dict({"state": {1: own}, "param_groups": groups, "fmpt": ours})
    assert optimizer.state[loop.model[4].bias]["pair"] == [1, 0]
    assert (optimizer.param_groups[0]["k"], loop.attached.state.step, loop.attached.state.calls) == (4, 4, 5)


def test_state_that_does_not_fit_is_named_and_the_model_still_detaches():
    loop = Loop({})
    loop.train(optimizer := adamw(loop))
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][2]["exp_avg"] = torch.zeros(3)
    del optimizer.state[loop.model[0].bias]["exp_avg_sq"]
    with pytest.raises(fmpt.StateError, match=r"0\.bias has no exp_avg_sq of shape \[16\]"):
        optimizer.step()
    loop.detach(), loop.reattach()
    with pytest.raises(fmpt.CheckpointError, match=r"no exp_avg of shape \[16, 16\] for 2\.weight"):
        optimizer.load_state_dict(saved)
    with pytest.raises(fmpt.ConfigError, match="SparseAdam needs sparse gradients"):
        loop.use(torch.optim.SparseAdam(loop.model.parameters()))
    with pytest.raises(fmpt.ConfigError, match="by position"):
        fmpt.attach(models.mlp(), optimizer=optimizer)


def test_a_weight_that_never_gets_a_gradient_draws_a_warning():
    loop = Loop({})
    loop.model.idle = nn.Parameter(torch.ones(2))
    with pytest.warns(UserWarning, match="No gradient has reached idle in 2"):
        loop.train(loop.use(SGD(loop.model.parameters())))


def test_a_state_that_no_script_holds_is_not_kept_up(monkeypatch):
    loop = Loop({})
    loop.train(optimizer := adamw(loop))
    assert len(optimizer.state_dict()["state"]) == 6
    loop.train(optimizer, 1)
    monkeypatch.setattr(moments.Moments, "_counts", None)  # which would wait for a GPU
    loop.train(optimizer)

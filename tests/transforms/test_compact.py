import copy
import functools

import pytest
import torch
from torch import nn

import fmpt
from fmpt import optim
from tests import models
from tests.oracle import distance, same_bits, tree_map
from tests.ranks import on

FP16 = fmpt.amp("fp16", init_scale=2**10)
ADAMW = optim.adamw(1e-3, eps=1e-4)  # with a small eps, Adam magnifies the rounding of 16-bit gradients to 5%
build = functools.partial(fmpt.build_step, models.own_loss, optimizer=ADAMW, weight=fmpt.count_tokens, clip=1.0)


def model():
    torch.manual_seed(0)
    return models.gpt2().half().float()  # an eighth of these lie just between two bf16 values


def run(step, state=None, batches=slice(4)):
    state = step.init(model(), seed=0) if state is None else state
    for batch in models.text(6, rows=4)[batches]:
        state, metrics = step(state, step.shard(batch))
        assert not metrics.skipped
    return state


@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [
        (1, {}),
        (1, {"offload": True, "donate": True}),
        pytest.param(2, {"zero": 1}, marks=pytest.mark.long),
        (3, {"zero": 3, "donate": True}),
        (2, {"tp": 2}),
    ],
)
def test_32_bits_under_bf16_change_no_bit_and_fewer_change_little(ranks, keywords):
    def compare():
        plain = run(build(amp="bf16", **keywords))
        assert same_bits(run(build(fmpt.compact(32, 32), amp="bf16", **keywords)), plain)
        for amp, want in [("bf16", plain), (FP16, run(build(amp=FP16, **keywords)))]:
            small = run(build(amp=amp, compact=True, **keywords))
            assert distance(fmpt.state_dict(small), fmpt.state_dict(want), model().state_dict()) < 0.02

    on(ranks, compare)


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
def test_on_a_gpu(offload):
    def two_steps(*transforms):
        step = fmpt.build_step(models.mse, *transforms, amp="bf16", offload=offload, donate=True)
        torch.manual_seed(0)
        state = step.init(models.mlp(), seed=0)
        start = fmpt.state_dict(state)
        for batch in [*models.points(2), models.poisoned(models.points(1)[0])]:
            state, _ = step(state, batch)
        return fmpt.state_dict(state), start

    want, start = two_steps()
    assert same_bits(two_steps(fmpt.compact(32, 32))[0], want)
    assert distance(two_steps(fmpt.compact())[0], want, start) < 0.05


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.lion(),
        optim.sgd(0.1, 0.9),
        optim.lamb(),
        optim.adafactor(),
        optim.from_torch(torch.optim.RMSprop, lr=1e-3),
    ],
    ids=lambda optimizer: optimizer.name,
)
def test_other_optimizers(optimizer):
    small, want = (run(build(amp="bf16", compact=compact, optimizer=optimizer)) for compact in (True, False))
    assert distance(fmpt.state_dict(small), fmpt.state_dict(want), model().state_dict()) < 0.15
    assert fmpt.memory(small).total < 0.6 * fmpt.memory(want).total


@pytest.mark.parametrize("amp", ["bf16", FP16], ids=["bf16", "fp16"])
def test_copies_skips_and_checkpoints_keep_every_bit(amp, tmp_path):
    def check():
        step = build(amp=amp, compact=True, zero=2)
        state = run(step, batches=slice(2))
        want = run(step, state, slice(2, 4))
        plain, other = build(amp=amp, zero=3), build(amp=amp, compact=True, zero=3, offload=True)
        fmpt.save(state, tmp_path / "compact", background=True).wait()
        fmpt.save(fmpt.load(tmp_path / "compact", plain.init(model())), tmp_path / "plain")
        for copied in [
            copy.deepcopy(state),
            tree_map(torch.clone, state),
            state.replace(master=dict(state.master), opt_state=tree_map(torch.clone, state.opt_state)),
            step.init(plain.init(other.init(state))),
            fmpt.load(tmp_path / "plain", state),
        ]:
            after = run(step, copied, slice(2, 4))
            assert same_bits(after, want) and fmpt.memory(after).bytes.keys() == fmpt.memory(want).bytes.keys()
        spoilt = fmpt.Transform("spoil", adjust=lambda inner, state, grads: grads.times(torch.tensor(torch.nan)))
        after, metrics = build(spoilt, amp=amp, compact=True, zero=2)(state, step.shard(models.text(1)[0]))
        assert metrics.skipped and same_bits([after.master, after.opt_state], [state.master, state.opt_state])

    on(2, check)


def test_a_transform_that_changes_the_masters():
    def update(inner, state, grads):
        new = inner(state, grads)
        return new.replace(master=tree_map(lambda weight: weight.clamp(-0.02, 0.02), new.master))

    clamp = fmpt.Transform("clamp", update=update)
    got, want = (run(build(clamp, *more, amp="bf16", donate=True)) for more in ([fmpt.compact(32, 32)], []))
    assert same_bits(got, want) and got.params["transformer.wte.weight"].max() < 0.021


@pytest.mark.parametrize(
    ("amp", "compact", "each"),
    [("bf16", True, 5.125), (FP16, fmpt.compact(32, 32), 12.125), (None, fmpt.compact(master=32), 6.125)],
)
def test_bytes_held_and_planned(amp, compact, each):
    layer = nn.Linear(1024, 1024, bias=False)
    state = fmpt.build_step(models.mse, amp=amp, compact=compact).init(layer)
    assert fmpt.memory(state).total / 2**20 == pytest.approx(each, abs=0.03)
    assert fmpt.plan(layer, amp=amp, compact=compact).settings[0].state / 2**20 == each + 4


def test_without_16_bits_it_is_refused_and_check_sees_through_it():
    for compact in (True, fmpt.compact(32, 32)):
        with pytest.raises(fmpt.ConfigError, match=r"compact .* amp="):
            build(compact=compact).init(model())
    assert fmpt.check(build(amp=FP16, compact=True), model(), models.text(1)[0]).ok

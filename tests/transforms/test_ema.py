"""The moving average is torch's `AveragedModel`, wherever the state goes."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fmpt
from tests import models
from tests.oracle import same_bits
from tests.ranks import on

DECAY = 0.7
BATCHES = models.points(4)


def fresh():
    torch.manual_seed(0)
    return models.mlp()


def build(decay=DECAY, **keywords):
    return fmpt.build_step(models.mse, fmpt.ema(decay), optimizer=fmpt.optim.sgd(0.3), **keywords)


def torchs_average():
    average = AveragedModel(fresh(), multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    average.update_parameters(fresh())
    return average


def follow(average, state):
    model = fresh()
    model.load_state_dict(fmpt.state_dict(state))
    average.update_parameters(model)


def assert_is(average, state):
    torch.testing.assert_close(fmpt.state_dict(fmpt.averaged(state)), dict(average.module.state_dict()))


@pytest.mark.any_device
def test_it_is_torchs_under_every_layout_and_a_skipped_step_leaves_it():
    def run():
        for keywords in (
            {},
            {"zero": 1, "amp": "bf16", "donate": True},
            {"zero": 2, "offload": True, "donate": True},
            {"zero": 3, "donate": True},
            {"zero": 3, "amp": "bf16", "compact": True},
            {"tp": 2},
            {"pp": fmpt.pipeline(2, blocks=["0", "2"]), "donate": True},
        ):
            step, average = build(**keywords), torchs_average()
            state = step.init(fresh())
            for batch in BATCHES:
                state, _ = step(state, step.shard(batch))
                follow(average, state)
                before = copy.deepcopy(state).extras
                state, metrics = step(state, step.shard(models.poisoned(batch)))
                assert metrics.skipped and same_bits(before, state.extras), keywords
            assert_is(average, state)

    on(2, run)


def test_it_goes_through_checkpoints_other_layouts_and_export(tmp_path):
    def run():
        step, average = build(zero=3), torchs_average()
        state = step.init(fresh())
        for other in (build(tp=2), build(zero=1, amp="bf16")):
            state, _ = step(state, step.shard(BATCHES[0]))
            follow(average, state)
            fmpt.save(state, tmp_path / "run")
            assert_is(average, fmpt.load(tmp_path / "run", like=other.init(fresh())))
            state = other.init(state)
            assert_is(average, state)
            step = other
        fmpt.export(fmpt.averaged(state), tmp_path / "model")
        torch.testing.assert_close(load_file(tmp_path / "model/model.safetensors"), dict(average.module.state_dict()))

    on(2, run)


def test_a_checkpoint_without_it_starts_it_at_its_own_weights(tmp_path):
    plain = fmpt.build_step(models.mse, optimizer=fmpt.optim.sgd(0.3))
    state, _ = plain(plain.init(fresh()), BATCHES[0])
    with pytest.raises(fmpt.StateError, match="no moving average"):
        fmpt.averaged(state)
    fmpt.save(state, tmp_path)
    for carried in (fmpt.load(tmp_path, like=build().init(fresh())), build().init(state)):
        assert same_bits(fmpt.averaged(carried).master, state.master)


def test_donation_reuses_its_memory_and_nothing_that_was_read_changes():
    step = build(donate=True, amp="bf16")
    state = step.init(fresh())
    kept, snapshot = state.extras["moving_average"], fmpt.averaged(state)
    addresses = [bucket.data_ptr() for bucket in kept.stored]
    state, _ = step(state, BATCHES[0])
    assert [bucket.data_ptr() for bucket in state.extras["moving_average"].stored] == addresses
    assert torch.equal(snapshot.master["0.weight"], fresh()[0].weight)
    with pytest.raises(fmpt.StateError, match="donated"):
        kept["0.weight"]


def test_a_schedule_is_read_at_the_step_before_the_update():
    step = build(lambda step: step / (step + 1))  # which gives the plain mean of all weights after an update
    state, average = step.init(fresh()), AveragedModel(fresh())
    for batch in BATCHES:
        state, _ = step(state, batch)
        follow(average, state)
    assert_is(average, state)


def test_fit_validates_it_and_refuses_another_decay(tmp_path):
    def scores(state):
        return {"loss": step.evaluate(fmpt.averaged(state), BATCHES[0]).loss}

    step, average = build(donate=True), torchs_average()
    options = {"checkpoint": tmp_path, "progress": False, "validation": scores, "validate_every": 1}
    _, history = fmpt.fit(
        step, step.init(fresh()), BATCHES, callbacks=[lambda run: follow(average, run.state)], **options
    )
    assert history["validation/loss"][-1] == pytest.approx(models.mse(average, BATCHES[0]).item())
    with pytest.raises(fmpt.CheckpointError, match="ema's decay"):
        fmpt.fit(build(0.9), step.init(fresh()), BATCHES, **options)


def test_memory_and_plan_count_it():
    state = build(amp="bf16").init(fresh())
    held = fmpt.memory(state).bytes
    with_it, without = (fmpt.plan(fresh(), ema=flag).settings[0].state for flag in (True, False))
    assert with_it - without == held["extras/moving_average", "fp32", "cpu"] > 0


def test_it_follows_an_attached_model():
    model, average = fresh(), torchs_average()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    attached = fmpt.attach(model, optimizer, fmpt.ema(DECAY))
    for batch in BATCHES:
        attached.backward(lambda batch: models.mse(model, batch), batch)
        attached.step()
        attached.detach()
        average.update_parameters(model)
        attached.reattach()
    assert_is(average, attached.state)

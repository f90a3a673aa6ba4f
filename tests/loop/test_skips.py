"""A run that does not learn says so."""

import tempfile

import pytest
import torch

import fmpt
from tests import models
from tests.laws.test_on_gpu import waits_a_step
from tests.oracle import same_bits
from tests.ranks import on

(GOOD,) = models.points(1)
BAD = models.poisoned(GOOD)
KINKED = {**GOOD, "y": GOOD["y"] * 0}  # its loss is finite, and its gradient is not


def loss_fn(model, batch):
    output = model(batch["x"]).float()
    return (output - batch["y"]).square().mean() + (output * batch["y"]).square().sum().sqrt()


def fitted(batches, amp=None, **options):
    torch.manual_seed(0)
    step = fmpt.build_step(loss_fn, amp=amp)
    return fmpt.fit(step, step.init(models.mlp()), batches, progress=False, **options)


@pytest.mark.any_device
@pytest.mark.parametrize("amp", [None, "bf16", "fp16"])
def test_a_short_run_that_mostly_skips_raises(amp):
    for batches, message in [
        ([BAD] * 6, "6 of the last 6 .* call 1 the loss itself was nan"),
        ([BAD], "1 of the last 1"),
        ([KINKED] * 4, "4 of the last 4 .* not the gradients"),
        ([GOOD, KINKED, KINKED] * 2, "4 of the last 6"),
    ]:
        with pytest.raises(fmpt.DivergedError, match=message):
            fitted(batches, amp)
    assert fitted([GOOD, GOOD, BAD] * 3, amp)[0].step >= 5


@pytest.mark.gpu(simulated=True)
def test_a_folder_and_skipped_steps_cost_no_wait_in_a_step(tmp_path):
    def train(steps):
        batches = [{key: values.cuda() for key, values in batch.items()} for batch in (GOOD, GOOD, BAD) * 2]
        fitted(batches, "fp16", steps=steps, checkpoint=tempfile.mkdtemp(dir=tmp_path))

    assert waits_a_step(train) == 0


def test_skips_that_a_lower_scale_cures_do_not_raise():
    state, history = fitted([GOOD] * 8, fmpt.amp("fp16", init_scale=2.0**40))
    assert state.step == 0 and history["skipped"] == [1] * 8
    with pytest.raises(fmpt.DivergedError):
        fitted([GOOD] * 8, fmpt.amp("fp16", loss_scale=2.0**40))


def test_batches_that_weigh_nothing_are_named():
    with pytest.raises(fmpt.DivergedError, match="weigh nothing"):
        fitted([{key: values[:0] for key, values in GOOD.items()}] * 3)


def test_a_long_run_raises_early_on_all_ranks_and_keeps_its_checkpoints_and_state(tmp_path):
    def run():
        step = fmpt.build_step(loss_fn, donate=True)
        state = step.init(models.mlp())
        options = {"shard": True, "checkpoint": tmp_path, "checkpoint_every": 60, "keep": 1, "progress": False}
        with pytest.raises(fmpt.DivergedError, match="75 of the last 100"):
            fmpt.fit(step, state, [GOOD, BAD, BAD, BAD], steps=10_000, **options)
        state = fmpt.recover(state)
        assert state.calls == 101 and state.step == 26 and same_bits(fmpt.load(tmp_path, state), state)
        assert fmpt.load(tmp_path / "checkpoint-000001", state).calls == 60
        assert fmpt.fit(step, state, [GOOD], steps=105, **options)[0].step == 30

    on(2, run)


def test_starting_again_does_not_hide_it_and_a_folder_without_an_update_does_not_block_the_mended_script(tmp_path):
    for name, batches in {"some": [GOOD, BAD, BAD, BAD], "none": [BAD] * 4}.items():
        for _ in range(2):
            with pytest.raises(fmpt.DivergedError):
                fitted(batches, checkpoint=tmp_path / name)
    assert same_bits(fitted([GOOD] * 4, checkpoint=tmp_path / "none")[0], fitted([GOOD] * 4)[0])

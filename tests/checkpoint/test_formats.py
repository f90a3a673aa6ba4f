"""A stored checkpoint of each format. Never write one again: add a new one for a new format."""

import json
from pathlib import Path

import pytest
import torch

import fmpt
from tests import models
from tests.oracle import same_bits
from tests.ranks import on, rank


def formulaic():
    """A model whose weights depend on no random generator, and are not exact in 16 bits."""
    model = models.mlp(width=8)
    for at, weight in enumerate(model.parameters()):
        weight.data = ((torch.arange(weight.numel()) * 37 + at) % 101 - 50).div(101).view_as(weight)
    return model


def counting_loss(model, batch):
    model.seen = torch.tensor([rank()])
    return models.mse(model, batch)


def expected_in(folder):
    return {name: torch.tensor(values) for name, values in json.loads((folder / "expected.json").read_text()).items()}


@pytest.mark.any_device
def test_the_checkpoint_of_format_1_still_loads():
    """It was written by 4 ranks with fp16, zero=2 and tp=2."""
    folder = Path(__file__).with_name("format1")
    model = models.mlp(torch.nn.BatchNorm1d(4), width=4)
    model[0].bias.requires_grad_(False)
    state = fmpt.load(folder, like=fmpt.build_step(models.mse, amp="fp16").init(model))
    expected = json.loads((folder / "expected.json").read_text())
    assert {name: values.tolist() for name, values in fmpt.state_dict(state).items()} == expected["weights"]
    assert state.opt_state["exp_avg_sq"]["5.bias"].tolist() == expected["exp_avg_sq of 5.bias"]
    assert [
        float(state.scaler.scale),
        int(state.step),
        int(state.calls),
        int(state.rng),
        float(state.lr_factor),
    ] == expected["scalars"]
    assert state.opt_state["count"].eq(2).all() and fmpt.read_meta(folder) == {"batch": 3}


@pytest.mark.parametrize("settings", [{}, {"amp": "bf16"}, {"quantize": "nf4"}], ids=str)
def test_a_head_of_format_1_loads_on_its_own_base_and_no_other(settings):
    """It was written by 2 ranks with nf4, zero=3 and frozen=False."""
    folder, step, model = (
        Path(__file__).with_name("format1-head"),
        fmpt.build_step(counting_loss, **settings),
        formulaic(),
    )
    state = fmpt.load(folder, like=step.init(model, trainable="4"))
    assert same_bits(
        fmpt.state_dict(fmpt.build_step(counting_loss).init(state)), dict(model.state_dict()) | expected_in(folder)
    )
    assert fmpt.apply(state, lambda model: int(model.seen)) == 0
    for other in (model[2].weight.data.flip(0), model[2].weight.data * 1.001):
        model[2].weight.data = other
        with pytest.raises(fmpt.CheckpointError, match=r"another base: the frozen weights 2\.weight differ"):
            fmpt.load(folder, like=step.init(model, trainable="4"))


@pytest.mark.any_device
def test_the_checkpoint_of_format_2_still_loads():
    """It was written by 4 ranks with bf16, zero=2, tp=2 and frozen=False, after layer 2 was trained and frozen."""
    folder = Path(__file__).with_name("format2")

    def run():
        state = fmpt.load(folder, like=fmpt.build_step(counting_loss, amp="fp16").init(formulaic(), trainable="4"))
        assert same_bits(fmpt.state_dict(state), expected_in(folder)) and state.step == 1
        return fmpt.apply(state, lambda model: int(model.seen))

    assert on(2, run) == [0, 2] and fmpt.read_meta(folder) == {"batch": 1}

import random

import pytest
import torch

import fmpt
from tests.oracle import same_bits


def scales(amp, overflows):
    step = fmpt.build_step(lambda model, x: (model["w"] * x).mean(), amp=amp)
    state, seen = step.init({"w": torch.ones(1)}), []
    for overflow in overflows:
        state, metrics = step(state, torch.tensor([float("inf") if overflow else 1e-3]))
        assert bool(metrics.skipped) == overflow
        seen.append(float(state.scaler.scale))
    return seen


def test_dynamic_scale_follows_torchs_grad_scaler():
    settings = {"init_scale": 4096.0, "growth_factor": 4.0, "backoff_factor": 0.25, "growth_interval": 3}
    overflows = random.Random(0).choices([True, False], [1, 2], k=60)
    weight, theirs, want = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", **settings), []
    for overflow in overflows:
        weight.grad = None
        theirs.scale(weight.sum() * (float("inf") if overflow else 1)).backward()
        theirs.step(torch.optim.SGD([weight], 0))
        theirs.update()
        want.append(theirs.get_scale())
    assert scales(fmpt.amp("fp16", min_scale=1e-9, **settings), overflows) == want


@pytest.mark.any_device
def test_hysteresis_floor_and_fixed_scale():
    amp = fmpt.amp("fp16", init_scale=8, hysteresis=2, growth_interval=2, min_scale=2)
    assert scales(amp, [True, True, True, True, False, False, True, True]) == [8, 4, 2, 2, 2, 4, 4, 2]
    assert scales(fmpt.amp("fp16", loss_scale=128), [False, True, False]) == [128] * 3
    assert scales("bf16", [False, True]) == [1, 1]


def test_scaling_saves_a_gradient_that_fp16_would_lose():
    def after(scale):
        amp = fmpt.amp("fp16", loss_scale=scale)
        step = fmpt.build_step(lambda model, x: (model["w"] * x).mean(), amp=amp, optimizer=fmpt.optim.sgd(1))
        return step(step.init({"w": torch.zeros(2, 2)}), torch.full((2, 2), 2.0**-28))[0].master

    assert not after(1)["w"].any() and after(2**16)["w"].eq(-(2.0**-30)).all()
    assert same_bits(after(2**16), after(2**20))


def test_torchs_transformer_layer_runs_in_evaluation():
    torch.manual_seed(0)
    layer, x = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), torch.randn(2, 5, 16)
    state = fmpt.build_step(len, amp="bf16").init(layer)
    torch.testing.assert_close(fmpt.apply(state, lambda layer: layer(x)).float(), layer.eval()(x), atol=0.05, rtol=0)

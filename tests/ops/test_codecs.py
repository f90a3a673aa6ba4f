import pytest
import torch

from fmpt.ops.codecs import CORRECTIONS, MOMENTS
from fmpt.ops.stored import decoded, store
from tests.ops.cases import encoded, hard_values


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", CORRECTIONS)
def test_a_corrected_master_is_near_and_rounds_to_its_compute_weight(dtype, bits):
    torch.manual_seed(0)
    values = torch.cat([hard_values(dtype), torch.randn(1 << 16) * 0.02])
    stored = encoded(values, CORRECTIONS[bits], dtype)
    back, usual = decoded(stored), values.abs() < torch.finfo(dtype).max
    torch.testing.assert_close(stored.base, back.to(dtype), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(back.isnan(), values.isnan())
    if (dtype, bits) == (torch.bfloat16, 32):
        assert torch.equal(back[usual].view(torch.int32), values[usual].view(torch.int32))
    step = torch.finfo(dtype).eps / (255 if bits == 24 else 65536)
    torch.testing.assert_close(back[usual], values[usual], rtol=step, atol=step * torch.finfo(dtype).tiny)
    assert torch.equal(decoded(encoded(back, CORRECTIONS[bits], dtype))[usual], back[usual])


@pytest.mark.parametrize("holds", MOMENTS)
def test_a_moment_is_near_and_encodes_to_itself(holds):
    torch.manual_seed(0)
    grads = torch.randn(64, 640) * torch.logspace(-12, 3, 64)[:, None]
    grads[:, 64:128] = 0
    values = (grads.square() if holds == "squares" else grads).flatten()
    back = decoded(encoded(values, MOMENTS[holds]))
    errors = (back - values).view(64, -1).norm(dim=1) / values.view(64, -1).norm(dim=1)
    assert errors[8:].max() < 0.01 and not back[values == 0].any()
    assert torch.equal(decoded(encoded(back, MOMENTS[holds])), back)


def test_small_second_moments_do_not_vanish():
    squares = torch.logspace(0, -30, 64)
    back = decoded(encoded(squares, MOMENTS["squares"]))
    assert (back.sqrt() > squares.sqrt() / 2.3).all()
    torch.testing.assert_close(back[squares > 1e-6].sqrt(), squares[squares > 1e-6].sqrt(), rtol=0.13, atol=0)


def test_changes_far_below_a_step_add_up():
    squares, master = (
        encoded(torch.ones(64), MOMENTS["squares"]),
        encoded(torch.ones(64), CORRECTIONS[24], torch.bfloat16),
    )
    for count in torch.arange(1, 1001):
        store(squares, decoded(squares) * torch.tensor([1.0] + [0.999] * 63), count)
        store(master, decoded(master) + 2.0**-18, count)
    assert decoded(squares)[1:].mean() == pytest.approx(0.999**1000, rel=0.1)
    assert decoded(master).mean() - 1 == pytest.approx(1000 * 2.0**-18, rel=0.2)

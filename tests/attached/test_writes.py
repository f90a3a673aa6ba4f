"""Writes to an attached model's weights between steps, beside the same writes in a plain loop."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import fmpt
from tests import models
from tests.oracle import TOLERANCE, distance
from tests.ranks import on


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.student, self.teacher = models.mlp(), models.mlp().requires_grad_(False)

    def loss(self, batch):
        return models.mse(self.student, batch) + (self.student(batch["x"]) - self.teacher(batch["x"])).square().mean()

    def both(self):
        return list(self.teacher.parameters()), list(self.student.parameters())


def through_data(model):
    for teacher, student in zip(*model.both(), strict=True):
        teacher.data *= 0.5
        teacher.data.add_(student.data, alpha=0.5)


def all_at_once(model):
    torch._foreach_lerp_(*model.both(), 0.5)


def through_the_state_dict(model):
    for teacher, student in zip(model.teacher.state_dict().values(), model.student.state_dict().values(), strict=True):
        teacher.lerp_(student.to(teacher.device), 0.5)
        student.mul_(0.9)
    model.student[0].bias += model.teacher[0].bias


def in_parts(model):
    first = model.student[0]
    first.weight.clamp_(-0.2, 0.2)
    first.weight[1], first.weight.T[2] = 0.5, 0
    first.bias *= 2
    nn.init.constant_(model.teacher[0].bias[:3], 0.7)


def loading(model):
    model.load_state_dict({name: values.flip(0) for name, values in Pair().state_dict().items()})


def trained(write, keywords=None, gathers=False):
    """Without fmpt if there are no `keywords`. All ranks take the same rows."""
    model = Pair()
    optimizer = torch.optim.SGD(model.student.parameters(), 0.1, momentum=0.9)
    attached = None if keywords is None else fmpt.attach(model, optimizer, **keywords)
    for number, batch in enumerate(models.points(3)):
        if attached is None:
            model.loss(batch).backward()
            optimizer.step(), optimizer.zero_grad()
        else:
            attached.backward(model.loss, batch)
            attached.step()
        if number < 2:
            with attached.whole_weights() if gathers else contextlib.nullcontext(), torch.no_grad():
                write(model)
    if attached is not None:
        attached.detach()
    return dict(model.state_dict())


@pytest.mark.any_device
@pytest.mark.parametrize("write", [through_data, all_at_once, through_the_state_dict, in_parts, loading])
def test_a_write_reaches_the_next_step_and_the_result(write):
    def run(layouts, gathers):
        want = trained(write)
        assert distance(trained(lambda model: None), want, Pair().state_dict()) > 0.3
        for keywords in layouts:
            got = trained(write, keywords, gathers)
            assert distance(got, want, Pair().state_dict()) < TOLERANCE[keywords.get("amp")], keywords

    on(1, run, [{}, {"amp": "bf16"}, {"amp": "bf16", "compact": fmpt.compact(32, 32)}, {"offload": True}], False)
    on(2, run, [{"zero": 2}], False)
    on(2, run, [{"zero": 3}, {"tp": 2}, {"zero": 1, "amp": "bf16"}], write is not loading)


@pytest.mark.any_device
def test_a_state_dict_takes_no_device_memory_for_what_the_host_keeps():
    def run():
        model = Pair()
        fmpt.attach(model, torch.optim.SGD(model.student.parameters(), 0.1), amp="bf16", offload=True)
        assert {values.device.type for values in model.state_dict().values()} == {"cpu"}
        torch.testing.assert_close(model.state_dict(), Pair().state_dict(), rtol=0, atol=0, check_device=False)

    on(1, run)


def test_a_frozen_weight_keeps_the_bits_that_amp_rounds_away():
    def nudge(model):
        model.teacher[0].weight.add_(1e-5)

    assert torch.equal(trained(nudge, {"amp": "bf16"})["teacher.0.weight"], trained(nudge)["teacher.0.weight"])


@pytest.mark.parametrize(
    ("write", "keywords", "message"),
    [
        (in_parts, {"zero": 3}, "only a part"),
        (in_parts, {"zero": 2, "amp": "bf16"}, "only in 16 bits"),
        (lambda model: model.state_dict()["student.0.weight"].mul_(2), {"zero": 2, "amp": "bf16"}, "only in 16 bits"),
        (in_parts, {"donate": False}, "donate=False"),
    ],
)
def test_a_write_that_would_lose_something_is_refused(write, keywords, message):
    def run():
        with pytest.raises(fmpt.ModelError, match=message):
            trained(write, keywords)

    on(2, run)


def test_a_copy_of_the_state_dict_is_the_users_own():
    def scribble(model):
        for values in copy.deepcopy(model.state_dict()).values():
            values.zero_()

    torch.testing.assert_close(trained(scribble, {}), trained(scribble))


def test_a_weight_without_a_shape_is_named():
    with pytest.raises(fmpt.ModelError, match="no shape yet"):
        fmpt.attach(nn.LazyLinear(3))

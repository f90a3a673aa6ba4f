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


def assigning(model):
    for teacher, student in zip(*model.both(), strict=True):
        teacher.data = teacher.data * 0.5 + student.data * 0.5


def swapping(model):
    """Each old `.data` must keep its values when the weight is given others."""
    other = nn.Parameter(torch.zeros_like(model.student[0].bias))
    other.data, model.student[0].bias.data = model.student[0].bias.data, other.data
    model.teacher[0].bias.add_(other)
    for teacher, student in zip(*model.both(), strict=True):
        teacher.data, student.data = student.data, teacher.data.mul_(0.9)


def averaging(model):
    averaged = torch.optim.swa_utils.AveragedModel(model.student)
    averaged.update_parameters(model.teacher)
    averaged.update_parameters(model.student)
    vector = nn.utils.parameters_to_vector(averaged.parameters())
    nn.utils.vector_to_parameters(vector, model.student.parameters())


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
@pytest.mark.parametrize(
    "write", [through_data, all_at_once, through_the_state_dict, in_parts, assigning, swapping, averaging, loading]
)
@pytest.mark.parametrize(
    ("ranks", "keywords", "gathers"),
    [
        (1, {}, False),
        (1, {"amp": "bf16"}, False),
        (1, {"amp": "bf16", "compact": fmpt.compact(32, 32)}, False),
        (1, {"offload": True}, False),
        (2, {"zero": 2}, False),
        (2, {"zero": 1, "amp": "bf16"}, False),
        (2, {"zero": 3, "amp": "bf16"}, False),
        (2, {"tp": 2}, False),
        (2, {"zero": 3}, True),
    ],
)
@pytest.mark.sweep(every=12)
def test_a_write_reaches_the_next_step_and_the_result(write, ranks, keywords, gathers):
    def run():
        want = trained(write)
        assert distance(trained(lambda model: None), want, Pair().state_dict()) > 0.3
        assert distance(trained(write, keywords, gathers), want, Pair().state_dict()) < TOLERANCE[keywords.get("amp")]

    on(ranks, run)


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


def test_a_write_to_a_state_that_was_promised_not_to_change_is_refused():
    for write in (in_parts, through_data):
        with pytest.raises(fmpt.ModelError, match="donate=False"):
            trained(write, {"donate": False})


def test_tensors_that_share_a_weights_memory_follow_it():
    def kept(keywords=None):
        sharing, seen = [], []

        def look(model):
            if not sharing:
                other = nn.Parameter(torch.empty(0))
                other.data = model.student[0].weight.data
                given = torch.ones(2, 16)
                model.student[2].bias.data = given[1].data
                sharing.extend([other, model.student[2].weight.detach(), given])
                sharing.extend(model.state_dict().values())
            model.student[0].weight.mul_(0.9)
            seen.extend(tensor.clone() for tensor in sharing)

        trained(look, keywords)
        return [*seen, sharing[1].clone()]

    def run(layouts):
        for keywords in layouts:
            torch.testing.assert_close(kept(keywords), kept())

    on(1, run, [{}])
    on(2, run, [{"zero": 1}, {"zero": 3}])


@pytest.mark.parametrize(("dtype", "kind"), [(torch.float32, "nf4"), (torch.bfloat16, "fp4")])
def test_a_quantised_model_comes_back_as_it_was_evaluated_and_thaws_from_its_exact_values(dtype, kind):
    def made():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 2)).to(dtype)
        model[:3].requires_grad_(False)
        return model, torch.optim.SGD(model.parameters(), 0.0)

    def run():
        (model, optimizer), (first, _), x = made(), made(), torch.ones(1, 64, dtype=dtype)
        attached = fmpt.attach(model, optimizer, quantize=kind, zero=3)
        evaluated, read = attached.apply(model, x), copy.deepcopy(model.state_dict())
        attached.detach()
        assert not torch.equal(model[0].weight, first[0].weight)
        torch.testing.assert_close(model.state_dict(), read, rtol=0, atol=0)
        torch.testing.assert_close(model(x), evaluated)
        attached.reattach()
        assert torch.equal(attached.apply(model, x), evaluated)

        model, optimizer = made()
        attached = fmpt.attach(model, optimizer, quantize=kind, zero=3)
        model[0].requires_grad_(True)
        attached.backward(lambda x: model(x).sum(), x)
        attached.step()
        assert torch.equal(model[0].weight, first[0].weight)

    on(2, run)


def test_two_weights_that_would_share_memory_are_refused():
    def sharing(model):
        model.teacher[0].bias.data = model.student[0].bias.data

    with pytest.raises(fmpt.ModelError, match=r"teacher\.0\.bias was given the \.data of student\.0\.bias"):
        trained(sharing, {})


def test_reads_follow_a_state_that_is_updated_or_assigned_inside_whole_weights():
    def run():
        model = Pair()
        attached = fmpt.attach(model, torch.optim.SGD(model.student.parameters(), 0.1), amp="bf16", zero=3)
        with attached.whole_weights():
            attached.backward(model.loss, models.points()[0])
            attached.step()
            torch.testing.assert_close(dict(model.state_dict()), fmpt.state_dict(attached.state), rtol=0, atol=0)
            attached.state = attached.state.replace(params=attached.state.params.map_buckets(torch.zeros_like))
            assert not any(weight.any() for weight in model.parameters())

    on(2, run)


def test_a_16_bit_parameter_keeps_the_further_bits_of_what_is_not_written():
    model = models.mlp().bfloat16()
    attached = fmpt.attach(model, torch.optim.SGD(model.parameters(), 0.01))
    attached.backward(lambda x: model(x).sum(), torch.ones(2, 6, dtype=torch.bfloat16))
    attached.step()
    want = fmpt.state_dict(attached.state)["0.weight"]
    assert not torch.equal(want, want.bfloat16().float())
    want[0] = model[0].weight.data[0] = 0.5
    assert torch.equal(fmpt.state_dict(attached.state)["0.weight"], want)


def test_a_copy_of_the_state_dict_is_the_users_own():
    def scribble(model):
        for values in copy.deepcopy(model.state_dict()).values():
            values.zero_()

    torch.testing.assert_close(trained(scribble, {}), trained(scribble))


def test_a_weight_without_a_shape_is_named():
    with pytest.raises(fmpt.ModelError, match="no shape yet"):
        fmpt.attach(nn.LazyLinear(3))

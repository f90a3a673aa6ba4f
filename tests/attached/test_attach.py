"""`fmpt.attach` against the plain loop that it replaces."""

import copy
import io
import pickle
import threading

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn.utils import prune

import fmpt
from tests import models
from tests.oracle import distance
from tests.ranks import on, rank, world


def groups(model):
    return [{"params": model[0].parameters(), "lr": 0.03, "weight_decay": 0}, {"params": model[2:].parameters()}]


OPTIMIZERS = {
    "adamw": lambda model: torch.optim.AdamW(groups(model), 0.01, fused=True),
    "sgd": lambda model: torch.optim.SGD(groups(model), 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "amsgrad": lambda model: torch.optim.Adam(groups(model), 0.01, amsgrad=True),
    "rmsprop": lambda model: torch.optim.RMSprop(groups(model), 0.01, momentum=0.5, centered=True),
    "adafactor": lambda model: transformers.Adafactor(model[2:].parameters(), 0.01, relative_step=False),
}


def made(name):
    torch.manual_seed(0)
    model = models.mlp()
    optimizer = OPTIMIZERS[name](model)
    cycles = name != "adafactor"
    return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 8, cycle_momentum=cycles)


def own_rows(batch):
    return {key: values.chunk(world())[rank()] for key, values in batch.items()}


def train(model, optimizer, schedule, attached=None, windows=(3, 3, 2), tp=1):
    for seed, count in enumerate(windows):
        for at, batch in enumerate(models.points(count, 12, seed), 1):
            if attached is None:
                (models.mse(model, batch) / 3).backward()
            else:
                mine = own_rows(batch) if tp == 1 else batch
                attached.backward(lambda batch: models.mse(model, batch), mine, divisor=3, last=at == 3)
        if attached is None:
            nn.utils.clip_grad_norm_([each for group in optimizer.param_groups for each in group["params"]], 0.2)
        else:
            attached.step()
        optimizer.step()
        model.zero_grad()
        schedule.step()


def assert_trained_alike(model, want, tolerance=1e-4):
    got = {name: values.cpu() for name, values in model.state_dict().items()}
    assert distance(got, want.state_dict(), made("sgd")[0].state_dict()) < tolerance


@pytest.mark.any_device
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("ranks", "zeros"), [(1, [0]), (2, [0, 1, 2, 3])])
@pytest.mark.sweep(every=4)
def test_windows_groups_and_schedules(name, ranks, zeros):
    def run():
        train(*(want := made(name)))
        for zero in zeros:
            model, optimizer, schedule = made(name)
            parameters, attached = list(model.parameters()), fmpt.attach(model, optimizer, zero=zero, clip=0.2)
            train(model, optimizer, schedule, attached)
            attached.detach()
            assert_trained_alike(model, want[0])
            assert all(a is b and type(a) is nn.Parameter for a, b in zip(parameters, model.parameters(), strict=True))

    on(ranks, run)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_state_passes_to_plain_pytorch_and_back(name):
    def run():
        train(*(want := made(name)), windows=[3])
        train(*want, windows=[3]), train(*want, windows=[3])
        model, optimizer, schedule = made(name)
        train(model, optimizer, schedule, windows=[3])
        attached = fmpt.attach(model, optimizer, zero=3, clip=0.2)
        train(model, optimizer, schedule, attached, windows=[3])
        torch.save(attached.optimizer_state_dict(), file := io.BytesIO())
        attached.detach()
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        train(model, optimizer, schedule, windows=[3])
        assert_trained_alike(model, want[0])

    on(2, run)


def test_weights_count_over_a_whole_window_in_which_a_rank_runs_out():
    def run():
        for zero in (0, 3):
            (want, plain, _), (model, optimizer, _), (whole,) = made("sgd"), made("sgd"), models.points(1, 12)
            models.mse(want, whole).backward()
            plain.step()
            attached = fmpt.attach(model, optimizer, zero=zero, weight=lambda batch: len(batch["x"]))
            for at, span in enumerate([[slice(0, 1), slice(1, 9)], [slice(9, 12), slice(0, 0)]][rank()]):
                piece = {key: values[span] for key, values in whole.items()}
                attached.backward(lambda batch: models.mse(model, batch), piece, divisor=2, last=at == 1)  # noqa: B023
            attached.step()
            attached.detach()
            assert_trained_alike(model, want)

    on(2, run)


def test_the_model_holds_no_memory_and_can_be_read_copied_and_saved():
    model, optimizer, _ = made("adamw")
    model.listed, model.lock = [model[0].weight], threading.Lock()
    attached = fmpt.attach(model, optimizer, amp="bf16", clip=0.2)
    del model.lock
    with torch._C.DisableTorchFunctionSubclass():
        assert all(weight.untyped_storage().nbytes() == 4 for weight in model.parameters())
    attached.backward(lambda x: model.listed[0].float().square().sum() + model(x).sum(), torch.ones(2, 6))
    assert attached.step().grad_norm > 0
    want, x = fmpt.state_dict(attached.state), torch.ones(1, 6)
    for found in (
        model.state_dict(),
        copy.deepcopy(model).state_dict(),
        pickle.loads(pickle.dumps(model)).state_dict(),
    ):
        torch.testing.assert_close(dict(found), want, rtol=0, atol=0)
    assert torch.equal(pickle.loads(pickle.dumps(model[0].bias.data)), want["0.bias"])
    assert model.to("cpu") is model and torch.equal(model(x), copy.deepcopy(model)(x))
    for write in (
        lambda: setattr(model[0].bias, "data", torch.zeros(17)),
        lambda: model.half(),
    ):
        with pytest.raises((fmpt.ModelError, RuntimeError), match=r"0\.(weight|bias)"):
            write()


def test_a_part_of_a_weight_is_not_passed_off_as_the_whole():
    def run():
        model, optimizer, _ = made("sgd")
        want, x = model(torch.ones(1, 6)), torch.ones(1, 6)
        attached = fmpt.attach(model, optimizer, zero=3)
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert torch.equal(each(x), want)
        assert torch.equal(attached.apply(model, x), want)
        with attached.whole_weights():
            assert rank() or torch.equal(model(x), want)

    on(2, run)


def test_frozen_weights_come_back_exact_and_thaw_from_their_exact_values():
    def run():
        model, optimizer, schedule = made("sgd")
        first = copy.deepcopy(model.state_dict())
        model[:3].requires_grad_(False)
        attached = fmpt.attach(model, optimizer, amp="bf16", zero=3)
        train(model, optimizer, schedule, attached, [3])
        model[0].requires_grad_(True), model[4].requires_grad_(False)
        last = fmpt.state_dict(attached.state, frozen=False)
        attached.optimizer_state_dict()
        assert torch.equal(fmpt.state_dict(attached.state, frozen=False)["0.weight"], first["0.weight"])
        train(model, optimizer, schedule, attached, [3])
        attached.detach()
        assert torch.equal(model[2].weight, first["2.weight"]) and torch.equal(model[4].weight, last["4.weight"])
        assert not torch.equal(model[0].weight, first["0.weight"])

    on(2, run)


def test_what_a_split_model_cannot_serve_is_refused_by_name(tmp_path):
    def run():
        model = models.llama()
        attached = fmpt.attach(model, torch.optim.SGD(model.parameters()), tp=2)
        with pytest.raises(fmpt.ModelError, match="whole_weights"):
            safetensors.torch.save_file(model.model.layers[0].mlp.state_dict(), tmp_path / "layer")
        attached.backward(lambda batch: model(**batch).loss, models.text()[0])
        prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.3)
        with pytest.raises(fmpt.ModelError, match="pruned or parametrized"):
            attached.backward(lambda batch: model(**batch).loss, models.text()[0])
        attached.detach()

    on(2, run)


def test_dropout_and_batch_norm_give_the_bits_of_the_plain_loop():
    def fitted(attaches):
        torch.manual_seed(0)
        model = models.mlp(nn.Dropout(0.3), nn.BatchNorm1d(16))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        attached = fmpt.attach(model, optimizer, clip=0.2) if attaches else None
        train(model, optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer), attached)
        return dict(model.state_dict()), torch.rand(1)

    torch.testing.assert_close(fitted(True), fitted(False))


@pytest.mark.parametrize("keywords", [{}, {"zero": 2}, {"zero": 3}, {"tp": 2}], ids=str)
def test_a_backward_that_fails_on_one_rank_drops_the_step_and_says_so(keywords):
    def run():
        def loss(batch):
            return models.mse(model, batch)

        def fail_after_a_good_batch():
            attached.backward(loss, first, divisor=2, last=False)
            with pytest.raises(fmpt.RankError if rank() else ZeroDivisionError, match="Start the step again"):
                attached.backward(lambda batch: loss(batch) * (rank() / rank()), second, divisor=2, last=False)

        (model, optimizer, _), (plain, _, _), (first, second) = made("sgd"), made("sgd"), models.points(2)
        attached = fmpt.attach(model, optimizer, **keywords)
        fail_after_a_good_batch()
        assert attached.step() is None
        fail_after_a_good_batch()
        attached.backward(loss, first, divisor=2, last=False)
        attached.backward(loss, second, divisor=2)
        ((models.mse(plain, first) + models.mse(plain, second)) / 2).backward()
        want = torch.nn.utils.get_total_norm([weight.grad for weight in plain.parameters()])
        assert attached.step().grad_norm.item() == pytest.approx(want.item(), rel=1e-5)

    on(2, run)

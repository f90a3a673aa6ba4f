"""A script's function that runs out of memory is run again, and all comes out as in the plain loop."""

import copy
import types
import typing

import numpy as np
import pytest
import torch
from torch import nn

import fmpt
from fmpt.attached.retries import Retries
from fmpt.step.step import recipe_of
from tests import models
from tests.oracle import distance
from tests.programs import LONG
from tests.ranks import on, rank, world
from tests.sharding.test_failures import OutOfMemory
from tests.transforms.budget.test_retries import deep

pytestmark = pytest.mark.filterwarnings("ignore:A batch")


class FailsOnce:
    """Has a module's forward or backward run out of memory in one call of it, on the last rank."""

    def __init__(self, module, at, in_backward):
        self.fired = fired = iter([True])  # which nothing can put back
        calls = iter(range(10**6))

        def fail(*unused):
            if rank() == world() - 1 and next(fired, False):
                raise torch.OutOfMemoryError("planted")

        def hook(module, args, output):
            if next(calls) == at:
                output.register_hook(fail) if in_backward else fail()

        module.register_forward_hook(hook)

    def assert_fired(self):
        assert not next(self.fired, False) or rank() < world() - 1


def own_rows(batch, settings):
    if "tp" in settings or "pp" in settings:
        return batch
    return {key: values.chunk(world())[rank()] for key, values in batch.items()}


def window(model, extra, optimizer, batches, run):
    for at, batch in enumerate(batches, 1):

        def train(batch, is_first=at == 1):
            loss = models.mse(model, batch) * extra.exp()
            if is_first:
                model.zero_grad()
            loss.backward()

        run(train, batch, at == len(batches))
    optimizer.step()


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {}),
        (2, {}),
        pytest.param(3, {"zero": 1}, marks=pytest.mark.long),
        pytest.param(2, {"zero": 2}, marks=pytest.mark.long),
        (2, {"zero": 3}),
        pytest.param(2, {"tp": 2}, marks=pytest.mark.long),
        (2, {"pp": 2}),
    ],
    ids=str,
)
def test_at_each_batch_of_a_window_forward_and_backward(ranks, settings):
    def run():
        batches = models.points(3, 12)
        for at, in_backward in [(0, True), (1, False), (1, True), (2, True)]:
            torch.manual_seed(0)
            model = deep()
            want, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
            extras = [torch.zeros((), requires_grad=True) for _ in range(2)]
            window(want, extras[0], torch.optim.SGD(want.parameters(), 0.1), batches, lambda fn, batch, _: fn(batch))

            failure = FailsOnce(model[1], at, in_backward)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            attached = fmpt.attach(model, optimizer, **settings)

            def in_a_call(fn, batch, last, attached=attached, at=at):
                # Under tp, a shape that is new has each collective announced, as the one that runs out usually is.
                recipe_of(attached.holder.step).orders.forget()
                attached.run(fn, own_rows(batch, settings), last=last)

            window(model, extras[1], optimizer, batches, in_a_call)
            attached.detach()
            failure.assert_fired()
            assert distance(model.state_dict(), want.state_dict(), start) < 1e-4, (at, in_backward)
            if ranks == 1:
                torch.testing.assert_close(extras[1].grad, extras[0].grad)

    on(ranks, run)


@pytest.mark.parametrize("zero", [0, pytest.param(2, marks=pytest.mark.long), 3])
def test_at_any_allocation_the_result_is_right_or_the_error_says_why(zero):
    def run():
        torch.manual_seed(0)
        model, batches, retries = deep(), models.points(2, 24), 0
        sum(models.mse(model, batch) for batch in batches).backward()
        want = {name: weight.grad for name, weight in model.named_parameters()}
        model.zero_grad()
        attached = fmpt.attach(model, torch.optim.SGD(model.parameters(), 0.1), zero=zero)
        for at in range(0, 90, 1 if LONG else 11):
            first, second = (own_rows(batch, {}) for batch in batches)
            attached.backward(lambda batch: models.mse(model, batch), first, last=False)
            try:
                with OutOfMemory(at if rank() else -1) as mode:
                    attached.backward(lambda batch: models.mse(model, batch), second)
            except torch.OutOfMemoryError as error:
                assert "cannot be run again" in str(error)
            else:
                retries += mode.left < 0
                torch.testing.assert_close(
                    {name: weight.grad.clone() for name, weight in model.named_parameters()}, want
                )
            model.zero_grad()
            attached.holder.retries = Retries(attached.holder)
        attached.detach()
        assert retries > 2 or not rank()

    on(2, run)


class Counter:
    count = 0


class Remembering(nn.Linear):
    everyones: typing.ClassVar = []

    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("bank", torch.zeros(100_000))
        self.array, self.plain = np.zeros(1), types.SimpleNamespace(calls=0)

    def forward(self, x):
        self.bank.data.add_(1)
        self.array += 1
        self.plain.calls += 1
        self.everyones.append(len(x))
        return super().forward(x)


def test_state_that_moves_no_version_is_put_back():
    Remembering.everyones.clear()
    model = nn.Sequential(Remembering(), deep())
    failure = FailsOnce(model[1][1], 1, in_backward=True)
    attached = fmpt.attach(model, torch.optim.SGD(model.parameters(), 0.1))
    for batch in models.points(3):
        attached.run(lambda batch: models.mse(model, batch).backward(), batch, last=False)
    attached.detach()
    failure.assert_fired()
    first = model[0]
    assert [first.bank.max().item(), first.array[0], first.plain.calls, len(first.everyones)] == [3] * 4


def test_generators_buffers_and_the_scripts_own_objects_are_put_back():
    def script(is_attached):
        torch.manual_seed(0)
        model = nn.Sequential(deep(nn.BatchNorm1d), nn.Dropout(0.5))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        seen, counter, total, calls = {"losses": []}, Counter(), torch.zeros(()), 0

        def train(batch):
            nonlocal calls
            calls += 1
            counter.count += 1
            loss = nn.functional.mse_loss(model(batch.pop("x")), batch["y"])
            seen["losses"].append(loss.item())
            total.add_(loss.detach())
            loss.backward()

        if is_attached:
            failure = FailsOnce(model[0][1], 1, in_backward=True)
            attached = fmpt.attach(model, optimizer)
        for batch in models.points(3):
            attached.run(train, batch, last=False) if is_attached else train(batch)
        optimizer.step()
        if is_attached:
            attached.detach()
            failure.assert_fired()
        return model.state_dict(), seen, counter.count, total, calls, torch.rand(1)

    torch.testing.assert_close(script(True), script(False))


def test_what_cannot_be_undone_is_an_error_and_the_next_call_saves_memory():
    model, batches = deep(), iter(models.points(9))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    attached = fmpt.attach(model, optimizer)

    def two_updates(batch):
        for _ in range(2):
            models.mse(model, batch).backward()
            optimizer.step()

    FailsOnce(model[1], 1, in_backward=False)
    with pytest.raises(torch.OutOfMemoryError, match="cannot be run again, since it has"):
        attached.run(two_updates, next(batches))
    with pytest.warns(UserWarning, match="run with remat"):
        attached.run(two_updates, next(batches))

    FailsOnce(model[1], 0, in_backward=False)
    with pytest.raises(torch.OutOfMemoryError, match="gives the model other inputs each time"):
        attached.run(lambda _: models.mse(model, next(batches)).backward(), None)


def test_evaluation_runs_again_in_tiles():
    class Limited(nn.SiLU):
        def forward(self, values):
            if int(values.shape[1]) > 600:  # as a plain number, or the trial would see a branch on the length
                raise torch.OutOfMemoryError("planted")
            return super().forward(values)

    model, ids = models.llama(num_hidden_layers=1).eval(), torch.randint(3, 60, (8, 700))
    want = model(ids).logits
    model.model.layers[0].mlp.act_fn = Limited()
    with pytest.warns(UserWarning, match=r"batch to evaluate.*tile\(positions=1024\)"):
        torch.testing.assert_close(fmpt.attach(model).apply(model, ids, use_cache=False).logits, want)


def test_one_rank_evaluates_by_itself_under_a_budget():
    def run():
        model, batch = deep(), models.points(1)[0]
        want = model(batch["x"])
        failure = FailsOnce(model[1], 0, in_backward=False)
        attached = fmpt.attach(model, budget="1TB", zero=2)
        if rank():
            torch.testing.assert_close(attached.apply(model, batch["x"]), want)
        attached.detach()
        failure.assert_fired()

    on(2, run)

"""An error or a signal on one rank of an attached model: all ranks stop, name the cause, and have the weights."""

import contextlib
import functools
import os
import signal
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import all_reduce

import fmpt
from fmpt.attached import stopping
from fmpt.runtime import interrupts
from fmpt.state import layout_of
from tests import models
from tests.ranks import on, own_ranks, rank, world

LAYOUTS = [{}, {"zero": 3}, *(pytest.param(layout, marks=pytest.mark.long) for layout in ({"zero": 2}, {"tp": 2}))]


def made():
    torch.manual_seed(0)
    model = models.mlp()
    return model, torch.optim.SGD(model.parameters(), 0.1)


def assert_trained(model, updates):
    """The model has ordinary weights, which are those of plain PyTorch after so many `updates`."""
    plain, optimizer = made()
    for batch in models.points(updates):
        optimizer.zero_grad()
        models.mse(plain, batch).backward()
        optimizer.step()
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def total(group=None):
    value = torch.ones(())
    all_reduce(value, group=group)
    return value.item()


def script(model, attached, at):
    """A loop with collectives of its own all over. `at(place)` is called in each part of the second update."""

    def loss(batch):
        reach("forward")
        result = models.mse(model, batch)
        assert total() == world()
        result.register_hook(lambda grad: reach("backward") or dist.barrier())
        return result

    def evaluate(batch):
        reach("evaluation")
        model(batch["x"])
        dist.all_gather_object([None] * world(), "metrics")

    def reach(place):
        if batch is batches[1]:
            at(place)

    batches = models.points(2)
    for batch in batches:
        reach("loader")
        attached.backward(loss, batch)
        reach("callback")
        attached.apply(evaluate, batch)
        reach("logging")
        with contextlib.suppress(Exception):  # as Lightning does with one of its broadcasts
            dist.broadcast(torch.ones(1), 0)
        attached.step()
        reach("end")


def fail():
    raise KeyError("bad row")


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@contextlib.contextmanager
def signals():
    """Ctrl-C as in a terminal, and without the wait for its way to the other ranks."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(interrupts, "SPREAD", 0.0):
        yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("keywords", LAYOUTS, ids=str)
def test_trouble_anywhere_on_one_rank_stops_all_with_its_cause_and_leaves_them_the_weights(keywords):
    def stop(place, culprit, trouble, own, told, cause):
        def at(reached):
            if (reached, rank()) == (place, culprit):
                trouble()

        model, optimizer = made()
        attached = fmpt.attach(model, optimizer, **keywords)
        with pytest.raises(own if rank() == culprit else told, match=cause):
            try:
                script(model, attached, at)
            except BaseException:
                attached.detach_after_an_error()
                raise
            attached.detach()
        assert_trained(model, 2 if place == "end" else 1)
        assert total() == world()

    def run():
        with signals():
            for at, place in enumerate(["loader", "forward", "backward", "callback", "evaluation", "logging", "end"]):
                stop(place, at % 2, fail, KeyError, fmpt.RankError, "bad row")
                stop(place, 1 - at % 2, lambda: sys.exit("enough"), SystemExit, fmpt.RankError, "enough")
                stop(place, at % 2, ctrl_c, KeyboardInterrupt, KeyboardInterrupt, None)

    on(2, run)


def test_handlers_that_need_all_ranks_bring_the_others_to_them():
    def run():
        model, optimizer = made()
        attached = fmpt.attach(model, optimizer, zero=3)
        with pytest.raises((KeyError, fmpt.RankError), match="bad row"):
            try:
                script(model, attached, lambda place: (place, rank()) == ("loader", 1) and fail())
            except Exception:
                with attached.whole_weights():
                    saved = {name: weight.clone() for name, weight in model.state_dict().items()}
                raise
            finally:
                attached.detach()
        assert_trained(model, 1)
        torch.testing.assert_close(saved, model.state_dict())

    on(2, run)


def test_a_scripts_own_handler_of_sigterm_runs_when_the_call_has_ended():
    def run():
        def at(place):
            if (place, rank()) == ("forward", 1):
                os.kill(os.getpid(), signal.SIGTERM)
            reached.append(place)

        reached = []
        model, optimizer = made()
        attached = fmpt.attach(model, optimizer, zero=3)
        with signals(), pytest.raises((SystemExit, fmpt.RankError), match="preempted"):
            signal.signal(signal.SIGTERM, lambda *_: sys.exit("preempted"))
            try:
                script(model, attached, at)
            finally:
                attached.detach()
        assert "backward" in reached
        assert_trained(model, 1)

    on(2, run)


def test_ranks_run_a_sharded_model_unequally_often_and_then_gather():
    def run():
        def generate(x):
            for _ in range(1 + 3 * rank()):
                length = model(x).sum().item()
            lengths = [None, None]
            dist.all_gather_object(lengths, length)
            return lengths

        (model, _), (plain, _), x = made(), made(), models.points()[0]["x"]
        attached = fmpt.attach(model, zero=3)
        assert attached.apply(generate, x) == pytest.approx([plain(x).sum().item()] * 2)
        attached.detach()

    on(2, run)


def test_a_collective_in_a_step_costs_one_vote_even_if_it_first_comes_late():
    def votes_of_the_last(counts):
        def loss(batch, count):
            result = models.mse(model, batch)
            for _ in range(count):
                total()
            return result

        model, optimizer = made()
        attached = fmpt.attach(model, optimizer, zero=3)
        connections = layout_of(attached.state).mesh.world.connections
        for count in counts:
            before = connections.votes
            attached.backward(functools.partial(loss, count=count), models.points()[0])
            votes = connections.votes - before
            attached.step()
        attached.detach()
        return votes

    def run():
        plain = votes_of_the_last([0, 0])
        assert votes_of_the_last([1, 1]) == plain + 1
        assert votes_of_the_last([1, 1, 2, 1]) == votes_of_the_last([1, 1, 2, 2]) == plain + 2

    on(2, run)


@pytest.mark.parametrize("keywords", [{}, {"zero": 3}], ids=str)
def test_a_collective_on_one_rank_raises_on_all_with_both_places(keywords):
    def run():
        def loss(batch):
            if rank() == 1:
                total()
            return models.mse(model, batch)

        model, optimizer = made()
        attached = fmpt.attach(model, optimizer, **keywords)
        line = r"\(\S+, line \d+\)"
        inside = rf"Rank 0 is in attached\.\w+ while rank 1 is in torch.distributed's allreduce {line}.*if rank == 0"
        with pytest.raises(fmpt.RankError, match=inside):
            attached.backward(loss, models.points()[0])
        outside = rf"Rank 0 is in .*barrier {line} while rank 1 is in .*allreduce {line}"
        with signals(), pytest.raises(fmpt.RankError, match=outside):
            total() if rank() else dist.barrier()
        script(model, attached, lambda place: None)
        attached.detach()
        assert_trained(model, 2)

    on(2, run)


def test_sends_other_threads_and_a_fallback_after_a_caught_error_work_as_ever():
    def run():
        side, totals = dist.new_group(backend="gloo"), []
        attached = fmpt.attach(*made(), zero=3)
        message = torch.tensor([5.0 * rank()])
        dist.send(message, 0) if rank() else dist.recv(message, 1)
        thread = threading.Thread(target=lambda: totals.append(total(side)))
        if rank() == 0:
            thread.start()
        try:
            totals.append(total() / rank() if rank() else 1 / 0)
        except ZeroDivisionError:
            totals.append(total())
        if rank() == 1:
            thread.start()
        thread.join()
        attached.detach()
        assert (message.item(), totals) == (5, [2, 2])

    on(2, run)


def test_groups_of_some_ranks_work_and_those_of_tp_hear_of_errors():
    def run():
        odd = dist.new_group([0, 3])
        mesh = fmpt.mesh(tp=2)
        model, optimizer = made()
        attached = fmpt.attach(model, optimizer, tp=2)
        if rank() in (0, 3):
            assert total(odd) == 2
        if rank() % 2 == 0:
            assert total(mesh.get_group("dp")) == 2
        for _ in range(1 + rank() // 2):
            assert total(mesh.get_group("tp")) == 2
        attached.backward(lambda batch: models.mse(model, batch) * total(mesh.get_group("dp")) / 2, models.points()[0])
        attached.step()
        with pytest.raises((KeyError, fmpt.RankError), match="bad row"):
            try:
                fail() if rank() == 3 else total(mesh.get_group("dp"))
                dist.barrier()
            finally:
                attached.detach()
        assert_trained(model, 1)

    on(4, run)


def test_a_rank_that_has_failed_waits_for_a_slow_one_but_not_for_one_that_may_be_receiving(tmp_path):
    def run(receives):
        def until(condition):
            while not condition():
                threading.Event().wait(0.01)

        model, optimizer = made()
        attached = fmpt.attach(model, optimizer, zero=3)
        said = tmp_path / f"said{receives}"
        if rank() == 0:
            with (
                open(said, "w", 1) as file,
                mock.patch("sys.stderr", file),
                mock.patch.object(stopping, "PATIENCE", 0.01),
            ):
                try:
                    fail()
                except KeyError:
                    attached.detach_after_an_error()
            if receives:
                dist.send(torch.ones(1), 1)  # in a real job its exit ends the other's wait
            return attached.is_attached
        if receives:
            dist.recv(torch.ones(1), 0)
        until(lambda: said.exists() and "Rank 0 has raised KeyError('bad row'), and waits" in said.read_text())
        with pytest.raises(fmpt.RankError, match="gave up waiting" if receives else "bad row"):
            attached.detach()
        return attached.is_attached

    with own_ranks(2) as ranks:
        assert ranks.run(run, receives=False) == [False, False]
        assert ranks.run(run, receives=True) == [True, True]

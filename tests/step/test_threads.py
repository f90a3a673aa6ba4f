"""Threads take turns to step, each with its own random stream, and a thread that does not use fmpt notices nothing."""

import multiprocessing
import queue
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fmpt
from fmpt.runtime import locks
from fmpt.runtime.scopes import compiler_stance
from tests import models
from tests.laws.test_unusual_models import Checkpointed
from tests.oracle import same_bits
from tests.programs import LIMIT


@pytest.mark.any_device
@pytest.mark.parametrize("settings", [{}, {"amp": "bf16", "remat": True, "accum": 2}], ids=str)
def test_steps_in_several_threads_give_the_bits_that_they_give_alone(settings):
    def loss_fn(model, batch):
        x = batch["x"]
        for _ in range(3):
            time.sleep(0.001)  # so that another thread would get in
            x = F.dropout(x, 0.1) + torch.randn_like(x) / 10
        return models.mse(model, {**batch, "x": x})

    def train(state, meet):
        for batch in models.points():
            meet()
            state, _ = step(state, batch)
        return state

    step = fmpt.build_step(loss_fn, **settings)
    first = step.init(Checkpointed(lambda: nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.3))))
    starts, outside = [first, first, first.replace(rng=7)], torch.get_rng_state()
    barrier = threading.Barrier(len(starts), timeout=LIMIT)
    with ThreadPoolExecutor(len(starts)) as threads:
        together = list(threads.map(train, starts, [barrier.wait] * len(starts)))
    assert same_bits(together, [train(state, int) for state in starts])
    assert not same_bits(together[0].master, together[2].master)
    assert torch.equal(torch.get_rng_state(), outside)


def test_a_loss_that_waits_for_a_step_in_another_thread_gets_an_error_and_a_slow_one_does_not(monkeypatch):
    def waits(model, batch):
        return models.mse(model, batch) + threads.submit(plain.evaluate, state, batch).result().loss

    def is_slow(model, batch):
        others.append(threads.submit(plain, state, batch))
        time.sleep(10 * locks.PATIENCE)
        return models.mse(model, batch)

    monkeypatch.setattr(locks, "PATIENCE", 0.05)
    plain, (batch,), others = fmpt.build_step(models.mse), models.points(1), []
    state = plain.init(models.mlp())
    with ThreadPoolExecutor(1) as threads:
        with pytest.raises(fmpt.ConfigError, match="Threads take turns"):
            fmpt.build_step(waits)(state, batch)
        assert same_bits(fmpt.build_step(is_slow)(state, batch)[0], others[0].result()[0])


def test_a_loader_may_wait_for_a_thread_that_calls_fmpt():
    def produce():
        for batch in models.points():
            wanted.get()
            step.evaluate(state, batch)
            ready.put(batch)

    def load():
        for _ in models.points():
            wanted.put(None)
            yield ready.get(timeout=LIMIT)

    step, wanted, ready = fmpt.build_step(models.mse), queue.SimpleQueue(), queue.SimpleQueue()
    state = step.init(models.mlp())
    threading.Thread(target=produce, daemon=True).start()
    trained, _ = fmpt.fit(step, state, load(), progress=False)
    assert same_bits(trained.master, fmpt.fit(step, state, models.points(), progress=False)[0].master)


def test_runs_of_fit_in_several_threads_draw_what_they_draw_alone():
    class Noisy:
        def __iter__(self):
            for batch in models.points():
                time.sleep(0.001)  # so that another thread would get in
                yield {**batch, "x": batch["x"] + random.random() * torch.randn_like(batch["x"])}

    def train(state):
        return fmpt.fit(step, state, Noisy(), epochs=3, progress=False)[0].master

    step = fmpt.build_step(lambda model, batch: models.mse(model, {**batch, "x": F.dropout(batch["x"], 0.2)}))
    starts = [step.init(models.mlp(), seed=seed) for seed in range(3)]
    outside = torch.get_rng_state(), random.getstate()
    with ThreadPoolExecutor(len(starts)) as threads:
        together = list(threads.map(train, starts))
    assert same_bits(together, list(map(train, starts)))
    assert torch.equal(torch.get_rng_state(), outside[0]) and random.getstate() == outside[1]


@pytest.fixture
def while_another_thread_steps():
    def loss_fn(model, batch):
        started.set()
        done.wait(LIMIT)
        return models.mse(model, batch)

    started, done, step = threading.Event(), threading.Event(), fmpt.build_step(models.mse)
    state, (batch,) = step.init(models.mlp()), models.points(1)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(fmpt.build_step(loss_fn), state, batch)
        started.wait(LIMIT)
        yield lambda: step.evaluate(state, batch)
        done.set()


def test_a_process_that_is_forked_during_another_threads_step_can_step(while_another_thread_steps):
    worker = multiprocessing.get_context("fork").Process(target=while_another_thread_steps, daemon=True)
    worker.start()
    worker.join(LIMIT)
    assert worker.exitcode == 0


def test_ctrl_c_ends_the_wait_for_another_threads_step(while_another_thread_steps, monkeypatch):
    def press(lock):
        signal.raise_signal(signal.SIGINT)
        wait(lock)

    wait = locks.WatchedLock._wait
    monkeypatch.setattr(locks.WatchedLock, "_wait", press)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            while_another_thread_steps()
    finally:
        signal.signal(signal.SIGINT, before)
    assert caught.value.__context__ is None  # and not after the wait had given up


def test_another_threads_autocast_and_model_are_as_ever_while_steps_come_and_go():
    model, done = models.mlp(), threading.Event()
    step = fmpt.build_step(models.mse, amp="bf16")
    state, (batch,) = step.init(model), models.points(1)

    def outsider():
        seen = set()
        while not done.is_set():
            with torch.autocast("cpu"):
                y = model(batch["x"])
                seen.add((y.exp().dtype, y.sum().dtype, torch.einsum("ij,ij", y.float(), y.float()).dtype))
        return seen

    with ThreadPoolExecutor() as threads:
        seen = threads.submit(outsider)
        try:
            for _ in range(40):
                step(state, batch)
        finally:
            done.set()
    assert seen.result() == {(torch.bfloat16,) * 3}
    step(state, batch)  # the rules have stayed for as long as that thread might have been calling them
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::exp", "AutocastCPU")


def test_another_thread_can_compile_under_autocast_during_a_step():
    def outsider(x):
        with torch.autocast("cpu"):
            return torch.einsum("ij,jk->ik", x, x).softmax(-1).sum()

    def loss_fn(model, batch):
        with ThreadPoolExecutor() as threads:
            results.append(threads.submit(torch.compile(outsider, backend="aot_eager"), torch.eye(4)).result())
        return models.mse(model, batch)

    results, step = [], fmpt.build_step(loss_fn, amp="bf16")
    step(step.init(models.mlp()), models.points()[0])
    assert same_bits(results, [outsider(torch.eye(4))])


def test_trial_runs_that_overlap_leave_the_compiler_on():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)
    first, second = compiler_stance("force_eager"), compiler_stance("force_eager")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    compiled(torch.ones(1))
    assert graphs

"""One rank fails outside `loss_fn`: all raise, nothing is lost, and they can go on. One that is gone hangs nobody."""

import contextlib
import copy
import datetime
import functools
import gc
import itertools
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import fmpt
from fmpt.ops import kernels
from fmpt.runtime.pool import Pool
from fmpt.sharding.comm import mesh
from fmpt.step.step import recipe_of
from fmpt.transforms.budget.search import Experience
from tests import cuda, models
from tests.laws.test_experiments import contrastive
from tests.laws.test_unusual_models import ReversedAndRepeated, Stack
from tests.oracle import same_bits
from tests.programs import LONG
from tests.ranks import on, own_ranks, rank, world

FAILURES = (OSError, torch.OutOfMemoryError, fmpt.RankError)
STRIDE = 1 if LONG else 13  # of the allocations that are made to fail


def is_last():
    return rank() == world() - 1


class OutOfMemory(TorchDispatchMode):
    """Refuses the new tensor number `at`, of those larger than a vote."""

    def __init__(self, at):
        super().__init__()
        self.left = at

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not op.is_view and not op._schema.is_mutable and result.nbytes > 256:
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError("planted")
        return result


def is_close(got, want, settings):
    """Finer microbatches round otherwise."""
    got, want = (torch.cat([leaf.flatten() for leaf in fmpt.state_dict(each).values()]) for each in (got, want))
    return torch.allclose(got, want, rtol=0, atol=2e-3 if "amp" in settings else 2e-6)


def survives_each_allocation(make, loss_fn, **settings):
    step = fmpt.build_step(loss_fn, optimizer=fmpt.optim.sgd(0.1, momentum=0.9), **settings)
    first, batch = step.init(make()), step.shard(models.points(1, rows=12 * world())[0])
    want, _ = step(copy.deepcopy(first), batch)
    retries = 0
    for at in itertools.count(0, STRIDE):
        state = copy.deepcopy(first)
        try:
            with OutOfMemory(at if is_last() else -1) as mode:
                new, _ = step(state, batch)
        except FAILURES as error:  # outside the passes
            assert "planted" in str(error) and same_bits(step(state, batch)[0], want)
            continue
        if mesh.join().world.all_reduce_host(is_past=is_last() and mode.left >= 0).any("is_past"):
            break
        assert is_close(new, want, settings)
        retries += 1
        recipe_of(step).observed(first).pop((Experience, True))  # so that the next call allocates as this one did
    assert retries * STRIDE > 20 and same_bits(new, want)


@pytest.mark.parametrize(
    ("ranks", "make", "loss_fn", "settings"),
    [
        (2, Stack, models.mse, {"zero": 0, "donate": True}),
        (3, Stack, models.mse, {"zero": 0, "accum": 2}),
        (3, Stack, models.mse, {"zero": 2, "amp": "bf16", "clip": 1.0}),
        (2, Stack, models.mse, {"zero": 1, "offload": True}),
        (3, Stack, models.mse, {"zero": 3, "accum": 2, "donate": True}),
        (2, ReversedAndRepeated, models.mse, {"zero": 3}),
        (2, Stack, contrastive, {"zero": 3}),
        pytest.param(4, Stack, models.mse, {"tp": 2, "zero": 3}, marks=pytest.mark.long),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.sweep(every=2)
def test_no_memory_at_any_allocation(ranks, make, loss_fn, settings):
    on(ranks, survives_each_allocation, make, loss_fn, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"zero": 3},
        pytest.param({"tp": 2, "zero": 3}, marks=pytest.mark.long),
        pytest.param({"tp": 4, "tp_mode": "2d"}, marks=pytest.mark.long),
    ],
    ids=str,
)
@pytest.mark.sweep(every=2)
def test_no_memory_while_the_order_is_still_unknown(settings):
    def run():
        build = functools.partial(fmpt.build_step, models.mse, optimizer=fmpt.optim.sgd(0.1), **settings)
        state, batch = build().init(ReversedAndRepeated()), models.points(1, rows=24)[0]
        want, _ = build()(state, batch)
        for at in range(0, 210, 3 * STRIDE):
            try:
                with OutOfMemory(at if is_last() else -1):
                    new, _ = build()(state, batch)
            except FAILURES as error:
                assert "planted" in str(error)
            else:
                assert is_close(new, want, settings)

    on(4, run)


@pytest.mark.parametrize("zero", range(4))
def test_memory_that_stays_exhausted(zero):
    def run():
        step, batch = fmpt.build_step(models.mse, zero=zero, amp="bf16"), models.points()[0]
        state = step.init(Stack())
        want, _ = step(state, batch)
        exhausted = mock.patch.object(Pool, "empty", side_effect=OSError("planted"))
        with pytest.raises(FAILURES, match="planted"), exhausted if is_last() else contextlib.nullcontext():
            step(state, batch)
        assert same_bits(step(state, batch)[0], want)

    on(3, run)


@pytest.mark.gpu(simulated=True)
@pytest.mark.parametrize("zero", [pytest.param(0, marks=pytest.mark.long), 2, 3])
@pytest.mark.sweep(every=2)
def test_a_gpu_that_is_too_full(zero):
    def run():
        step = fmpt.build_step(models.mse, optimizer=fmpt.optim.sgd(0.1, momentum=0.9), zero=zero, amp="bf16")
        state, batch = step.init(Stack()), models.points()[0]
        want, _ = step(state, batch)
        gc.collect()  # or the step would find room in what earlier tests have left
        for free in itertools.count(0, 512 * STRIDE):
            try:
                with cuda.simulated.free_memory(free if is_last() else 1 << 40):
                    new, _ = step(state, batch)
                break
            except FAILURES as error:
                assert "out of memory" in str(error)
        assert free > 4096 and is_close(new, want, {"amp": "bf16"})

    on(2, run)


def failing(hook, after_inner, armed):
    def wrapper(inner, *args):
        result = inner(*args) if after_inner else None
        if armed and is_last():
            raise OSError("planted")
        return result if after_inner else inner(*args)

    return fmpt.Transform("failing", **{hook: wrapper})


@pytest.mark.any_device
@pytest.mark.parametrize("zero", [0, 1, 3])
@pytest.mark.sweep(every=3)
def test_a_hook_or_a_schedule_that_raises_on_one_rank(zero):
    def run():
        armed, batch = [], models.points()[0]

        def rate(count):
            if armed and is_last():
                raise OSError("planted")
            return 0.1

        before = [
            {"optimizer": fmpt.optim.sgd(rate)},
            *(failing(s, False, armed) for s in ("split", "adjust", "update")),
        ]
        after = [failing("write", False, armed), failing("update", True, armed), failing("finish", True, armed)]
        for cause, donate in itertools.product(before + after, [False, True]):
            transforms, keywords = ([], cause) if isinstance(cause, dict) else ([cause], {})
            step = fmpt.build_step(models.mse, *transforms, zero=zero, donate=donate, **keywords)
            state = step.init(models.mlp())
            want, _ = step(copy.deepcopy(state), batch)
            armed.append(True)
            with pytest.raises(FAILURES, match="planted"):
                step(state, batch)
            armed.clear()
            if donate and cause in after:
                with pytest.raises(fmpt.StateError, match="donated"):
                    step(state, batch)
            else:
                assert same_bits(step(state, batch)[0], want)

    on(2, run)


@pytest.mark.parametrize("calls_inner", [0, 1, 2])
def test_an_update_with_collectives_of_its_own(calls_inner):
    def run():
        armed = []

        def update(inner, state, grads):
            if armed and is_last():
                raise OSError("planted")
            state = state.replace(master={"0.bias": state.master["0.bias"] + 1})
            for _ in range(calls_inner):
                state = inner(state, grads)
            return state

        results = []
        for zero in (0, 2):
            step = fmpt.build_step(models.mse, fmpt.Transform("own", update=update), zero=zero)
            torch.manual_seed(0)
            state, batch = step.init(models.mlp()), models.points()[0]
            armed.append(True)
            with pytest.raises(FAILURES, match="planted"):
                step(state, batch)
            armed.clear()
            results.append(step.evaluate(step(state, batch)[0], batch).loss)
        torch.testing.assert_close(*results)

    on(3, run)


def test_a_hook_that_calls_another_step():
    def run():
        armed, probe, batch = [], fmpt.build_step(models.mse), models.points()[0]

        def gradients(inner, state, batch):
            grads = inner(state, batch)
            if armed and is_last():
                raise OSError("planted")
            probe.evaluate(state, batch)
            return grads

        step = fmpt.build_step(models.mse, fmpt.Transform("probe", gradients=gradients))
        state = step.init(models.mlp())
        want, _ = probe(state, batch)
        armed.append(True)
        with pytest.raises(FAILURES, match="planted"):
            step(state, batch)
        armed.clear()
        assert same_bits(step(state, batch)[0], want)

    on(2, run)


def test_kernels_that_do_not_load_on_one_rank():
    def run():
        step, batch = fmpt.build_step(models.mse), models.points()[0]
        state = step.init(models.mlp())
        want, _ = step(state, batch)
        kernels.cache_clear()
        exhausted = mock.patch("fmpt.ops._load", side_effect=torch.OutOfMemoryError("planted"))
        with pytest.raises(FAILURES, match="planted"), exhausted if is_last() else contextlib.nullcontext():
            step(state, batch)
        assert same_bits(step(state, batch)[0], want)

    on(2, run)


def test_the_users_timeout_is_kept_and_named(tmp_path):
    def run():
        own = rank()
        dist.destroy_process_group()
        store = dist.FileStore(str(tmp_path / "store"), 2)
        store.set(str(own), "")
        store.wait(["0", "1"], datetime.timedelta(seconds=100))
        dist.init_process_group("gloo", store=store, rank=own, world_size=2, timeout=datetime.timedelta(seconds=8))
        step, batch = fmpt.build_step(models.mse, zero=2), models.points()[0]
        state = step.init(models.mlp())
        while own and not (tmp_path / "gave up").exists():
            time.sleep(0.05)
        with pytest.raises(fmpt.RankError, match="gave up waiting" if own else "timeout of 8 s"):
            step(state, batch)
        (tmp_path / "gave up").touch()

    with own_ranks(2) as ranks:
        ranks.run(run)


def test_all_hear_of_a_dead_rank_though_none_exits():
    def run():
        step, batch = fmpt.build_step(models.mse, zero=2), models.points()[0]
        state = step.init(models.mlp())
        if is_last():
            os._exit(0)
        with pytest.raises(fmpt.RankError, match="exited, was killed"):
            step(state, batch)

    with own_ranks(5) as ranks:  # only rank 0 trades votes with rank 4
        ranks.send(run)
        assert [ranks.answer(at) for at in range(4)] == [None] * 4


def test_a_rank_that_is_killed_while_another_is_sending_to_it():
    def run():
        group = mesh.join().world
        values = torch.zeros(1 << 24)  # more than the sockets hold
        if rank() == 0:
            posted = group.device.recv([values], 1, group.tag)
        victim, _ = group.all_gather_object(os.getpid())
        if rank() == 0:
            posted.wait()
        os.kill(victim, signal.SIGSTOP)
        wait, _ = group.exchange(values, torch.empty)
        os.kill(victim, signal.SIGKILL)
        with pytest.raises(fmpt.RankError, match="exited, was killed"):
            wait()

    with own_ranks(2) as ranks:
        ranks.send(run)
        assert ranks.answer(1) is None


def test_an_error_inside_a_collective_is_not_blamed_on_a_rank_that_exited():
    def run():
        step, batch = fmpt.build_step(models.mse, zero=2), models.points()[0]
        state = step.init(models.mlp())
        real = dist.ProcessGroup.recv

        def refuse_once(group, tensors, *args):
            if tensors[0].dtype == torch.float32 and is_last() and not refused:
                refused.append(True)
                raise RuntimeError("planted")
            return real(group, tensors, *args)

        refused = []
        with mock.patch.object(dist.ProcessGroup, "recv", refuse_once), pytest.raises(RuntimeError) as caught:
            step(state, batch)
        assert "planted" in str(caught.value) and "exited" not in str(caught.value)
        assert not step(state, batch)[1].skipped

    on(2, run)

"""What only NCCL and a machine with several GPUs ask for. tests/cuda has their rules."""

import concurrent.futures
import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fmpt
from fmpt.sharding.comm import mesh
from tests import cuda, models
from tests.laws.test_matrix import AMPS, language
from tests.laws.test_unusual_models import Stack
from tests.oracle import obeys_law, same_bits
from tests.ranks import on, own_ranks, rank, world

simulated = pytest.mark.gpu(simulated=True)


def in_a_new_thread(function, *args):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def join_again(store, device_id=None):
    """As a user's script does, which has not called `set_device`."""
    me, ranks = rank(), world()
    dist.destroy_process_group()
    torch.cuda.set_device(0)
    dist.init_process_group(
        "nccl", store=dist.FileStore(str(store), ranks), rank=me, world_size=ranks, device_id=device_id
    )


@simulated
def test_a_group_that_the_user_has_made_with_a_device_id_or_without_any_device(tmp_path):
    def run():
        join_again(tmp_path / "first", reversed_gpu := torch.device("cuda", 2 - rank()))
        _, state = obeys_law(Stack, models.mse, models.points(2), lr=0.02, pp=3, accum=3)
        assert state.step.device == dist.group.WORLD.bound_device_id == reversed_gpu
        join_again(tmp_path / "second")
        _, state = in_a_new_thread(lambda: obeys_law(Stack, models.mse, models.points(2), lr=0.02, zero=3))
        assert state.step.device == torch.device("cuda", rank())

        from tests.cuda import nccl

        mesh.join().with_grid(1, 3).with_shards(1).among((0,), "a further group")
        mesh.join().world.connections.hang_up()
        assert len(nccl.aborts) > 1 and all(nccl.aborts)

    with own_ranks(3) as ranks:
        ranks.run(run)


@simulated
def test_the_simulation_stops_a_pipeline_that_makes_its_communicators_on_first_use():
    def run():
        with mock.patch.object(mesh, "_make_communicators"), mock.patch.object(os, "_exit", side_effect=SystemExit(3)):
            obeys_law(Stack, models.mse, models.points(2), pp=2, accum=3)

    with own_ranks(2) as ranks:
        ranks.send(run)
        with pytest.raises(AssertionError, match="SystemExit: 3"):
            ranks.answer(0)


@simulated
def test_a_thread_steps_a_state_on_another_gpu_than_its_current_one():
    def loss_fn(model, batch):
        return models.own_loss(model, batch) + torch.zeros((), device="cuda") * torch.ones(1, device="cuda").sum()

    def train(state):
        for batch in models.text(2, rows=2):
            state, _ = fmpt.build_step(loss_fn, amp="fp16", fuse=True)(state, batch)
        current = fmpt.apply(state, lambda model: torch.cuda.current_device())
        return state.master, step.gradients(state, batch).norms(), torch.tensor(current)

    step = fmpt.build_step(loss_fn, amp="fp16", fuse=True)
    with mock.patch.object(cuda.simulated.machine, "gpus", 2), torch.cuda.device(1):
        state = step.init(models.gpt2(n_layer=1))
        got, want = in_a_new_thread(train, state), train(state)
    assert same_bits(got, want) and got[2] == 1


@pytest.mark.gpu
def test_a_dtype_that_nccl_lacks_travels_as_bytes():
    class Lookup(nn.Linear):
        def __init__(self):
            super().__init__(6, 3)
            self.codes = nn.Parameter(torch.arange(18, dtype=torch.int16).view(3, 6), requires_grad=False)

        def forward(self, x):
            return super().forward(x) + x @ self.codes.T.float() / 18

    def run():
        obeys_law(Lookup, models.mse, models.points(2), zero=3)
        with pytest.raises(TypeError, match="not supported for NCCL"):
            dist.all_reduce(torch.ones(1, dtype=torch.int16, device="cuda"))

    on(2, run)


@simulated
def test_a_batch_is_read_before_the_step_returns_and_without_a_wait():
    from tests.cuda.simulated import counters

    step, batch = (
        fmpt.build_step(lambda model, x, scale: (model(x).mean() * scale.sum(), {"rows": len(x)})),
        torch.ones(4, 6),
    )
    state, _ = step(step.init(models.mlp()), batch, torch.ones(2))
    before = counters.waits
    batch.to("cuda", non_blocking=True)
    assert counters.waits == before + 1  # the rule
    pinned, sources, real = batch.pin_memory(), [], torch.Tensor.to

    def watched(tensor, *args, **kwargs):
        sources.append(tensor.data_ptr())
        return real(tensor, *args, **kwargs)

    with mock.patch.object(torch.Tensor, "to", watched):
        step(step(state, pinned, torch.ones(2))[0], batch, torch.ones(2))
    assert counters.waits <= before + 2 and pinned.data_ptr() not in sources


@pytest.mark.parametrize(
    ("ranks", "layouts"), [(2, [{"zero": 0}, {"zero": 3}, {"tp": 2}]), (3, [{"zero": 1}, {"zero": 2}])]
)
def test_the_law_through_collectives_alone_as_on_nccl(ranks, layouts):
    """On the CPU a few ranks send between pairs instead, which no user of a GPU does."""

    def run():
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(mesh, "FEW", 0))
            stack.enter_context(mock.patch.dict(mesh._process_groups, clear=True))
            assert not mesh.join().world.direct
            for at, layout in enumerate(layouts):
                language(steps=2, amp=AMPS[(at + ranks) % 3], accum=1 + at % 2, **layout)

    on(ranks, run)

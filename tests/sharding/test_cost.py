"""What a step costs on GPUs, in launches, waits and messages."""

from unittest import mock

import pytest
import torch

import fmpt
from benchmarks import host_time
from fmpt.model.template import Template
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.layout.bucketing import PIECE
from fmpt.step.step import recipe_of
from tests import cuda, models
from tests.laws.test_unusual_models import Stack
from tests.oracle import obeys_law
from tests.ranks import on, world


def cost(**settings):
    """Of one step: Triton launches, buckets, and NCCL's collectives."""
    from tests.cuda import nccl

    step, batch = fmpt.build_step(models.mse, amp="bf16", **settings), models.points()[0]
    state, _ = step(step.init(Stack(count=6)), batch)
    nccl.log.clear()
    cuda.driver.launches.clear()
    step(state, batch)
    return len(cuda.driver.launches), len(state.master.buckets), list(nccl.log)


def launches_and_waits(run):
    """Of the second run: all operators on the device, and the host's waits for them."""
    counters = cuda.simulated.counters
    run()
    launches, waits = counters.operators, counters.waits
    run()
    return counters.operators - launches, counters.waits - waits


@pytest.mark.gpu(simulated=True)
@pytest.mark.real_buckets
@pytest.mark.parametrize(("ranks", "zero", "most"), [(1, 0, 60), (2, 3, 125)])
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.sweep(every=2)
def test_a_step_adds_few_launches_to_forward_and_backward_and_no_wait(ranks, zero, most, adapted):
    """The model has 39 weights, or 56 adapters, so one more launch for each would be too many.

    On several ranks, about 30 go to summing the loss's totals and to weighing by them.
    """

    def run():
        with mock.patch.object(host_time, "LAYERS", 4):
            runs = host_time.runs(adapted, zero, "fp32")
        return [launches_and_waits(runs[name]) for name in ("fmpt", "bare")]

    (ours, our_waits), (bare, bare_waits) = on(ranks, run)[0]
    assert 0 < ours - bare <= most and our_waits == bare_waits


@pytest.mark.gpu(simulated=True)
def test_fuse_waits_once_in_a_microbatch():
    def waits(fuse):
        step = fmpt.build_step(models.own_loss, fuse=fuse, accum=3, weight=fmpt.count_tokens)
        state = step.init(models.gpt2(n_layer=1))
        return launches_and_waits(lambda: step(state, models.text(1, rows=3)[0]))[1]

    assert waits(True) - waits(False) == 3


@pytest.mark.gpu(simulated=True)
@pytest.mark.long
@pytest.mark.parametrize("zero", [2, 3])
def test_launches_do_not_grow_and_many_ranks_use_reduce_scatter(zero):
    found = {ranks: on(ranks, cost, zero=zero, accum=2)[0] for ranks in (2, 4, 9)}
    for ranks, (launches, buckets, collectives) in found.items():
        assert launches == found[2][0] and buckets == found[2][1] > 4
        name, dtype = ("all_to_all", torch.bfloat16) if ranks <= 8 else ("reduce_scatter", torch.float32)
        reductions = [each for each in collectives if each.name not in ("all_gather", "all_reduce")]
        assert {(each.name, each.dtype) for each in reductions} == {(name, dtype)} and len(reductions) == 2 * buckets
        assert max(each.in_flight for each in reductions) == 2
        if zero == 3:
            assert max(each.in_flight for each in collectives if each.name == "all_gather") == 2


@pytest.mark.gpu(simulated=True)
def test_sums_that_are_fp32_already_are_left_to_nccl():
    for zero, name in enumerate(["all_reduce", "reduce_scatter"]):
        _, buckets, collectives = on(4, cost, zero=zero, accum=2)[0]
        assert [each.name for each in collectives[:buckets]] == [name] * buckets
        assert not any(each.name == "all_to_all" for each in collectives)


@pytest.mark.gpu(simulated=True)
def test_the_law_through_reduce_scatter():
    def run():
        for zero, amp in enumerate(["bf16", None, "fp16", "bf16"]):
            batches = models.points(1, rows=2 * world())
            obeys_law(lambda: Stack(count=1), models.mse, batches, zero=zero, amp=amp, accum=1 + zero // 2)

    on(9, run)


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_messages_stay_large_for_an_8b_llama(zero):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    with torch.device("meta"):
        template = Template.of(models.llama(**sizes, num_attention_heads=32, num_key_value_heads=8, head_dim=128))
    step, counts = fmpt.build_step(models.own_loss, amp="bf16", zero=zero), []
    for ranks in (8, 64, 256, 1024):
        buckets = [bucket for bucket in recipe_of(step).layout(template, Mesh.of(ranks)).buckets if bucket.unit]
        pieces = sorted(bucket.size // ranks for bucket in buckets)
        assert pieces[len(pieces) // 10] >= PIECE / 2 and pieces[-1] * ranks < 8e9 / 8
        counts.append(len(buckets))
    assert counts == sorted(counts, reverse=True)

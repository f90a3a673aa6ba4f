"""The law on a GPT-2, for every precision, ZeRO level and accumulation."""

import pytest

import fmpt
from tests import models
from tests.oracle import obeys_law
from tests.ranks import on

AMPS = [None, "fp16", "bf16"]
# (amp, zero, accum, saving). Over the four levels, each precision runs with and without accumulation and memory savers.
SETTINGS = [
    (amp, zero, *[(1, False), (1, True), (3, False), (3, True)][(at + zero) % 4])
    for at, amp in enumerate(AMPS)
    for zero in range(4)
]


def language(make=models.gpt2, *transforms, steps=3, **keywords):
    batches = models.text(steps)
    return obeys_law(make, models.own_loss, batches, *transforms, clip=0.5, weight=fmpt.count_tokens, **keywords)


@pytest.mark.parametrize("saving", [False, True])
@pytest.mark.parametrize("accum", [1, 5])
@pytest.mark.parametrize("zero", [0, 1, 2, 3])
@pytest.mark.parametrize("amp", AMPS)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.sweep(every=24)
def test_precision_zero_accumulation(ranks, amp, zero, accum, saving):
    def run():
        language(amp=amp, zero=zero, accum=accum, remat=saving, offload=saving, donate=saving != (accum == 1))

    on(ranks, run)


@pytest.mark.real_buckets
@pytest.mark.parametrize(("ranks", "zero"), [(1, 0), (2, 0), (2, 1), (2, 2), (3, 3)])
@pytest.mark.sweep(every=2)
def test_with_buckets_of_the_size_that_users_get(ranks, zero):
    def run():
        for width in (32, 256):  # one bucket, and several
            _, state = language(lambda width=width: models.gpt2(n_embd=width), steps=2, amp="bf16", zero=zero, accum=2)
        assert len(state.master.buckets) > 2

    on(ranks, run)


@pytest.mark.parametrize(("amp", "zero", "accum", "remat"), SETTINGS)
@pytest.mark.parametrize("make", [models.gpt2, models.llama])
@pytest.mark.parametrize(("tp", "mode"), [(2, "1d"), (4, "1d"), (4, "2d")])
@pytest.mark.sweep(every=24)
def test_tensor_parallel(tp, mode, make, amp, zero, accum, remat):
    def run():
        language(make, steps=2, tp=tp, tp_mode=mode, amp=amp, zero=zero, accum=accum, remat=remat)

    on(4, run)

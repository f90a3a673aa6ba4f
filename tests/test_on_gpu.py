"""The step on real GPUs, through NCCL where there are several. Run with `make test-gpu`."""

import itertools

import pytest
import torch

import fmpt
from tests import models
from tests.laws.test_matrix import AMPS, language
from tests.ops.test_lookups import LOOKUPS, sums_repeats
from tests.oracle import same_bits

pytestmark = pytest.mark.gpu


def every_setting():
    for amp, zero, saving in itertools.product(AMPS, range(4), [False, True]):
        _, state = language(amp=amp, zero=zero, accum=1 + 4 * saving, remat=saving, offload=saving, donate=not saving)
        assert state.step.is_cuda and state.master.buckets[0].is_pinned() == saving
    if torch.distributed.is_initialized():
        language(models.llama, tp=2, amp="bf16", zero=3)


def test_law_on_one_gpu():
    every_setting()
    sums_repeats(LOOKUPS, amp="bf16", remat=True)
    language(lambda: models.gpt2(use_cache=False), amp="bf16", compile=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_law_on_two_gpus():
    fmpt.launch(every_setting, 2)


def test_a_step_never_waits_for_the_device_and_resumes_exactly(tmp_path):
    optimizer = fmpt.optim.adamw(fmpt.schedules.cosine(0.1, 9))
    step, batch = fmpt.build_step(models.mse, amp="fp16", clip=1.0, accum=2, optimizer=optimizer), models.points()[0]
    state, _ = step(step.init(models.mlp(torch.nn.Dropout())), batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        after, _ = step(state, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert same_bits(step(fmpt.load(fmpt.save(state, tmp_path), like=state), batch)[0], after)

"""Spread, split and quantised experts give the plain result, beside every other transform."""

import pytest

import fmpt
from tests import models
from tests.experts import mixtures
from tests.experts.mixtures import balanced, gpt_oss, lora, own, qlora, qwen, shared
from tests.oracle import law_on

TEXT = models.text(2, 8, 10)
LONG = pytest.mark.long


@pytest.mark.parametrize(
    ("ranks", "make", "keywords"),
    [
        (2, balanced, {"ep": 2, "clip": 0.1}),
        (2, shared, {"ep": 2, "zero": 3, "accum": 3, "remat": True, "donate": True}),
        (2, gpt_oss, {"ep": 2, "zero": 1, "offload": True}),
        (2, qwen, {"ep": 2, "cp": 2, "zero": 2, "tile": 4}),
        (2, qlora(), {"ep": 2, "quantize": "nf4", "zero": 3, "remat": True}),
        (2, qlora(gpt_oss), {"tp": 2, "quantize": "nf4"}),
        (2, mixtures.to_all_experts, {"ep": 2, "amp": "bf16", "compact": fmpt.compact(32, 32)}),
        (2, lora(mixtures.to_all_experts), {"ep": 2, "amp": "fp16", "accum": 2}),
        (2, gpt_oss, {"tp": 2, "remat": True}),
        (1, qlora(), {"quantize": "nf4", "tile": 4, "accum": 2}),
        (4, balanced, {"ep": 2, "accum": 2, "clip": 0.1}),
        (4, qwen, {"ep": 2, "zero": 1}),
        (4, balanced, {"ep": 2, "zero": 3, "accum": 2, "clip": 0.1}),
        (4, qlora(), {"ep": 2, "tp": 2, "quantize": "nf4", "zero": 2}),
        (4, balanced, {"ep": 2, "pp": 2, "accum": 2, "zero": 2}),
        pytest.param(4, qwen, {"ep": 4, "zero": fmpt.zero_shard(3, within=2)}, marks=LONG),
        pytest.param(4, gpt_oss, {"ep": 2, "tp": 2, "zero": 3, "remat": True}, marks=LONG),
        pytest.param(4, lora(gpt_oss), {"ep": 2, "cp": 2, "zero": 3}, marks=LONG),
        pytest.param(4, qlora(), {"ep": 2, "pp": 2, "quantize": "nf4", "zero": 3, "accum": 3}, marks=LONG),
        pytest.param(4, qwen, {"tp": 4, "tp_mode": "2d"}, marks=LONG),
        pytest.param(2, qwen, {"ep": 2, "compile": True}, marks=LONG),
    ],
    ids=lambda value: str(value) if isinstance(value, dict | int) else "",
)
def test_the_law_for_transformers_experts(ranks, make, keywords):
    law_on(ranks, make, models.own_loss, TEXT, **keywords)


KINDS = [mixtures.Moe, mixtures.ListedMoe, mixtures.GroupedMoe, mixtures.BatchedMoe, mixtures.IndexedMoe]


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [(2, {}), (2, {"zero": 3, "accum": 2, "remat": True}), (4, {"zero": 3}), (4, {"tp": 2, "zero": 1}), (4, {"pp": 2})],
    ids=str,
)
def test_the_law_for_experts_that_are_written_by_hand(kind, ranks, keywords):
    law_on(ranks, own(kind), models.mse, models.points(2), ep=2, clip=1.0, **keywords)

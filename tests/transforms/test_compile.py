import pytest
import torch

import fmpt
from tests import models
from tests.laws.test_matrix import language
from tests.ops.test_lookups import IDS, Table, loss_fn
from tests.oracle import obeys_law
from tests.ranks import on


def blocks():
    return models.mlp(*(torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU()) for _ in range(2)))


@pytest.mark.parametrize("amp", [None, "fp16"])
def test_obeys_the_law_at_every_level_without_recompiling(amp):
    def run():
        graphs = torch._dynamo.utils.counters["stats"]
        torch._dynamo.reset()
        for zero, remat in [(0, False), (1, False), (2, True), (3, False), (3, True)]:
            obeys_law(blocks, models.mse, models.points(), compile=True, zero=zero, remat=remat, amp=amp)
        before = graphs["unique_graphs"]
        scaling = amp and fmpt.amp(amp, init_scale=4, growth_interval=1)
        step = fmpt.build_step(
            models.mse, compile=True, zero=3, amp=scaling, optimizer=fmpt.optim.adamw(lambda n: 0.1 / (n + 1))
        )
        state, _ = fmpt.fit(step, step.init(blocks()), models.points(4), shard=True, progress=False)
        assert graphs["unique_graphs"] == before > 0 and state.scaler.scale == (64 if amp else 1)

    on(2, run)


def test_repeated_lookups_are_summed_in_fp32():
    class Tables(torch.nn.ModuleList):
        def forward(self, ids):
            return sum(table(ids) for table in self)

    def lookup(weight, ids):
        return weight[ids] + torch.nn.functional.embedding(ids, weight, sparse=True)

    torch._dynamo.reset()
    obeys_law(lambda: Tables([Table(lookup), Table(lookup)]), loss_fn, [IDS], amp="bf16", compile=True)


@pytest.mark.parametrize("settings", [{"zero": 3, "amp": "bf16"}, {"tp": 2}])
def test_gpt2(settings):
    def run():
        torch._dynamo.reset()
        language(lambda: models.gpt2(use_cache=False), compile=True, **settings)

    on(2, run)

import contextlib
from unittest import mock

import pytest
import torch

import fmpt
from tests import models
from tests.laws.test_matrix import language
from tests.oracle import obeys_law
from tests.precision.test_lookups import IDS, Table, loss_fn
from tests.ranks import on


@contextlib.contextmanager
def compiling(operator):
    """Requires that the compiler is given a graph that has `operator`."""
    torch._dynamo.reset()
    graphs, real = [], torch._TorchCompileInductorWrapper.__call__

    def note(backend, graph, *args, **kwargs):
        graphs.append(graph.code)
        return real(backend, graph, *args, **kwargs)

    with mock.patch.object(torch._TorchCompileInductorWrapper, "__call__", note):
        yield
    assert any(operator in code for code in graphs), graphs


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

    with compiling("embedding"):
        obeys_law(lambda: Tables([Table(lookup), Table(lookup)]), loss_fn, [IDS], amp="bf16", compile=True)


@pytest.mark.parametrize("settings", [{"zero": 3, "amp": "bf16"}, {"tp": 2}])
def test_gpt2(settings):
    def run():
        with compiling("layer_norm"):
            language(lambda: models.gpt2(use_cache=False), compile=True, **settings)

    on(2, run)


def test_a_compiled_block_does_not_copy_its_weights_in_every_step():
    def loss_fn(model, batch):
        loss = models.mse(model, batch)
        still_shared.append(torch._C._is_cow_tensor(model[1][0].weight))
        return loss

    still_shared, step = [], fmpt.build_step(loss_fn, compile=True)
    with compiling("linear"):
        fmpt.fit(step, step.init(blocks()), models.points(3), progress=False)
    assert still_shared[1:] == [True, True]

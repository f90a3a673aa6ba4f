import contextlib
from unittest import mock

import peft
import pytest
import torch

import fmpt
from tests import models
from tests.laws.test_matrix import language
from tests.oracle import obeys_law, same_bits
from tests.programs import LONG
from tests.ranks import on
from tests.transforms.amp.test_lookups import IDS, Table, loss_fn
from tests.transforms.amp.test_regions import Routed
from tests.transforms.unpad.test_trimming import padded


@contextlib.contextmanager
def compiling(operator):
    """Requires that the compiler is given a graph that has `operator`.

    Outside the long profile that graph runs as it was traced, which is quicker than generating code for it.
    """
    torch._dynamo.reset()
    graphs, real = [], torch._inductor.compile

    def note(graph, inputs, *args, **kwargs):
        graphs.append(graph.code)
        if LONG:
            return real(graph, inputs, *args, **kwargs)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with mock.patch.object(torch._inductor, "compile", note):
        yield
    torch._dynamo.reset()
    assert any(operator in code for code in graphs), graphs


def blocks():
    return models.mlp(*(torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU()) for _ in range(2)))


@pytest.mark.parametrize("amp", [pytest.param(None, marks=pytest.mark.long), "fp16"])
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


@pytest.mark.parametrize("settings", [{"tp": 2}, {"zero": 3, "amp": "bf16"}])
@pytest.mark.long
def test_gpt2(settings):
    def run():
        with compiling("layer_norm"):
            language(lambda: models.gpt2(use_cache=False), compile=True, **settings)

    on(2, run)


@contextlib.contextmanager
def taking_addresses():
    """Has each graph ask for its inputs' addresses, as generated code does, which takes longer to make."""

    def backend(graph, inputs, options):
        def run(*inputs):
            addresses.extend(each.data_ptr() for each in inputs if torch.is_tensor(each))
            return traced(*inputs)

        traced = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return run

    addresses = []
    torch._dynamo.reset()
    with mock.patch.object(torch._inductor, "compile", backend):
        yield addresses
    torch._dynamo.reset()


def test_a_compiled_block_does_not_copy_its_weights_in_every_step():
    step, in_place = fmpt.build_step(models.mse, compile=True), []
    state = step.init(blocks())
    with taking_addresses() as addresses:
        for batch in models.points(3):
            addresses.clear()
            own = state.params["1.0.weight"].data_ptr()
            state, _ = step(state, batch)
            in_place.append(own in addresses)
    assert in_place == [False, True, True]


@torch.compiler.disable
def write_between_graphs(weight, is_late):
    if is_late:
        weight.data.add_(1)


def write_in_a_graph(block, x, is_late):
    if is_late:
        block.weight.data.add_(1)


def write_to_a_view_from_a_graph(block, x, is_late):
    write_between_graphs(block.weight[0], is_late)


@pytest.mark.any_device
@pytest.mark.parametrize("write", [write_in_a_graph, write_to_a_view_from_a_graph])
def test_a_late_write_to_a_weight_is_refused_and_reaches_no_state(write):
    class Block(torch.nn.Linear):
        def forward(self, x, is_late):
            y = super().forward(x) * self.bias
            write(self, x, is_late)
            return y

    def loss_fn(model, batch, is_late):
        return model[1](model[0](batch["x"], is_late), is_late).square().mean()

    step, (batch,) = fmpt.build_step(loss_fn, compile=True), models.points(1)
    state = step.init(torch.nn.ModuleList([Block(6, 6), Block(6, 6)]))
    with taking_addresses():
        for _ in range(2):  # the second time, the graph that writes is already there
            for _ in range(2):
                state, _ = step(state, batch, False)
            before = fmpt.state_dict(state)
            with pytest.raises(fmpt.ModelError, match=r"changed the weight 0\.weight in place"):
                step(state, batch, True)
            assert same_bits(fmpt.state_dict(state), before)


def adapted():
    settings = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(models.llama(use_cache=False), settings)


@pytest.mark.parametrize(
    ("ranks", "make", "settings"),
    [
        (2, lambda: models.llama("Qwen3", use_cache=False), {"tp": 2}),
        pytest.param(2, lambda: models.gpt2(use_cache=False), {"zero": 3}, marks=pytest.mark.long),
        pytest.param(2, adapted, {"tp": 2, "amp": "bf16"}, marks=pytest.mark.long),
        pytest.param(
            4, lambda: models.gpt2(use_cache=False), {"tp": 2, "zero": 3, "remat": True}, marks=pytest.mark.long
        ),
        pytest.param(4, lambda: models.llama(use_cache=False), {"tp": 4, "tp_mode": "2d"}, marks=pytest.mark.long),
    ],
)
def test_a_block_is_one_graph_and_new_lengths_need_no_other(ranks, make, settings):
    def run():
        torch._dynamo.reset()
        counters = torch._dynamo.utils.counters
        counters.clear()
        batches = [padded([width, 3, width - 1, 2 + width // 4] * 2, seed=width) for width in (9, 12, 15, 7, 11)]
        keywords = {"compile": True, "unpad": True, "fuse": True, "weight": fmpt.count_tokens, **settings}
        # The graphs run as they were traced, which is quicker than generating code for them.
        with torch.compiler.set_stance(force_backend="aot_eager"):
            step, state = obeys_law(make, models.own_loss, batches[:2], **keywords)
            graphs = counters["stats"]["unique_graphs"]
            for batch in batches[2:]:
                state, _ = step(state, step.shard(batch))
        assert not counters["graph_break"], list(counters["graph_break"])
        kinds = 2 if make is adapted else 1  # under an adapter, the first block's input needs no gradient
        assert counters["stats"]["unique_graphs"] == graphs == 2 * kinds

    on(ranks, run)


@pytest.mark.parametrize(
    ("ranks", "backend", "keeps_order", "settings"),
    [
        (2, "aot_eager", True, {"tp": 2}),
        pytest.param(2, "aot_eager", False, {"tp": 2}, marks=pytest.mark.long),
        pytest.param(2, None, True, {"tp": 2}, marks=pytest.mark.long),
        pytest.param(2, None, True, {"tp": 2, "remat": True}, marks=pytest.mark.long),
        pytest.param(4, None, True, {"tp": 4, "tp_mode": "2d"}, marks=pytest.mark.long),
    ],
)
def test_dropout_between_split_layers_draws_the_same_masks_in_one_graph(ranks, backend, keeps_order, settings):
    def run():
        def gradient(**keywords):
            torch.manual_seed(0)
            step = fmpt.build_step(models.own_loss, **settings, **keywords)
            return dict(step.gradients(step.init(models.gpt2(0.3, use_cache=False)), models.text(1)[0]).values)

        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        older_torch = mock.patch("fmpt.transforms.compile.compiler_keeps_random_order", lambda: False)
        with torch.compiler.set_stance(force_backend=backend), contextlib.nullcontext() if keeps_order else older_torch:
            torch.testing.assert_close(gradient(compile=True), gradient())
        assert bool(torch._dynamo.utils.counters["graph_break"]) != keeps_order

    on(ranks, run)


def test_regions_without_autocast_run_between_graphs():
    def routed():
        return torch.nn.Sequential(*(torch.nn.Sequential(Routed()) for _ in range(2)), models.mlp())

    def run():
        with torch.compiler.set_stance(force_backend="aot_eager"):
            obeys_law(routed, models.mse, models.points(1), amp="bf16", compile=True)

    on(2, run)


def test_stages_of_a_pipeline_are_compiled():
    def run():
        with compiling("gelu"):
            obeys_law(
                blocks, models.mse, models.points(2), compile=True, pp=fmpt.pipeline(2, blocks=["2", "3"]), accum=2
            )

    on(2, run)

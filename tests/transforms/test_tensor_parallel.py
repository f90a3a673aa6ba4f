import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fmpt
from fmpt.state import layout_of
from tests import models
from tests.laws.test_matrix import language
from tests.oracle import obeys_law
from tests.ranks import on, rank
from tests.traffic import counted

GRIDS = [(2, "1d"), (4, "1d"), (4, "2d")]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_head, self.qkv, self.out = 4, nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, h):
        x = torch.stack([h, h.cos()], 1)
        q, k, v = (t.view(len(x), 2, self.n_head, -1).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        return h + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)).mean(1)


@pytest.mark.parametrize(("tp", "mode"), GRIDS)
def test_a_users_plan_on_a_mesh(tp, mode):
    def run():
        plan = {"qkv": "column:3", "out": "row", "3": "column", "5": "row", "0": "replicate"}
        transform = fmpt.tensor_parallel(fmpt.mesh(dp=4 // tp, tp=tp), mode, plan)
        step, state = obeys_law(
            lambda: models.mlp(Attention()), models.mse, models.points(), transform, clip=0.5, zero=1
        )
        assert (step.data_rank, step.data_ranks) == (rank() // tp, 4 // tp)
        return repr(fmpt.splits(state))

    text = on(4, run)[0]
    assert "column, paired with 1.out" in text and "row, paired with 3" in text and "replicated" in text


@pytest.mark.parametrize(("tp", "mode"), GRIDS)
@pytest.mark.parametrize(
    ("family", "changes", "pairs"),
    [
        ("Qwen3", {}, 4),  # a norm on each head
        ("Qwen2", {"tie_word_embeddings": True, "num_key_value_heads": 1}, 4),  # biases, and one KV head for all ranks
        ("Llama", {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 36, "intermediate_size": 49}, 2),
        ("Granite", {}, 4),  # by its own _tp_plan
        ("Olmo2", {}, 2),  # a norm across heads, so attention stays whole
        ("Phi3", {}, 2),  # fused gate and up
    ],
)
@pytest.mark.sweep(every=3)
def test_heads_norms_and_fused_layers(family, changes, pairs, tp, mode):
    def run():
        _, state = language(lambda: models.llama(family, **changes), steps=2, tp=tp, tp_mode=mode)
        assert len(layout_of(state).policy.pairs) == pairs

    on(4, run)


@pytest.mark.parametrize(("tp", "mode"), GRIDS)
def test_replicated_weights_stay_identical_under_dropout_and_heads_get_their_own_masks(tp, mode):
    def run():
        masks, model = [], models.gpt2(0.3, attn_implementation="eager")
        step = fmpt.build_step(
            lambda m, b: (out := m(**b, output_attentions=True), masks.append(out.attentions[0] == 0))[0].loss,
            tp=tp, tp_mode=mode, amp="bf16",
        )  # fmt: skip
        state = step.init(model)
        for batch in models.text():
            state, _ = step(state, step.shard(batch))
        assert fmpt.memory(state).total < (1 / tp + 0.2) * 14 * sum(w.numel() for w in model.parameters())
        return torch.cat([state.master[w.name].flatten() for w in layout_of(state).trained if not w.split]), masks[-1]

    results = on(4, run)
    assert all(torch.equal(weights, results[0][0]) for weights, _ in results)
    assert not torch.equal(results[0][1], results[1][1])


def per_block(make, tp, mode):
    """The collectives that one more block adds to a step, without those of the optimizer."""
    counts = []
    for layers in (1, 2):
        step = fmpt.build_step(models.own_loss, tp=tp, tp_mode=mode, amp="bf16")
        state = step.init(make(layers))
        with counted() as calls:
            step(state, {key: value[:4] for key, value in models.text()[0].items()})
        closing = [at for at, (name, _) in enumerate(calls) if name == "all_reduce_host"][1]
        counts.append(
            collections.Counter(call for call in calls[:closing] if call[0] not in ("all_reduce_host", "announce"))
        )
    return dict(counts[1] - counts[0])


def test_1d_makes_megatrons_four_all_reduces_a_block():
    activations = 4 * 12 * 32 * 2
    for make in (lambda n: models.gpt2(n_layer=n), lambda n: models.llama(num_hidden_layers=n, num_key_value_heads=4)):
        assert on(4, per_block, make, 4, "1d")[0] == {("sum", activations): 4}


def test_2d_moves_the_blocks_that_summa_moves():
    """A product takes q broadcasts of each operand, and its two gradients q broadcasts and q reductions of each."""
    q, tokens, got = 2, 4 * 12, on(4, per_block, lambda n: models.gpt2(n_layer=n), 4, "2d")[0]
    want = collections.Counter()
    for inputs, outputs in [(32, 96), (32, 32), (32, 128), (128, 32)]:
        for block in (2 * tokens * inputs // q**2, 2 * inputs * outputs // q**2):
            want["broadcast", block] += 2 * q
            want["sum", block] += q
    want.update({("sum", 2 * 96 // q): 1, ("sum", 2 * 128 // q): 1})  # the gradients of two split biases
    assert {call: n for call, n in got.items() if call[0] != "all_gather"} == dict(want)
    # Whole activations at the edges of each pair, and whole sequences for attention. The MLP's hidden stays split.
    assert sum(n for (name, _), n in got.items() if name == "all_gather") == 10


def test_a_product_in_2d_is_rounded_once():
    def run():
        # The halves of this sum are 2049 and -2048, and the first is no fp16 value.
        layer, x = nn.Linear(4, 2, bias=False), torch.tensor([[2048.0, 1.0, -2048.0, 0.0]] * 2)
        nn.init.ones_(layer.weight)
        state = fmpt.build_step(len, tp=4, tp_mode="2d", amp="fp16").init(layer)
        assert fmpt.apply(state, lambda layer, x: layer(x), x).eq(1).all()

    on(4, run)


def test_refusals():
    def run():
        def init(model, *transforms, **keywords):
            return fmpt.build_step(models.own_loss, *transforms, **keywords).init(model)

        with pytest.raises(fmpt.ConfigError, match=r"tp=3 does not divide the 4 .* tp=1, 2, 4"):
            init(models.gpt2(), tp=3)
        with pytest.raises(fmpt.ConfigError, match=r"6 attention heads of transformer.h.0.attn. Use tp=2, 3, 6"):
            init(models.gpt2(n_head=6, n_embd=24), tp=4)
        with pytest.raises(fmpt.ConfigError, match=r"'mlp.cfc' matches nothing.*Did you mean 'mlp.c_fc'"):
            init(models.gpt2(), fmpt.tensor_parallel(2, plan={"mlp.cfc": "column"}))
        with pytest.raises(fmpt.ConfigError, match=r"is fused.*column:N"):
            init(Attention(), fmpt.tensor_parallel(2, plan={"qkv": "column", "out": "row"}))
        with pytest.raises(fmpt.ConfigError, match="Use dp=2"):
            fmpt.mesh(dp=3, tp=2)

        step, batch = fmpt.build_step(models.own_loss, tp=2), models.text()[0]
        state = step.init(models.gpt2())
        with pytest.raises(fmpt.BatchError, match=r"Ranks 2 and 3 .* different rows"):
            step(state, {**batch, "input_ids": batch["input_ids"] - int(rank() == 3)})
        with pytest.raises(IndexError):
            step(state, {**batch, "input_ids": torch.full_like(batch["input_ids"], models.VOCABULARY)})
        twice = fmpt.build_step(lambda m, b: sum(models.own_loss(m, b) for _ in range(1 + (rank() == 1))), tp=2)
        with pytest.raises(fmpt.RankError, match="different paths"):
            twice(state, batch)

    on(4, run)


def test_a_group_samples_alike_and_a_mesh_of_one_works_without_ranks():
    def run():
        torch.manual_seed(rank())
        state = fmpt.build_step(models.own_loss, tp=2).init(models.llama())
        return fmpt.apply(
            state, lambda m: m.generate(torch.ones(1, 1).long(), do_sample=True, max_new_tokens=6)
        ).tolist()

    first, second = on(2, run)
    assert first == second
    obeys_law(models.mlp, models.mse, models.points(), fmpt.tensor_parallel(fmpt.mesh(), "2d"))


def test_a_model_whose_train_replaces_forwards_keeps_its_pairs():
    """transformers does so where it chooses kernels for a mode."""

    def make():
        model = models.llama("Qwen3")

        def train(self, mode=True):
            for module in self.modules():
                if "RMSNorm" in type(module).__name__:
                    vars(module).pop("forward", None)
            return nn.Module.train(self, mode)

        model.__class__ = type("Kernelized", (type(model),), {"train": train})
        return model

    def run():
        torch.manual_seed(0)
        model, (batch,) = make(), models.text(1)
        plainly = copy.deepcopy(model)
        models.own_loss(plainly, batch).backward()
        attached = fmpt.attach(model, torch.optim.SGD(model.parameters(), 0.1), tp=2)
        attached.run(lambda batch: models.own_loss(model.train(), batch).backward(), batch)
        for got, want in zip(model.parameters(), plainly.parameters(), strict=True):
            torch.testing.assert_close(got.grad.clone(), want.grad)
        attached.detach()

    on(2, run)

"""A mixture's state: in 4 bits, in checkpoints and exports, under any optimizer, and in the tools' reports."""

import functools
import re
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import transformers

import fmpt
from fmpt.experts import grouped
from fmpt.sharding.layout import four_bits
from tests import alike, models
from tests.experts import mixtures
from tests.experts.mixtures import balanced, gpt_oss, own, qlora, qwen, rounded, with_lora
from tests.experts.test_ranks import TEXT, started
from tests.laws import drawn
from tests.oracle import distance, obeys_law, plain, same_bits, trained
from tests.ranks import on, rank
from tests.traffic import calls_of


@pytest.mark.parametrize("keywords", [{}, {"ep": 2, "zero": 3}, {"tp": 2}], ids=str)
def test_experts_are_rounded_as_bitsandbytes_rounds_them_in_any_layout(keywords):
    def run():
        make = functools.partial(qwen, moe_intermediate_size=10)  # no block of 64 ends where a row does
        with mock.patch.object(four_bits, "_AT_ONCE", 700):
            _, state = started(lambda: with_lora(make()), quantize="nf4", **keywords)
        torch.manual_seed(0)
        assert same_bits(fmpt.state_dict(state), dict(qlora(make)().state_dict()))

    on(2, run)


def sixteen():
    return qwen(num_experts=16, num_hidden_layers=1)


def frozen_but_the_router(kind):
    def make():
        model = own(kind)()
        for name, weight in model.named_parameters():
            weight.requires_grad_("router" in name)
        return rounded(model)

    return make


@pytest.mark.parametrize(
    ("make", "loss_fn", "batches", "most"),
    [
        (qlora(sixteen), models.own_loss, TEXT, 2 * 32 * 32),
        (frozen_but_the_router(mixtures.Moe), models.mse, models.points(2), 8 * 16),
        (frozen_but_the_router(mixtures.BatchedMoe), models.mse, models.points(2), 8 * 16),
    ],
)
def test_only_a_few_experts_are_expanded_at_a_time(make, loss_fn, batches, most):
    step, state = started(make, loss_fn, quantize="nf4", tile=4)
    with calls_of(four_bits.FourBits, "expand") as expand:
        step(state, batches[0])
    assert max(call.args[1].size for call in expand.call_args_list) == most
    obeys_law(make, loss_fn, batches, quantize="nf4")


@pytest.mark.parametrize("make", [qlora(), gpt_oss])
def test_one_kernel_for_all_experts_gives_the_same(make):
    def run():
        with mock.patch.object(grouped, "has_a_kernel_for", lambda *_: True), calls_of(grouped.F, "grouped_mm") as mm:
            step, state = started(make, ep=2)
            step(state, step.shard(TEXT[0]))
            assert {call.args[1].ndim for call in mm.call_args_list} >= {3}
            obeys_law(make, models.own_loss, TEXT, ep=2)

    on(2, run)


@pytest.mark.parametrize("keywords", [{"ep": 2}, {"tp": 2}, {"quantize": "nf4"}], ids=str)
def test_tiles_padding_and_shared_prefixes_reach_the_experts(keywords):
    def run():
        batches = [alike.groups(seed=seed) for seed in range(2)]
        step, _ = obeys_law(qlora(), models.own_loss, batches, unpad=True, tile=4, **keywords)
        return repr(step)

    for said in on(2, run):
        assert "shares prefixes" in said and "whole block" in said and "mlp" in said.partition("tile runs")[2]


def saved(make, loss_fn, batches, folder, keywords, source=None):
    step, state = started(make, loss_fn, **keywords)
    if source:
        state = fmpt.load(source, like=state)
    state, _ = step(state, step.shard(batches[bool(source)]))
    fmpt.save(state, folder)
    return fmpt.state_dict(state)


@pytest.mark.parametrize(
    ("make", "loss_fn", "batches"),
    [(mixtures.lora(gpt_oss), models.own_loss, TEXT), (own(mixtures.ListedMoe), models.mse, models.points(2))],
)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((4, {"ep": 2, "zero": 3}), (1, {})),
        ((2, {"zero": 1}), (4, {"ep": 4})),
        ((4, {"ep": 2, "tp": 2}), (2, {"ep": 2})),
    ],
    ids=str,
)
@pytest.mark.sweep(every=2)
def test_checkpoints_move_between_layouts(make, loss_fn, batches, first, second, tmp_path):
    on(first[0], saved, make, loss_fn, batches, tmp_path / "a", first[1])
    got = on(second[0], saved, make, loss_fn, batches, tmp_path / "b", second[1], tmp_path / "a")[0]
    torch.manual_seed(0)
    model = make()
    start = {name: weight.clone() for name, weight in trained(model).items()}
    want, _ = plain(model, loss_fn, batches, functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9))
    assert distance(got, trained(want), start) < 1e-4


def test_a_start_from_files_and_an_export_are_those_of_transformers_and_peft(tmp_path):
    torch.manual_seed(0)
    qwen().save_pretrained(tmp_path / "base")

    def run():
        config = transformers.AutoConfig.from_pretrained(tmp_path / "base")
        with torch.device("meta"):
            base = transformers.AutoModelForCausalLM.from_config(config)
        step = fmpt.build_step(models.own_loss, ep=2)
        fmpt.export(step.init(base, weights=tmp_path / "base"), tmp_path / "same")
        with torch.device("meta"):
            model = peft.get_peft_model(base, peft.LoraConfig(target_modules=[], target_parameters=mixtures.STACKS))
        step = fmpt.build_step(models.own_loss, optimizer=fmpt.optim.adamw(0.02), ep=2, quantize="nf4")
        state, before = step(step.init(model, weights=tmp_path / "base"), step.shard(TEXT[0]))
        fmpt.export(state, tmp_path / "adapter")
        return before.loss, step.evaluate(state, step.shard(TEXT[0])).loss

    before, after = on(2, run)[0]
    base, same = (safetensors.torch.load_file(tmp_path / name / "model.safetensors") for name in ("base", "same"))
    assert same_bits(same, base) and same.keys() == base.keys()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base").requires_grad_(False)
    reloaded = peft.PeftModel.from_pretrained(rounded(model), tmp_path / "adapter")
    assert after < before - 0.01 and models.own_loss(reloaded, TEXT[0]).item() == pytest.approx(after.item(), rel=1e-5)


@pytest.mark.parametrize("kind", [mixtures.Moe, mixtures.ListedMoe])
@pytest.mark.parametrize("name", drawn.OTHERS)
@pytest.mark.sweep(every=2)
def test_optimizers_see_whole_weights(kind, name):
    _, theirs = drawn.optimizer_pair(name)

    def run():
        torch.manual_seed(0)
        model = own(kind)()
        start = {name: weight.clone() for name, weight in trained(model).items()}
        step = fmpt.build_step(models.mse, optimizer=drawn.optimizer_pair(name)[0], ep=2, zero=1)
        state = step.init(model)
        for batch in models.points(2):
            state, _ = step(state, step.shard(batch))
        want, _ = plain(model, models.mse, models.points(2), theirs)
        assert distance(fmpt.state_dict(state), trained(want), start) < 1e-4

    on(4, run)


def test_diagnose_counts_each_experts_tokens():
    def run():
        step, state = started(balanced, ep=2, accum=2, remat=True, unpad=False)
        found = fmpt.diagnose(step, state, step.shard(TEXT[0]))
        listed = started(own(mixtures.ListedMoe), models.mse, ep=2)
        return found.load, str(found), fmpt.diagnose(*listed, listed[0].shard(models.points(1)[0])).load

    load, text, listed = on(2, run)[1]
    torch.manual_seed(0)
    logits = balanced()(**TEXT[0]).router_logits
    want = [each.topk(2).indices.flatten().bincount(minlength=4).tolist() for each in logits]
    assert load == {f"model.layers.{at}.mlp.experts": counts for at, counts in enumerate(want)}
    assert f"{min(want[0])} to {max(want[0])} tokens an expert" in text
    assert {name: sum(counts) for name, counts in listed.items()} == {"1.experts": 20, "2.experts": 20}


def test_plan_has_layouts_with_ep_and_counts_their_state():
    many = functools.partial(qwen, num_experts=16, moe_intermediate_size=128)
    batch = {"input_ids": TEXT[0]["input_ids"], "labels": TEXT[0]["input_ids"]}
    report = fmpt.plan(many(), 4, batch=batch, per_machine=2, bandwidths=(1e9, 1e8))
    by_layout = {}
    for setting in report.settings:
        if setting.keywords.keys().isdisjoint({"tp", "pp", "cp"}) and not setting.keywords["offload"]:
            by_layout.setdefault((setting.keywords["zero"] == 1, setting.keywords.get("ep", 1)), setting)
    assert by_layout[True, 4].across < by_layout[True, 1].across / 2

    def held():
        state = fmpt.build_step(models.own_loss, **by_layout[True, 2].keywords).init(many())
        gradients = 4 * sum(state.params[name].numel() for name in state.params)
        return sum(fmpt.memory(state).bytes.values()) + gradients

    assert on(4, held)[0] == pytest.approx(by_layout[True, 2].state, rel=0.03)


@pytest.mark.parametrize(
    ("make", "ep", "words"),
    [
        (models.llama, 2, "found no experts"),
        (
            functools.partial(qwen, num_experts=3),
            2,
            r"3 experts of model.layers.0.mlp.experts.gate_up_proj. These ranks allow ep=1\.",
        ),
        (qwen, 4, "ep=4 does not divide the 2 running"),
        (qwen, fmpt.expert_parallel(2, experts="mlp.exprts"), "matches nothing.*mlp.experts"),
        (qwen, fmpt.expert_parallel(2, experts="self_attn"), "holds no experts"),
    ],
)
def test_what_cannot_be_spread_is_refused(make, ep, words):
    def run():
        with pytest.raises(fmpt.ConfigError, match=words):
            started(make, ep=ep)

    on(2, run)


def test_a_pattern_and_a_mesh_say_what_is_spread():
    class Routed(mixtures.ListedMoe):
        def build(self):
            self.mlps = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(4))

        def expert(self, number, x):
            return self.mlps[number](x)

    def run():
        mesh = fmpt.mesh(ep=2)
        assert mesh.mesh_dim_names == ("dp", "ep", "tp") and mesh.shape == (1, 2, 1)
        _, state = obeys_law(own(Routed), models.mse, models.points(2), fmpt.expert_parallel(mesh, experts="mlps"))
        assert bool(state.params["1.mlps.0.weight"].numel()) == (rank() == 0)

    on(2, run)


def test_splits_says_where_experts_are():
    def run():
        listed = fmpt.splits(started(own(mixtures.ListedMoe), models.mse, ep=2)[1])
        return str(listed), str(fmpt.splits(started(mixtures.lora(), ep=2, tp=2)[1]))

    listed, fused = on(4, run)[0]
    assert re.search(r"1\.experts\.2\.0 .* on rank 1 of each ep group", listed)
    assert re.search(r"gate_up_proj +\[4, 32, 32\] +\[2, 16, 32\] +by inner features and experts", fused)


def test_quantize_leaves_alone_a_mixture_that_is_not_one_of_experts():
    class GaussianMixture(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.Linear(8, 4)
            self.scales = torch.nn.Parameter(torch.rand(4, 3, 3))

    model = GaussianMixture().requires_grad_(False)
    got = fmpt.state_dict(fmpt.build_step(models.mse, quantize="nf4").init(model))
    assert torch.equal(got["scales"], model.scales) and not torch.equal(got["weights.weight"], model.weights.weight)

"""The independent result is plain PyTorch on weights that bitsandbytes has rounded."""

import copy
import functools
import sys

import pytest
import torch
import transformers
from torch import nn

import fmpt
from fmpt.sharding.layout import four_bits
from tests import models
from tests.oracle import TOLERANCE, distance, plain, same_bits, trained, tree_map
from tests.ranks import on

bnb, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
build = functools.partial(
    fmpt.build_step, models.own_loss, optimizer=fmpt.optim.sgd(0.1), weight=fmpt.count_tokens, quantize="nf4"
)


def base(kind):
    """Tensor parallelism cuts the blocks of the first, and those of the second lie across rows."""
    torch.manual_seed(0)
    if kind == "gpt2":
        return models.gpt2(n_embd=36)
    return models.llama(hidden_size=128, intermediate_size=96)


def adapted(model):
    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, lora_alpha=0.2, target_modules="all-linear", init_lora_weights=False)
    )


def rounded(model, kind="nf4"):
    for name, module in model.named_modules():
        if type(module).__name__ in ("Linear", "Conv1D") and name != "lm_head":
            module.weight.data = bnb.functional.dequantize_4bit(
                *bnb.functional.quantize_4bit(module.weight, quant_type=kind)
            )
    return model


def train(step, state):
    for batch in models.text(2, rows=4):
        state, _ = step(state, step.shard(batch))
    return state


def law(kind, keywords):
    step, want = build(**keywords), adapted(rounded(base(kind)))
    start, state = copy.deepcopy(want.state_dict()), train(step, step.init(adapted(base(kind))))
    plain(want, models.own_loss, models.text(2, rows=4), functools.partial(torch.optim.SGD, lr=0.1))
    got = fmpt.state_dict(state)
    assert distance(got, trained(want), start) < TOLERANCE[keywords.get("amp")]
    frozen = [name for name in got if name.endswith("base_layer.weight")]
    assert len(frozen) > 7 and all(torch.equal(got[name], start[name]) for name in frozen)


@pytest.mark.parametrize(
    ("ranks", "kind", "keywords"),
    [
        (1, "gpt2", {"accum": 2, "remat": True}),
        (1, "llama", {"amp": "bf16", "compact": fmpt.compact(32, 32), "fuse": True}),
        (3, "llama", {"zero": 3}),
        (2, "gpt2", {"tp": 2}),
        pytest.param(4, "llama", {"tp": 2, "zero": 3}, marks=pytest.mark.long),
        pytest.param(4, "gpt2", {"tp": 4, "tp_mode": "2d"}, marks=pytest.mark.long),
    ],
)
@pytest.mark.sweep(every=2)
def test_the_law_on_the_rounded_model(ranks, kind, keywords):
    on(ranks, law, kind, keywords)


STARTS = {
    "DoRA": {"use_dora": True},
    "OLoRA": {"init_lora_weights": "olora"},
    "both": {"use_dora": True, "init_lora_weights": "olora"},
}


def with_adapter(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], **options))


def logits_of(model):
    return model(models.text(1)[0]["input_ids"]).logits.detach()


@pytest.mark.parametrize(("ranks", "keywords"), [(1, {}), (2, {"zero": 3})])
def test_an_adapter_starts_as_peft_starts_it_on_a_model_in_4_bits(ranks, keywords, tmp_path):
    base("llama").save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")

    def run(options, want):
        step, whole = build(**keywords), with_adapter(base("llama"), **options)
        for state in (step.init(whole), step.init(whole.to("meta"), weights=tmp_path)):
            torch.testing.assert_close(fmpt.apply(state, logits_of), want, rtol=0, atol=1e-4)

    for options in STARTS.values():
        theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=config).train()
        on(ranks, run, options, logits_of(with_adapter(theirs, **options)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_new_magnitudes_follow_the_rounded_base_and_trained_ones_stay(dtype):
    model = peft.get_peft_model(base("gpt2").to(dtype), peft.LoraConfig(use_dora=True, fan_in_fan_out=True))
    want = logits_of(rounded(base("gpt2").to(dtype).float()))
    torch.testing.assert_close(fmpt.apply(build().init(model), logits_of), want, rtol=0, atol=1e-5)
    for options in STARTS.values():
        model = with_adapter(base("llama").to(dtype), **options)
        for weight in trained(model).values():
            weight.mul_(1.02)
        assert same_bits(dict(fmpt.state_dict(build().init(model), frozen=False)), trained(model))


@pytest.mark.gpu
def test_on_a_gpu():
    on(2, law, "llama", {"zero": 3})


def test_from_a_folder_through_a_checkpoint_to_an_adapter_that_peft_reads(tmp_path):
    base("llama").save_pretrained(tmp_path / "base")

    def first():
        step = build(zero=3)
        state = train(step, step.init(adapted(base("llama")).to("meta"), weights=tmp_path / "base"))
        fmpt.save(state, tmp_path / "run")
        fmpt.export(state, tmp_path / "adapter")
        return fmpt.apply(state, lambda model: model(**models.text(1)[0]).logits)

    def second():
        state = fmpt.load(tmp_path / "run", build(tp=2).init(adapted(base("llama"))))
        return fmpt.apply(state, lambda model: model(**models.text(1)[0]).logits)

    logits, model = on(3, first)[0], peft.PeftModel.from_pretrained(rounded(base("llama")), tmp_path / "adapter")
    torch.testing.assert_close(logits, model(**models.text(1)[0]).logits)
    torch.testing.assert_close(on(2, second)[0], logits)


@pytest.mark.parametrize(("kind", "double"), [("nf4", True), ("fp4", False)])
def test_a_model_that_was_loaded_in_4_bits(kind, double, tmp_path):
    base("llama").save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double
    )
    model = adapted(transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=config)).train()
    step = build(quantize=None)
    first = step.init(model)
    state, start = train(step, first), fmpt.state_dict(first)
    assert fmpt.check(step, model, models.text(1)[0]).ok and kind in str(fmpt.memory(state))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in models.text(2, rows=4):
        optimizer.zero_grad()
        models.own_loss(model, batch).backward()
        optimizer.step()
    assert distance(fmpt.state_dict(state), trained(model), start) < 1e-4

    merged = transformers.LlamaForCausalLM.from_pretrained(fmpt.export(state, tmp_path / "merged", merge=True))
    torch.testing.assert_close(merged(**batch).loss, models.own_loss(model, batch), rtol=1e-4, atol=0)


def test_bytes_copies_and_what_autograd_keeps():
    model = nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 1024, bias=False).requires_grad_(False))
    saved = []

    def loss_fn(model, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
            return model(x).mean()

    step = fmpt.build_step(loss_fn, amp="bf16", quantize="nf4")
    state = step.init(model)
    held = fmpt.memory(state).bytes["params (frozen)", "nf4", "cpu"]
    assert held / (2 * 2**20) == pytest.approx(0.28125, abs=0.005)
    planned = [fmpt.plan(model, quantize=kind).settings[0].state for kind in (None, "nf4")]
    assert planned[0] - planned[1] == (2 - 0.5625) * 2**20
    want, _ = step(state, torch.ones(2, 8))
    assert {type(tensor).__name__ for tensor in saved if tensor.numel() == 2**20} == {"LazyTensor"}
    assert same_bits(step(tree_map(torch.clone, state), torch.ones(2, 8))[0], want)
    assert fmpt.check(step, model, torch.ones(2, 8)).ok


def test_refusals(monkeypatch):
    with pytest.raises(fmpt.ConfigError, match="no frozen linear weight"):
        build().init(base("gpt2"))
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    four_bits.operators.cache_clear()
    with pytest.raises(fmpt.ConfigError, match="pip install bitsandbytes"):
        build().init(base("gpt2"), trainable="ln_f")

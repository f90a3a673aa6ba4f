"""PEFT's adapters, from a base's folder to an exported one, beside what PEFT itself does."""

import dataclasses
import json
import warnings

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn

import fmpt
from tests import models
from tests.oracle import law_on, obeys_law
from tests.pretrained import methods
from tests.programs import thinned
from tests.ranks import on, rank

ALWAYS = ["LORA", "DORA", "PISSA", "LORA_WITH_SAVED_MODULES", "PROMPT_TUNING", "PROJECTED_PREFIX", "VERA", "XLORA"]
SAMPLE = sorted({*ALWAYS, *thinned(methods.NAMES, 24)} - methods.REFUSED.keys())


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    models.llama(use_cache=False, initializer_range=0.1).save_pretrained(folder)
    for number in "01":
        lora(base(folder), init_lora_weights=False).save_pretrained(folder / number)
    return folder


def base(home):
    return transformers.LlamaForCausalLM.from_pretrained(home, use_kernels=False)


def blank(home):
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(home))


def stirred(model):
    """Most adapters start as the identity, where half their weights have no gradient."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) / 20)
    return model.eval()  # some methods have dropout that cannot be turned off


def batch_for(name):
    ids = models.text(1, rows=4)[0]["input_ids"]
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    return batch | ({"task_ids": ids[:, 0] % 2} if name in ("POLY", "MULTITASK_PROMPT_TUNING") else {})


def logits(model, batch):
    return model(**batch).logits


def stored(folder):
    return safetensors.torch.load_file(folder / "adapter_model.safetensors")


def round_trip(name, home, folder):
    batch = batch_for(name)

    def make():
        return stirred(peft.get_peft_model(base(home), methods.config(name, home)))

    _, state = obeys_law(make, models.own_loss, [batch], tp=2, decay=0)
    fmpt.export(state, folder / "ours")
    torch.manual_seed(0)
    theirs = make()
    theirs.load_state_dict(fmpt.state_dict(state))
    if rank() == 0:
        theirs.save_pretrained(folder / "theirs")
    dist.barrier()
    for part in ("", "0", "1") if name == "XLORA" else ("",):
        torch.testing.assert_close(stored(folder / "ours" / part), stored(folder / "theirs" / part), rtol=0, atol=0)
    want = fmpt.apply(state, logits, batch)
    torch.testing.assert_close(logits(theirs, batch), want)
    reloaded = peft.PeftModel.from_pretrained(base(home), folder / "ours").eval()
    torch.testing.assert_close(logits(reloaded, batch), want)
    if name not in methods.SAVED_AS_THEIR_RESULT:
        start = peft.get_peft_model(base(home), methods.config(name, home)).eval()
        resumed = fmpt.build_step(models.own_loss, zero=3).init(start, weights=folder / "theirs")
        torch.testing.assert_close(fmpt.apply(resumed, logits, batch), want)

    try:
        merged = theirs.merge_and_unload().state_dict()
    except (NotImplementedError, ValueError, AttributeError):
        merged = None
    if merged is None or name == "XLORA":  # PEFT would add up its experts, and drop what weighs them
        with pytest.raises(fmpt.Error, match="merge=True"):
            fmpt.export(state, folder / "merged", merge=True)
        return
    fmpt.export(state, folder / "merged", merge=True)
    torch.testing.assert_close(base(folder / "merged").state_dict(), merged)
    torch.testing.assert_close(logits(base(folder / "merged"), batch), want)


@pytest.mark.parametrize("name", SAMPLE)
def test_the_law_under_tp_and_exports_as_peft_makes_them(name, home, tmp_path):
    on(2, round_trip, name, home, tmp_path)


def starts(name, home):
    torch.manual_seed(0)
    theirs, batch = peft.get_peft_model(base(home), methods.config(name, home)).eval(), batch_for(name)
    model = peft.get_peft_model(base(home), methods.config(name, home)).to("meta")
    state = fmpt.build_step(models.own_loss, zero=3).init(model, weights=home)
    got, again = fmpt.state_dict(state), peft.get_peft_model(base(home), methods.config(name, home)).state_dict()
    assert got.keys() == again.keys()
    drawn = False
    for key, want in theirs.state_dict().items():
        if torch.equal(want, again[key]):
            torch.testing.assert_close(got[key], want, msg=key)
        elif want.is_floating_point() and want.numel() > 30:
            drawn = True
            assert 0.5 < got[key].std() / want.std() < 2, key
    if not drawn or torch.allclose(logits(theirs, batch)[:, -12:], logits(base(home), batch), atol=1e-5):
        torch.testing.assert_close(fmpt.apply(state, logits, batch), logits(theirs, batch))


@pytest.mark.parametrize("name", SAMPLE)
def test_a_start_from_the_folder_of_the_base(name, home):
    if name == "FROD":
        with pytest.raises(fmpt.ModelError, match="depends on the weights of other blocks"):
            starts(name, home)
    else:
        on(2, starts, name, home)


@pytest.mark.parametrize("name", methods.REFUSED)
def test_methods_that_change_weights_or_gradients_on_the_side_are_refused(name, home):
    def make():
        return stirred(peft.get_peft_model(base(home), methods.config(name, home)))

    def run():
        with pytest.raises(fmpt.ModelError, match=methods.REFUSED[name]):
            obeys_law(make, models.own_loss, [batch_for(name)], tp=2)

    on(2, run)
    if name == "PACA":  # it puts the weight back, which only a sharded or split one cannot bear
        obeys_law(make, models.own_loss, [batch_for(name)] * 2)


def test_x_lora_trains_its_experts_too(home):
    """It registers hooks and switches its adapters off and on in each forward."""
    config = dataclasses.replace(methods.config("XLORA", home), use_trainable_adapters=True)

    def make():
        return stirred(peft.get_peft_model(base(home), config))

    law_on(2, make, models.own_loss, [batch_for("XLORA")] * 2, zero=3, remat=True, decay=0)


def lora(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | settings))


def trained(model, batch, loss_fn=models.own_loss, **keywords):
    step = fmpt.build_step(loss_fn, optimizer=fmpt.optim.sgd(0.1), **keywords)
    return step(step.init(model), batch)[0]


def test_an_adapter_on_the_meta_device_starts_as_the_identity_with_a_file_or_without(home):
    with torch.device("meta"):
        model = lora(blank(home), modules_to_save=["lm_head"])
    for weights in (None, home):
        got = fmpt.state_dict(fmpt.build_step(models.own_loss).init(model, weights=weights))
        assert all(value.any() == ("lora_B" not in key) for key, value in got.items())
        head = "base_model.model.lm_head"
        assert torch.equal(got[f"{head}.modules_to_save.default.weight"], got[f"{head}.original_module.weight"])
    assert torch.equal(got[f"{head}.original_module.weight"], base(home).lm_head.weight)


def test_a_real_adapter_keeps_its_weights_and_its_own_state_dict_is_read_too(home, tmp_path):
    model = lora(models.llama(), init_lora_weights=False, modules_to_save=["lm_head"])
    step = fmpt.build_step(models.own_loss)
    got, want = fmpt.state_dict(step.init(model, weights=home)), lora(base(home), modules_to_save=["lm_head"])
    torch.testing.assert_close(
        got, {k: v if "lora" in k else want.state_dict()[k] for k, v in model.state_dict().items()}
    )
    safetensors.torch.save_file(got, tmp_path / "all.safetensors")
    torch.testing.assert_close(fmpt.state_dict(step.init(want, weights=tmp_path / "all.safetensors")), got)


def test_added_tokens_are_saved(home, tmp_path):
    def widened():
        model = base(home)
        model.resize_token_embeddings(72, mean_resizing=False)
        return model

    model, batch = lora(widened()), batch_for("LORA")
    state = trained(model, batch)
    fmpt.export(state, tmp_path)
    got = logits(peft.PeftModel.from_pretrained(widened(), tmp_path), batch)
    torch.testing.assert_close(got, fmpt.apply(state, logits, batch))
    resumed = fmpt.build_step(models.own_loss).init(lora(widened()).to("meta"), weights=tmp_path)
    torch.testing.assert_close(fmpt.state_dict(resumed), fmpt.state_dict(state), rtol=0, atol=0)


def test_a_saved_module_takes_its_buffers_along(tmp_path):
    def make():
        torch.manual_seed(0)
        return models.mlp(nn.BatchNorm1d(16))

    (batch,) = models.points(1)
    state = trained(lora(make(), target_modules=["0"], modules_to_save=["1"]), batch, models.mse)
    fmpt.export(state, tmp_path)
    assert stored(tmp_path)["base_model.model.1.running_mean"].any()
    got = peft.PeftModel.from_pretrained(make(), tmp_path).eval()(batch["x"])
    torch.testing.assert_close(got, fmpt.apply(state, lambda model: model(batch["x"])))


def test_merging_into_a_tied_weight_unties_it(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        model = lora(models.llama(tie_word_embeddings=True), target_modules=["lm_head"], init_lora_weights=False)
    batch = batch_for("LORA")
    state = trained(model, batch)
    fmpt.export(state, tmp_path, merge=True)
    assert not json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]
    torch.testing.assert_close(logits(base(tmp_path), batch), fmpt.apply(state, logits, batch))


def test_merging_keeps_the_tie_of_a_module_that_is_held_twice(tmp_path):
    model = models.mlp()
    model.append(model[2])
    fmpt.export(fmpt.build_step(models.mse).init(lora(model, target_modules=["0"])), tmp_path, merge=True)
    merged = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert "2.weight" in merged and "5.weight" not in merged


def test_an_adapter_that_transformers_has_added(home, tmp_path):
    model, batch = blank(home), batch_for("LORA")
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj"]))
    step = fmpt.build_step(models.own_loss, optimizer=fmpt.optim.sgd(0.1))
    state, metrics = step(step.init(model, weights=home), batch)
    torch.testing.assert_close(metrics.loss, models.own_loss(base(home), batch))
    want = fmpt.apply(state, logits, batch)
    fmpt.export(state, tmp_path / "adapter")
    fmpt.export(state, tmp_path / "merged", merge=True)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(base(home), tmp_path / "adapter"), batch), want)
    torch.testing.assert_close(logits(base(tmp_path / "merged"), batch), want)


@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (2, {"zero": 3, "amp": "fp16", "remat": True})])
def test_an_adapter_on_a_layer_of_experts(ranks, settings):
    """In bf16, plain autocast itself is off by more than the tolerance here."""

    def make():
        model = models.llama("Mixtral", num_local_experts=2, use_cache=False)
        return lora(model, target_modules="all-linear", init_lora_weights=False)

    law_on(ranks, make, models.own_loss, models.text(2), weight=fmpt.count_tokens, decay=0, **settings)


def test_a_start_says_what_becomes_of_the_adapter(home):
    step = fmpt.build_step(models.own_loss)
    with pytest.warns(UserWarning, match="PEFT starts it afresh"):
        step.init(lora(blank(home), layers_to_transform=[1], modules_to_save=["input_layernorm"]), weights=home)
    with pytest.warns(UserWarning, match=r"keeps its own weights.*DoRA"):
        step.init(lora(base(home), use_dora=True), weights=home)
    step.init(lora(base(home), init_lora_weights="pissa", r=16), weights=home)
    for settings in ({"use_dora": True}, {"init_lora_weights": "pissa"}):
        with pytest.raises(fmpt.ModelError, match=r"made the adapter's first values from .*q_proj"):
            step.init(lora(models.llama(), **settings), weights=home)
    tied = lora(models.llama(tie_word_embeddings=True), target_modules=["embed_tokens"], ensure_weight_tying=True)
    with pytest.raises(fmpt.ModelError, match="shares its memory"):
        step.init(tied.to("meta"))

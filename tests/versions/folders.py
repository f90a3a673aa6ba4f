"""`fmpt.export` and `weights=`, beside the `save_pretrained` and `from_pretrained` of whichever release is there."""

import copy
import json
import warnings

import peft
import pytest
import safetensors.torch
import torch
import transformers

import fmpt
from tests import models
from tests.ranks import on
from tests.sweep import trial

STEP = fmpt.build_step(models.own_loss, optimizer=fmpt.optim.sgd(0.1), zero=3)
IS_4 = transformers.__version__.startswith("4.")
IS_5_0 = transformers.__version__.startswith("5.0.")
SWEPT = ["CausalLM/gpt2", "CausalLM/llama", "CausalLM/gemma", "CausalLM/mixtral", "CausalLM/qwen2_moe"]
SWEPT += ["MaskedLM/bert", "Seq2SeqLM/t5", "Seq2SeqLM/bart", "SpeechSeq2Seq/whisper", "CTC/wav2vec2"]
SWEPT += ["ImageClassification/vit", "CausalLM/gptj"]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def text():
    ids = models.text(1, rows=4)[0]["input_ids"]
    return {"input_ids": ids, "labels": ids}


def llava(tied):
    words = transformers.LlamaConfig(**SIZES, vocab_size=models.VOCABULARY, tie_word_embeddings=tied)
    images = transformers.CLIPVisionConfig(**SIZES, image_size=16, patch_size=8)
    config = transformers.LlavaConfig(
        vision_config=images, text_config=words, tie_word_embeddings=tied, image_token_index=2, image_seq_length=4
    )
    ids = text()["input_ids"]
    ids[:, :4] = config.image_token_index
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    pixels = torch.linspace(-1, 1, 4 * 3 * 16 * 16).view(4, 3, 16, 16)
    return transformers.LlavaForConditionalGeneration(config), batch | {"pixel_values": pixels}


def qwen2_vl():
    """Its table of renamings has a lookahead."""
    rope = {"type": "mrope", "mrope_section": [1, 1, 2]}
    words = {**SIZES, "vocab_size": models.VOCABULARY, "num_key_value_heads": 2, "rope_scaling": rope}
    images = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "initializer_range": 0.02}
    tokens = {"image_token_id": 0, "video_token_id": 1, "vision_start_token_id": 2}
    config = transformers.Qwen2VLConfig(**words, **tokens, vision_config=images)
    return transformers.Qwen2VLForConditionalGeneration(config), text()


BUILT = {
    "llava": lambda: llava(tied=False),
    "tied llava": lambda: llava(tied=True),
    "qwen2_vl": qwen2_vl,
    "tied llama": lambda: (models.llama(tie_word_embeddings=True), text()),
}


def example(name):
    if name in BUILT:
        return BUILT[name]()
    return trial.trainable(name)


def blank(kind, folder):
    with torch.device("meta"):
        model = kind(transformers.AutoConfig.from_pretrained(folder))
    if IS_5_0:
        model.tie_weights()
    return model


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def files(folder):
    tensors = {path.name: safetensors.torch.load_file(path) for path in folder.glob("*.safetensors")}
    settings = {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}
    return tensors, settings


def same_files(ours, theirs):
    same(files(ours)[0], files(theirs)[0])
    assert files(ours)[1] == files(theirs)[1]


def starts_as_from_pretrained(kind, folder):
    state, theirs = STEP.init(blank(kind, folder), weights=folder), kind.from_pretrained(folder)
    same(fmpt.state_dict(state), theirs.state_dict())
    buffers = dict(theirs.named_buffers())
    same({name: state.buffers[name] for name in buffers}, buffers)
    return state


def computes_the_same(model, state, batch):
    torch.testing.assert_close(model.eval()(**batch).logits, fmpt.apply(state, lambda model: model(**batch).logits))


@pytest.mark.parametrize("name", [*SWEPT, *BUILT])
def test_a_model_goes_in_and_out_as_in_transformers(name, tmp_path):
    model, batch = example(name)
    kind = type(model)
    fmpt.export(STEP.init(model), tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    same_files(tmp_path / "ours", tmp_path / "theirs")

    def train_and_export():
        state, _ = STEP(starts_as_from_pretrained(kind, tmp_path / "theirs"), batch)
        fmpt.export(state, tmp_path / "trained")
        reloaded = kind.from_pretrained(tmp_path / "trained")
        same(reloaded.state_dict(), fmpt.state_dict(state))
        computes_the_same(reloaded, state, batch)

    on(2, train_and_export)


def test_the_file_or_the_model_may_lack_the_head(tmp_path):
    model = models.gpt2()
    model.save_pretrained(tmp_path / "whole")
    model.transformer.save_pretrained(tmp_path / "body")
    starts_as_from_pretrained(transformers.GPT2Model, tmp_path / "whole")
    starts_as_from_pretrained(transformers.GPT2LMHeadModel, tmp_path / "body")
    with pytest.warns(UserWarning, match=r"does not hold score\.weight"):
        state = STEP.init(
            blank(transformers.GPT2ForSequenceClassification, tmp_path / "body"), weights=tmp_path / "body"
        )
    same(fmpt.state_dict(state)["transformer.wte.weight"], model.transformer.wte.weight)


@pytest.mark.parametrize("name", ["MaskedLM/bert", "CTC/wav2vec2"])
def test_the_names_in_older_files(name, tmp_path):
    model, _ = example(name)
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    model.save_pretrained(tmp_path)
    older = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    older |= {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    stored = files(tmp_path)[0]["model.safetensors"]
    for new, old in older.items():
        stored = {key.replace(new, old): value for key, value in stored.items()}
    assert any(key.endswith(tuple(older.values())) for key in stored)
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    same(fmpt.state_dict(STEP.init(blank(type(model), tmp_path), weights=tmp_path)), model.state_dict())


def test_a_tie_holds_on_the_meta_device_or_the_start_says_how_to_make_it(tmp_path):
    model = models.gpt2()
    model.save_pretrained(tmp_path)
    with torch.device("meta"):
        start = models.gpt2()
    if IS_5_0:
        with pytest.raises(fmpt.ModelError, match=r"ties lm_head\.weight.*model\.tie_weights\(\)"):
            STEP.init(start, weights=tmp_path)
    else:
        same(fmpt.state_dict(STEP.init(start, weights=tmp_path)), model.state_dict())


def test_the_config_names_the_dtype(tmp_path):
    model = models.llama()
    fmpt.export(STEP.init(model), tmp_path / "ours", torch.bfloat16)
    model.bfloat16().save_pretrained(tmp_path / "theirs")
    same_files(tmp_path / "ours", tmp_path / "theirs")


@pytest.mark.parametrize("tied_in_config", [False, True])
def test_a_head_that_is_tied_otherwise_than_the_config_says_is_not_lost(tied_in_config, tmp_path):
    model = models.llama(tie_word_embeddings=tied_in_config)
    if tied_in_config:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    else:
        model.lm_head.weight = model.model.embed_tokens.weight
    fmpt.export(STEP.init(model), tmp_path)
    same(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CausalLM/llama", {"target_modules": ["q_proj"], "modules_to_save": ["norm"]}),
        ("CausalLM/llama", {"target_modules": ["q_proj"], "use_dora": True}),
        ("CausalLM/gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        ("CausalLM/mixtral", {"target_modules": ["q_proj"]}),
        ("Seq2SeqLM/t5", {"target_modules": ["q"]}),
        ("tied llava", {"target_modules": ["q_proj"]}),
    ],
)
def test_an_adapter_goes_out_as_in_peft(name, settings, tmp_path):
    model, batch = example(name)
    kind, base = type(model), tmp_path / "base"
    model.save_pretrained(base)

    def adapted(model):
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **settings))

    state = STEP.init(adapted(blank(kind, base)), weights=base)
    computes_the_same(model, state, batch)
    state, _ = STEP(state, batch)
    theirs = adapted(copy.deepcopy(model))
    theirs.load_state_dict(fmpt.state_dict(state))

    fmpt.export(state, tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    same(files(tmp_path / "ours")[0], files(tmp_path / "theirs")[0])
    computes_the_same(peft.PeftModel.from_pretrained(kind.from_pretrained(base), tmp_path / "ours"), state, batch)

    fmpt.export(state, tmp_path / "merged", merge=True)
    theirs.merge_and_unload().save_pretrained(tmp_path / "merged by peft")
    torch.testing.assert_close(files(tmp_path / "merged")[0], files(tmp_path / "merged by peft")[0])
    computes_the_same(kind.from_pretrained(tmp_path / "merged"), state, batch)


def adapted_head(name):
    model, batch = example(name)
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    return type(model), STEP.init(peft.get_peft_model(model, config)), batch


@pytest.mark.parametrize("name", ["tied llama", "tied llava"])
def test_merging_into_a_tied_head_unties_it(name, tmp_path):
    kind, state, batch = adapted_head(name)
    fmpt.export(state, tmp_path, merge=True)
    computes_the_same(kind.from_pretrained(tmp_path), state, batch)


def test_t5_cannot_be_untied_in_transformers_4(tmp_path):
    kind, state, batch = adapted_head("Seq2SeqLM/t5")
    if IS_4:
        with pytest.raises(fmpt.ModelError, match="transformers 4 would load only one"):
            fmpt.export(state, tmp_path, merge=True)
    else:
        fmpt.export(state, tmp_path, merge=True)
        computes_the_same(kind.from_pretrained(tmp_path), state, batch)


def test_the_start_does_not_warn_of_this_release():
    model = peft.get_peft_model(models.llama(), peft.LoraConfig(target_modules=["q_proj"]))
    with warnings.catch_warnings(record=True, action="always") as caught:
        STEP.init(model)
    assert not [each.message for each in caught if "may not work" in str(each.message)]

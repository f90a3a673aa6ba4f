"""Into and out of Hugging Face folders, beside `from_pretrained` and `save_pretrained`."""

import diffusers
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import fmpt
from tests import models
from tests.programs import thinned
from tests.ranks import on
from tests.sweep import trial

STEP = fmpt.build_step(models.own_loss, optimizer=fmpt.optim.sgd(0.1))
SAMPLE = ["CausalLM/mixtral", "CausalLM/deepseek_v3", "Seq2SeqLM/t5", "MaskedLM/xmod"]
SAMPLE += ["CTC/wav2vec2", "ImageClassification/vit"]


@pytest.mark.parametrize("name", thinned(SAMPLE, 2))
def test_a_sample_of_the_sweep(name, tmp_path):
    assert on(2, trial.trial, name, tmp_path)[0][0] == "passes"
    assert on(2, trial.pipelined, name, tmp_path)[0][0] == "passes"


def blank(kind, config):
    with torch.device("meta"):
        return kind(config)


def test_a_new_head_is_initialised_and_reported(tmp_path):
    base = models.llama()
    base.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"does not hold score\.weight.*no place for its lm_head\.weight"):
        state = STEP.init(blank(transformers.LlamaForSequenceClassification, base.config), weights=tmp_path)
    got = fmpt.state_dict(state)
    assert float(got.pop("score.weight").std()) == pytest.approx(base.config.initializer_range, rel=0.4)
    torch.testing.assert_close(got, base.model.state_dict(prefix="model."), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stored", "built", "words"),
    [
        ({"num_hidden_layers": 3}, {}, r"Extra: model\.layers\.2\."),
        ({"num_hidden_layers": 1}, {}, r"Missing: model\.layers\.1\."),
        ({"attention_bias": True}, {}, r"Extra: .*k_proj\.bias"),
        ({}, {"vocab_size": 70}, r"Misshapen: .*\[67, 32\] in the file"),
    ],
)
def test_another_body_is_refused(stored, built, words, tmp_path):
    models.llama(**stored).save_pretrained(tmp_path)
    with pytest.raises(fmpt.CheckpointError, match=words):
        STEP.init(models.llama(**built), weights=tmp_path)
    with pytest.raises(fmpt.CheckpointError, match="Missing: transformer"):
        STEP.init(models.gpt2(n_embd=16, tie_word_embeddings=True), weights=tmp_path / "model.safetensors")


def test_a_lost_expert_is_refused(tmp_path):
    model = models.llama("Mixtral", num_local_experts=4)
    model.save_pretrained(tmp_path)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del stored["model.layers.0.block_sparse_moe.experts.2.w1.weight"]
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(fmpt.CheckpointError, match=r"do not make .*gate_up_proj"):
        STEP.init(model, weights=tmp_path)


@pytest.mark.parametrize("differs", [False, True])
@pytest.mark.parametrize("adapted", [False, True])
def test_a_tie_holds_unless_the_file_has_two_values(differs, adapted, tmp_path):
    model = models.llama(tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight + differs)
    model.save_pretrained(tmp_path)
    start = blank(type(model), model.config)
    if adapted:
        start = peft.get_peft_model(start, peft.LoraConfig(target_modules=["q_proj"]))
    state, prefix = STEP.init(start, weights=tmp_path), "base_model.model." * adapted
    assert (f"{prefix}lm_head.weight" in list(state.params)) == differs
    assert adapted or set(state.master) == set(state.params)
    fmpt.export(state, tmp_path / "again", merge=adapted)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path / "again").state_dict(), model.state_dict())


def test_a_tie_that_transformers_does_not_know_of_is_stored_twice(tmp_path):
    model = models.llama()
    model.model.layers[1].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    fmpt.export(STEP.init(model), tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_settings_for_generation_come_along(tmp_path):
    model = models.llama()
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "in")
    fmpt.export(STEP.init(blank(type(model), model.config), weights=tmp_path / "in"), tmp_path / "out")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").max_new_tokens == 7


def test_a_frozen_backbone_is_exported_exactly(tmp_path):
    model = models.llama()
    model.model.requires_grad_(False)
    fmpt.export(fmpt.build_step(models.own_loss, amp="bf16").init(model), tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


def unet():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    torch.manual_seed(0)
    return diffusers.UNet2DModel(8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4, **blocks)


def denoised(model, images):
    return model(images, 3).sample


def test_diffusers(tmp_path):
    model, images = unet(), torch.randn(2, 3, 8, 8)
    model.save_pretrained(tmp_path / "in")
    model.save_pretrained(tmp_path / "in", variant="fp16")
    model.save_pretrained(tmp_path / "out", max_shard_size="20KB")  # an older export, in several files
    step = fmpt.build_step(lambda *args: denoised(*args).square().mean(), optimizer=fmpt.optim.sgd(0.1))
    state = step.init(unet().to("meta"), weights=tmp_path / "in")
    torch.testing.assert_close(fmpt.state_dict(state), model.state_dict(), rtol=0, atol=0)
    state, _ = step(state, images)
    fmpt.export(state, tmp_path / "out")
    torch.testing.assert_close(
        denoised(type(model).from_pretrained(tmp_path / "out"), images), fmpt.apply(state, denoised, images)
    )


def test_an_adapter_that_diffusers_has_added(tmp_path):
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 4, "cross_attention_dim": 8}
    model = diffusers.UNet2DConditionModel(8, attention_head_dim=2, **blocks, **sizes)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    state = STEP.init(model)
    fmpt.export(state, tmp_path / "ours")
    model.save_lora_adapter(tmp_path / "theirs")
    files = [tmp_path / part / "pytorch_lora_weights.safetensors" for part in ("ours", "theirs")]
    torch.testing.assert_close(*map(safetensors.torch.load_file, files))
    again = STEP.init(model, weights=tmp_path / "theirs")
    torch.testing.assert_close(fmpt.state_dict(again), fmpt.state_dict(state), rtol=0, atol=0)
    fmpt.export(state, tmp_path / "merged", merge=True)
    model.fuse_lora()
    model.unload_lora()
    torch.testing.assert_close(type(model).from_pretrained(tmp_path / "merged").state_dict(), model.state_dict())


def test_a_tie_that_the_meta_device_has_undone_still_gets_the_files_values(tmp_path):
    model = models.llama(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    state = STEP.init(models.llama(tie_word_embeddings=True).to("meta"), weights=tmp_path)
    torch.testing.assert_close(fmpt.state_dict(state), model.state_dict(), rtol=0, atol=0)

"""Unmodified transformers architectures at tiny sizes."""

import pytest
import torch
import transformers

from tests import models
from tests.oracle import obeys_law
from tests.programs import LONG
from tests.ranks import on

WORDS = {"vocab_size": models.VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
COMMON = {**LAYERS, "intermediate_size": 48}
DECODER = {**COMMON, **WORDS, "num_key_value_heads": 2, "max_position_embeddings": 32}
SEQ2SEQ = {**WORDS, "d_model": 32, "decoder_start_token_id": 1}
SEQ2SEQ |= {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 48)]
}
VISION = {**COMMON, "image_size": 8, "patch_size": 4}

# By model type: the kind of task, and the config.
ZOO = {
    "gpt2": ("CausalLM", {**LAYERS, **WORDS, "n_positions": 16}),
    **dict.fromkeys(["llama", "mistral", "qwen2", "phi", "olmo2", "stablelm", "starcoder2"], ("CausalLM", DECODER)),
    **dict.fromkeys(["qwen3", "gemma2"], ("CausalLM", {**DECODER, "head_dim": 8})),
    "gpt_neox": ("CausalLM", {**COMMON, **WORDS}),
    "gptj": ("CausalLM", {**LAYERS, **WORDS, "rotary_dim": 4, "n_positions": 16}),
    "opt": ("CausalLM", {**LAYERS, **WORDS, "ffn_dim": 48, "max_position_embeddings": 16, "word_embed_proj_dim": 16}),
    "bloom": ("CausalLM", {**LAYERS, **WORDS}),
    "falcon": ("CausalLM", {**LAYERS, **WORDS}),
    "mamba": ("CausalLM", {**WORDS, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}),
    "mixtral": ("CausalLM", {**DECODER, "num_local_experts": 4, "num_experts_per_tok": 2}),
    **dict.fromkeys(["bert", "roberta"], ("MaskedLM", {**COMMON, **WORDS, "max_position_embeddings": 16})),
    "albert": ("MaskedLM", {**COMMON, **WORDS, "embedding_size": 8, "max_position_embeddings": 16}),
    "t5": (
        "Seq2SeqLM",
        {
            **WORDS,
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 48,
            "num_layers": 2,
            "num_heads": 4,
            "decoder_start_token_id": 0,
            "feed_forward_proj": "gated-gelu",
        },
    ),
    "bart": ("Seq2SeqLM", {**SEQ2SEQ, "max_position_embeddings": 16}),
    "whisper": ("SpeechSeq2Seq", {**SEQ2SEQ, "num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 16}),
    "vit": ("ImageClassification", {**VISION, "num_labels": 3}),
    "resnet": (
        "ImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 3, "hidden_act": "gelu"},
    ),
    "llava": (
        "ImageTextToText",
        {
            "text_config": {**DECODER, "model_type": "llama"},
            "vision_config": {**VISION, "model_type": "clip_vision_model"},
            "image_token_index": 1,
            "vision_feature_layer": -2,
        },
    ),
}
# Each is built from the same kinds of layers as another above, so only the long profile trains them.
RELATIVES = {"mistral", "qwen2", "phi", "stablelm", "starcoder2", "gptj", "roberta", "bart"}


def inputs(task):
    generator = torch.Generator().manual_seed(0)
    for batch in models.text(2, rows=6):
        pixels, ids = torch.randn(6, 3, 8, 8, generator=generator), batch["input_ids"]
        if task == "ImageClassification":
            yield {"pixel_values": pixels, "labels": ids[:, 0] % 3}
        elif task == "SpeechSeq2Seq":
            yield {"input_features": torch.randn(6, 8, 16, generator=generator), "labels": batch["labels"]}
        elif task == "ImageTextToText":
            ids = torch.cat([torch.ones(6, 4, dtype=torch.int64), ids], 1)
            yield {"pixel_values": pixels, "input_ids": ids, "labels": ids.masked_fill(ids == 1, -100)}
        else:
            yield batch


def under_autocast(model, batch):
    with torch.autocast("cpu", torch.float16):
        return models.own_loss(model, batch)


def law(name, **settings):
    task, options = ZOO[name]
    if name == "opt" and settings.get("amp"):
        # Its ReLU has inputs within 1e-4 of zero, which a processor's 16-bit rounding may put on either side. One such
        # choice moves this tiny model's gradient by 1.5%. The ReLU is held to the law in fp32.
        options = {**options, "activation_function": "gelu"}

    def make():  # in eval mode, which turns off every architecture's dropout and BatchNorm statistics
        config = transformers.AutoConfig.for_model(name, **options)
        return getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()

    obeys_law(make, models.own_loss, list(inputs(task)), lr=0.01, decay=0, **settings)


def with_fp16_zero3_accumulation_and_recomputation(name):
    # Rounding flips some of ResNet's ReLU and max-pool choices, which moves plain autocast's gradient by percents too.
    # So that is its reference here. With tensor parallelism it is held to the fp32 one.
    reference = under_autocast if name == "resnet" else None
    on(2, law, name, amp="fp16", zero=3, accum=2, remat=True, whole_loss=reference)


def with_tensor_parallelism(name):
    on(4, law, name, tp=2, zero=3, remat=True)


@pytest.mark.parametrize("train", [with_fp16_zero3_accumulation_and_recomputation, with_tensor_parallelism])
@pytest.mark.parametrize("name", [name for name in ZOO if LONG or name not in RELATIVES])
@pytest.mark.sweep(every=2)
def test_each_architecture(name, train):
    train(name)


@pytest.mark.parametrize("name", ["whisper", "t5", "opt", "bert", "vit", "gpt_neox"])
@pytest.mark.long
def test_tensor_parallel_with_no_plan_of_ours(name):
    on(4, law, name, tp=4, amp="bf16", zero=1, accum=2)
    on(4, law, name, tp=4, tp_mode="2d", amp="fp16", zero=2, remat=True)

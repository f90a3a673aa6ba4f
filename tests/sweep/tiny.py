"""A tiny model and a batch for any architecture, made by shrinking the sizes in its default config."""

import contextlib
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "ImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "SpeechSeq2Seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "CTC": modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    "AudioClassification": modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
}
WORDS, ROWS, LENGTH, MOST_VALUES = 96, 8, 16, 30_000_000

_LAYERS = """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
    num_encoder_layers num_blocks depth speech_encoder_layers"""
_SIZES = {
    1: "first_k_dense_replace n_group topk_group num_dense_layers n_groups mamba_n_groups n_shared_experts",
    2: f"""{_LAYERS} num_key_value_heads num_kv_heads num_experts_per_tok moe_topk top_k_experts moe_k moe_top_k
        num_experts_per_token linear_num_key_heads num_conv_pos_embedding_groups swa_num_key_value_heads""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_experts
        num_local_experts n_routed_experts moe_num_experts linear_num_value_heads rotary_dim attention_heads
        num_encoder_attention_heads num_decoder_attention_heads encoder_num_attention_heads index_n_heads
        decoder_num_attention_heads encoder_num_key_value_heads decoder_num_key_value_heads zero_expert_num
        speech_encoder_attention_heads linear_num_heads swa_num_attention_heads mamba_num_heads mamba_n_heads""",
    8: """head_dim d_kv d_head kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim
        linear_value_head_dim state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size global_head_dim
        num_conv_pos_embeddings hidden_size_per_layer_input linear_head_dim swa_head_dim index_topk""",
    16: "kv_lora_rank q_lora_rank o_lora_rank mamba_d_head mamba_head_dim index_head_dim",
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim embedding_dim d_embed
        output_hidden_size lru_width attention_hidden_size pooler_hidden_size projection_dim input_embedding_size
        output_embedding_size cross_attention_hidden_size classifier_proj_size""",
    48: """intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size dff d_inner
        ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size hidden_dim expert_ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size moe_shared_expert_intermediate_size dim_ff mlp_dim
        speech_encoder_intermediate_size prefix_dense_intermediate_size""",
    64: "mamba_d_ssm",
    WORDS: """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input
        entity_vocab_size unpadded_vocab_size""",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_NEEDED = (
    "head_dim",
    "num_key_value_heads",
    "vocab_size",
    "n_routed_experts",
    "num_experts_per_tok",
    "n_shared_experts",
)
_VISION = {"image_size": 32, "patch_size": 8}
_STAGES = {"hidden_sizes": 16, "embed_dims": 16, "conv_dim": 16, "depths": 1, "num_attention_heads": 2, "num_heads": 2}


def names():
    """Each architecture, as "task/model type"."""
    return [f"{task}/{kind}" for task, kinds in TASKS.items() for kind in kinds]


def build(name, config):
    task, kind = name.split("/")
    classes = TASKS[task][kind]
    return getattr(transformers, classes if isinstance(classes, str) else classes[0])(config)


def configs(name):
    """Tiny configs to try. Architectures differ in which sizes must agree."""
    task, kind = name.split("/")
    plain_heads = {"num_key_value_heads": 4, "num_kv_heads": 4}
    mamba = {"mamba_d_head": 16, "mamba_n_heads": 4, "mamba_d_ssm": 64, "num_heads": 8}
    wider = {name: 2 * size for name, size in SIZES.items() if size in (8, 32)}
    for changes in [_VISION, plain_heads, wider | plain_heads, {"head_dim": 16}, mamba, None]:
        with contextlib.suppress(Exception):
            default = transformers.AutoConfig.for_model(kind)
            settings = _shrunk(default, {} if changes is None else SIZES | changes)
            if task == "CausalLM" and hasattr(default, "is_decoder"):
                settings["is_decoder"] = True
            config = transformers.AutoConfig.for_model(kind, **settings | _PARTICULAR.get(kind, {}))
            with torch.device("meta"):
                values = build(name, config).num_parameters()
            if values < MOST_VALUES:
                yield config


def has_experts(name):
    """Tell by the names of a tiny model's weights, as a user would."""
    _, kind = name.split("/")
    with contextlib.suppress(Exception):
        if "expert" not in transformers.AutoConfig.for_model(kind).to_json_string(use_diff=False):
            return False
        config = with_a_routers_loss(next(configs(name)))
        with torch.device("meta"):
            return any("expert" in f"{key}{type(each)}".lower() for key, each in build(name, config).named_modules())
    return False


_MIXTURE = {"output_router_logits": True, "router_aux_loss_coef": 0.1, "aux_loss_coef": 0.1, "mlp_only_layers": []}
_MIXTURE |= {"is_moe": True, "enable_moe_block": True, "encoder_sparse_step": 1, "decoder_sparse_step": 1}
_UNLESS_SET = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}


def with_a_routers_loss(config):
    """Also turn on the experts that a default config, or a shallow one, goes without."""
    for each in {id(part): part for part in (config, config.get_text_config())}.values():
        for key, value in _MIXTURE.items():
            if hasattr(each, key):
                setattr(each, key, value)
        for key, value in _UNLESS_SET.items():
            if getattr(each, key, 0) in (None, 1):
                setattr(each, key, value)
    return config


_NO_AXIAL = {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": 4}
_PARTICULAR = {
    "xmod": {"default_language": "en_XX"},
    "esm": {"pad_token_id": 0, "mask_token_id": 1},
    **{kind: {"window_size": 2, "patch_size": 2} for kind in ("swin", "donut-swin")},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "reformer": _NO_AXIAL,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": {"mamba_d_head": 16},
    "zamba2": {"attention_hidden_size": 64},
    "perceiver": {"d_latents": 32, "num_latents": 8, "num_self_attends_per_block": 2, "num_blocks": 1},
}


def _shrunk(config, sizes):
    values = {key: value for key, value in config.to_dict().items() if not key.startswith("_")}
    depth = next((values[key] for key in _LAYERS.split() if type(values.get(key)) is int), 0)
    by_layer = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == depth > 4}
    kept = _one_layer_of_each_kind(by_layer, depth)
    settings = {}
    for key, value in values.items():
        if isinstance(part := vars(config).get(key), transformers.PretrainedConfig):
            settings[key] = {"model_type": part.model_type, **_shrunk(part, sizes)}
        elif key in _LAYERS.split() and value == depth and sizes:
            settings[key] = len(kept)
        elif key in by_layer and sizes:
            settings[key] = [sizes.get(key) or value[at] for at in kept]
        elif type(value) is int and value > 0 and sizes.get(key):
            settings[key] = min(sizes[key], value)
        elif value is None and key in _NEEDED and sizes.get(key):
            settings[key] = sizes[key]
        elif isinstance(value, list | tuple) and key in _STAGES and sizes:
            settings[key] = [_STAGES[key]] * len(value)
        elif key.endswith(("_token_id", "_token_index")) and value is not None:
            settings[key] = value if type(value) is int and 0 <= value < 4 else 3
        elif type(value) is float and any(word in key for word in ("drop", "jitter", "_prob", "noise")):
            settings[key] = 0.0
        elif key == "ctc_loss_reduction":
            settings[key] = "mean"
        elif key in ("use_cache", "apply_spec_augment"):
            settings[key] = False
    if config.is_encoder_decoder:
        settings |= {key: 0 for key in ("decoder_start_token_id", "pad_token_id") if values.get(key) is None}
    return settings


def _one_layer_of_each_kind(by_layer, depth):
    words = [values for values in by_layer.values() if isinstance(values[0], str)]
    firsts = {}
    for at in range(depth):
        firsts.setdefault(tuple(values[at] for values in words), at)
    kept = sorted(firsts.values())[:4]
    return kept if len(kept) > 1 else [0, 1]


def batches(name, model):
    """Batches to try. Every row has as many labels, so the mean over rows is the mean over labels."""
    task, config = name.split("/")[0], model.config
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(4, WORDS, (ROWS, LENGTH), generator=generator)
    labels = {"ImageClassification": ids[:, 0] % 2, "AudioClassification": ids[:, 0] % 2, "CTC": ids[:, :2] % 20 + 4}
    labels = {"labels": labels.get(task, ids)}
    if task == "ImageClassification":
        side = getattr(getattr(config, "vision_config", config), "image_size", 64)
        for size in (64, side if isinstance(side, int) else side[0]):
            yield {"pixel_values": torch.randn(ROWS, 3, size, size, generator=generator), **labels}
    elif task in ("CausalLM", "MaskedLM", "Seq2SeqLM"):
        yield {"input_ids": ids, **labels}
        yield {"input_ids": ids, "decoder_input_ids": ids.roll(1, 1), **labels}
    else:
        for key in {"input_values", "input_features"} & set(inspect.signature(model.forward).parameters):
            for shape in _sounds(config):
                sounds = {key: torch.randn(ROWS, *shape, generator=generator), **labels}
                yield sounds
                yield {**sounds, "attention_mask": torch.ones(ROWS, shape[0], dtype=torch.int64)}


def _sounds(config):
    """The shapes in which architectures take one sound."""
    encoder = getattr(config, "encoder_config", config)
    bands = getattr(encoder, "num_mel_bins", 80)
    yield from [(4000,), (64, bands), (64, 160), (bands, 2 * getattr(config, "max_source_positions", 32))]
    yield getattr(config, "max_length", 64), bands

"""Each of PEFT's methods, with settings that suit a tiny Llama."""

import peft

LAYERS = {"target_modules": ["q_proj", "v_proj", "down_proj"]}
SQUARE = {"target_modules": ["q_proj", "o_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}

_PARTICULAR = {
    "ADALORA": {**LAYERS, "total_step": 10, "init_r": 4, "target_r": 2},
    "ADAMSS": {**LAYERS, "r": 8, "num_subspaces": 2, "subspace_rank": 1},
    "ADAPTION_PROMPT": {"adapter_len": 3, "adapter_layers": 1, "task_type": "CAUSAL_LM"},
    "BOFT": {**LAYERS, "boft_block_size": 4},
    "C3A": {**LAYERS, "block_size": 8},
    "CARTRIDGE": PROMPT,
    "CPT": {"task_type": "CAUSAL_LM", "cpt_token_ids": [3, 4], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 4]},
    "FOURIERFT": {**LAYERS, "n_frequency": 20},
    "IA3": {**LAYERS, "feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm", "norm"]},
    "MULTITASK_PROMPT_TUNING": {**PROMPT, "num_tasks": 2},
    "OFT": {**LAYERS, "oft_block_size": 8},
    "P_TUNING": {**PROMPT, "encoder_hidden_size": 16},
    "SHADOW": {"task_type": "CAUSAL_LM"},
    "POLY": {**LAYERS, "task_type": "CAUSAL_LM", "n_tasks": 2, "n_skills": 2},
    "PREFIX_TUNING": PROMPT,
    "PROMPT_TUNING": PROMPT,
    "ROAD": {**LAYERS, "group_size": 8},
    "TRAINABLE_TOKENS": {"token_indices": [3, 5, 8]},
    "VBLORA": {**LAYERS, "vector_length": 8, "num_vectors": 6},
    "WAVEFT": {**LAYERS, "n_frequency": 20},
}
_VARIANTS = {
    "DORA": ("LORA", {**LAYERS, "use_dora": True}),
    "PISSA": ("LORA", {**LAYERS, "init_lora_weights": "pissa"}),
    "LORA_ON_EMBEDDINGS": ("LORA", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "LORA_WITH_SAVED_MODULES": ("LORA", {**LAYERS, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "LORA_WITH_TOKENS": ("LORA", {**LAYERS, "trainable_token_indices": [3, 5]}),
    "PROJECTED_PREFIX": ("PREFIX_TUNING", {**PROMPT, "prefix_projection": True, "encoder_hidden_size": 16}),
}
NAMES = [kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING] + list(_VARIANTS)


def config(name, home):
    """`home` has the base, and in its folders 0 and 1 two LoRA adapters for X-LoRA to mix."""
    if name == "XLORA":
        experts = {number: str(home / number) for number in "01"}
        return peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=32, adapters=experts)
    kind, settings = _VARIANTS.get(name) or (name, _PARTICULAR.get(name, LAYERS))
    made = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    if getattr(made, "r", 0) and made.r > 4:
        settings = {"r": 4, **settings}
    return made(**settings)


REFUSED = {"CPT": "gradient hook", "OSF": "gradient hook", "PACA": "in place"}
SAVED_AS_THEIR_RESULT = {"P_TUNING", "PROJECTED_PREFIX"}  # without the encoder that makes the prompt

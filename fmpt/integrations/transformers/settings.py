"""`TrainingArguments` as keywords, and the scripts that cannot be honoured."""

import os
from collections.abc import Mapping
from typing import Any

import torch

import fmpt
from fmpt.integrations.front_ends import reconciled

_REFUSED = {
    "fsdp": "pass zero=3 to with_fmpt",
    "parallelism_config": "pass zero= and tp= to with_fmpt",
    "fp16_full_eval": "use fp16=True, under which evaluation runs in 16 bits too",
    "bf16_full_eval": "use bf16=True, under which evaluation runs in 16 bits too",
}
_REFUSED_OF_ACCELERATE = {
    "DEEPSPEED": "pass zero= or deepspeed= to with_fmpt",
    "FSDP": "pass zero=3 to with_fmpt",
    "MEGATRON_LM": "pass tp= to with_fmpt",
    "PARALLELISM_CONFIG": "pass zero= and tp= to with_fmpt",
}


def keywords_of(args: Any, keywords: Mapping[str, Any], config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Merge the user's `keywords` with what the arguments and a DeepSpeed `config` say."""
    for name, remedy in _REFUSED.items():
        if getattr(args, name, None):
            raise fmpt.ConfigError(f"The argument {name} cannot be honoured. Leave it out, and {remedy}.")
    for name, remedy in _REFUSED_OF_ACCELERATE.items():
        if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true":
            raise fmpt.ConfigError(
                f"ACCELERATE_USE_{name} is set, as by a config of `accelerate launch`, and cannot be honoured. Start "
                f"the script with torchrun, and {remedy}."
            )
    if config is not None:
        of_config = {}
        for key in ("amp", "zero", "offload", "tp"):
            is_off = config[key] in (None, 0) or (key == "tp" and config[key] == 1)
            if not is_off:
                of_config[key] = config[key], "the DeepSpeed config"
        keywords = reconciled(keywords, of_config)
    accum = args.gradient_accumulation_steps
    theirs: dict[str, tuple[Any, str]] = {"accum": (accum, f"gradient_accumulation_steps={accum}")}
    if args.mixed_precision != "no":
        theirs["amp"] = args.mixed_precision, f"{args.mixed_precision}=True"
    if args.max_grad_norm:
        theirs["clip"] = args.max_grad_norm, f"max_grad_norm={args.max_grad_norm}"
    if args.torch_compile:
        theirs["compile"] = True, "torch_compile=True"
    merged = reconciled(keywords, theirs)
    del merged["accum"]  # the Trainer hands over one batch at a time
    if args.max_grad_norm:
        del merged["clip"]  # the Trainer clips, in the way that its class has
    if args.activation_checkpointing:
        merged.pop("remat", None)  # the model recomputes its own blocks
    return merged


def require_runnable(trainer: Any) -> None:
    """Refuse a trainer whose devices or ranks do not suit fmpt."""
    args = trainer.args
    if args.n_gpu > 1 or trainer.is_model_parallel:
        raise fmpt.ConfigError(
            "The Trainer would use several GPUs from one process, which cannot be honoured. Start one rank for each "
            "with torchrun, without a device_map, or choose one with CUDA_VISIBLE_DEVICES."
        )
    if args.world_size != int(os.environ.get("WORLD_SIZE", args.world_size)):
        raise fmpt.ConfigError(
            "The Trainer has not joined the ranks that torchrun started. On a CPU, set use_cpu=True."
        )
    is_on_gloo = args.use_cpu and args.world_size > 1
    ours = "cuda" if torch.cuda.is_available() and not is_on_gloo else "cpu"
    if args.device.type != ours:
        raise fmpt.ConfigError(
            f"The Trainer's device is {args.device.type}, and fmpt trains on {ours} here. Set use_cpu to suit, or hide "
            'the GPUs with CUDA_VISIBLE_DEVICES="".'
        )
    if any(hasattr(weight, "ds_id") for weight in trainer.model.parameters()):
        raise fmpt.ConfigError(
            "DeepSpeed has partitioned the model as it was loaded. Pass deepspeed= to with_fmpt, and not to the "
            "TrainingArguments."
        )

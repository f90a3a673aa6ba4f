"""`TrainingArguments` as keywords, and the scripts that cannot be honoured."""

import os
from collections.abc import Mapping
from typing import Any

import torch

import fmpt
from fmpt.integrations.front_ends import reconciled
from fmpt.integrations.meshes import GROUPING

_REFUSED = {
    "fsdp": "pass zero=3 to with_fmpt",
    "fp16_full_eval": "use fp16=True, under which evaluation runs in 16 bits too",
    "bf16_full_eval": "use bf16=True, under which evaluation runs in 16 bits too",
}
_REFUSED_OF_ACCELERATE = {
    "DEEPSPEED": "pass zero= or deepspeed= to with_fmpt",
    "FSDP": "pass zero=3 to with_fmpt",
    "MEGATRON_LM": "pass tp= and pp= to with_fmpt",
    "PARALLELISM_CONFIG": "give the TrainingArguments a parallelism_config",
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
        for key in ("amp", "zero", "offload", *GROUPING):
            is_off = config.get(key) in (None, 0) or (key in GROUPING and config[key] == 1)
            if not is_off:
                of_config[key] = config[key], "the DeepSpeed config"
        keywords = reconciled(keywords, of_config)
    if args.parallelism_config is not None:
        keywords = reconciled(keywords, _of_parallelism(args.parallelism_config, args.world_size))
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


def _of_parallelism(config: Any, ranks: int) -> dict[str, tuple[Any, str]]:
    """Give the keywords that accelerate's `ParallelismConfig` stands for, each with the setting that it is from."""
    if config.total_size not in (1, ranks):
        raise fmpt.ConfigError(
            f"The sizes in parallelism_config make {config.total_size} ranks, and {ranks} are running. Change either."
        )
    found: dict[str, tuple[Any, str]] = {}
    cp = config.cp_size * config.sp_size
    if config.tp_size > 1:
        found["tp"] = config.tp_size, f"tp_size={config.tp_size} of parallelism_config"
    if cp > 1:
        found["cp"] = cp, f"cp_size={config.cp_size} and sp_size={config.sp_size} of parallelism_config"
    if config.dp_shard_size > 1:
        zero: Any = 3
        if config.dp_replicate_size > 1:
            zero = fmpt.zero_shard(3, within=config.dp_shard_size * cp)
        found["zero"] = zero, f"dp_shard_size={config.dp_shard_size} of parallelism_config"
    return found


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

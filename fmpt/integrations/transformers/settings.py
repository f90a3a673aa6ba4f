"""`TrainingArguments` as keywords, and the scripts that cannot be honoured."""

import os
from collections.abc import Mapping
from typing import Any

import torch
import transformers

import fmpt
from fmpt.integrations.front_ends import reconciled, refuse_hook, splits_the_model

_REFUSED = {
    "fsdp": "pass zero=3 to with_fmpt",
    "parallelism_config": "pass zero= and tp= to with_fmpt",
    "fp16_full_eval": "use fp16=True, under which evaluation runs in 16 bits too",
    "bf16_full_eval": "use bf16=True, under which evaluation runs in 16 bits too",
}
_USES_GRADIENTS = {"grad", "update_and_allocate"}  # AdaLoRA ranks its weights by their gradients


def keywords_of(args: Any, keywords: Mapping[str, Any], config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Merge the user's `keywords` with what the arguments and a DeepSpeed `config` say."""
    for name, remedy in _REFUSED.items():
        if getattr(args, name, None):
            raise fmpt.ConfigError(f"The argument {name} cannot be honoured. Leave it out, and {remedy}.")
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
    if args.activation_checkpointing:
        merged.pop("remat", None)  # the model recomputes its own blocks
    return merged


def require_runnable(trainer: Any, keywords: Mapping[str, Any]) -> None:
    """Refuse a trainer whose devices, ranks or own collectives do not suit fmpt."""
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
    if trainer.get_tp_size() > 1 and (args.eval_use_gather_object or trainer.accelerator.dispatch_batches):
        raise fmpt.ConfigError(
            "tp= cannot be honoured with eval_use_gather_object or dispatch_batches. Leave them out."
        )
    if splits_the_model(keywords) and hasattr(trainer, "_generate_and_score_completions"):
        raise fmpt.ConfigError(
            f"{type(trainer).__name__} generates between collectives of its own, which cannot be honoured with zero=3 "
            "or tp=. Use zero=2."
        )
    if splits_the_model(keywords) and getattr(args, "sync_ref_model", False):
        raise fmpt.ConfigError(
            "sync_ref_model reads whole weights between steps, which cannot be honoured with zero=3 or tp=. Use zero=2."
        )


def require_trainable(trainer: Any, training_step: Any) -> None:
    """Refuse a `training_step` or a callback that needs `.grad`."""
    if not _USES_GRADIENTS.isdisjoint(training_step.__code__.co_names):
        raise refuse_hook(trainer, "training_step")
    for callback in trainer.callback_handler.callbacks:
        for hook in ("on_pre_optimizer_step", "on_optimizer_step"):
            method = getattr(type(callback), hook, None)
            is_the_librarys = getattr(method, "__module__", "").startswith("transformers.")
            if not is_the_librarys and (hook == "on_pre_optimizer_step" or _mentions_gradients(method)):
                raise refuse_hook(callback, hook)


def _mentions_gradients(method: Any) -> bool:
    names = " ".join(method.__code__.co_names) if method else ""
    return any(word in names for word in _USES_GRADIENTS)


def counts_each_token_alike(trainer: Any, compute_loss: Any) -> bool:
    """Tell whether the loss is known to be a sum over tokens, so that rows may move between a step's batches."""
    is_the_trainers = compute_loss is transformers.Trainer.compute_loss
    is_the_librarys = is_the_trainers or compute_loss.__module__.endswith("sft_trainer")
    return is_the_librarys and trainer._loss_shifts_labels and trainer.compute_loss_func is None

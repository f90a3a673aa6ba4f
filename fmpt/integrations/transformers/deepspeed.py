"""`TrainingArguments(deepspeed=...)` without DeepSpeed."""

import functools
import json
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.state import AcceleratorState
from transformers import TrainingArguments
from transformers.integrations.deepspeed import is_deepspeed_available, unset_hf_deepspeed_config

import fmpt


class _NotInstalled:
    """In the place of a `DeepSpeedPlugin`. With it, a trainer without fmpt asks for DeepSpeed as before."""


def let_arguments_name_a_config() -> None:
    """Put off the error for a missing DeepSpeed until it is needed. Else such arguments cannot even be made."""
    if is_deepspeed_available():
        return
    original = TrainingArguments.__post_init__

    @functools.wraps(original)
    def post_init(self: Any) -> None:
        config = self.deepspeed
        self.deepspeed = None
        original(self)
        self.deepspeed = config
        if config:
            self.deepspeed_plugin = _NotInstalled()

    TrainingArguments.__post_init__ = post_init


def take_config(args: Any) -> Any:
    """Give the config that `args` name, and leave them as if they had named none."""
    config = args.deepspeed or getattr(args, "fmpt_deepspeed", None)
    args.fmpt_deepspeed = config
    args.deepspeed = None
    args.deepspeed_plugin = None
    if vars(args).pop("hf_deepspeed_config", None) is not None:
        unset_hf_deepspeed_config()
        AcceleratorState._reset_state(reset_partial_state=True)
        vars(args).pop("_setup_devices", None)
        _ = args.device  # sets the ranks up again
    return config


def read(config: Any, args: Any, steps: int) -> Any:
    """Read a config, with each "auto" filled as the Trainer fills it for a run of so many `steps`."""
    auto = {
        "train_micro_batch_size_per_gpu": args.per_device_train_batch_size,
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
        "gradient_clipping": args.max_grad_norm,
        "fp16.enabled": args.fp16,
        "bf16.enabled": args.bf16,
        "bfloat16.enabled": args.bf16,
        **{f"optimizer.params.{key}": value for key, (value, _) in optimizer_settings(args).items()},
        "scheduler.params.warmup_min_lr": 0,
        "scheduler.params.warmup_max_lr": args.learning_rate,
        "scheduler.params.warmup_num_steps": max(1, args.get_warmup_steps(steps)),
        "scheduler.params.total_num_steps": steps,
    }
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they tell how to feed a step, which the Trainer does
        if isinstance(config, Mapping) or str(config).lstrip().startswith("{"):
            text = json.dumps(config) if isinstance(config, Mapping) else config
            config = Path(folder, "deepspeed.json")
            config.write_text(text)
        return fmpt.read_config(config, auto, args.world_size)


def optimizer_settings(args: Any) -> dict[str, tuple[Any, str]]:
    """Give the optimizer's settings in `args`, each with the name of its argument."""
    return {
        "lr": (args.learning_rate, "learning_rate"),
        "betas": ([args.adam_beta1, args.adam_beta2], "adam_beta1 and adam_beta2"),
        "eps": (args.adam_epsilon, "adam_epsilon"),
        "weight_decay": (args.weight_decay, "weight_decay"),
    }


def require_agreement(config: Any, args: Any) -> None:
    """Refuse a config that disagrees with `args`, as the Trainer does with DeepSpeed."""
    pairs = [
        ("train_micro_batch_size_per_gpu", config.micro_batch, args.per_device_train_batch_size, "the batch size"),
        ("gradient_accumulation_steps", config["accum"], args.gradient_accumulation_steps, "the same argument"),
        ("gradient_clipping", config["clip"] or 0, args.max_grad_norm or 0, "max_grad_norm"),
    ]
    settings = config["optimizer"].settings if "optimizer" in config else {}
    for key, (value, name) in optimizer_settings(args).items():
        theirs = settings.get(key)
        if theirs is None or callable(theirs):
            continue
        if key == "betas":
            theirs = list(theirs)
        pairs.append((f"optimizer.params.{key}", theirs, value, name))
    for key, theirs, ours, name in pairs:
        if theirs not in (None, ours):
            raise fmpt.ConfigError(
                f"The DeepSpeed config's {key} is {theirs}, which disagrees with {name} of the TrainingArguments, "
                f'{ours}. Set it to "auto" in the config.'
            )

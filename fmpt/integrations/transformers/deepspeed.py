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
    """Where DeepSpeed is missing, such arguments cannot even be made. This puts that error off until it is needed."""
    if is_deepspeed_available():
        return
    original = TrainingArguments.__post_init__

    @functools.wraps(original)
    def post_init(self: Any) -> None:
        config, self.deepspeed = self.deepspeed, None
        original(self)
        self.deepspeed = config
        if config:
            self.deepspeed_plugin = _NotInstalled()

    TrainingArguments.__post_init__ = post_init


def take_config(args: Any) -> Any:
    """Gives what `args` name, and leaves them as if they had named nothing."""
    config = args.deepspeed or getattr(args, "fmpt_deepspeed", None)
    args.fmpt_deepspeed, args.deepspeed, args.deepspeed_plugin = config, None, None
    if vars(args).pop("hf_deepspeed_config", None) is not None:
        unset_hf_deepspeed_config()
        AcceleratorState._reset_state(reset_partial_state=True)
        vars(args).pop("_setup_devices", None)
        _ = args.device  # sets the ranks up again
    return config


def read(config: Any, args: Any, steps: int) -> Any:
    """With each "auto" filled as the Trainer fills it, for a run of so many `steps`."""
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
    return {
        "lr": (args.learning_rate, "learning_rate"),
        "betas": ([args.adam_beta1, args.adam_beta2], "adam_beta1 and adam_beta2"),
        "eps": (args.adam_epsilon, "adam_epsilon"),
        "weight_decay": (args.weight_decay, "weight_decay"),
    }


def require_agreement(config: Any, args: Any) -> None:
    """As the Trainer does with DeepSpeed."""
    pairs = [
        ("train_micro_batch_size_per_gpu", config.micro_batch, args.per_device_train_batch_size, "the batch size"),
        ("gradient_accumulation_steps", config["accum"], args.gradient_accumulation_steps, "the same argument"),
        ("gradient_clipping", config["clip"] or 0, args.max_grad_norm or 0, "max_grad_norm"),
    ]
    settings = config["optimizer"].settings if "optimizer" in config else {}
    for key, (value, name) in optimizer_settings(args).items():
        theirs = settings.get(key)
        if theirs is not None and not callable(theirs):
            pairs.append((f"optimizer.params.{key}", list(theirs) if key == "betas" else theirs, value, name))
    for key, theirs, ours, name in pairs:
        if theirs not in (None, ours):
            raise fmpt.ConfigError(
                f"The DeepSpeed config's {key} is {theirs}, which disagrees with {name} of the TrainingArguments, "
                f'{ours}. Set it to "auto" in the config.'
            )

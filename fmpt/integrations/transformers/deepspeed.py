"""`TrainingArguments(deepspeed=...)` without DeepSpeed, and with the meaning that it has there."""

import contextlib
import functools
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.state import AcceleratorState
from transformers import Trainer, TrainingArguments
from transformers.integrations.deepspeed import is_deepspeed_available, unset_hf_deepspeed_config

import fmpt
from fmpt.integrations.configs import as_torch, warmups
from fmpt.integrations.configs.config import Config
from fmpt.integrations.configs.read import config_of, naming, values_in, values_in_json
from fmpt.integrations.configs.section import Findings, Section
from fmpt.integrations.front_ends import changed
from fmpt.integrations.meshes import group_size

_SIZES = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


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
    """Give the config that `args` name, and undo what they have set up for DeepSpeed."""
    args.deepspeed_plugin = None
    if vars(args).pop("hf_deepspeed_config", None) is not None:
        unset_hf_deepspeed_config()
        AcceleratorState._reset_state(reset_partial_state=True)
        vars(args).pop("_setup_devices", None)
        with changed(args, "deepspeed", None):
            _ = args.device  # sets the ranks up again
    return args.deepspeed or None


def read(config: Any, args: Any, steps: int) -> Config:
    """Read a config for a run of so many `steps`, with each "auto" filled as the Trainer fills it.

    Its optimizer has constant rates, and "scheduler" has the schedule.
    """
    name = "The DeepSpeed config" if _is_inline(config) else os.fspath(config)
    findings = Findings({key: value for key, (value, _) in _of_arguments(args, steps).items()})
    with naming(name):
        values = _values(config)
        top = Section(values, findings)
        for key in _SIZES:
            top.get(key, int)
        warmup = warmups.read(top.section("scheduler"))
        # The Trainer's loop accumulates and makes the batches, whichever of these the file has.
        values = {**values, **dict.fromkeys(_SIZES, "auto"), "train_batch_size": None, "scheduler": None}
        found = config_of(name, values, findings, args.world_size)
    if warmup:
        found.keywords["scheduler"] = warmup
    return found


def _is_inline(config: Any) -> bool:
    return isinstance(config, Mapping) or str(config).lstrip().startswith("{")


def _values(config: Any) -> dict[str, Any]:
    if not _is_inline(config):
        return values_in(Path(config))
    if isinstance(config, str):
        return values_in_json(config)
    try:
        return values_in_json(json.dumps(dict(config)))
    except TypeError as error:
        raise fmpt.ConfigError(f"{error}. Use only numbers, strings, lists and dicts in it.") from None


def _of_arguments(args: Any, steps: int) -> dict[str, tuple[Any, str]]:
    """Give what the Trainer fills each "auto" with, and the argument that it is from."""
    micro = args.per_device_train_batch_size
    accum = args.gradient_accumulation_steps
    return {
        "train_micro_batch_size_per_gpu": (micro, "per_device_train_batch_size"),
        "gradient_accumulation_steps": (accum, "gradient_accumulation_steps"),
        "train_batch_size": (micro * accum * args.world_size, "the rows of an update"),
        "gradient_clipping": (args.max_grad_norm or 0, "max_grad_norm"),
        "fp16.enabled": (args.fp16, "fp16"),
        "bf16.enabled": (args.bf16, "bf16"),
        "bfloat16.enabled": (args.bf16, "bf16"),
        "optimizer.params.lr": (args.learning_rate, "learning_rate"),
        "optimizer.params.betas": ([args.adam_beta1, args.adam_beta2], "adam_beta1 and adam_beta2"),
        "optimizer.params.eps": (args.adam_epsilon, "adam_epsilon"),
        "optimizer.params.weight_decay": (args.weight_decay, "weight_decay"),
        "scheduler.params.warmup_min_lr": (0, ""),
        "scheduler.params.warmup_max_lr": (args.learning_rate, "learning_rate"),
        "scheduler.params.warmup_num_steps": (max(1, args.get_warmup_steps(steps)), ""),
        "scheduler.params.total_num_steps": (steps, ""),
    }


def require_agreement(config: Config, args: Any) -> None:
    """Refuse a config that disagrees with `args`, as the Trainer does, and have `args` clip as DeepSpeed would."""
    for key, (ours, name) in _of_arguments(args, steps=1).items():
        theirs = config.stated.get(key, ours)
        if theirs == ours or not name:
            continue
        if key == "train_batch_size" and theirs * group_size(config) == ours:
            continue
        if key.endswith(".enabled") and theirs:  # which sets `amp`
            continue
        disagrees = f"The DeepSpeed config's {key} is {theirs}, which disagrees with {name} of the TrainingArguments"
        if key.endswith("lr") and "scheduler" in config:
            warnings.warn(f"{disagrees}, {ours}. The config decides.", stacklevel=2)
        else:
            raise fmpt.ConfigError(f'{disagrees}, {ours}. Set it to "auto" in the config.')
    if (config["clip"] or 0) != (args.max_grad_norm or 0):
        _warn_of_a_default("gradient_clipping", config["clip"], "max_grad_norm", args.max_grad_norm)
        args.max_grad_norm = config["clip"]
    if "optimizer" in config:
        _warn_of_the_optimizers_defaults(config, args)


def _warn_of_the_optimizers_defaults(config: Config, args: Any) -> None:
    for setting, theirs in config["optimizer"].settings.items():
        key = f"optimizer.params.{setting}"
        ours, name = _of_arguments(args, steps=1).get(key, (None, ""))
        if isinstance(theirs, tuple):
            theirs = list(theirs)
        if name and key not in config.stated and theirs != ours:
            _warn_of_a_default(key, theirs, name, ours)


def _warn_of_a_default(key: str, default: Any, name: str, ours: Any) -> None:
    warnings.warn(
        f"The DeepSpeed config lacks {key}, so that is {default}, as in DeepSpeed, and not {name}={ours}. "
        f'To follow the TrainingArguments, add it as "auto".',
        stacklevel=2,
    )


@contextlib.contextmanager
def optimizers_of(trainer: Any, config: Any, steps: int) -> Iterator[None]:
    """Open a scope in which the trainer makes the optimizer and the scheduler that `config` names, if it names any."""
    found = {} if config is None else read(config, trainer.args, steps)

    def create_scheduler(*args: Any, **kwargs: Any) -> Any:
        trainer.lr_scheduler = as_torch.Scheduled(trainer.optimizer, found["scheduler"])
        trainer._created_lr_scheduler = True
        return trainer.lr_scheduler

    with contextlib.ExitStack() as stack:
        if "scheduler" in found:
            _warn_if_replaced(trainer, "scheduler", trainer.lr_scheduler)
            stack.enter_context(changed(trainer, "create_scheduler", create_scheduler))
        if "optimizer" in found:
            _warn_if_replaced(trainer, "optimizer", trainer.optimizer)
            trainer.optimizer = _optimizer(trainer, found["optimizer"])
            trainer.lr_scheduler = None
            stack.enter_context(changed(trainer, "create_optimizer", lambda *args, **kwargs: trainer.optimizer))
        yield


def _warn_if_replaced(trainer: Any, block: str, present: object) -> None:
    method = f"create_{block}"
    is_overridden = getattr(type(trainer), method) is not getattr(Trainer, method)
    was_given = present is not None and not trainer._created_lr_scheduler  # else an earlier run has left it
    if is_overridden or was_given:
        own = f"{type(trainer).__name__}.{method}" if is_overridden else f"the {block} that the trainer was given"
        warnings.warn(
            f'The DeepSpeed config names the {block}, so {own} is not used, as in DeepSpeed. Remove "{block}" from '
            "the config to use it.",
            stacklevel=2,
        )


def _optimizer(trainer: Any, described: Any) -> torch.optim.Optimizer:
    """It has the Trainer's usual two groups, so that checkpoints suit runs without the config. Both are set alike."""
    decayed = set(trainer.get_decay_parameter_names(trainer.model))
    groups: list[dict[str, Any]] = [{}, {}]
    for name, parameter in trainer.model.named_parameters():
        if parameter.requires_grad:
            groups[name not in decayed][name] = parameter
    return as_torch.optimizer(described, groups)

"""What TRL works out from the number of processes or from a model's weights alone, and fmpt changes."""

import warnings
from collections.abc import Callable
from typing import Any

import fmpt
from fmpt.integrations.front_ends import changed
from fmpt.integrations.transformers.data_ranks import DataRanks


def count_data_ranks(args: Any, ranks: DataRanks) -> None:
    """Size a generation's batch for the data ranks. The config has sized it for all ranks, and knew of no groups."""
    steps = getattr(args, "steps_per_generation", None)
    if steps is None or not hasattr(args, "generation_batch_size"):
        return
    rows = args.per_device_train_batch_size * ranks.count * steps
    if rows == args.generation_batch_size or ranks.size == 1:
        return
    sizes = {"a generation's batch": (rows, args.num_generations)}
    if args.eval_strategy != "no":
        group = args.num_generations_eval or args.num_generations
        sizes["a batch of evaluation"] = args.per_device_eval_batch_size * ranks.count, group
    for batch, (size, group) in sizes.items():
        if size % group:
            raise fmpt.ConfigError(
                f"{ranks.cause} leaves {ranks.count} data rank(s), so {batch} has {size} rows, which do not make "
                f"groups of {group} generations. Raise the batch size for each device."
            )
    if steps != args.gradient_accumulation_steps:  # else neither was given
        warnings.warn(
            f"{ranks.cause} leaves {ranks.count} data rank(s), so steps_per_generation={steps} makes "
            f"generation_batch_size {rows}, and not {args.generation_batch_size}. Set the former to change it.",
            stacklevel=2,
        )
    args.generation_batch_size = rows


def precompute(trainer: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Keep apart the cached log-probabilities of a reference, which depend on how fmpt rounds it too."""
    if not hasattr(trainer, "_precompute_model_hash"):
        return own(*args, **kwargs)
    rounding = repr(sorted(trainer._models.keywords.items()))
    with changed(trainer, "_precompute_model_hash", (trainer._precompute_model_hash, rounding)):
        return own(*args, **kwargs)

"""A Lightning trainer's settings as fmpt's keywords, and the few that cannot be honoured."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

import fmpt
from fmpt.integrations.front_ends import reconciled
from fmpt.integrations.lightning import precision
from fmpt.integrations.meshes import GROUPING


def keywords_of(trainer: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the user's `keywords` with what the trainer's settings say."""
    accum = trainer.accumulate_grad_batches
    limit = trainer.gradient_clip_val
    theirs: dict[str, tuple[Any, str]] = {"accum": (accum, f"Trainer(accumulate_grad_batches={accum})")}
    if amp := precision.amp_of(trainer.precision_plugin):
        theirs["amp"] = amp, f'precision="{trainer.precision}", which is what Lightning chose on this device'
    if limit:
        max_norm = None if trainer.gradient_clip_algorithm == "value" else limit
        theirs["clip"] = max_norm, f"Trainer(gradient_clip_val={limit})"
    merged = reconciled(keywords, theirs)
    del merged["accum"]  # Lightning hands over one batch at a time
    if limit:
        del merged["clip"]  # Lightning clips, through the module's hooks
    return merged


def require_fmpts_device(device: torch.device, is_on_gloo: bool) -> None:
    """Refuse an accelerator on which fmpt would not put the state."""
    ours = "cuda" if torch.cuda.is_available() and not is_on_gloo else "cpu"
    if device.type != ours:
        raise fmpt.ConfigError(
            f"The trainer's accelerator is {device.type}, and fmpt trains on {ours} here. Pass "
            f'accelerator="{ours}", or hide the GPUs with CUDA_VISIBLE_DEVICES="".'
        )


def reads_batches(keywords: Mapping[str, Any]) -> bool:
    """Tell whether fmpt looks at a batch: to weigh it, or to compare it across the ranks that read it."""
    return not keywords.keys().isdisjoint(["weight", *GROUPING])


def require_batches(module: Any, keywords: Mapping[str, Any]) -> None:
    """Refuse `weight=`, which reads the batch before the step, if the step fetches its own."""
    if keywords.get("weight") and fetches_its_batches(module):
        raise fmpt.ConfigError(
            "weight= reads each batch before the step, and training_step(dataloader_iter) fetches its own. "
            "Take a batch there, or leave out weight=."
        )


def fetches_its_batches(module: Any) -> bool:
    """Tell whether `training_step` takes the loader's iterator."""
    return "dataloader_iter" in inspect.signature(module.training_step).parameters

"""A Lightning trainer's settings as keywords and transforms, and the scripts that cannot be honoured."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import lightning.pytorch as pl
import optree
import torch
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.utilities.model_helpers import is_overridden

import fmpt
from fmpt.integrations.front_ends import reconciled, refuse_hook

_AMP = {"16-mixed": "fp16", "16-true": "fp16", "bf16-mixed": "bf16", "bf16-true": "bf16"}
_GRADIENT_HOOKS = "on_after_backward", "on_before_optimizer_step"
_MODULES_OWN = "backward", "configure_gradient_clipping", "clip_gradients"
_WRITERS = {"StochasticWeightAveraging", "WeightAveraging", "ModelPruning"}


def keywords_of(trainer: pl.Trainer, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the user's `keywords` with what the trainer's settings say."""
    accum = trainer.accumulate_grad_batches
    limit = trainer.gradient_clip_val
    theirs: dict[str, tuple[Any, str]] = {"accum": (accum, f"Trainer(accumulate_grad_batches={accum})")}
    if amp := _amp(trainer.precision_plugin):
        theirs["amp"] = amp, f'precision="{trainer.precision}", which is what Lightning chose on this device'
    if limit:
        max_norm = None if trainer.gradient_clip_algorithm == "value" else limit
        theirs["clip"] = max_norm, f"Trainer(gradient_clip_val={limit})"
    merged = reconciled(keywords, theirs)
    del merged["accum"]  # Lightning hands over one batch at a time
    return merged


def transforms_of(trainer: pl.Trainer) -> list[fmpt.Transform]:
    """Give a transform for the one setting that has no keyword: clipping by value."""
    limit = trainer.gradient_clip_val
    if not limit or trainer.gradient_clip_algorithm != "value":
        return []

    def adjust(inner: Callable[..., fmpt.Grads], state: fmpt.State, grads: fmpt.Grads) -> fmpt.Grads:
        clamped = optree.tree_map(lambda grad: grad.clamp(-limit, limit), grads.values, namespace="fmpt")
        return inner(state, grads.with_values(clamped))

    return [fmpt.Transform("clip_by_value", settings={"limit": limit}, adjust=adjust)]


def _amp(plugin: Precision) -> fmpt.Transform | None:
    if type(plugin) not in (Precision, MixedPrecision, HalfPrecision):
        raise fmpt.ConfigError(
            f'{type(plugin).__name__} cannot be honoured. Use precision="32", "16-mixed" or "bf16-mixed", and for 4 '
            'bits FmptStrategy(quantize="nf4").'
        )
    scaler = getattr(plugin, "scaler", None)
    if scaler is not None and scaler.is_enabled():
        return fmpt.amp(
            "fp16",
            init_scale=scaler.get_scale(),
            growth_factor=scaler.get_growth_factor(),
            backoff_factor=scaler.get_backoff_factor(),
            growth_interval=scaler.get_growth_interval(),
        )
    if plugin.precision in _AMP:
        return fmpt.amp(_AMP[plugin.precision])
    return None


def require_weights_to_train(optimizer: torch.optim.Optimizer) -> None:
    """Refuse the empty optimizer that Lightning makes when a module gives none."""
    if not optimizer.param_groups:
        raise fmpt.ConfigError("configure_optimizers gave no optimizer. Return one, or call trainer.validate.")


def require_trainable(trainer: pl.Trainer, syncs_batch_norm: bool) -> None:
    """Refuse a module or a callback that optimizes by hand, needs `.grad`, or swaps the weights."""
    module = trainer.lightning_module
    if not module.automatic_optimization:
        raise fmpt.ConfigError(
            "Manual optimization (automatic_optimization = False) cannot be honoured. Return the loss from "
            "training_step, or write the loop with fmpt.build_step, which takes several states and optimizers."
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise fmpt.ConfigError("training_step(dataloader_iter) cannot be honoured. Take a batch there.")
    if syncs_batch_norm:
        raise fmpt.ConfigError("sync_batchnorm=True cannot be honoured. Leave it out, or use GroupNorm or LayerNorm.")
    for hook in (*_GRADIENT_HOOKS, *_MODULES_OWN):
        if is_overridden(hook, module):
            raise refuse_hook(module, hook)
    for callback in trainer.callbacks:
        if _WRITERS & {kind.__name__ for kind in type(callback).__mro__}:
            raise fmpt.ConfigError(
                f"{type(callback).__name__} swaps the module's weights for others, which cannot be honoured. "
                "Remove it, and average or prune the checkpoints afterwards."
            )
        for hook in _GRADIENT_HOOKS:
            if is_overridden(hook, callback, pl.Callback):
                raise refuse_hook(callback, hook)

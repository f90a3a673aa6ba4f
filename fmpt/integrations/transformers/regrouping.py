"""Whether `unpad=True` may move rows between the batches of one update."""

import copy
from typing import Any

import torch
from torch import Tensor

from fmpt.integrations import trials

# These treat all batches of an update alike, and leave nothing behind but TRL's metrics.
_KNOWN = "transformers.trainer", "trl.trainer.sft_trainer"


def is_exact(trainer: Any, batch: Any) -> bool:
    """Tell whether the trainer's loss is a sum over tokens. Collective.

    A script's own methods may do anything, so they are not tried. With the library's, trial runs on `batch` show what
    the model makes of its count of tokens.
    """
    is_the_librarys = _is_known(trainer, "training_step") and _is_known(trainer, "compute_loss")
    if not is_the_librarys or trainer.compute_loss_func is not None:
        return False
    stand_in = copy.copy(trainer)
    if hasattr(trainer, "_metrics"):
        stand_in._metrics = copy.deepcopy(trainer._metrics)
    stand_in.current_gradient_accumulation_steps = 1

    def loss_of(rows: Any, count: float) -> Tensor:
        items = torch.tensor(float(count), device=trainer.args.device)
        return stand_in.compute_loss(trainer.model, stand_in._prepare_inputs(rows), num_items_in_batch=items)

    return trials.is_a_sum_over_rows(trainer.attached, loss_of, batch)


def _is_known(trainer: Any, method: str) -> bool:
    return method not in vars(trainer) and getattr(type(trainer), method).__module__ in _KNOWN

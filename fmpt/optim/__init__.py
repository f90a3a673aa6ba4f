"""Optimizers, with the arithmetic, argument names and defaults of `torch.optim`, and their schedules."""

from fmpt.optim.optimizers import Optimizer as Optimizer
from fmpt.optim.optimizers import adam, adamw, sgd

__all__ = ["adam", "adamw", "sgd"]

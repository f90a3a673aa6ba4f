"""Optimizers and their schedules. Any setting may be a function of the step, or of a weight's name and shape."""

from fmpt.optim.from_torch import from_torch
from fmpt.optim.fused import adam, adamw, lion, sgd
from fmpt.optim.layerwise import adafactor, lamb, muon
from fmpt.optim.parts import partition
from fmpt.optim.protocol import Optimizer, Slot

__all__ = ["Optimizer", "Slot", "adafactor", "adam", "adamw", "from_torch", "lamb", "lion", "muon", "partition", "sgd"]

"""A script's torch optimizers, run on the state of an attached model.

An optimizer takes one of three routes: a fused kernel (`fused.py`), its class on one weight at a time (`by_weight.py`),
or its own `step` on whole weights (`own_step.py`). On the first two, the state holds its moments (`moments.py`).
"""

from fmpt.attached.optimizers.optimizers import Optimizers

__all__ = ["Optimizers"]

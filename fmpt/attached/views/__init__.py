"""Tensors through which a script reads and writes values that a state holds in parts, encoded or offloaded."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fmpt.attached.views.part import Part
from fmpt.attached.views.tensor import StateView
from fmpt.attached.views.value import Spread
from fmpt.sharding.layout.flat import Flat

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder


def view_of(holder: "Holder", flat: Callable[[], Flat], name: str, what: str) -> Tensor:
    """Give the weight `name`'s value in `flat()`, in fp32 and with the whole shape. `what` names it in errors.

    That is a plain tensor over the bucket if this rank holds it so. Any other asks `flat()` again at each use.
    """
    part = Part.of(flat(), name)
    stored = part.stored
    device = part.layout.device
    if part.is_whole and isinstance(stored, Tensor) and (stored.dtype, stored.device) == (torch.float32, device):
        return stored.view(part.weight.shape)
    return StateView.of(Spread(holder, what, torch.float32, lambda: Part.of(flat(), name)))

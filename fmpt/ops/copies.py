"""Copies from the host to a GPU that the host does not wait for."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Give `tensor` on `device`. The caller may overwrite its own as soon as this returns.

    A copy from pageable memory may wait for all that the GPU has been given, and one from the caller's pinned memory
    would read it later. So the values go through pinned memory of their own, which torch keeps until the copy has run.
    """
    if not tensor.is_cpu or device.type == "cpu" or tensor.layout != torch.strided or tensor.is_nested:
        return tensor.to(device)
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)

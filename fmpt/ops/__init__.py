"""Fused kernels on flat buffers. `kernels(device)` gives `add`, `pack`, `squares` and `update`, as in `reference`."""

import functools
import importlib
import warnings
from types import ModuleType

import torch

from fmpt.ops import reference

_FUSED = {
    "cpu": ("fmpt.ops.cpu", "Install a C compiler, or point CC at one"),
    "cuda": ("fmpt.ops.gpu", "Install triton"),
}


@functools.cache
def kernels(device: torch.device) -> ModuleType:
    """The fastest kernels that load for `device`."""
    return _load(device.type)


@functools.cache
def _load(kind: str) -> ModuleType:
    module, remedy = _FUSED[kind]
    try:
        return importlib.import_module(module)
    except (OSError, ImportError) as error:
        warnings.warn(
            f"fmpt's fused {kind} kernels did not load ({error}), so updates run in plain PyTorch, which is slower. "
            f"{remedy}.",
            RuntimeWarning,
            stacklevel=2,
        )
        return reference

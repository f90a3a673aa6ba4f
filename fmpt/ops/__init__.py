"""Fused kernels on flat buffers. `kernels(device)` gives a module with the functions of `reference`."""

import functools
import importlib
import warnings
from types import ModuleType

import torch

from fmpt.ops import reference

_REMEDIES = {
    "cpu": "Install a C compiler, or point CC at one",
    "cuda": "They need triton, a C compiler (or CC pointed at one) and Python's headers",
}


@functools.cache
def kernels(device: torch.device) -> ModuleType:
    """The fastest kernels that work on `device`."""
    return _load(device.type)


@functools.cache
def _load(kind: str) -> ModuleType:
    try:
        if kind == "cpu":
            return importlib.import_module("fmpt.ops.cpu")
        gpu = importlib.import_module("fmpt.ops.gpu")
        gpu.try_out()
        return gpu
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # what Triton raises depends on which of its tools is missing
        warnings.warn(
            f"fmpt's fused {kind} kernels did not load ({error}), so updates run in plain PyTorch, which is slower. "
            f"{_REMEDIES[kind]}.",
            RuntimeWarning,
            stacklevel=2,
        )
        return reference

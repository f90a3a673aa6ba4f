"""Fused kernels on flat buffers. `kernels(device)` gives an object with the functions of `reference`."""

import functools
import importlib
import warnings
from types import ModuleType

import torch

from fmpt.ops import reference
from fmpt.ops.proven import Proven

_MODULES = {"cpu": "fmpt.ops.cpu", "cuda": "fmpt.ops.gpu"}
_REMEDIES = {"cpu": "Install a C compiler, or point CC at one", "cuda": "Install the triton that suits your torch"}


@functools.cache
def kernels(device: torch.device) -> ModuleType | Proven:
    """Give the fastest kernels that work on `device`."""
    loaded = _load(device.type)
    if device.type == "cpu" or loaded is reference:
        return loaded
    return Proven(loaded, device)


@functools.cache
def _load(kind: str) -> ModuleType:
    try:
        return importlib.import_module(_MODULES[kind])
    except MemoryError:
        raise
    except Exception as error:
        warnings.warn(
            f"fmpt's fused {kind} kernels did not load ({error}), so updates run in plain PyTorch, which is slower. "
            f"{_REMEDIES[kind]}.",
            RuntimeWarning,
            stacklevel=2,
        )
        return reference

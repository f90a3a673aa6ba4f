"""The parts of a model that stay in fp32 under 16 bits, because the model says so or because they make weights."""

import functools
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from fmpt._compat import forward_pre_hooks, own_parameters
from fmpt.integrations.huggingface import layers
from fmpt.model.index import ModelIndex, dotted
from fmpt.precision.regions import in_fp32

_MAKE_WEIGHTS = ("torch.nn.utils.weight_norm", "torch.nn.utils.spectral_norm")  # the homes of the older hooks


def fp32_weights(index: ModelIndex, dtype: torch.dtype) -> frozenset[str]:
    names = set(layers.kept_in_fp32(index.modules, index.weights, dtype))
    for prefix, module in index.modules.items():
        if isinstance(module, ParametrizationList):
            names.update(name for name, _ in module.named_parameters(prefix, remove_duplicate=False))
        elif any(type(hook).__module__ in _MAKE_WEIGHTS for hook in forward_pre_hooks(module)):
            names.update(dotted(prefix, key) for key in own_parameters(module))
    return frozenset(names)


def run_in_fp32(index: ModelIndex, dtype: torch.dtype, device: torch.device) -> None:
    """Autocast would round such a module's weights again, and its results could overflow."""
    for module in set(_fp32_modules(index, dtype)):
        vars(module)["forward"] = functools.partial(in_fp32, device.type, module.forward)


def _fp32_modules(index: ModelIndex, dtype: torch.dtype) -> Iterator[nn.Module]:
    for name in layers.kept_in_fp32(index.modules, [f"{name}." for name in index.modules], dtype):
        yield index.modules[name[:-1]]
    for module in index.modules.values():
        if isinstance(module, ParametrizationList):
            yield module

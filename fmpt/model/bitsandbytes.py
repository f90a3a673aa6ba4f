"""Takes a model that was loaded in 4 bits as an ordinary one, whose weights say that they are quantised."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import mark_as_parameter, own_parameters
from fmpt.errors import ModelError
from fmpt.model.copying import copy_model
from fmpt.model.index import ModelIndex
from fmpt.ops.stored import BLOCK
from fmpt.runtime.lazy.source import Source
from fmpt.runtime.lazy.tensor import LazyTensor
from fmpt.runtime.scopes import patched
from fmpt.sharding.layout.layout import HOST

_PEFTS_LAYERS = "peft.tuners.lora.bnb"
_OF_THE_LAYER = "quant_state", "quant_storage", "compute_dtype", "compute_type_is_set"
_OF_THE_MODEL = "is_loaded_in_4bit", "is_4bit_serializable", "is_quantized", "quantization_method", "hf_quantizer"


class Quantized(LazyTensor):
    """A 4-bit weight, which expands to fp32 when it is read. Rounding those values again gives the same codes."""

    kind: str


def as_ordinary(model: Any) -> Any:
    """Give a copy of `model` with ordinary layers, which shares all its memory.

    A model with no 4-bit layer is given back as it is.
    """
    library = sys.modules.get("bitsandbytes")
    if library is None:
        return model
    index = ModelIndex(model)
    layers = _four_bit_layers(library, index.modules)
    if not layers:
        return model
    kept: dict[int, Any] = {id(tensor): tensor for tensor in index.tensors.values()}
    for name, layer in layers.items():
        kept[id(layer.weight)] = _expanding(library, name, layer)
        kept[id(layer.quant_state)] = None
    copied, _ = copy_model(index, kept, HOST)
    for name, module in copied.modules.items():
        _make_ordinary(module, name in layers)
    return copied.model


def ordinary_for_now(model: nn.Module) -> Callable[[], AbstractContextManager]:
    """Give a function that makes a scope within which `model` itself has ordinary layers for its 4-bit ones."""
    library = sys.modules.get("bitsandbytes")
    if library is None:
        return contextlib.nullcontext
    modules = dict(model.named_modules())
    layers = _four_bit_layers(library, modules)
    if not layers:
        return contextlib.nullcontext
    weights = {layer: _expanding(library, name, layer) for name, layer in layers.items()}
    adapters = [module for module in modules.values() if type(module).__module__ == _PEFTS_LAYERS]

    @contextlib.contextmanager
    def scope() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in [*weights, *adapters]:
                stack.callback(setattr, module, "__class__", type(module))
                if module in weights:
                    stack.enter_context(patched(own_parameters(module), {"weight": weights[module]}))
                _change_class(module, module in weights)
            yield

    return scope


def _four_bit_layers(library: Any, modules: dict[str, nn.Module]) -> dict[str, Any]:
    return {name: module for name, module in modules.items() if isinstance(module, library.nn.Linear4bit)}


def _expanding(library: Any, name: str, layer: Any) -> Tensor:
    layer.state_dict()  # which undoes the packing that inference on a CPU may have left
    codes = layer.weight
    state = layer.weight.quant_state
    if state is None or state.blocksize != BLOCK:
        cause = "has not been quantised yet"
        if state is not None:
            cause = f"has blocks of {state.blocksize}, and not {BLOCK}"
        raise ModelError(f'The 4-bit layer {name} {cause}. Load the model unquantised, and pass quantize="nf4".')
    form = torch.empty(state.shape, dtype=torch.float32, device="meta")
    weight = Quantized(form, codes.device, Source(functools.partial(_values, library, codes, state), name))
    weight.kind = state.quant_type
    mark_as_parameter(weight)
    return weight


def _values(library: Any, codes: Tensor, state: Any) -> Tensor:
    in_fp32 = library.functional.QuantState(
        state.absmax, state.shape, state.code, BLOCK, state.quant_type, torch.float32, state.offset, state.state2
    )
    return library.functional.dequantize_4bit(codes.data.to(state.absmax.device), in_fp32).contiguous()


def _make_ordinary(module: Any, is_layer: bool) -> None:
    keys = _OF_THE_LAYER if is_layer else _OF_THE_MODEL
    for key in keys:
        vars(module).pop(key, None)
    _change_class(module, is_layer)
    if hasattr(getattr(module, "config", None), "quantization_config"):
        del module.config.quantization_config


def _change_class(module: Any, is_layer: bool) -> None:
    if is_layer:
        module.__class__ = nn.Linear
    elif type(module).__module__ == _PEFTS_LAYERS:
        module.__class__ = sys.modules["peft.tuners.lora"].Linear
        module.is_target_conv_1d_layer = False

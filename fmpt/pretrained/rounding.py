"""Starts an adapter from the base that it will train on, where that is held in 4 bits."""

import warnings

import torch
from torch import Tensor, nn

from fmpt.model.copying import filled
from fmpt.model.huggingface import adapters
from fmpt.model.index import ModelIndex, dotted
from fmpt.runtime import rng
from fmpt.sharding.layout.four_bits import FourBits
from fmpt.sharding.layout.layout import Layout

_WEIGHT = "base_layer.weight"  # within an adapted layer


class Rounding:
    """What a layout does to the weights under an adapter, if the adapter's first values may follow from them."""

    def __init__(self, template: ModelIndex, layout: Layout) -> None:
        self._device = layout.device
        self._codecs: dict[str, FourBits] = {}  # by the name of the weight
        self._splits_the_exact_base = adapters.splits_the_exact_base(template.model)
        if adapters.starts_without_the_base(template.model):
            return
        for name in adapters.adapted_layers(template.modules).keys() & layout.named.keys():
            codec = layout.bucket_of(name).codec
            if codec is not None:
                self._codecs[name] = codec

    def to_start_from(self, name: str, weight: Tensor) -> Tensor:
        """Give a tensor of the base as PEFT is to see it when it starts an adapter."""
        if name not in self._codecs or self._splits_the_exact_base:
            return weight
        return self._rounded(name, weight)

    def corrections(self, model: ModelIndex) -> dict[str, Tensor]:
        """Give new values for what PEFT has derived from the exact weights of `model`.

        An adapter that has been trained no longer holds what PEFT derives, and is left as it is.
        """
        found: dict[str, Tensor] = {}
        for name, layer in self._layers(model).items():
            found |= _within(name, self._corrected(model, name, layer))
        return found

    def magnitudes(self, model: ModelIndex) -> dict[str, Tensor]:
        """Give DoRA's magnitudes for the rounded weights. PEFT may have changed those since it was given them."""
        found: dict[str, Tensor] = {}
        for name, layer in self._layers(model).items():
            found |= _within(name, self._magnitudes(name, layer))
        return found

    def _layers(self, model: ModelIndex) -> dict[str, nn.Module]:
        """Give the adapted layers that will be rounded, and whose tensors all have exact values."""
        found = {}
        for name, layer in adapters.adapted_layers(model.modules).items():
            if name in self._codecs and all(map(_has_exact_values, layer.parameters())):
                found[name] = layer
        return found

    def _corrected(self, model: ModelIndex, name: str, layer: nn.Module) -> dict[str, Tensor]:
        restarted = {}
        if not self._splits_the_exact_base and not adapters.derives_only_magnitudes(model.model):
            restarted = self._restarted(model, name, layer)
        if not restarted:
            return self._magnitudes(name, layer)
        return restarted | self._magnitudes(name, filled(layer, layer.state_dict() | restarted).model)

    def _magnitudes(self, name: str, layer: nn.Module) -> dict[str, Tensor]:
        weight = layer.get_parameter(_WEIGHT).detach()
        new = []
        for key, exact in adapters.magnitudes(layer, weight).items():
            own = layer.get_parameter(key).detach().to(exact)
            if torch.allclose(own, exact, rtol=_precision(own), atol=0):
                new.append(key)
        if not new:
            return {}
        rounded = adapters.magnitudes(layer, self._rounded(name, weight))
        return {key: rounded[key] for key in new}

    def _restarted(self, model: ModelIndex, name: str, layer: nn.Module) -> dict[str, Tensor]:
        """Start the layer's adapter on the exact weight and on the rounded one, and move its tensors by the change."""
        weight = adapters.original_weight(model.model, layer)
        exact = _started(model, layer, weight)
        rounded = _started(model, layer, self._rounded(name, weight))
        own = layer.state_dict()
        keys = exact.keys() & rounded.keys() & own.keys()
        derived = [key for key in keys if not torch.equal(exact[key], rounded[key])]
        if set(derived) <= {_WEIGHT}:
            return {}
        constant = [key for key in keys if _is_constant(exact[key])]  # until it is trained
        tolerance = _precision(own[_WEIGHT])
        for key in derived + constant:
            if rounded[key].shape != exact[key].shape or not _is_near(own[key], exact[key], tolerance):
                return {}
        return {key: rounded[key] + (own[key] - exact[key]) for key in derived}

    def _rounded(self, name: str, weight: Tensor) -> Tensor:
        return self._codecs[name].round_trip(weight.to(self._device)).to(weight.device)


def _started(model: ModelIndex, layer: nn.Module, weight: Tensor) -> dict[str, Tensor]:
    """Start an adapter with fixed random numbers. Gives nothing for a method that needs the rest of the model."""
    with rng.borrowed(weight.device) as reseed, warnings.catch_warnings(action="ignore"):
        reseed(0)
        try:
            return adapters.started_alone(model.model, layer, weight)
        except (ValueError, TypeError, AttributeError, RuntimeError):
            return {}


def _within(weight_name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    layer_name = weight_name.removesuffix(f".{_WEIGHT}")
    return {dotted(layer_name, key): tensor for key, tensor in tensors.items()}


def _is_near(got: Tensor, want: Tensor, tolerance: float) -> bool:
    if got.shape != want.shape or not want.is_floating_point():
        return torch.equal(got, want)
    return bool((got - want).norm() <= tolerance * want.norm())


def _is_constant(values: Tensor) -> bool:
    return bool((values == values.flatten()[:1]).all())


def _has_exact_values(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta


def _precision(values: Tensor) -> float:
    """Give the relative error that values may have from the dtype in which they were made, whichever they have now."""
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(values, values.to(dtype).to(values.dtype)):
            return torch.finfo(dtype).eps
    return 1e-5

"""PEFT's adapters: taking them off a model, putting them on again, and merging them. PEFT does the work."""

import contextlib
import copy
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from fmpt._compat import own_children, own_parameters
from fmpt.model.huggingface import is_from
from fmpt.runtime.scopes import patched


def is_adapted(model: object) -> bool:
    """Tell whether PEFT has put an adapter on the model."""
    return bool(getattr(model, "peft_config", None))


def base_of(model: Any) -> nn.Module:
    """Give the model that PEFT was given, with the adapters' layers in it."""
    if not is_from(model, "peft"):
        return model
    if hasattr(model, "get_base_model"):
        return model.get_base_model()
    return model.base_model.model


def is_in_train_mode(module: nn.Module) -> bool:
    """Tell whether a module is in train mode. PEFT's new wrapper always is, so it counts only with its base."""
    if is_from(module, "peft") and hasattr(type(module), "get_base_model"):
        return module.training and base_of(module).training
    return module.training


def take_off(module: Any) -> nn.Module:
    """Put the original layers back, in place. Gives what stands for `module` itself."""
    if is_from(module, "peft"):
        for key in ("original_module", "base_layer", "model"):
            inner = getattr(module, key, None)
            if isinstance(inner, nn.Module):
                return take_off(inner)
    vars(module).pop("peft_config", None)
    for key, child in _children(module):
        own_children(module)[key] = take_off(child)
    return module


def put_on(adapted: Any, base: nn.Module) -> nn.Module:
    """Give `base` with new adapters like those of `adapted`."""
    import peft

    model: Any = base
    for name, config in copy.deepcopy(dict(adapted.peft_config)).items():
        if not is_from(adapted, "peft"):
            peft.inject_adapter_in_model(config, base, name)
        elif model is base:
            model = peft.get_peft_model(model, config, name, mixed=isinstance(adapted, peft.PeftMixedModel))
        elif name not in model.peft_config:  # X-LoRA has brought its experts along
            model.add_adapter(name, config)
    return model


def starts_each_layer_alone(adapted: Any) -> bool:
    """Tell whether a layer's adapter starts the same if the model's other blocks are not there."""
    across_layers = ("layers_to_transform", "layer_replication", "ensure_weight_tying")
    for config in adapted.peft_config.values():
        if config.peft_type != "LORA":
            return False
        if any(_is_set(getattr(config, name, None)) for name in across_layers):
            return False
    return True


def _is_set(setting: object) -> bool:
    return setting is not None and setting is not False


def starts_without_the_base(adapted: Any) -> bool:
    """Tell whether it is known that the adapter's first values do not follow from the base's weights."""
    if not derives_only_magnitudes(adapted):
        return False
    return not any(config.use_dora or config.trainable_token_indices for config in adapted.peft_config.values())


def derives_only_magnitudes(adapted: Any) -> bool:
    """Tell whether it is known that the adapter takes nothing from a linear layer's weight but DoRA's magnitudes."""
    for config in adapted.peft_config.values():
        if config.peft_type != "LORA" or config.init_lora_weights not in (True, False, "gaussian"):
            return False
    return True


def weights_started_from(adapted: Any, modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """Yield, by name, roughly the weights from which a real LoRA has taken first values, as DoRA and PiSSA do."""
    if starts_without_the_base(adapted) or any(each.peft_type != "LORA" for each in adapted.peft_config.values()):
        return
    for name, layer in adapted_layers(modules).items():
        is_real = all(type(weight) is nn.Parameter and not weight.is_meta for weight in layer.parameters())
        if is_real and getattr(layer, "lora_A", None) and hasattr(layer.base_layer, "weight"):
            yield name, _with_what_was_taken_out(adapted, layer)


def _with_what_was_taken_out(adapted: Any, layer: Any) -> Tensor:
    weight = layer.base_layer.weight.detach().float()
    for name, config in adapted.peft_config.items():
        if _initialisation(config).startswith(("pissa", "olora", "corda")) and name in layer.lora_A:
            weight = weight + layer.get_delta_weight(name).detach()
    return weight


def splits_the_exact_base(adapted: Any) -> bool:
    """Tell whether the adapter's recipe is to start from exact weights, and to quantise only what is left of them.

    PEFT refuses a 4-bit base for these, and starts from the exact one again when it reloads such an adapter.
    """
    return any(_initialisation(config).startswith(("pissa", "loftq")) for config in adapted.peft_config.values())


def remade_on_loading(adapted: Any, modules: Mapping[str, nn.Module]) -> set[str]:
    """Name the base's weights that PEFT has changed to start the adapter, and changes in the same way to load it."""
    configs = adapted.peft_config.values()
    if any(getattr(config, "layer_replication", None) for config in configs):
        return {f"{name}.{key}" for name, module in modules.items() for key in own_parameters(module)}
    if any(_initialisation(config) in ("pissa", "olora", "loftq") for config in configs):
        return set(adapted_layers(modules))
    return set()


def _initialisation(config: Any) -> str:
    return str(getattr(config, "init_lora_weights", "")).lower()


def adapted_layers(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Give the layers that PEFT has put around others, by the name of the weight that each adapts."""
    found = {}
    for name, module in modules.items():
        if is_from(module, "peft") and "base_layer" in own_children(module):
            found[f"{name}.base_layer.weight"] = module
    return found


def original_weight(adapted: Any, layer: Any) -> Tensor:
    """Give an adapted layer's weight, in fp32, as it was before a new adapter was taken out of it."""
    weight = layer.base_layer.weight.detach().float()
    for name, config in adapted.peft_config.items():
        if _initialisation(config) == "olora" and name in layer.lora_A:
            weight = weight + layer.get_delta_weight(name).detach()
    return weight


def started_alone(adapted: Any, layer: Any, weight: Tensor) -> dict[str, Tensor]:
    """Give the tensors of a new adapted layer like `layer`, around this `weight`."""
    import peft

    path = next(name for name, module in base_of(adapted).named_modules() if module is layer)
    base_layer = copy.deepcopy(layer.base_layer, {id(layer.base_layer.weight): nn.Parameter(weight.clone())})
    holder = base_layer.float()
    for key in reversed(path.split(".")):  # so that the config's patterns match as they did
        parent = nn.Module()
        parent.add_module(key, holder)
        holder = parent
    (first, config), *others = copy.deepcopy(dict(adapted.peft_config)).items()
    config.task_type = None  # a task needs the rest of the model
    model: Any = peft.get_peft_model(holder, config, first)
    for name, config in others:
        model.add_adapter(name, config)
    return holder.get_submodule(path).state_dict()


def magnitudes(layer: Any, weight: Tensor) -> dict[str, Tensor]:
    """Give the magnitudes with which DoRA leaves the sum of `weight` and the adapter as it is, by their keys."""
    found = {}
    for name in getattr(layer, "lora_magnitude_vector", ()):
        merged = weight.float() + layer.get_delta_weight(name).detach().float()
        found[f"lora_magnitude_vector.{name}.weight"] = merged.norm(dim=0 if layer.fan_in_fan_out else 1)
    return found


def adapt_weights_without_writing(modules: Iterable[nn.Module]) -> None:
    """Make PEFT adapt a bare weight, as of a layer of experts, without writing to it.

    PEFT registers a parametrization in each forward, which writes to the weight. Here the sum takes the weight's place
    for as long.
    """
    for module in modules:
        if type(module).__name__ == "ParamWrapper" and is_from(module, "peft"):
            vars(module)["_activate_lora"] = functools.partial(_with_the_sum, module)


def _with_the_sum(wrapper: Any, active: list[str]) -> contextlib.AbstractContextManager:
    weight = wrapper.get_param()
    for adapter in active:
        if adapter in wrapper.lora_A:
            weight = weight + wrapper.get_delta_weight(adapter).to(weight.dtype)
    return patched(own_parameters(wrapper.get_base_layer()), {wrapper.parameter_name: weight})


def own_modules(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Yield what PEFT has added to the layers among `modules`."""
    for module in modules:
        names = getattr(type(module), "adapter_layer_names", ())
        if not is_from(module, "peft") or not isinstance(names, tuple):
            continue
        for key, child in _children(module):
            if key in names:
                yield child


def original_of(name: str) -> str:
    """Name the weight that was copied, for a weight of a module that PEFT trains a copy of."""
    return re.sub(r"\.modules_to_save\.[^.]+\.", ".original_module.", name)


def reaches_into_attention(module: object) -> bool:
    """Tell whether a module has an adapter that brings keys and values of its own, for all heads."""
    configs = getattr(module, "peft_config", {}).values()
    return any(config.peft_type in ("PREFIX_TUNING", "CARTRIDGE", "ADAPTION_PROMPT") for config in configs)


def why_not_merged(model: Any) -> str | None:
    """Say why the model's adapters cannot be merged into its weights, or give None if they can."""
    for config in model.peft_config.values():
        if config.is_prompt_learning or config.is_adaption_prompt:
            return f"a {config.peft_type.value} adapter adds to the input, and not to the weights"
        if config.peft_type == "XLORA":
            return "X-LoRA weighs its experts anew for each token"
    return None


def merged(module: Any) -> nn.Module:
    """Merge the active adapters into their layers, in place. Gives what stands for `module` itself."""
    if hasattr(module, "unload_and_optionally_merge_module"):
        return module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    if is_from(module, "peft"):
        module.merge()
        return module.get_base_layer()
    for key, child in _children(module):
        own_children(module)[key] = merged(child)
    return module


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for key, child in list(own_children(module).items()):
        if child is not None:
            yield key, child

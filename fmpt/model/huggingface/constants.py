"""Rotary tables, position ids and the like, for a model of transformers 4 that was built on the meta device.

Only its constructor works them out, so it is built again as `from_pretrained` builds it: with all real but the weights.
"""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fmpt.model.huggingface.versions import is_from_transformers_4


def values(modules: Mapping[str, nn.Module], names: Collection[str]) -> dict[str, Tensor]:
    """Work out those of `names` that are buffers or plain attributes, from the innermost model around each."""
    found: dict[str, Tensor] = {}
    for prefix, model in reversed(list(modules.items())):
        if not _follows_from_its_config(model):
            continue
        waiting = {}
        for name, blank in _constants(model, prefix):
            if name in names and name not in found:
                waiting[name] = blank
        if not waiting:
            continue
        for name, made in _constants(_without_weights(model), prefix):
            if name in waiting and not made.is_meta and made.shape == waiting[name].shape:
                found[name] = made
    return found


def fill_attributes(modules: Mapping[str, nn.Module], held: Collection[Tensor]) -> None:
    """Give values to the plain attributes on the meta device, other than aliases of the tensors that a state holds."""
    aliases = set(held)
    blanks = set()
    for prefix, model in modules.items():
        if not _follows_from_its_config(model):
            continue
        for name, tensor in _constants(model, prefix):
            if tensor.is_meta and tensor not in aliases:
                blanks.add(name)
    for name, tensor in values(modules, blanks).items():
        owner, _, key = name.rpartition(".")
        setattr(modules[owner], key, tensor)


def _constants(model: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_buffers(prefix, remove_duplicate=False)
    for owner, module in model.named_modules(prefix=prefix, remove_duplicate=False):
        for key, value in vars(module).items():
            if isinstance(value, Tensor):
                yield f"{owner}.{key}".lstrip("."), value


def _follows_from_its_config(module: nn.Module) -> bool:
    """A user's own class may have been given other arguments too."""
    is_theirs = type(module).__module__.startswith(("transformers.", "transformers_modules."))
    return is_theirs and hasattr(module, "base_model_prefix") and is_from_transformers_4(module)


def _without_weights(model: Any) -> nn.Module:
    from transformers.modeling_utils import no_init_weights

    with no_init_weights(), register_module_parameter_registration_hook(_blank):  # type: ignore[arg-type]
        return type(model)(copy.deepcopy(model.config))


def _blank(module: nn.Module, key: str, weight: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(weight.to("meta"), weight.requires_grad)

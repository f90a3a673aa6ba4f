"""transformers' interface for fused experts, its plans for spreading them, and PEFT's adapters on them."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter, methodcaller
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

from fmpt._compat import own_parameters
from fmpt.model.huggingface import is_from

DOWN = "down_proj"
_gate_of = attrgetter("_apply_gate")


def follows_the_interface(module: nn.Module) -> bool:
    """Tell whether a module lets transformers choose how to compute it, so that its attributes say what it computes.

    Its activation must be a plain one.
    """
    code = getattr(type(module).forward, "__code__", None)
    if code is None or "experts_interface" not in code.co_freevars or "forward" in vars(module):
        return False
    if not hasattr(module, "has_gate"):  # as in the first releases that had the interface
        return False
    experts: Any = module
    stacks = [own_parameters(module).get(key) for key in (up_key(module), DOWN)]
    if any(stack is None or stack.ndim != 3 or not stack.is_floating_point() for stack in stacks):
        return False
    return len(experts.down_proj) == experts.num_experts and _has_a_plain_activation(module)


def _has_a_plain_activation(module: Any) -> bool:
    """Tell whether it is a library's function of its input alone. A user's code may read weights, or keep results."""
    activation = getattr(module, "act_fn", None)
    code = [_gate_of(module)]
    if isinstance(activation, nn.Module):
        if activation.state_dict() or any(getattr(each, "inplace", False) for each in activation.modules()):
            return False
        code += [type(each).forward for each in activation.modules()]
    elif activation is not None:
        code.append(activation)
    return all(str(getattr(each, "__module__", "")).partition(".")[0] in ("torch", "transformers") for each in code)


def is_computed_by_transformers(module: Any, kind: Any) -> bool:
    """Tell whether the implementation that is chosen now is one of transformers' own, which all compute the same."""
    forward = kind.forward
    closure = dict(zip(forward.__code__.co_freevars, forward.__closure__, strict=True))
    chosen = closure["experts_interface"].cell_contents.get(attrgetter("_experts_implementation")(module.config))
    is_theirs = str(getattr(chosen or forward, "__module__", "")).startswith("transformers.")
    return is_theirs and _has_a_plain_activation(module)


def up_key(module: Any) -> str:
    """Name the stack of matrices that a token meets first."""
    return "gate_up_proj" if module.has_gate else "up_proj"


def bias_key(module: Any, key: str) -> str | None:
    """Name the biases of a stack, if it has any."""
    return f"{key}_bias" if module.has_bias else None


def activate(module: Any, features: Any) -> Any:
    """Apply what lies between an expert's two products."""
    if module.has_gate:
        return _gate_of(module)(features)
    return module.act_fn(features)


def present_activation(module: Any) -> Callable[[Any], Any]:
    """Give `activate` for the module as it is now, whatever is changed in it later."""
    snapshot = SimpleNamespace(**vars(module))
    snapshot.act_fn = copy.copy(getattr(module, "act_fn", None))
    if not module.has_gate:
        return snapshot.act_fn
    return functools.partial(_gate_of(type(module)), snapshot)


def has_a_norm(module: nn.Module) -> bool:
    """Tell whether each expert's output is normalised before the outputs are weighted."""
    return getattr(module, "has_post_expert_norm", False)


def normalise(module: Any, outputs: Any, experts: Any) -> Any:
    """Apply that norm to rows of `outputs`, given the number of each row's expert."""
    return methodcaller("_apply_post_expert_norm", outputs, experts)(module)


def planned(modules: Iterable[nn.Module]) -> list[str]:
    """List the patterns of the stacks that models name in their `ep_plan`."""
    patterns = []
    for module in modules:
        plan = getattr(module, "_ep_plan", None)
        if isinstance(plan, Mapping):
            patterns += [pattern for pattern, style in plan.items() if style == "grouped_gemm"]
    return patterns


def is_a_wrapper(module: nn.Module) -> bool:
    """Tell whether a module is PEFT's adapter on one bare weight of the module inside it."""
    return any(kind.__name__ == "ParamWrapper" for kind in type(module).__mro__[:2]) and is_from(module, "peft")


class Lora(NamedTuple):
    """The layers that hold one adapter's factors for a stack, and its scale.

    For E experts and rank r, the rows of `a` go by expert and then by rank, and the columns of `b` the other way.
    """

    a: nn.Module
    b: nn.Module
    scale: float


def active_adapters(wrapper: Any) -> list[Lora] | None:
    """List what a wrapper adds to its weight now. None if it would change the weight, or holds factors otherwise."""
    if wrapper.merged:
        return None if wrapper.disable_adapters else []
    if wrapper.disable_adapters:
        return []
    if getattr(wrapper, "_did_swap_in_out_features", False) == wrapper.get_base_layer().is_transposed:
        return None  # as in older releases
    names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    return [Lora(wrapper.lora_A[name], wrapper.lora_B[name], wrapper.scaling[name]) for name in names]

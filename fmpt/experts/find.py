"""Finds the layers of experts in a model, and which weights belong to which expert."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from fmpt._compat import own_children, own_parameters
from fmpt.errors import ConfigError, listing
from fmpt.model.blocks import is_layer, matches, no_match
from fmpt.model.huggingface import adapters, is_from
from fmpt.model.huggingface import experts as theirs
from fmpt.model.index import ModelIndex, dotted

_EXPERTS = re.compile(r"experts$", re.IGNORECASE)
_MOE = re.compile(r"Mo[Ee](?![a-z])|MOE|Experts")
_MIXTURE = re.compile(r"moe|mixture|expert", re.IGNORECASE)


class Fused(NamedTuple):
    """Experts that follow transformers' interface, by name."""

    name: str
    wrappers: tuple[str, ...]  # PEFT's around them, the outermost first

    @property
    def entry(self) -> str:
        """The module that the model calls."""
        return (*self.wrappers, self.name)[0]


class Experts(NamedTuple):
    """One layer of experts, by the names of their weights."""

    name: str
    number: int  # of experts
    stacks: tuple[str, ...] = ()  # the weights with a matrix for each expert, along their first dimension
    matrices: tuple[tuple[str, ...], ...] = ()  # or else each expert's own weights
    members: tuple[str, ...] = ()  # and its module, if it has one
    fused: Fused | None = None
    is_a_guess: bool = False  # from a word that other models use too, as a Gaussian mixture does


def find_experts(index: ModelIndex, patterns: Sequence[str] | None = None) -> list[Experts]:
    """List the layers of experts whose modules or stacks match `patterns`; by default, all that can be told."""
    plan = theirs.planned(index.modules.values())
    found: dict[nn.Module, Experts] = {}
    unmatched = list(patterns or ())
    inside: tuple[str, ...] = ()
    for name, module in index.modules.items():
        if name.startswith(inside) or theirs.is_a_wrapper(module) or is_layer(module):
            continue
        fused = _fused(index, name, module)
        called = fused.entry if fused else name
        keys = [dotted(called, key) for key in own_parameters(module)]
        if patterns is None:
            is_named = _has_their_name(called, module) or _any_match(keys, plan)
        else:
            is_named = _any_match([called, *keys], patterns)
        experts = None
        if is_named or (patterns is None and fused):
            experts = _of_the_interface(fused, module) if fused else _listed(name, module) or _stacked(name, module)
        elif patterns is None and _is_a_users_mixture(module):
            experts = _stacked(name, module, recurse=False)
            experts = experts and experts._replace(is_a_guess=not _MOE.search(type(module).__name__))
        if experts is not None:
            found.setdefault(module, experts)
            inside += (f"{name}.",)
            unmatched = [pattern for pattern in unmatched if not _any_match([called, *keys], [pattern])]
    for pattern in unmatched:
        raise _no_experts(index, pattern)
    return list(found.values())


class Factors(NamedTuple):
    """The weights of one adapter on fused experts, by name."""

    key: str  # of the stack, within its module
    a: str
    b: str


def factors_of(index: ModelIndex, fused: Fused) -> Iterator[Factors]:
    """Yield all adapters on the two stacks, whether or not they are active."""
    keys = theirs.up_key(index.modules[fused.name]), theirs.DOWN
    for name in fused.wrappers:
        wrapper: Any = index.modules[name]
        for adapter in wrapper.lora_A if wrapper.parameter_name in keys else ():
            yield Factors(wrapper.parameter_name, *(f"{name}.lora_{side}.{adapter}.weight" for side in "AB"))


def _matrices_of(name: str, expert: nn.Module) -> tuple[str, ...]:
    """Name the weights of an expert's linear layers, without those of adapters."""
    modules = dict(expert.named_modules(prefix=name))
    added = {each for root in adapters.own_modules(modules.values()) for each in root.modules()}
    layers = [key for key, module in modules.items() if isinstance(module, nn.Linear) and module not in added]
    return tuple(dotted(key, "weight") for key in layers if is_layer(modules[key]))


def _any_match(names: Sequence[str], patterns: Sequence[str]) -> bool:
    return any(matches(name, pattern) for name in names for pattern in patterns)


def _has_their_name(name: str, module: nn.Module) -> bool:
    """Every token goes through shared experts, so nothing is gained by sending it to them."""
    words = name.rpartition(".")[2], type(module).__name__
    return any(map(_EXPERTS.search, words)) and not any("shared" in word.lower() for word in words)


def _is_a_users_mixture(module: nn.Module) -> bool:
    """transformers puts "Moe" into the name of each class of such a model."""
    return bool(_MIXTURE.search(type(module).__name__)) and not is_from(module, "transformers")


def _fused(index: ModelIndex, name: str, module: nn.Module) -> Fused | None:
    if not theirs.follows_the_interface(module):
        return None
    wrappers: list[str] = []
    outer, _, key = name.rpartition(".")
    while key == "base_layer" and theirs.is_a_wrapper(index.modules[outer]):
        wrappers.insert(0, outer)
        outer, _, key = outer.rpartition(".")
    return Fused(name, tuple(wrappers))


def _of_the_interface(fused: Fused, module: Any) -> Experts:
    stacks = dotted(fused.name, theirs.up_key(module)), dotted(fused.name, theirs.DOWN)
    return Experts(fused.entry, module.num_experts, stacks, fused=fused)


def _listed(name: str, module: nn.Module) -> Experts | None:
    members = {}
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        for key, child in own_children(module).items():
            if child is not None and (matrices := _matrices_of(dotted(name, key), child)):
                members[dotted(name, key)] = matrices
    by_expert = list(members.values())
    if isinstance(module, nn.ParameterList):
        by_expert = [(key,) for key, weight in module.named_parameters(name) if weight.ndim == 2]
    if len(by_expert) < 2:
        return None
    return Experts(name, len(by_expert), matrices=tuple(by_expert), members=tuple(members))


def _stacked(name: str, module: nn.Module, recurse: bool = True) -> Experts | None:
    weights = dict(_bare_weights(name, module, recurse))
    stacks = {key: len(weight) for key, weight in weights.items() if weight.ndim == 3 and min(weight.shape) > 1}
    number = getattr(module, "num_experts", None)
    if not stacks and type(number) is int and number > 1:  # their matrices may lie end to end
        for key, weight in weights.items():
            if weight.ndim == 2 and len(weight) > number and len(weight) % number == 0:
                stacks[key] = number
    if len(set(stacks.values())) != 1:
        return None
    return Experts(name, max(stacks.values()), tuple(stacks))


def _bare_weights(name: str, module: nn.Module, recurse: bool) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the weights that are not those of torch's own layers, such as a convolution's."""
    for prefix, inner in module.named_modules(prefix=name) if recurse else [(name, module)]:
        forward = type(inner).forward
        if forward is nn.Module.forward or not str(getattr(forward, "__module__", "")).startswith("torch.nn."):
            for key, weight in inner.named_parameters(prefix, recurse=False):
                if weight.is_floating_point():
                    yield key, weight


def _no_experts(index: ModelIndex, pattern: str) -> ConfigError:
    names = [name for name in [*index.modules, *index.weights] if matches(name, pattern)]
    if not names:
        return no_match("experts", pattern, index.modules)
    return ConfigError(
        f"experts: {pattern!r} matches {listing(names, 3)}, which holds no experts. Name a ModuleList or ModuleDict of "
        "them, or a module whose weights of three dimensions have a matrix for each."
    )

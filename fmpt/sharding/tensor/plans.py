"""Tensor-parallel plans: which role each layer plays. The user's plan wins, then ours, then the model's own."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from fmpt._compat import has_hooks, own_parameters
from fmpt.errors import ConfigError
from fmpt.integrations.huggingface import layers as their_layers
from fmpt.model.blocks import matches, no_match
from fmpt.model.index import ModelIndex


class Role(NamedTuple):
    kind: str  # "column", "row", "whole" or "replicate"
    sections: int = 0  # of a fused column layer; 0 where nobody has said
    by_token: bool = False
    given: bool = False  # by the user, who must be told if it cannot be honoured


def is_layer(module: nn.Module) -> bool:
    """Whether the module has a matrix that can be split."""
    if not isinstance(module, nn.Linear | nn.Embedding) and not their_layers.is_conv1d(module):
        return False
    weight = own_parameters(module).get("weight")
    return weight is not None and weight.ndim == 2 and weight.is_floating_point()


def is_plain(module: nn.Module) -> bool:
    """Whether the module does nothing but its product, so that a pair may replace its forward."""
    if "forward" in vars(module) or has_hooks(module):
        return False
    return only_multiplies(module)


def only_multiplies(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward or their_layers.is_conv1d(module)


def parse(plan: Mapping[str, str] | None) -> dict[str, Role]:
    if not isinstance(plan, Mapping | None) or not all(isinstance(pattern, str) for pattern in plan or ()):
        raise ConfigError(
            'plan maps patterns of layer names to roles, such as {"mlp.up": "column", "mlp.down": "row"}.'
        )
    return {pattern: _role(pattern, word)._replace(given=True) for pattern, word in (plan or {}).items()}


def _role(pattern: str, word: object) -> Role:
    ours = their_layers.THEIR_ROLES.get(str(word), str(word))
    found = re.fullmatch(r"(row|whole|replicate)|column(?::([1-9]\d*))?", ours)
    if not found:
        raise ConfigError(
            f'plan[{pattern!r}] is {word!r}. Use "column", "column:N" if fused, "row", "whole" or "replicate".'
        )
    return Role(found[1] or "column", int(found[2] or 0))


def roles(index: ModelIndex, plan: Mapping[str, Role]) -> dict[str, Role]:
    """The role of every layer."""
    layers = {name: Role("whole") for name, module in index.modules.items() if is_layer(module)}
    theirs = their_layers.own_plan(index.modules.values())
    for name in layers:
        prefix, _, key = name.rpartition(".")
        parent = index.modules.get(prefix)
        by_token = their_layers.treats_tokens_alone(parent)
        own_word = next((word for pattern, word in theirs.items() if matches(name, pattern)), None)
        if known := their_layers.known_role(parent, key):
            layers[name] = _role(name, known)._replace(by_token=by_token)
        elif isinstance(own_word, str) and own_word in their_layers.THEIR_ROLES:
            layers[name] = _role(name, own_word)._replace(sections=1, by_token=by_token)
    for pattern, role in plan.items():
        named = [name for name in layers if matches(name, pattern)]
        if not named:
            raise no_match("plan", pattern, layers)
        layers |= dict.fromkeys(named, role)
    return layers

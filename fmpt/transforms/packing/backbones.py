"""Finds the modules of a model that take tokens and positions: its backbones, and the heads around those."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fmpt.model.huggingface import packed as names
from fmpt.model.index import ModelIndex
from fmpt.transforms.packing.arguments import parameters_of


@dataclass(frozen=True)
class Backbones:
    """One model's backbones and heads by name. One backbone may call another, as a model for images does for text."""

    backbones: tuple[str, ...]
    heads: tuple[str, ...]  # they may take positions and not pass them on
    verdicts: dict[Any, Any] = field(default_factory=dict)  # of the probes so far, by backbone and form


def find_backbones(index: ModelIndex) -> Backbones:
    """Find the models of transformers, and the user's own modules that take `position_ids` and have none of those."""
    once_each = {module: name for name, module in index.modules.items()}
    backbones = []
    heads = []
    theirs: set[nn.Module] = set()
    for module in filter(names.is_a_model, once_each):
        theirs.update(module.modules())
        if names.is_a_backbone(module):
            backbones.append(once_each[module])
        else:
            heads.append(once_each[module])

    own = []
    for module in once_each:
        if _takes(module, names.POSITIONS) and theirs.isdisjoint(module.modules()):
            own.append(module)
    backbones += [once_each[module] for module in _own_backbones(own)]
    return Backbones(tuple(backbones), tuple(heads))


def _own_backbones(modules: list[nn.Module]) -> list[nn.Module]:
    """Go down from each outermost module, for as long as another takes the ids and has all the layers."""
    chosen = []
    covered: set[nn.Module] = set()
    for outermost in modules:  # parents come first
        if outermost in covered:
            continue
        inside = set(outermost.modules())
        covered |= inside
        backbone = outermost
        for module in modules:
            if module in inside and _takes(module, names.TOKENS[0]) and _has_most_of_the_stacks(module, outermost):
                backbone = module
        chosen.append(backbone)
    return chosen


def _has_most_of_the_stacks(module: nn.Module, whole: nn.Module) -> bool:
    return 2 * _stacked(module) > _stacked(whole)


def _stacked(module: nn.Module) -> int:
    """Count the modules that are in lists of layers."""
    found: set[nn.Module] = set()
    for part in module.modules():
        if isinstance(part, nn.ModuleList | nn.Sequential):
            found.update(part.modules())
    return len(found)


def _takes(module: nn.Module, name: str) -> bool:
    try:
        return name in parameters_of(type(module).forward)
    except (TypeError, ValueError, AttributeError):  # a scripted module's forward has no signature in its class
        return False

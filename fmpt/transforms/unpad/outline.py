"""Which of a model's modules are given the tokens, which may run on a packed row, and when that pays."""

import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import nn

from fmpt.model.blocks import find_blocks
from fmpt.model.index import ModelIndex
from fmpt.transforms.unpad.calls import parameters_of
from fmpt.transforms.unpad.trial import Verdict


class Costs(NamedTuple):
    """What running a module on a packed row costs, in the multiply-adds of its forward that take as long."""

    of_a_call: float
    of_a_value: float  # of the rows' hidden states, which are moved there and back


_COSTS = {"cpu": Costs(4e6, 70), "cuda": Costs(1e10, 500)}


def pays(weights: int, skipped: int, values: int, device: torch.device) -> bool:
    """Tell whether to skip so many positions in a module with so many weights, whose input has so many values."""
    costs = _COSTS[device.type]
    return weights * skipped > costs.of_a_call + costs.of_a_value * values


class Outline:
    """A model's modules, by name. An *entry* is one that is called with token ids, and has blocks below it."""

    def __init__(self, index: ModelIndex) -> None:
        self.entry_of: dict[str, str] = {}  # the innermost, for each block
        self.entries: dict[str, None] = {}
        blocks = list(find_blocks(index))
        if blocks and isinstance(index.modules[blocks[-1]], nn.Linear):  # the output layer, in a row of layers
            blocks.pop()
        for block in blocks:
            entries = [name for name in _ancestors(block) if _takes_tokens(index.modules.get(name))]
            if entries and not _is_beside_a_language_model(index, block, entries[-1]):
                self.entry_of[block] = entries[-1]
                self.entries |= dict.fromkeys(entries)
        self.innermost = set(self.entry_of.values())
        self.parts: dict[str, list[str]] = {block: [] for block in self.entry_of}  # below each, that have a matrix
        self.weights: dict[str, int] = {}  # in the matrices of each block and part
        self.embeddings: list[str] = []  # outside the blocks
        self.heads: list[str] = []  # likewise, the linear layers
        if self.entries:
            for name, module in index.modules.items():
                self._add(name, module)
        self.token_table = max(self.embeddings, key=lambda name: _size(index.modules[name]), default=None)
        self.largest = max(self.weights.values(), default=0)
        self.verdicts: dict[Hashable, Verdict] = {}

    def _add(self, name: str, module: nn.Module) -> None:
        blocks = self.entry_of.keys() & {*_ancestors(name), name}
        if not blocks:
            if isinstance(module, nn.Embedding):
                self.embeddings.append(name)
            elif isinstance(module, nn.Linear):
                self.heads.append(name)
            return
        (block,) = blocks
        self.weights[name] = _size(module)
        if name != block and self.weights[name] and type(module).forward is not nn.Module.forward:
            self.parts[block].append(name)


_outlines: "weakref.WeakKeyDictionary[ModelIndex, Outline]" = weakref.WeakKeyDictionary()


def outline_of(index: ModelIndex) -> Outline:
    """Give the outline of a template's model."""
    if index not in _outlines:
        _outlines[index] = Outline(index)
    return _outlines[index]


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.ndim > 1)


def _ancestors(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts))]


def _takes_tokens(module: nn.Module | None) -> bool:
    if module is None or type(module).forward is nn.Module.forward:
        return False
    return _names_its_ids(module) or any(isinstance(each, nn.Embedding) for each in module.modules())


def _names_its_ids(module: nn.Module) -> bool:
    return "input_ids" in parameters_of(module)


def _is_beside_a_language_model(index: ModelIndex, block: str, entry: str) -> bool:
    """Tell whether a block is in a tower for images or sound, whose entry hands its tokens on to another module."""
    if entry in _ancestors(block)[-2:]:
        return False
    for module in index.modules[entry].modules():
        if module is not index.modules[entry] and _names_its_ids(module) and find_blocks(ModelIndex(module)):
            return True
    return False

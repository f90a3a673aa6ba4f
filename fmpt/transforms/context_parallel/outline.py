"""Which of a model's modules may run on a part of the positions, and what trials have shown of them."""

import weakref
from collections.abc import Hashable

from torch import nn

from fmpt._compat import own_children
from fmpt.model.blocks import find_blocks
from fmpt.model.index import ModelIndex, dotted
from fmpt.positions.verdicts import Verdicts


class Outline:
    """A model's modules, by name."""

    def __init__(self, index: ModelIndex) -> None:
        self.blocks = list(find_blocks(index))
        if self.blocks and isinstance(index.modules[self.blocks[-1]], nn.Linear):  # the output layer, in a row of them
            self.blocks.pop()
        self.parts = {block: _parts(block, index.modules[block]) for block in self.blocks}
        self.norms = _norms_beside(index, self.blocks)
        self.verdicts = Verdicts()
        self.functions: dict[Hashable, bool] = {}  # whether each of transformers' attention functions takes any queries


_outlines: "weakref.WeakKeyDictionary[ModelIndex, Outline]" = weakref.WeakKeyDictionary()


def outline_of(index: ModelIndex) -> Outline:
    """Give the outline of a template's model."""
    if index not in _outlines:
        _outlines[index] = Outline(index)
    return _outlines[index]


def _parts(name: str, block: nn.Module) -> list[str]:
    """Name the modules below a block that have a matrix."""
    found = []
    for part, module in block.named_modules(prefix=name):
        if module is not block and _is_called(module) and any(weight.ndim > 1 for weight in module.parameters()):
            found.append(part)
    return found


def _norms_beside(index: ModelIndex, blocks: list[str]) -> list[str]:
    """Name the modules with only vectors that stand beside a list of blocks. They save several copies of a row."""
    found = []
    for owner in dict.fromkeys(".".join(block.split(".")[:-2]) for block in blocks):
        for key, child in own_children(index.modules[owner]).items():
            name = dotted(owner, key)
            if child is None or not _is_called(child) or name in blocks:
                continue
            if {weight.ndim for weight in child.parameters()} == {1}:
                found.append(name)
    return found


def _is_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward

"""Copies of a weightless model in which some tensors are real, for work that is done a block at a time."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from fmpt._compat import own_buffers, own_parameters
from fmpt.model.blocks import find_blocks
from fmpt.model.copying import copy_model
from fmpt.model.index import ModelIndex
from fmpt.sharding.layout import HOST

OUTSIDE = ""  # in the place of a block's name: all that is in no block


def by_block(index: ModelIndex, blocks: Iterable[str] | None = None) -> dict[str, list[str]]:
    """The names of the weights and buffers `OUTSIDE` the blocks, and then of those in each."""
    groups: dict[str, list[str]] = {
        block: [] for block in (OUTSIDE, *(find_blocks(index) if blocks is None else blocks))
    }
    for name in index.tensors:
        block = name
        while block not in groups:
            block = block.rpartition(".")[0]
        groups[block].append(name)
    return groups


def filled(module: nn.Module, values: Mapping[str, Tensor], without: Iterable[nn.Module] = ()) -> ModelIndex:
    """A copy with `values`, by name, and nothing in the place of some modules. Names with one value stay tied."""
    index, _ = copy_model(ModelIndex(module), {id(left_out): nn.Identity() for left_out in without}, HOST)
    parameters: dict[int, Tensor] = {}
    for name, owner, key, blank in list(index.weight_slots()):
        if name in values:
            weight = nn.Parameter(values[name], blank.requires_grad)
            own_parameters(owner)[key] = parameters.setdefault(id(values[name]), weight)
    for name, owner, key, _ in list(index.buffer_slots()):
        if name in values:
            own_buffers(owner)[key] = values[name]
    return ModelIndex(index.model)

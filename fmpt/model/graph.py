"""Looks through a loss's autograd graph. That is slow, so a step does it once for each loss and working copy."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fmpt._compat import strided_offset
from fmpt.errors import ModelError
from fmpt.model.binding import Binding


def nodes_behind(loss: Tensor) -> Iterator[Any]:
    """Each node of the loss's autograd graph."""
    seen, nodes = set(), [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [before for before, _ in node.next_functions]
            yield node


def refuse_absolute_offsets(loss: Tensor, binding: Binding) -> None:
    """A weight does not start its storage, as it does in plain PyTorch. What lies before it is another weight."""
    names = {id(tensor): weight.name for tensor, weight in zip(binding.weights, binding.layout.weights, strict=True)}
    for node in nodes_behind(loss):
        offset = strided_offset(node)
        if offset is None:
            continue
        source: Any = getattr(node.next_functions[0][0], "variable", None)
        if id(source) in names and offset < source.storage_offset():
            raise ModelError(
                f"The model calls as_strided on {names[id(source)]} with storage_offset={offset}, but weights share "
                "their storage here. Add weight.storage_offset() to it, or take the view of weight.clone()."
            )

"""Follows the values of one trial run from operator to operator, for what a module's output may not show yet.

A gate of zero, or a branch that is not taken, hides from the output that positions have met before it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_INDEXING = ("__getitem__", "__setitem__", "index", "gather", "scatter", "take", "masked_s")  # how their names begin
_SLICING = "__getitem__", "narrow"
_DECIDING = "__bool__", "item", "__float__", "__int__", "tolist"
_IN_ORDER, _PICKED, _COUNT, _BUFFER = range(4)


class Unfit(Exception):
    """A module does something that it cannot do on a part of its positions."""


class Flow:
    """What each tensor follows from, in a run on `length` positions.

    Floating values that follow from the `cut` arguments are *in order* until an index *picks* some of them, as for an
    expert. A *count* follows from the module's own numbering of the positions.
    """

    def __init__(self, length: int, cut: Iterable[Tensor], buffers: Iterable[Tensor], keeps: bool) -> None:
        self.kept: list[tuple[str, Tensor]] = []  # each operator's name and its result, where that is in order
        self.numbers_its_positions = False  # and computes with those numbers
        self.has_branched = False  # on values, and so perhaps otherwise for other positions
        self._length = length
        self._keeps = keeps
        self._kinds = WeakTensorKeyDictionary()
        for buffer in buffers:
            self._kinds[buffer] = _BUFFER
        for tensor in cut:
            self._kinds[tensor] = _IN_ORDER if tensor.is_floating_point() else _PICKED

    def see(self, name: str, read: Sequence[Tensor], result: Any) -> None:
        """See an operator that has `read` these tensors."""
        kinds = [self._kinds.get(tensor) for tensor in read]
        is_of_buffers = set(kinds) == {_BUFFER}
        if name in _DECIDING and is_of_buffers:  # which may decide otherwise in a later step
            raise Unfit
        is_of_positions = _IN_ORDER in kinds or _PICKED in kinds
        self.has_branched |= name in _DECIDING and is_of_positions
        is_indexed = name.startswith(_INDEXING) and not all(map(Tensor.is_floating_point, read))
        for output in optree.tree_leaves(result):
            if not isinstance(output, Tensor) or output.is_nested:
                continue
            if not output.is_floating_point():
                if _COUNT in kinds or self._is_by_the_length(name, read, kinds, output):
                    self._kinds[output] = _COUNT
                elif is_of_positions:
                    self._kinds[output] = _PICKED
                elif is_of_buffers:
                    self._kinds[output] = _BUFFER
                continue
            if self._is_by_the_length(name, read, kinds, output) or (_COUNT in kinds and not is_indexed):
                self.numbers_its_positions = True
            if _IN_ORDER in kinds and not is_indexed:
                self._see_in_order(name, output)
            elif self._kinds.get(output) != _IN_ORDER and is_of_positions:
                self._kinds[output] = _PICKED
            elif is_of_buffers:
                self._kinds[output] = _BUFFER

    def see_our_function(self, read: Sequence[Tensor], result: Any) -> None:
        """See a collective or a product of fmpt's own, which may hold the positions in any way."""
        if not any(self._kinds.get(tensor) in (_IN_ORDER, _PICKED) for tensor in read):
            return
        is_in_order = any(self._kinds.get(tensor) == _IN_ORDER for tensor in read)
        for output in optree.tree_leaves(result):
            if isinstance(output, Tensor):
                self._kinds[output] = _IN_ORDER if is_in_order and self._has_positions(output) else _PICKED

    def _has_positions(self, tensor: Tensor) -> bool:
        return any(size % self._length == 0 for size in tensor.shape)

    def _is_by_the_length(self, name: str, read: Sequence[Tensor], kinds: list[Any], output: Tensor) -> bool:
        """Tell whether an operator counts up to the length, or takes so many rows of a table."""
        if self._length not in output.shape:
            return False
        if name in ("arange", "linspace"):
            return True
        is_a_table = kinds in ([None], [_BUFFER])
        return name in _SLICING and is_a_table and self._length not in read[0].shape

    def _see_in_order(self, name: str, output: Tensor) -> None:
        """A result without the positions is a statistic, a shift or a padding of them."""
        if not self._has_positions(output):
            raise Unfit
        self._kinds[output] = _IN_ORDER
        if self._keeps and type(output) is Tensor and output.layout == torch.strided:
            self.kept.append((name, output.clone()))

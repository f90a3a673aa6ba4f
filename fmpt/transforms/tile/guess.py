"""Guesses from shapes whether a module is position-wise, for `plan`, whose fake tensors have no values to compare."""

from typing import Any

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fmpt._compat import quiet_fake_tensors, without_function_modes
from fmpt.model.blocks import Block
from fmpt.positions.arguments import Arguments
from fmpt.positions.verdict import Axis, Verdict
from fmpt.runtime.metadata import name_of

_LENGTH = 13  # which hardly any other dimension has
_MIXERS = ("attention", "conv", "cumsum", "fft", "gru", "lstm", "rnn", "roll", "stack")  # parts of operators' names


def guessed(part: Block, arguments: Arguments) -> Verdict:
    """Take a module for position-wise if it runs on a few positions, and nothing in it pairs or scans them."""
    leaves = arguments.cut(lambda leaf, dim: leaf.narrow(dim, 0, 1).repeat_interleave(_LENGTH, dim))
    args, kwargs = arguments.unflatten(leaves)
    try:
        with without_function_modes(), quiet_fake_tensors(), torch.no_grad(), _WithoutMixers():
            outputs = optree.tree_leaves(part.forward(*args, **kwargs))
        axes = tuple(Axis(output.shape.index(_LENGTH)) for output in outputs)
    except Exception:  # a mixer, shapes that do not match, or an output without positions
        return Verdict()
    return Verdict(is_position_wise=bool(axes), outputs=axes)


class _WithoutMixers(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = function(*args, **(kwargs or {}))
        has_pairs = isinstance(result, Tensor) and result.shape.count(_LENGTH) > 1
        if has_pairs or any(mixer in name_of(function) for mixer in _MIXERS):
            raise ValueError("positions meet")
        return result

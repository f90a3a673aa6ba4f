"""Parameters that outlive their call, as in a loss that caches `list(model.parameters())`.

In a later call each stands for the weight of its name, as it would in plain PyTorch. Elsewhere it keeps its values.
"""

import contextvars
from collections.abc import Callable, Hashable
from typing import Any

import optree
from torch import Tensor, nn

from fmpt._compat import as_plain_tensors

# During a call: gives the weight that a key stands for, if the call has it.
current_weight: contextvars.ContextVar[Callable[[Any], Tensor | None]] = contextvars.ContextVar("fmpt_weights")


class Stale(nn.Parameter):
    key: Hashable

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        args, kwargs = optree.tree_map(_current, (args, kwargs or {}))
        if not any(type(leaf) is Stale for leaf in optree.tree_leaves((args, kwargs))):
            return function(*args, **kwargs)
        with as_plain_tensors():
            return function(*args, **kwargs)


def mark_stale(parameter: Any, key: Hashable) -> None:
    parameter.__class__, parameter.key = Stale, key


def _current(value: Any) -> Any:
    find = current_weight.get(None)
    if type(value) is not Stale or find is None:
        return value
    found = find(value.key)
    return value if found is None else found

"""Quick copies of a model, whose modules can be given other children, weights and settings without harm to its own."""

import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from fmpt.model.copying import Memo

_TABLES = (dict, OrderedDict, defaultdict)


def shallow_copy(model: nn.Module, without: Iterable[nn.Module] = ()) -> tuple[Any, Memo]:
    """Copy each module, and the containers that it holds directly. All else is shared, weights and hooks among it.

    None stands for the modules `without`. Also gives each module's copy, by the module's id.
    """
    memo: Memo = dict.fromkeys(map(id, without))
    return _module(model, memo), memo


def _module(module: nn.Module, memo: Memo) -> Any:
    if id(module) in memo:
        return memo[id(module)]
    copied = object.__new__(type(module))
    memo[id(module)] = copied
    attributes = vars(copied)
    attributes.update(vars(module))
    for key, value in vars(module).items():
        if "_hook" not in key:  # a module has a dozen tables of hooks, which would take most of the time
            attributes[key] = _attribute(value, memo)
    return copied


def _attribute(value: Any, memo: Memo) -> Any:
    if type(value) in _TABLES:
        copied = value.copy()
        for key, member in value.items():
            if isinstance(member, nn.Module):
                copied[key] = _module(member, memo)
        return copied
    if type(value) in (list, set):
        return value.copy()
    if isinstance(value, nn.Module):
        return _module(value, memo)
    if isinstance(value, types.MethodType) and memo.get(id(value.__self__)) is not None:
        return types.MethodType(value.__func__, memo[id(value.__self__)])
    if isinstance(value, Tensor) and not value.is_meta:
        return value.cpu()
    return value

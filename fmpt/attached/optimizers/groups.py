"""Reads a torch optimizer's parameter groups, which a script may change at any time."""

import collections
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import is_an_optimizers_bookkeeping

Group = dict[str, Any]


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    """Yield the parameters in the order in which `state_dict` numbers them."""
    for group in optimizer.param_groups:
        yield from group["params"]


def group_numbers(optimizer: torch.optim.Optimizer, names: Mapping[int, str]) -> dict[str, int]:
    """Give the number of each weight's group, by its name. `names` has the model's, by the id of each parameter."""
    found = {}
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if id(parameter) in names:
                found[names[id(parameter)]] = number
    return found


def outline(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Give a value that changes with the groups' parameters and settings. Of a number it has only whether it is 0."""
    found: list[Any] = [id(optimizer)]
    for group in optimizer.param_groups:
        found.append(list(map(id, group["params"])))
        for key, value in group.items():
            if key not in ("params", "param_names", "lr"):
                found += key, _outline_of(value)
    return found


def _outline_of(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, float | Real):
        return value == 0
    if isinstance(value, tuple | list):
        return list(map(_outline_of, value))
    return type(value)


def setting(optimizer: torch.optim.Optimizer, numbers: Mapping[str, int], key: str) -> Callable[..., Any]:
    """Make a setting of an fmpt optimizer that is read from each weight's group at each step."""

    def reader(number: int) -> Callable[[int], Any]:
        def read(step: int) -> Any:
            groups = optimizer.param_groups  # which loading replaces
            if number >= len(groups):  # it was deleted in a call, and no update uses the value
                return _as_numbers(groups[-1].get(key))
            return _as_numbers(groups[number].get(key))

        return read

    readers = {number: reader(number) for number in set(numbers.values())}
    return lambda name, shape: readers[numbers[name]]


def _as_numbers(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_as_numbers, value))
    if isinstance(value, Tensor):
        return value.item()
    if value is None:  # as the rate of a class that computes its own
        return 0.0
    return value


def counts_on_the_device(group: Group) -> bool:
    """Tell whether torch keeps "step" beside the weight. Otherwise it keeps that in host memory."""
    return bool(group.get("fused") or group.get("capturable"))


def own_attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Give what an optimizer keeps beside its groups and its state, without the methods that were replaced on it."""
    found = {}
    for key, value in vars(optimizer).items():
        is_a_method = callable(getattr(type(optimizer), key, None))
        if key not in ("state", "param_groups") and not is_a_method and not is_an_optimizers_bookkeeping(key):
            found[key] = value
    return found


def inner_optimizers(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    """List those that an optimizer keeps as attributes. It may step them outside its own `step`, as SAM does."""
    found = []
    for value in own_attributes(optimizer).values():
        members = value if type(value) in (tuple, list) else [value]
        found += [each for each in members if isinstance(each, torch.optim.Optimizer)]
    return found


def with_groups(optimizer: torch.optim.Optimizer, groups: list[Group]) -> Any:
    """Make a shallow copy of an optimizer that has these groups, and neither state nor hooks."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(own_attributes(optimizer), param_groups=groups, state=collections.defaultdict(dict))
    return copy

"""Turns a call of a function of torch into a term, which makes the call again on other values."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fmpt.reductions.terms import Formula, How, Part, Term

_WRITES = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"}
_WRITES |= {"__ior__", "__iand__", "all_reduce", "broadcast", "reduce"}
_TAKE_A_FORM = {"to", "type_as"}


def writes_in_place(name: str) -> bool:
    """Tell whether the function of this name changes its first argument."""
    return name in _WRITES or (name.endswith("_") and not name.endswith("__"))


def formula_of(name: str, function: Any, leaves: Sequence[Any], structure: Any, terms: dict[int, Term]) -> Formula:
    """Make the term for a call that is yet to be made. `terms` has those of its arguments, by position in `leaves`."""
    inputs: dict[int, Term] = {}
    constants = list(leaves)
    numbers = []
    for position, leaf in enumerate(leaves):
        if name in _TAKE_A_FORM and position and isinstance(leaf, Tensor):
            constants[position] = torch.empty(0, dtype=leaf.dtype, device=leaf.device)
        elif position in terms:
            inputs[position] = terms[position]
        elif isinstance(leaf, Tensor):
            inputs[position] = Part(How.OWN, leaf.clone())
        elif isinstance(leaf, Real):
            numbers += [position, float(leaf)]
    for position in inputs:
        constants[position] = None
    positions = list(inputs)
    is_in_place = writes_in_place(name)

    def again(*values: Any) -> Any:
        given = list(constants)
        for position, value in zip(positions, values, strict=True):
            given[position] = value
        if is_in_place:
            given[0] = given[0].clone()
        args, kwargs = structure.unflatten(given)
        result = function(*args, **kwargs)
        return given[0] if is_in_place else result

    return Formula(name, again, list(inputs.values()), numbers)

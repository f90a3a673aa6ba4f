"""Chooses the cheapest form for an operator on deferred logits: a formula, a kernel's score, or an expression."""

import functools
import inspect
from dataclasses import replace
from typing import Any

import optree
import torch

from fmpt.transforms.fuse import operators, positions, rowwise, scores
from fmpt.transforms.fuse.expression import Expression
from fmpt.transforms.fuse.formula import Formula
from fmpt.transforms.fuse.positions import ByPosition, Result

_ON_FORMULAS = operators.ALIASING | operators.COMPUTING | scores.RULES
_signature = functools.cache(inspect.signature)


def knows(name: str, is_by_position: bool) -> bool:
    """Tell whether any use of an operator can be put off."""
    if is_by_position:
        return name in positions.NAMES
    return name in _ON_FORMULAS or name in rowwise.NAMES


def of_logits(name: str, function: Any, leaves: list[Any], structure: optree.PyTreeSpec, always: bool) -> Any:
    """Give the form of an operator's result, a tuple of forms, or None. `leaves` has a form for each deferred one."""
    args, kwargs = structure.unflatten(leaves)
    given = [leaf for leaf in leaves if isinstance(leaf, Formula | Expression | rowwise.Stack)]
    are_positional = all(any(form is arg for arg in args) for form in given)
    if name in operators.MOVES:
        if len(given) > 1 or not isinstance(args[0], Formula | Expression):
            return None
        return _each(_as_now, _by_rule(operators.MOVES[name], args, kwargs))
    if name in _ON_FORMULAS and are_positional and all(isinstance(form, Formula) for form in given):
        form = _by_rule(_ON_FORMULAS[name], args, kwargs)
        if form is given[0]:
            return form
        if form is not None:
            return _as_now(form)
    return rowwise.recorded(name, function, list(args), kwargs, always)


def is_alias(name: str, form: Any, source: Any) -> bool:
    """Tell whether an operator's result may share the memory of its source."""
    if isinstance(form, tuple):
        return name in operators.MOVES
    if isinstance(form, ByPosition):
        return not isinstance(form, Result) and form.is_alias  # type: ignore[attr-defined]
    return name in operators.ALIASING and form.dtype == source.dtype


def _by_rule(rule: operators.Rule, args: tuple, kwargs: dict) -> Any:
    try:
        _signature(rule).bind(*args, **kwargs)
    except TypeError:
        return None
    return rule(*args, **kwargs)


def _each(function: Any, forms: Any) -> Any:
    if isinstance(forms, tuple):
        return tuple(map(function, forms))
    return function(forms)


def _as_now(form: Any) -> Any:
    """Finish what a rule has given: it passes no gradient if they are off now."""
    if isinstance(form, Expression):
        form = form.with_leaves_moved()
    if isinstance(form, Formula | Expression):
        return replace(form, learns=form.learns and torch.is_grad_enabled())
    return form

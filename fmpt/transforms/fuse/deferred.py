"""`Deferred`: logits that have not been made. It records what is done to it, and becomes real when it must."""

import contextlib
import contextvars
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import optree
import torch
from torch import Tensor

from fmpt._compat import as_plain_tensors, make_wrapper_subclass, saved_tensors_are_hooked, version
from fmpt.errors import LossError
from fmpt.runtime.functions import keeps_none
from fmpt.runtime.metadata import METADATA, name_of
from fmpt.runtime.scopes import autocast, grad_mode
from fmpt.transforms.fuse import operators
from fmpt.transforms.fuse.formula import Formula, needed_gradients

_FACTORIES = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}
_CASTS = {"to", "type_as"}
_NEED_THE_GRADIENT = {"register_hook", "retain_grad", "grad"}

deferring = contextvars.ContextVar("fmpt_deferring", default=True)
_signature = functools.cache(inspect.signature)


@contextlib.contextmanager
def not_deferring() -> Iterator[None]:
    """Have output layers give real logits: to make whole ones, or for a tool that must see every value."""
    token = deferring.set(False)
    try:
        yield
    finally:
        deferring.reset(token)


class Outcome:
    """What became of the logits of one microbatch."""

    def __init__(self) -> None:
        self.was_fused = False
        self.reader: str | None = None  # the first operator that needed them whole
        self.versions: list[tuple[Tensor, int]] = []  # of the tensors that the logits follow from

    def require_unchanged(self) -> None:
        """Raise if a tensor that the logits follow from has been changed in place."""
        if any(version(tensor) != before for tensor, before in self.versions):
            raise LossError(
                "A tensor that the logits are made from was changed in place before they were read, which fuse puts "
                "off. Change a copy of it, or build the step without fuse."
            )


class Deferred(Tensor):
    """Logits without values. `make` gives the real tensor by the very operators that the model asked for."""

    cell: list[Formula]  # its formula, which its node shares
    outcome: Outcome
    node: Any  # its place in the autograd graph when it was made
    owns_memory: bool
    make: Callable[[], Tensor] | None
    made: Tensor | None
    derived: list["weakref.ref[Deferred]"]

    @staticmethod
    def __new__(cls: Any, formula: Formula) -> "Deferred":
        return make_wrapper_subclass(cls, formula.shape, dtype=formula.dtype, device=formula.rows.device)

    def __init__(self, formula: Formula) -> None:
        super().__init__()

    @classmethod
    def of(cls, formula: Formula, make: Callable[[], Tensor], outcome: Outcome, owns_memory: bool) -> "Deferred":
        """Make the deferred logits of a formula, with a node in the autograd graph."""
        cell = [formula]
        with grad_mode(formula.learns):
            self = _InTheGraph.apply(cell, *formula.operands)
        self.cell = cell
        self.outcome = outcome
        self.owns_memory = owns_memory
        self.make = _as_now(make, formula.rows.device)
        self.made = None
        self.derived = []
        with as_plain_tensors():
            self.node = self.grad_fn
        return self

    def real_values(self, reader: str) -> Tensor:
        """Make the logits, and all that was derived from them, which a later change in place must not reach."""
        if self.made is None:
            assert self.make is not None
            self.outcome.reader = self.outcome.reader or reader
            self.outcome.require_unchanged()
            with _outside_any_recomputation():
                made = self.make()
            if self.made is None:  # making the source has not made this too
                self.made = made
                self.make = None
            for reference in self.derived:
                if (child := reference()) is not None:
                    child.real_values(reader)
        return self.made

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(function)
        sources = [leaf for leaf in optree.tree_leaves((args, kwargs)) if isinstance(leaf, Deferred)]
        with as_plain_tensors():
            # An autograd Function that returns its logits gives them a new node, which only autograd can follow.
            if name in METADATA or any(source.grad_fn is not source.node for source in sources):
                return function(*args, **kwargs)
        if name in _FACTORIES or (name in _CASTS and not isinstance(args[0], Deferred) and "other" not in kwargs):
            return function(*_with_empty_logits(args), **kwargs)
        if name in _NEED_THE_GRADIENT and any(source.outcome.was_fused for source in sources):
            raise LossError(
                f"The loss asks for the gradient of the logits ({name}) after fuse has taken a loss from them without "
                "making them. Register a hook before the loss, or build the step without fuse."
            )
        # A recomputation must save what its first pass saved, whatever becomes of the logits in between.
        if all(source.made is None for source in sources) and not saved_tensors_are_hooked():
            result = _recorded(name, function, sources, args, kwargs)
            if result is not None:
                return result
        return _on_real_values(name, function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        """Give values below autograd, to what has passed the method above. `_InTheGraph` gets the gradient."""

        def values(leaf: Any) -> Any:
            if not isinstance(leaf, Deferred):
                return leaf
            leaf.outcome.reader = leaf.outcome.reader or op.__name__
            if leaf.made is None:
                return _as_now(leaf.cell[0].whole, leaf.device)()
            return leaf.made.detach()

        with grad_mode(False):
            args, kwargs = optree.tree_map(values, (args, kwargs or {}))
        return op(*args, **kwargs)


def _outside_any_recomputation() -> contextlib.AbstractContextManager:
    if not saved_tensors_are_hooked():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def _with_empty_logits(args: tuple) -> list:
    """Replace the logits by an empty tensor, for an operator that takes only a dtype and a device from them."""
    replaced = list(args)
    for at, arg in enumerate(args):
        if isinstance(arg, Deferred):
            replaced[at] = arg.cell[0].rows.new_empty(0, dtype=arg.dtype)
    return replaced


def _recorded(name: str, function: Any, sources: list[Deferred], args: tuple, kwargs: dict) -> Any:
    """Give the result of an operator without the logits' values, or None."""
    rule = operators.ALIASING.get(name) or operators.COMPUTING.get(name) or operators.IN_PLACE.get(name)
    given = [_formula_if_deferred(arg) for arg in args]
    formulas = [arg for arg in given if isinstance(arg, Formula)]
    is_positional = len(formulas) == len(sources)
    if rule is None or not is_positional or not _takes(rule, given, kwargs):
        return None
    if name in operators.IN_PLACE:
        return _changed_in_place(rule, function, args, given)
    result = rule(*given, **kwargs)
    outcome = sources[0].outcome
    if result is None or isinstance(result, Tensor):
        outcome.require_unchanged()
        if result is not None:
            outcome.was_fused = True
        return result
    if result is given[0] and name in operators.ALIASING:  # a cast to the dtype that it has
        return args[0]
    for leaf in optree.tree_leaves((args, kwargs)):
        if type(leaf) is Tensor and not leaf.is_inference():
            outcome.versions.append((leaf, version(leaf)))
    replay = functools.cache(functools.partial(_on_real_values, name, function, args, kwargs))

    def derived(formula: Formula, make: Callable[[], Tensor]) -> Deferred:
        formula = replace(formula, learns=formula.learns and torch.is_grad_enabled())
        owns_memory = name not in operators.ALIASING or formula.dtype != given[0].dtype
        child = Deferred.of(formula, make, outcome, owns_memory)
        for source in sources:
            source.derived.append(weakref.ref(child))
        return child

    def replay_part(at: int) -> Tensor:
        return replay()[at]

    if isinstance(result, Formula):
        return derived(result, replay)
    return tuple(derived(part, functools.partial(replay_part, at)) for at, part in enumerate(result))


def _formula_if_deferred(value: Any) -> Any:
    return value.cell[0] if isinstance(value, Deferred) else value


def _changed_in_place(rule: operators.Rule, function: Any, args: tuple, given: list) -> Deferred | None:
    """Record only a change by a number, of logits that nothing else shares or was derived from."""
    target, *numbers = args
    if not all(isinstance(number, int | float) for number in numbers) or not target.owns_memory:
        return None
    if any(reference() is not None for reference in target.derived) or given[0].learns != torch.is_grad_enabled():
        return None
    formula = rule(*given)
    if formula is None:
        return None
    make = target.make
    target.cell[0] = formula
    target.make = _as_now(lambda: function(make(), *numbers), formula.rows.device)
    return target


def _takes(rule: operators.Rule, args: list, kwargs: dict) -> bool:
    try:
        _signature(rule).bind(*args, **kwargs)
    except TypeError:
        return False
    return "out" not in kwargs


def _on_real_values(name: str, function: Any, args: tuple, kwargs: dict) -> Any:
    def real(leaf: Any) -> Any:
        return leaf.real_values(name) if isinstance(leaf, Deferred) else leaf

    args, kwargs = optree.tree_map(real, (args, kwargs))
    return function(*args, **kwargs)


def _as_now(function: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Wrap `function`, to run later with gradients and autocast as they are now."""
    learns = torch.is_grad_enabled()
    dtype = torch.float32
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)

    def run() -> Tensor:
        with not_deferring(), grad_mode(learns), autocast(device, dtype):
            return function()

    return run


@keeps_none
class _InTheGraph(torch.autograd.Function):
    """Gives deferred logits a node. Only code that bypasses `__torch_function__` uses it, as a custom Function does."""

    @staticmethod
    def forward(ctx: Any, cell: list[Formula], *operands: Tensor | None) -> Deferred:
        ctx.cell = cell
        return Deferred(cell[0])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:
        (formula,) = ctx.cell
        needs = ctx.needs_input_grad[1:]
        leaves = formula.operands
        for at, needed in enumerate(needs):
            if needed:
                leaves[at] = leaves[at].detach().requires_grad_()
        with torch.enable_grad():
            logits = _as_now(formula.with_operands(leaves).whole, grad.device)()
        return None, *needed_gradients(logits, grad, leaves, needs)

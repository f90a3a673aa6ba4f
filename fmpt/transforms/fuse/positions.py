"""Results with a few numbers a position, which are put off too, so that masked positions are never computed.

A loss often scores every position and masks most of them afterwards. So the operators between the two are recorded.
When a value is read, they tell which positions it depends on, and only those rows of the logits are made.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor

from fmpt._compat import is_fake
from fmpt.runtime.scopes import grad_mode
from fmpt.transforms.fuse.origin import Origin

Compute = Callable[[Tensor | None], list[Tensor]]  # gives a matrix for each output, at some places or at all
Demand = Tensor | None  # which values are needed; None stands for all

_ARITHMETIC = """
    add sub mul div true_divide neg abs pow square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log1p tanh sigmoid
    log_sigmoid softplus relu clamp clamp_min clamp_max clip minimum maximum logaddexp xlogy special_xlogy special_entr
    lerp nan_to_num __radd__ __rsub__ __rmul__ __rdiv__ __rtruediv__ __pow__ __rpow__
"""
_LOGIC = """
    where masked_fill eq ne lt le gt ge isnan isinf isfinite logical_and logical_or logical_not
    __eq__ __ne__ __and__ __or__ __invert__
"""
_COPIES = "to type_as float double half bfloat16 long int bool clone detach"
_RESHAPES = "view reshape flatten squeeze unsqueeze transpose t permute contiguous cat stack"
POINTWISE = frozenset(f"{_ARITHMETIC} {_LOGIC} {_COPIES}".split())
_REARRANGING = frozenset(_RESHAPES.split())
_SELECTING = frozenset(["__getitem__", "narrow", "select", "masked_select", "index_select"])
_SUMS = frozenset(["sum", "mean"])
NAMES = POINTWISE | _REARRANGING | _SELECTING | _SUMS


class Reduction:
    """Computes outputs for `count` positions, each when it is first needed."""

    def __init__(self, compute: Compute, count: int, learns: bool) -> None:
        self.count = count
        self.learns = learns
        self.outputs: list[Tensor] = []
        self._compute: Compute | None = compute
        self._done: Tensor | None = None

    @property
    def is_complete(self) -> bool:
        """Whether it has all positions."""
        return self._compute is None

    def fill(self, needed: Demand) -> None:
        """Compute the `needed` positions that are still missing. The others hold 0."""
        if self._compute is None:
            return
        if self._done is not None:
            needed = ~self._done if needed is None else needed & ~self._done
        places = None if needed is None else needed.nonzero()[:, 0]
        with grad_mode(self.learns):
            if places is None or len(places) == self.count:
                self.take(self._compute(None))
            elif len(places) or not self.outputs:
                self._add(places, self._compute(places))

    def take(self, outputs: list[Tensor]) -> None:
        """Take the outputs for all positions."""
        self.outputs = outputs
        self._compute = None

    def _add(self, places: Tensor, found: list[Tensor]) -> None:
        if self._done is None:
            self._done = places.new_zeros(self.count, dtype=torch.bool)
            self.outputs = [part.new_zeros(self.count, part.shape[1]) for part in found]
        self._done[places] = True
        self.outputs = [old.index_put((places,), new) for old, new in zip(self.outputs, found, strict=True)]


@dataclass(frozen=True, eq=False)
class ByPosition:
    """The form of a deferred tensor that no longer has a value for each class."""

    shape: torch.Size
    dtype: torch.dtype
    needs_gradient: bool


@dataclass(frozen=True, eq=False)
class Result(ByPosition):
    """One output of a reduction."""

    reduction: Reduction
    at: int

    def values(self, demand: Demand) -> Tensor:
        """Give a tensor that is right wherever it is demanded."""
        if demand is not None and self.reduction.count:
            self.reduction.fill(demand.reshape(self.reduction.count, -1).any(1))
        else:
            self.reduction.fill(None)
        with grad_mode(self.needs_gradient):
            return self.reduction.outputs[self.at].reshape(self.shape).to(self.dtype, copy=True)


@dataclass(frozen=True, eq=False)
class Pointwise(ByPosition):
    """The result of an operator that takes each value by itself."""

    masks: list[Demand]  # for each deferred argument, where the result depends on it
    is_alias: bool

    def demands(self, demand: Demand, parents: list[Origin]) -> list[Demand]:
        """Say which values of each parent are needed."""
        found: list[Demand] = []
        for parent, mask in zip(parents, self.masks, strict=True):
            if parent.form.shape != self.shape:  # it is broadcast
                found.append(None)
            elif mask is None:
                found.append(demand)
            elif demand is None:
                found.append(mask.expand(self.shape))
            else:
                found.append(mask & demand)
        return found


@dataclass(frozen=True, eq=False)
class Moved(ByPosition):
    """The result of an operator that only picks or reorders values."""

    index: Tensor  # of each value, counted through all its parents
    takes_all: bool
    is_alias: bool

    def demands(self, demand: Demand, parents: list[Origin]) -> list[Demand]:
        """Say which values of each parent are needed."""
        if demand is None and (self.takes_all or is_fake(self.index)):
            return [None] * len(parents)
        sizes = [parent.form.shape.numel() for parent in parents]
        nowhere = sum(sizes)
        index = self.index if demand is None else self.index.where(demand, nowhere)
        needed = index.new_zeros(nowhere + 1, dtype=torch.bool).index_fill_(0, index.reshape(-1), True)
        parts = needed[:nowhere].split(sizes)
        return [part.view(parent.form.shape) for part, parent in zip(parts, parents, strict=True)]


@dataclass(frozen=True, eq=False)
class Summed(ByPosition):
    """A sum or a mean, which is computed at once."""

    is_alias = False

    def demands(self, demand: Demand, parents: list[Origin]) -> list[Demand]:
        """Say that all values of its parent are needed."""
        return [None] * len(parents)


def recorded(name: str, function: Any, leaves: list[Any], structure: optree.PyTreeSpec, device: torch.device) -> Any:
    """Give the form of an operator's result, or None. `leaves` has a form for each deferred argument.

    An operator that would give back its argument gives that form.
    """
    real = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in real):
        return None  # their gradient may depend on every value
    forms = [leaf for leaf in leaves if isinstance(leaf, ByPosition)]
    learns = torch.is_grad_enabled() and name != "detach" and any(form.needs_gradient for form in forms)
    if name in _REARRANGING | _SELECTING:
        return _moved(name, function, leaves, structure, device, learns)
    blanks = list(leaves)
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, ByPosition):
            blanks[at] = torch.ones(leaf.shape, dtype=leaf.dtype, device=device)
    args, kwargs = structure.unflatten(blanks)
    blank = function(*args, **kwargs)
    if not isinstance(blank, Tensor) or blank.device != device:
        return None
    if blank is blanks[0]:
        return leaves[0]
    learns = learns and blank.is_floating_point()
    if name in _SUMS and forms[0].shape:
        return Summed(blank.shape, blank.dtype, learns)
    masks = [_mask_of(name, function, leaves, at) for at, leaf in enumerate(leaves) if isinstance(leaf, ByPosition)]
    if kwargs or is_fake(blank):
        masks = [None] * len(forms)
    return Pointwise(blank.shape, blank.dtype, learns, masks, name == "detach")


def _mask_of(name: str, function: Any, args: list[Any], at: int) -> Demand:
    """Tell where an operator's result depends on its argument `at`."""
    if name in ("mul", "__rmul__", "__and__", "logical_and") and len(args) == 2:
        return _where_set(args[1 - at])
    if name == "masked_fill" and len(args) == 3 and at == 0:
        filled = _where_set(args[1])
        return None if filled is None else ~filled
    if name != "where" or len(args) != 3:
        return None
    chosen = _where_set(args[0 if function is torch.where else 1])
    if chosen is None or at < 2:
        return chosen
    return ~chosen


def _where_set(mask: Any) -> Demand:
    if not isinstance(mask, Tensor) or not mask.ndim:
        return None
    return mask != 0


def _moved(
    name: str, function: Any, leaves: list[Any], structure: optree.PyTreeSpec, device: torch.device, learns: bool
) -> ByPosition | None:
    """The operator is applied to the values' numbers, which shows where each has gone."""
    moved = optree.tree_leaves(structure.unflatten(leaves)[0][:1])
    forms = [leaf for leaf in leaves if isinstance(leaf, ByPosition)]
    if len(moved) != len(forms) or not all(isinstance(leaf, ByPosition) for leaf in moved):
        return None
    if len({form.dtype for form in forms}) > 1 or any(isinstance(leaf, torch.dtype) for leaf in leaves):
        return None
    sizes = [form.shape.numel() for form in forms]
    numbers = torch.arange(sum(sizes), device=device)
    parts = [part.view(form.shape) for part, form in zip(numbers.split(sizes), forms, strict=True)]
    args, kwargs = structure.unflatten([*parts, *leaves[len(parts) :]])
    index = function(*args, **kwargs)
    is_alias = index.untyped_storage() is numbers.untyped_storage()
    return Moved(index.shape, forms[0].dtype, learns, index, name in _REARRANGING, is_alias)


def values_of(origin: Origin) -> Tensor:
    """Compute a tensor of this kind, from as few rows of the logits as it depends on."""
    demands: dict[Origin, Demand] = {origin: None}
    of_parents: dict[Origin, list[Demand]] = {}
    order = [each for each in origin.lineage() if isinstance(each.form, ByPosition)]
    for each in reversed(order):
        if each not in demands or isinstance(each.form, Result):
            continue
        of_parents[each] = each.form.demands(demands[each], each.parents)
        for parent, demand in zip(each.parents, of_parents[each], strict=True):
            demands[parent] = _either(demands.get(parent, demand), demand)
    values: dict[Origin, Tensor] = {}
    for each in order:
        if each in of_parents:
            values[each] = _computed(each, of_parents[each], values)
        elif each in demands:
            values[each] = each.form.values(demands[each])
    return values[origin]


def _either(first: Demand, second: Demand) -> Demand:
    if first is None or second is None:
        return None
    return first | second


def _computed(origin: Origin, demands: list[Demand], values: dict[Origin, Tensor]) -> Tensor:
    """Values that are not needed are set to 1 first, so that neither they nor their gradients can bring a NaN."""
    leaves = list(origin.operation.leaves)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Origin)]
    for at, demand in zip(places, demands, strict=True):
        leaves[at] = values[leaves[at]]
        if demand is not None and isinstance(origin.form, Pointwise):
            with grad_mode(origin.operation.learns):
                leaves[at] = leaves[at].masked_fill(~demand, 1)
    return origin.operation.run(leaves)

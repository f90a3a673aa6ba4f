"""`Deferred`: a tensor whose values have not been computed. It records what is done to it, and becomes real if it must.

Deferred tensors have an autograd graph of their own, which mirrors the one that plain PyTorch would build. Gradients
bypass it, unless the user asks for one inside it, or for a second derivative.
"""

import contextlib
import functools
import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from numbers import Number
from typing import Any

import optree
import torch
from torch import Tensor

from fmpt._compat import (
    any_transform_is_on,
    as_plain_tensors,
    become,
    direct_apply,
    is_in_backward,
    is_inside_an_autograd_function,
    make_wrapper_subclass,
    never_compiled,
    saved_tensors_are_hooked,
    without_function_modes,
)
from fmpt.runtime.functions import keeps_none
from fmpt.runtime.metadata import METADATA, name_of
from fmpt.runtime.scopes import grad_mode
from fmpt.transforms.fuse import forms, operators, positions
from fmpt.transforms.fuse.formula import Formula
from fmpt.transforms.fuse.origin import Operation, Origin
from fmpt.transforms.fuse.positions import ByPosition, Reduction, Result, Summed
from fmpt.transforms.fuse.rowwise import Total

_READ_NO_VALUES = METADATA | {"_version", "_base", "is_leaf", "retains_grad", "is_quantized", "is_mkldnn"}
_FACTORIES = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}
_CASTS = {"to", "type_as"}
_ASK_FOR_A_GRADIENT = {"register_hook", "retain_grad", "grad", "backward"}
_CONSTANTS = Number | str | slice | type(...) | torch.dtype | torch.device | torch.Size | torch.memory_format
_DEEPEST = 64  # operators in a row, which are replayed by recursion
_RECENT_HEADS = 4  # as for a policy and its reference, each on chosen and on rejected rows
_OWN_ATTRIBUTES = "origin", "forward", "base", "made"


class Forward:
    """The deferred tensors of one forward pass, and what became of them."""

    def __init__(self, always: bool, puts_off_results: bool) -> None:
        self.always = always  # and not only where it pays
        self.puts_off_results = puts_off_results
        self.was_fused = False
        self.was_too_small = False
        self.reader: str | None = None  # the first operator that needed whole logits
        self._numbers = itertools.count()
        self._recent_heads: deque[weakref.ref[Operation]] = deque(maxlen=_RECENT_HEADS)
        self._tensors: weakref.WeakValueDictionary[int, Deferred] = weakref.WeakValueDictionary()
        self._results: weakref.WeakValueDictionary[int, Origin] = weakref.WeakValueDictionary()

    def add(self, tensor: "Deferred") -> None:
        """Keep track of a tensor for as long as anything else holds it."""
        number = next(self._numbers)
        self._tensors[number] = tensor
        if isinstance(tensor.origin.form, Result):
            self._results[number] = tensor.origin

    def begin_head(self, head: Operation) -> None:
        """Finish the results of heads long past, so that a loop over batches does not keep all their inputs."""
        self._recent_heads.append(weakref.ref(head))
        recent = {each() for each in self._recent_heads}
        old = [each for each in self._held() if each.is_by_position and not each.origin.heads <= recent]
        for each in old:
            each.real_values("a later head")
        with _apart():
            for each in old:
                if not each.requires_grad:
                    each.become_plain()

    def _held(self) -> list["Deferred"]:
        """List the tensors that are still held, and have not become plain, the oldest first."""
        for number, each in list(self._tensors.items()):
            if not isinstance(each, Deferred):
                del self._tensors[number]
        return list(self._tensors.values())

    def waiting(self, by_position: bool) -> list["Deferred"]:
        """List the logits, or else the results, that are still deferred, the oldest first."""
        return [each for each in self._held() if each.made is None and each.is_by_position == by_position]

    def make_whole(self, logits: "Deferred", reader: str) -> None:
        """Make these logits by the model's own operators, and with them all that has a head in common.

        So no product is made twice, and a later change in place reaches just what it would in plain PyTorch.
        """
        self.reader = self.reader or reader
        tensors = self.waiting(by_position=False)
        results = [origin for origin in self._results.values() if not origin.form.reduction.outputs]
        heads = _connected(logits.origin.heads, [*(each.origin for each in tensors), *results])
        known: dict[Any, Any] = {}
        for each in tensors:
            origin = each.origin
            if origin.heads <= heads:
                made = origin.replayed(known)
                if origin.is_bypassed and (each.base is None or origin.is_watched):
                    made = known[origin] = _with_both_ways(made, each)
                each.made = made
        for origin in results:
            if origin.heads <= heads:
                origin.replayed(known)
                outputs = known[origin.operation]
                origin.form.reduction.take([outputs] if origin.part is None else list(outputs))

    def before_the_weights_change(self) -> None:
        """Compute the results now, and give the logits that are still held a copy of their weights."""
        with _apart():
            for result in self.waiting(by_position=True):
                result.real_values("an update")
            for logits in self.waiting(by_position=False):
                logits.origin.form = None
                for head in logits.origin.heads:
                    with grad_mode(head.learns):
                        copies = {id(weight): weight.clone() for weight, _ in head.versions}
                    head.leaves = [copies.get(id(leaf), leaf) for leaf in head.leaves]
                    head.versions = ()

    def end(self, logits_first: bool) -> None:
        """Turn each tensor that outlives the pass into a plain one.

        Results that come after the logits are taken from those, which saves a product, and rounds otherwise.
        """
        if not self._tensors:
            return
        for by_position in (not logits_first, logits_first):
            for each in self.waiting(by_position):
                each.real_values("the caller")
        with _apart():
            for each in self._held():
                each.become_plain()


def _connected(heads: frozenset[Operation], origins: list[Origin]) -> frozenset[Operation]:
    while True:
        more = heads.union(*(origin.heads for origin in origins if origin.heads & heads))
        if more == heads:
            return heads
        heads = more


class Deferred(Tensor):
    """Logits without values, or a result that is taken from them."""

    origin: Origin
    forward: Forward
    base: Tensor | None  # whose memory it would share
    made: Tensor | None

    @staticmethod
    def __new__(cls: Any, form: Any, device: torch.device) -> "Deferred":
        return make_wrapper_subclass(cls, form.shape, dtype=form.dtype, device=device)

    def __init__(self, form: Any, device: torch.device) -> None:
        super().__init__()

    @classmethod
    def of(cls, origin: Origin, inputs: list[Tensor], forward: Forward, base: "Deferred | None" = None) -> "Deferred":
        """Make the tensor for an origin. `inputs` are the tensors that its operation was given."""
        with grad_mode(origin.operation.learns and origin.form.needs_gradient):
            self = _Mirror.apply(origin, *inputs)
        self.origin = origin
        self.forward = forward
        self.base = base
        self.made = None
        forward.add(self)
        return self

    @property
    def is_by_position(self) -> bool:
        """Whether it is a result, with a few numbers a position."""
        return isinstance(self.origin.form, ByPosition)

    def real_values(self, reader: str) -> Tensor:
        """Give the real tensor, which is the same one from now on."""
        if self.made is None:
            with _apart():
                if self.is_by_position:
                    self.made = self._computed(reader)
                else:
                    self.forward.make_whole(self, reader)
        assert self.made is not None
        return self.made

    def _computed(self, reader: str) -> Tensor:
        origin = self.origin
        if self.base is not None:
            base = self.base.real_values(reader) if isinstance(self.base, Deferred) else self.base
            made = origin.replayed({origin.parents[0]: base})
            return _with_both_ways(made, self) if origin.is_watched else made
        for each in origin.lineage():
            each.operation.require_unchanged()
            if isinstance(each.form, Result) and not each.form.reduction.is_complete:
                self.forward.was_fused = True
                for ancestor in each.lineage():
                    ancestor.is_bypassed |= each.form.needs_gradient
        return _with_both_ways(positions.values_of(origin), self)

    def become_plain(self) -> None:
        """Turn this very object into its real tensor, unless it has to tell a gradient that it does not hold."""
        made = self.made
        if made is None or type(made) is not Tensor or self.origin.is_watched or made.retains_grad:
            return
        if made.requires_grad and made.is_leaf:
            return
        with grad_mode(True):
            alias = made.view_as(made) if made.requires_grad else made.detach()
        if become(self, alias):
            for name in _OWN_ATTRIBUTES:  # the alias takes the place of this one, for any graph that has saved it
                vars(alias)[name] = vars(self).pop(name)

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(function)
        if name in _READ_NO_VALUES and args and isinstance(args[0], Deferred):
            if args[0].made is not None and name != "__hash__":
                return function(args[0].made, *args[1:], **kwargs)
            with as_plain_tensors():
                return function(*args, **kwargs)
        if name in _FACTORIES and isinstance(args[0], Deferred):
            return function(*_with_empty(args, 0), **kwargs)
        if name in _CASTS and len(args) == 2 and isinstance(args[1], Deferred):
            return function(*_with_empty(args, 1), **kwargs)
        if name in _ASK_FOR_A_GRADIENT:
            return _asking_for_a_gradient(name, function, args, kwargs)
        if may_put_off() and "out" not in kwargs:
            result = _recorded(name, function, args, kwargs)
            if result is not None:
                return result
        return on_real_values(name, function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        """Give values below autograd, to what has passed the method above. The mirrored graph gets the gradient."""

        def values(leaf: Any) -> Any:
            if not isinstance(leaf, Deferred):
                return leaf
            with torch.overrides.enable_reentrant_dispatch():
                return leaf.real_values(op.__name__).detach()

        args, kwargs = optree.tree_map(values, (args, kwargs or {}))
        return op(*args, **kwargs)


def may_put_off() -> bool:
    """Tell whether an operator can wait. One that may be run again, or whose result torch goes on to wrap, cannot."""
    if saved_tensors_are_hooked() or any_transform_is_on():
        return False
    return not is_inside_an_autograd_function() and not is_in_backward()


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """Compute what was put off outside the modes and any activation checkpoint of the place that needs it."""
    with without_function_modes(), contextlib.ExitStack() as stack:
        if saved_tensors_are_hooked():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        yield


def made_plain(leaves: list[Any]) -> None:
    """Turn any deferred tensors into plain ones, for the compiler, which cannot trace them."""
    given = [leaf for leaf in leaves if isinstance(leaf, Deferred)]
    for each in sorted(given, key=lambda each: each.is_by_position):
        each.real_values("a compiled function")
    for each in given:
        if isinstance(each, Deferred):  # it may have been given twice
            with _apart():
                each.become_plain()


def _with_empty(args: tuple, at: int) -> list:
    """Replace an argument by an empty tensor, for an operator that takes only a dtype and a device from it."""
    replaced = list(args)
    replaced[at] = torch.empty(0, dtype=args[at].dtype, device=args[at].device)
    return replaced


def on_real_values(name: str, function: Any, args: tuple, kwargs: dict) -> Any:
    """Call a function with a real tensor in the place of each deferred one."""
    leaves, structure = optree.tree_flatten((args, kwargs))
    deferred = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Deferred)]
    if not deferred:  # one is in a container that only torch looks into
        with as_plain_tensors():
            return function(*args, **kwargs)
    for at in sorted(deferred, key=lambda at: leaves[at].is_by_position):  # the logits first, for the results to use
        leaves[at] = leaves[at].real_values(name)
    args, kwargs = structure.unflatten(leaves)
    return function(*args, **kwargs)


def _asking_for_a_gradient(name: str, function: Any, args: tuple, kwargs: dict) -> Any:
    """Where a gradient would bypass the real tensor, ask the mirrored graph for it."""
    if function is torch.autograd.grad:
        inputs = optree.tree_map(_edge_if_bypassed, args[1])
        return _with_any_made(name, function, (args[0], inputs, *args[2:]), kwargs)
    if name == "backward":
        for leaf in optree.tree_leaves(kwargs.get("inputs")):
            if isinstance(leaf, Deferred):
                leaf.retain_grad()
        inputs = optree.tree_map(_edge_if_bypassed, kwargs.get("inputs"))
        return _with_any_made(name, function, args, kwargs | {"inputs": inputs})
    tensor = args[0]
    has_none_yet = name == "grad" and tensor.made is None
    if has_none_yet or _watch_if_bypassed(tensor):
        with as_plain_tensors():
            return function(*args, **kwargs)
    return on_real_values(name, function, args, kwargs)


def _with_any_made(name: str, function: Any, args: tuple, kwargs: dict) -> Any:
    if any(isinstance(leaf, Deferred) for leaf in optree.tree_leaves((args, kwargs))):
        return on_real_values(name, function, args, kwargs)
    return function(*args, **kwargs)


def _watch_if_bypassed(tensor: Any) -> bool:
    if not isinstance(tensor, Deferred):
        return False
    origin = tensor.origin
    origin.is_watched |= origin.is_used if tensor.is_by_position else origin.is_bypassed
    return origin.is_watched


def _edge_if_bypassed(tensor: Any) -> Any:
    if not _watch_if_bypassed(tensor):
        return tensor
    with as_plain_tensors():
        return torch.autograd.graph.GradientEdge(tensor.grad_fn, 0)


def _recorded(name: str, function: Any, args: tuple, kwargs: dict) -> Any:
    """Give the result of an operator without computing anything, or None."""
    leaves, structure = optree.tree_flatten((args, kwargs))
    if not all(isinstance(leaf, Tensor | _CONSTANTS) for leaf in leaves):
        return None
    waiting = [leaf for leaf in leaves if _is_waiting(leaf)]
    sources = [each for each in waiting if not each.is_by_position] or waiting
    if not sources or any(each.origin.form is None or each.origin.depth > _DEEPEST for each in sources):
        return None
    first = sources[0]
    if any(each.forward is not first.forward for each in sources):
        return None
    if name in operators.IN_PLACE and not first.is_by_position:
        return _changed_in_place(name, function, args, kwargs)
    if not forms.knows(name, first.is_by_position):
        return None
    inputs = _with_copies(name, leaves, sources)
    if inputs is None:
        return None
    given = [leaf.origin.form if isinstance(leaf, Deferred) else leaf for leaf in inputs]
    device = first.origin.operation.device
    if first.is_by_position:
        form = positions.recorded(name, function, given, structure, device)
    else:
        form = forms.of_logits(name, function, given, structure, first.forward.always)
    if form is None:
        return None
    if form is first.origin.form:  # a cast to the dtype that it has
        return first
    if isinstance(form, Total):
        return _total(form, name, function, inputs, structure)
    return results_of(form, function, inputs, structure, forms.is_alias(name, form, first.origin.form))


def _is_waiting(leaf: Any) -> bool:
    """A view of a real result is real too, since its values may have been changed."""
    if not isinstance(leaf, Deferred) or leaf.made is not None:
        return False
    return leaf.base is None or _is_waiting(leaf.base)


def _with_copies(name: str, leaves: list[Any], sources: list["Deferred"]) -> list[Any] | None:
    """Copy the other tensors, which may be changed before they are read. Gives None if one is as large as logits."""
    first = sources[0]
    others = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and all(leaf is not s for s in sources)]
    for at in others:
        is_large = not first.is_by_position and leaves[at].numel() >= first.numel() > first.shape[-1]
        if is_large or leaves[at].layout != torch.strided or leaves[at].is_nested:
            return None
    copies = list(leaves)
    for at in others:
        other = leaves[at]
        if isinstance(other, Deferred):
            other = other.real_values(name)
        copies[at] = other.clone()
    if not all(map(_is_waiting, sources)):
        return None
    return copies


def results_of(form: Any, function: Any, inputs: list[Any], structure: optree.PyTreeSpec, is_alias: bool) -> Any:
    """Make the deferred tensor for a form, or one for each in a tuple. `inputs` are the leaves of the call."""
    sources = [leaf for leaf in inputs if isinstance(leaf, Deferred)]
    forward = sources[0].forward
    leaves = [leaf.origin if isinstance(leaf, Deferred) else leaf for leaf in inputs]
    operation = Operation.now(function, leaves, structure, sources[0].origin.operation.device)
    tensors = [leaf for leaf in inputs if isinstance(leaf, Tensor)]
    for source in sources:
        source.origin.is_used = True

    def result(part: int | None, form: Any) -> Tensor:
        tensor = Deferred.of(Origin(operation, part, form), tensors, forward, sources[0] if is_alias else None)
        if isinstance(form, Summed) or (isinstance(form, ByPosition) and not forward.puts_off_results):
            return tensor.real_values("a sum")
        return tensor

    if isinstance(form, tuple):
        return type(form)([result(part, each) for part, each in enumerate(form)])
    return result(None, form)


def _total(total: Total, name: str, function: Any, inputs: list[Any], structure: optree.PyTreeSpec) -> Tensor:
    def compute(places: Tensor | None) -> list[Tensor]:
        return [(total.sums.values(None).sum() / total.divisor).view(1, 1)]

    learns = total.sums.needs_gradient
    form = Result(torch.Size(), total.dtype, learns, Reduction(compute, 1, learns), 0)
    return results_of(form, function, inputs, structure, is_alias=False)


def _changed_in_place(name: str, function: Any, args: tuple, kwargs: dict) -> Deferred | None:
    """Record only a change by a number, of logits that nothing else shares or was derived from."""
    target, *numbers = args
    if kwargs or not all(isinstance(number, int | float) for number in numbers):
        return None
    origin = target.origin
    if target.base is not None or origin.is_used or not isinstance(origin.form, Formula):
        return None
    if origin.form.learns != torch.is_grad_enabled() or origin.operation.learns != torch.is_grad_enabled():
        return None
    formula = operators.IN_PLACE[name](origin.form, *numbers)
    if formula is None:
        return None
    origin.form = formula
    origin.operation.function = functools.partial(_then, origin.operation.function, function, numbers)
    return target


def _then(first: Any, second: Any, numbers: list, /, *args: Any, **kwargs: Any) -> Tensor:
    return second(first(*args, **kwargs), *numbers)


@keeps_none
class _Mirror(torch.autograd.Function):
    """Gives a deferred tensor its node, whose backward runs the operator's own on whole tensors."""

    @staticmethod
    def forward(ctx: Any, origin: Origin, *inputs: Tensor) -> Deferred:
        ctx.origin = origin
        return Deferred(origin.form, origin.operation.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return None, *ctx.origin.gradients(grad, ctx.needs_input_grad[1:])


def _with_both_ways(values: Tensor, deferred: Deferred) -> Tensor:
    if not values.requires_grad:
        return values
    with grad_mode(True):
        return direct_apply(_BothWays)(deferred.origin, values, deferred)


@keeps_none
class _BothWays(torch.autograd.Function):
    """Passes a gradient on to the graph that has computed the values, or if it is needed there, to the mirrored one."""

    @staticmethod
    def forward(ctx: Any, origin: Origin, values: Tensor, deferred: Deferred) -> Tensor:
        ctx.origin = origin
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        if torch.is_grad_enabled() or any(origin.is_watched for origin in ctx.origin.lineage()):
            return None, None, grad
        return None, grad, None

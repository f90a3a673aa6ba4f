"""Keeps a call's weights like the script's own parameters: in `requires_grad`, hooks, marks and late writes."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fmpt._compat import accumulation_hooks, as_plain_tensors, gradient_hooks, has_gradient_hooks
from fmpt.attached.parameters import OWN_ATTRIBUTES, AttachedParameter, no_accumulation_hooks
from fmpt.attached.views.part import Part
from fmpt.errors import ModelError
from fmpt.model.binding import Binding
from fmpt.model.guards import nodes_behind
from fmpt.runtime.lazy.tensor import LazyTensor
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import ParamInfo

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

Pairs = Iterable[tuple[Any, int]]  # a script's parameter, and the number of its weight


class Mirrors:
    """What one call has passed from parameters to its weights. Those of a frozen companion take only marks."""

    def __init__(self, holder: "Holder", takes_gradients: bool) -> None:
        self._holder = holder
        self._takes_gradients = takes_gradients
        self._own_keys: dict[int, frozenset[str]] = {}  # by a weight's id, its attributes that are not marks
        self._hooked: dict[int, RemovableHandle] = {}
        self._thawed: dict[int, RemovableHandle] = {}  # weights that want a gradient, and have no bucket for one
        self._thawed_leaves: list[Tensor] = []

    def follow(self, binding: Binding, pairs: Pairs) -> None:
        """Make weights like their parameters, before they are used."""
        weights = binding.weights
        with as_plain_tensors():
            for parameter, number in pairs:
                if type(parameter) is not AttachedParameter:  # a 4-bit layer's
                    continue
                weight = weights[number]
                self._lend_marks(parameter, weight)
                if not self._takes_gradients:
                    continue
                if parameter.requires_grad != weight.requires_grad or has_gradient_hooks(parameter):
                    self._follow_autograd(binding, parameter, binding.layout.weights[number])
                if accumulation_hooks(parameter) > 1:
                    raise no_accumulation_hooks(parameter.fmpt_name)

    def pass_back(self, binding: Binding, pairs: Pairs) -> None:
        """Give parameters what a module's forward has set on their weights."""
        weights = binding.weights
        with as_plain_tensors():
            for parameter, number in pairs:
                if type(parameter) is not AttachedParameter:
                    continue
                weight = weights[number]
                self._return_marks(parameter, weight)
                if self._takes_gradients and parameter.requires_grad != weight.requires_grad:
                    parameter.requires_grad = weight.requires_grad
                    self._follow_autograd(binding, parameter, binding.layout.weights[number])

    def end_backward(self) -> None:
        """Free the gradients that autograd has left on thawed weights. Their hooks have passed them on."""
        with as_plain_tensors():
            for leaf in self._thawed_leaves:
                leaf.grad = None

    def close(self) -> None:
        """Take the hooks off the call's weights."""
        for handle in [*self._hooked.values(), *self._thawed.values()]:
            handle.remove()

    def _lend_marks(self, parameter: Tensor, weight: Tensor) -> None:
        attributes = vars(weight)
        if id(weight) not in self._own_keys:
            self._own_keys[id(weight)] = frozenset(attributes)
        attributes.update(vars(parameter))
        for key in OWN_ATTRIBUTES:
            del attributes[key]

    def _return_marks(self, parameter: Tensor, weight: Tensor) -> None:
        attributes = vars(weight)
        for key in attributes.keys() - self._own_keys[id(weight)]:
            vars(parameter)[key] = attributes[key]

    def _follow_autograd(self, binding: Binding, parameter: AttachedParameter, info: ParamInfo) -> None:
        weight = binding.weights[info.index]
        for part in binding.parts_of(info):
            part.requires_grad = parameter.requires_grad
        if not parameter.requires_grad:
            return
        if has_gradient_hooks(parameter) and id(weight) not in self._hooked:
            self._hooked[id(weight)] = _register(weight, functools.partial(_run_hooks, parameter))
        if info.index >= len(binding.layout.trained) and id(weight) not in self._thawed:
            self._thawed[id(weight)] = _register(weight, functools.partial(self._arrive, info.name))
            self._thawed_leaves += binding.parts_of(info)

    def _arrive(self, name: str, grad: Tensor) -> None:
        gradients = self._holder.gradients
        if gradients.scale_of_backward is not None:  # and not `torch.autograd.grad`
            gradients.add_local(name, grad)


def show_write(old: Binding, new: Binding, weight: ParamInfo, is_cast: bool, roots: list[Tensor]) -> None:
    """Give the parameter that an earlier forward has used the values that the script has written since.

    A weight that `is_cast` keeps the old ones, as plain autocast's copy does. One that is fetched anew cannot.
    """
    leaf = old.leaf(weight)
    if not is_cast and not is_fetched(leaf):
        _overwrite(leaf, new.leaf(weight).data)
    if not is_cast or not is_fetched(leaf):
        return
    for root in roots:
        if any(getattr(node, "variable", None) is leaf for node in nodes_behind(root)):
            raise ModelError(
                f"{weight.name} was changed between a forward and its backward, which needs the old values, and no "
                "rank has kept them. Change it after backward, or use zero=2."
            )


def show_write_at_once(binding: Binding, params: Flat, name: str) -> None:
    """Have the rest of a forward read what the script has just written to a parameter that it had kept."""
    leaf = binding.leaf(binding.layout.named[name])
    if is_fetched(leaf):
        return
    part = Part.of(params, name)
    if not part.is_whole:
        raise ModelError(f"{name} was changed in a module's forward, and is sharded. Change it outside forward.")
    _overwrite(leaf, part.read().view(leaf.shape))


def is_fetched(leaf: Tensor) -> bool:
    """Tell whether a call's weight has no memory of its own, and is fetched for each read."""
    return isinstance(leaf, LazyTensor) and not leaf.source.is_resident


def _overwrite(leaf: Tensor, values: Tensor) -> None:
    """As through a plain tensor's `.data`, of which autograd knows nothing."""
    if isinstance(leaf, LazyTensor):
        leaf.source.before_a_write()
        leaf = leaf.values()
    leaf.data.copy_(values)


def _register(weight: Any, hook: Any) -> RemovableHandle:
    """A split weight hooks its own part too, and gives the hook the whole gradient."""
    return getattr(weight, "hook_each_use", weight.register_hook)(hook)


def _run_hooks(parameter: AttachedParameter, grad: Tensor) -> Tensor:
    with as_plain_tensors():
        hooks = gradient_hooks(parameter)
        result = grad.to(parameter.dtype)
    for hook in hooks:
        changed = hook(result)
        if changed is not None:
            result = changed
    return result.to(grad.dtype)

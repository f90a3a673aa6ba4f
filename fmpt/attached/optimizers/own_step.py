"""The route that is faithful by construction: the script's own optimizer steps its own parameter objects.

For that long they are plain parameters over the fp32 masters, which are all-gathered where a rank has only a part.
"""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fmpt._compat import as_plain_tensors, step_without_hooks, version
from fmpt.attached.optimizers.buckets import full_tensors, meet_if_spread
from fmpt.errors import ConfigError
from fmpt.runtime.interrupts import uninterrupted
from fmpt.runtime.scopes import Scope
from fmpt.sharding.layout import masters
from fmpt.state import layout_of
from fmpt.step import health, update
from fmpt.step.grads import Grads, belonging_to, raw_sums
from fmpt.step.step import recipe_of

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder


class _Skipped(BaseException):
    """Unwinds the optimizer's `step` when its closure has given gradients that are not finite."""


class _Lent(NamedTuple):
    """A parameter while it is plain: what it was before, and what it was given."""

    kind: type
    data: Tensor
    grad: Tensor | None
    given_grad: Tensor | None
    grad_version: int


class OwnStep:
    """One call of an optimizer's `step`, for the model's weights `names`. `updating` is the scope of an update."""

    def __init__(self, holder: "Holder", names: Collection[str], kind: type, updating: Callable[[], Scope]) -> None:
        self.holder = holder
        self.updating = updating
        self.names = names
        self.kind = kind
        self.label = kind.__name__
        self.grads: Grads | None = None  # the last that the optimizer was given
        self._lent: dict[str, _Lent] = {}
        self._is_skipped = False
        self._losses: list[Any] = []

    @property
    def has_plain_parameters(self) -> bool:
        """Whether the optimizer's own code is running, and not its closure."""
        return bool(self._lent)

    def run(self, step: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Call `step`, unless the gradients are not finite, and count it as an update. Collective."""
        has_a_closure = True
        if args and callable(args[0]):
            args = (self._evaluating(args[0]), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs = kwargs | {"closure": self._evaluating(kwargs["closure"])}
        else:
            has_a_closure = False
        result = None
        try:
            if not has_a_closure or self._may_need_gradients_before_its_closure():
                self._lend()
            if has_a_closure or not self._is_skipped:
                result = step(*args, **kwargs)
        except _Skipped:
            result = self._losses[-1]
        finally:
            self._take_back()
        if self.grads is not None:  # the loss scale, the counters and the hooks go on, and the kernels write nothing
            unused = dataclasses.replace(self.grads, used=torch.zeros_like(self.grads.used))
            with self.updating():
                self.holder.update(belonging_to(self.holder.state, unused))
        return result

    def _may_need_gradients_before_its_closure(self) -> bool:
        """Those that the closure will add to are not summed early. Without plain parameters, it reads views."""
        if step_without_hooks(self.kind).__module__.startswith("torch.optim."):
            return False
        with self.holder.meeting(f"{self.label}.step") as vote:
            vote.submit(unsummed=self.holder.gradients.has_unsummed)
        return not vote.result.any("unsummed")

    def _evaluating(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def evaluate(*args: Any, **kwargs: Any) -> Any:
            self._take_back()
            self._losses.append(closure(*args, **kwargs))
            self._lend()
            if self._is_skipped and len(self._losses) == 1:
                raise _Skipped
            if self._is_skipped and layout_of(self.holder.state).policy.loss_scale is None:
                raise ConfigError(
                    f"The gradients overflowed fp16 in the middle of a step of {self.label}, which cannot be skipped "
                    'from there. Use amp="bf16" with an optimizer that calls its closure several times.'
                )
            return self._losses[-1]

        return evaluate

    @uninterrupted
    def _lend(self) -> None:
        """Make the parameters plain, with their masters and their adjusted gradients."""
        holder = self.holder
        trained = {name for name in holder.stored.master if name in self.names}  # others are reached through views
        grads = holder.gradients.take(trained)
        is_from_the_same_backward = grads is not None and self.grads is not None and grads.loss is self.grads.loss
        if not (self._is_skipped and is_from_the_same_backward):  # only the first `take` knows of a clamped overflow
            self.grads = grads
        if not holder.keywords["donate"]:
            holder.state = copy.deepcopy(holder.state)
        state = holder.state
        device = layout_of(state).device
        meet_if_spread(holder, f"{self.label}.step")
        holder.before_a_write()
        adjusted = dict(self._adjusted_gradients())
        values = {name: full.to(device) for name, full in full_tensors(state.master, trained)}
        with as_plain_tensors():
            for name, master in values.items():
                parameter = holder.weights.parameters[name]
                grad = adjusted.get(name)
                grad_version = 0 if grad is None else version(grad)
                kind = type(parameter)
                parameter.__class__ = nn.Parameter
                self._lent[name] = _Lent(kind, parameter.data, parameter.grad, grad, grad_version)
                _point(parameter, master, grad)

    def _adjusted_gradients(self) -> Iterator[tuple[str, Tensor]]:
        self._is_skipped = False
        if self.grads is None:
            return
        state = self.holder.state
        adjusted = update.skipped_unless_finite(recipe_of(self.holder.step).adjust(state, self.grads))
        if adjusted.lr is not self.grads.lr or health.counters(state).lr_factor != 1:
            raise ConfigError(
                f"{self.label} runs its own step, which cannot see state.lr_factor or a transform's rate. Change the "
                "rate in its param_groups instead."
            )
        self._is_skipped = bool(adjusted.skipped)
        used = {name for name, is_used in zip(state.master, adjusted.used.tolist(), strict=True) if is_used}
        layout = layout_of(state)
        is_unadjusted = adjusted.factor is self.grads.factor and raw_sums(adjusted) is raw_sums(self.grads)
        if is_unadjusted and not layout.is_spread:  # the script's own `.grad` serves, and needs no more memory
            for name in used:
                yield name, self.holder.weights.parameters[name].grad.float()
            return
        for name, full in full_tensors(raw_sums(adjusted), used):
            yield name, full.to(layout.device, torch.float32, copy=True).mul_(adjusted.factor)

    @uninterrupted
    def _take_back(self) -> None:
        """Put the new values into the state, and pass on what the optimizer has done to the gradients."""
        lent = self._lent
        self._lent = {}
        parameters = self.holder.weights.parameters
        values = {}
        grads = {}
        for name, before in lent.items():
            parameter = parameters[name]
            values[name] = parameter.data
            grad = parameter.grad
            if grad is not before.given_grad or (grad is not None and version(grad) != before.grad_version):
                grads[name] = grad
            _point(parameter, before.data, before.grad)
            parameter.__class__ = before.kind
        if values:
            self._write(values)
        dropped = [name for name, grad in grads.items() if grad is None]
        if dropped:
            self.holder.gradients.drop(dropped)
        for name, grad in grads.items():
            if grad is not None:
                parameters[name].grad = grad

    @torch.no_grad()
    def _write(self, values: dict[str, Tensor]) -> None:
        """Every rank has the whole of each weight, so none needs another."""
        state = self.holder.state
        layout = layout_of(state)
        for bucket in layout.trainable:
            stored = state.master.stored[bucket.index]
            is_in_place = False
            for weight in bucket.weights:
                if weight.name not in values:
                    continue
                full = values[weight.name]
                if not layout.is_spread and isinstance(stored, Tensor) and full.is_set_to(weight.within(stored)):
                    is_in_place = True
                else:
                    state.params.fill(weight, full.__getitem__)
                    state.master.fill(weight, full.__getitem__)
            if is_in_place:
                masters.round_into(state.params, state.master, bucket)
        self.holder.state = state  # which tells whatever shows its weights


def _point(parameter: Tensor, data: Tensor, grad: Tensor | None) -> None:
    parameter.grad = None
    parameter.data = data
    parameter.grad = grad

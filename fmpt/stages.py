"""The protocol between a step and its transforms: the stages, and the gradient that passes through them."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from fmpt.errors import ConfigError
from fmpt.schedules import describe
from fmpt.sharding.flat import Flat

Stage = Callable[..., Any]


@dataclass(frozen=True)
class Grads:
    """The gradient of the whole batch's mean loss, which is `sums * factor`. The other tensors are 0-d or flags."""

    _sums: Flat  # as the kernels take them: 16-bit where they hold one 16-bit term
    factor: Tensor
    norm: Tensor
    used: Tensor  # for each trainable weight, whether any rank gave it a gradient
    finite: Tensor
    skipped: Tensor  # not finite, or the batch weighs nothing
    lr: Tensor

    @functools.cached_property
    def sums(self) -> Flat:
        """In fp32, laid out like `state.master`."""
        return Flat(self._sums.layout, "master", [total.float() for total in self._sums.buckets])

    def times(self, factor: Any) -> "Grads":
        """This gradient multiplied by a scalar, which touches no large buffer."""
        return replace(self, factor=self.factor * factor, norm=self.norm * abs(factor))

    def plus(self, values: Flat) -> "Grads":
        """This gradient with `values`, laid out like the masters, added. `norm` stays as it was."""
        pairs = zip(self.sums.buckets, values.buckets, strict=True)
        sums = [total * self.factor + value.to(total) for total, value in pairs]
        return replace(self, _sums=Flat(self.sums.layout, "master", sums), factor=self.factor.new_ones(()))


@dataclass(frozen=True, repr=False)
class Transform:
    """Wraps some of a step's stages. Each wrapper takes the `inner` stage first, then that stage's arguments.

    Transforms nest by (`depth`, `name`), the least outermost, so the order in which they are given does not matter.
    The built-in ones have negative depths. `settings` are shown in the step's `repr` and compared between ranks.
    """

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    depth: int = field(default=0, kw_only=True)

    layout: Stage | None = field(default=None, kw_only=True)  # (parts of the model, Policy) -> Policy
    init: Stage | None = field(default=None, kw_only=True)  # (State) -> State
    split: Stage | None = field(default=None, kw_only=True)  # (batch) -> list of microbatches
    forward: Stage | None = field(default=None, kw_only=True)  # (model, microbatch, *args) -> (loss, aux)
    block: Stage | None = field(default=None, kw_only=True)  # (Block, args, kwargs) -> output
    adjust: Stage | None = field(default=None, kw_only=True)  # (State, Grads) -> Grads
    update: Stage | None = field(default=None, kw_only=True)  # (State, Grads) -> State; void on a skip
    write: Stage | None = field(default=None, kw_only=True)  # (shards, Rule, Table) -> each index, once written
    finish: Stage | None = field(default=None, kw_only=True)  # (State, Grads) -> State; runs on a skip too

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={describe(value)}' for key, value in self.settings.items())})"


def nest(transforms: Iterable[Transform]) -> tuple[Transform, ...]:
    """The transforms, outermost first."""
    nested = tuple(sorted(transforms, key=lambda transform: (transform.depth, transform.name)))
    names = [transform.name for transform in nested]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"{name} was given twice, as a keyword or as a transform. Give it once.")
    return nested


def wrap(transforms: tuple[Transform, ...], name: str, plain: Stage) -> Stage:
    """The stage `name`: `plain` inside the wrappers of the nested `transforms`."""
    for transform in reversed(transforms):
        if wrapper := getattr(transform, name):
            plain = functools.partial(wrapper, plain)
    return plain

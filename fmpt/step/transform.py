"""The protocol between a step and its transforms: the hooks, and how wrappers nest around them."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, NamedTuple

from fmpt.errors import ConfigError, invalid, require_function, require_kind, require_number
from fmpt.schedules import describe

Hook = Callable[..., Any]


@dataclass(frozen=True, repr=False)
class Transform:
    """Wraps some of a step's hooks. Each wrapper takes the `inner` hook first, then that hook's arguments.

    Transforms nest by (`depth`, `name`), the least outermost, so the order in which they are given does not matter.
    The built-in ones have negative depths. `settings` are shown in the step's `repr` and compared between ranks.
    """

    name: str
    _: KW_ONLY
    settings: Mapping[str, Any] = field(default_factory=dict)
    depth: int = 0

    layout: Hook | None = None  # (index of the model, Policy) -> Policy
    init: Hook | None = None  # (State) -> State
    split: Hook | None = None  # (batch) -> list of microbatches
    forward: Hook | None = None  # (model, microbatch, *args) -> (loss, aux)
    block: Hook | None = None  # (Block, args, kwargs) -> output
    adjust: Hook | None = None  # (State, Grads) -> Grads
    update: Hook | None = None  # (State, Grads) -> State; void on a skip
    write: Hook | None = None  # (shards, Rule, Coefficients) -> each index, once written
    finish: Hook | None = None  # (State, Grads) -> State; runs on a skip too
    prepare: Hook | None = None  # (model, Layout) -> model; once for each working copy
    bind: Hook | None = None  # (Binding, each weight's values or None) -> the tensors that the model sees
    gradients: Hook | None = None  # (State, batch, *args) -> Grads
    reduce: Hook | None = None  # (GradientBucket) -> the GradientBucket to send
    regroup: Hook | None = None  # (index of the model, list of microbatches) -> list; sees `Microbatches` too
    _notes: list[str] = field(default_factory=list, init=False, compare=False)  # no result depends on them

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise invalid("name", self.name, "a word")
        require_kind("settings", self.settings, Mapping, "a dict")
        require_number("depth", self.depth, least=-math.inf)
        for hook in fields(self):
            if hook.default is None and getattr(self, hook.name) is not None:
                require_function(hook.name, getattr(self, hook.name), "the inner hook and its arguments")

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={describe(value)}" for key, value in self.settings.items())
        return f"{self.name}({settings})"


def tell(transform: Transform, note: str) -> None:
    """Warn once that a transform could not do all its work, and keep that for the reports."""
    if note not in transform._notes:
        transform._notes.append(note)
        warnings.warn(note, stacklevel=2)


def notes_of(transforms: Iterable[Transform]) -> list[str]:
    return [note for transform in transforms for note in transform._notes]


def nest(transforms: Iterable[Transform]) -> tuple[Transform, ...]:
    """The transforms, outermost first."""
    nested = tuple(sorted(transforms, key=lambda transform: (transform.depth, transform.name)))
    names = [transform.name for transform in nested]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"{name} was given twice, as a keyword or as a transform. Give it once.")
    return nested


def wrappers(transforms: Iterable[Transform], name: str) -> tuple[Hook, ...]:
    """Those of the hook `name`."""
    return tuple(filter(None, (getattr(transform, name) for transform in transforms)))


def wrap(outermost_first: tuple[Hook, ...], plain: Hook) -> Hook:
    for wrapper in reversed(outermost_first):
        plain = functools.partial(wrapper, plain)
    return plain


class ModelHooks(NamedTuple):
    """The hooks that make a model run on a layout."""

    kind: tuple[Hook, ...]  # the wrappers of `prepare`; working copies of one kind are interchangeable
    prepare: Hook
    bind: Hook

"""The protocol between a step and its transforms: the hooks, their types, and how they nest."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, TypeVar, cast

from torch import Tensor

from fmpt.errors import ConfigError, invalid, require_function, require_kind, require_number
from fmpt.model.binding import Binding
from fmpt.model.blocks import Block
from fmpt.model.index import ModelIndex
from fmpt.model.runnable import Bound, Prepare
from fmpt.ops.operands import Coefficients, Rule, Update
from fmpt.optim.schedules import describe
from fmpt.runtime.scopes import Scope
from fmpt.sharding.collectives.grad_buffers import GradientBucket
from fmpt.sharding.layout.layout import Layout, Policy
from fmpt.state import State
from fmpt.step.grads import Grads

if TYPE_CHECKING:  # the passes run the hooks, so they import this file
    from fmpt.step.passes import Job, Passes

Inner = TypeVar("Inner", bound=Callable[..., Any])


class Context(NamedTuple):
    """One call of the model, as the `context` hook sees it."""

    bound: Sequence[Bound]  # the call's own state, and then those among its arguments
    forward_scope: Callable[[], Scope]  # is entered around each forward pass, and not around backward
    block_scope: Callable[[], Scope]  # is entered around all passes, once the blocks go through the `block` hooks


# What a hook is given as `inner`, in the order of a step.
MakePolicy = Callable[[ModelIndex | None, Policy], Policy]
Init = Callable[[State], State]
Gradients = Callable[Concatenate[State, Any, ...], Grads]
Split = Callable[[Any], list[Any]]
Regroup = Callable[[ModelIndex, Sequence[Any]], list[Any]]
RunPasses = Callable[["Job"], "Passes"]
Bind = Callable[[Binding, Sequence[Tensor] | None], list[Tensor]]
RunInContext = Callable[[Context], None]
Forward = Callable[Concatenate[Any, Any, ...], tuple[Tensor, Any]]
RunBlock = Callable[[Block, tuple, dict], Any]
Reduce = Callable[[GradientBucket], GradientBucket]
Adjust = Callable[[State, Grads], Grads]
NextState = Callable[[State, Grads], State]
Write = Callable[[Iterable[Update], Rule, Coefficients], Iterator[int]]

ContextHook = Callable[[RunInContext, Context], None]
PrepareHook = Callable[[Prepare, Any, Layout], Any]


@dataclass(frozen=True, repr=False)
class Transform:
    """Changes a step through hooks. Each hook takes the `inner` function first, and then that function's arguments.

    Transforms nest by (`depth`, `name`), the least outermost, so the order in which they are given does not matter.
    The built-in ones have negative depths. `settings` are shown in the step's `repr` and compared between ranks.
    docs/writing-a-transform.md says when each hook runs.
    """

    name: str
    _: KW_ONLY
    settings: Mapping[str, Any] = field(default_factory=dict)
    depth: int = 0
    layout: Callable[[MakePolicy, ModelIndex | None, Policy], Policy] | None = None
    init: Callable[[Init, State], State] | None = None
    prepare: PrepareHook | None = None
    gradients: Callable[Concatenate[Gradients, State, Any, ...], Grads] | None = None
    split: Callable[[Split, Any], list[Any]] | None = None
    regroup: Callable[[Regroup, ModelIndex, list[Any]], list[Any]] | None = None
    rearrange: Callable[[Regroup, ModelIndex, Sequence[Any]], list[Any]] | None = None
    schedule: Callable[[RunPasses, "Job"], "Passes"] | None = None
    bind: Callable[[Bind, Binding, Sequence[Tensor] | None], list[Tensor]] | None = None
    context: ContextHook | None = None
    forward: Callable[Concatenate[Forward, Any, Any, ...], tuple[Tensor, Any]] | None = None
    block: Callable[[RunBlock, Block, tuple, dict], Any] | None = None
    reduce: Callable[[Reduce, GradientBucket], GradientBucket] | None = None
    adjust: Callable[[Adjust, State, Grads], Grads] | None = None
    update: Callable[[NextState, State, Grads], State] | None = None
    write: Callable[[Write, Iterable[Update], Rule, Coefficients], Iterator[int]] | None = None
    finish: Callable[[NextState, State, Grads], State] | None = None
    _notes: list[str] = field(default_factory=list, init=False, compare=False)  # no result depends on them
    _remarks: dict[str, str] = field(default_factory=dict, init=False, compare=False)  # by topic

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise invalid("name", self.name, "a word")
        require_kind("settings", self.settings, Mapping, "a dict")
        require_number("depth", self.depth, least=-math.inf)
        for name in HOOKS:
            if getattr(self, name) is not None:
                require_function(name, getattr(self, name), "`inner` and its arguments")

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={describe(value)}" for key, value in self.settings.items())
        return f"{self.name}({settings})"


class QuietTransform(Transform):
    """A transform that every step has. It has no row in the step's report, only its remarks."""


HOOKS = tuple(each.name for each in fields(Transform) if each.default is None)


class ModelHooks(NamedTuple):
    """The hooks that a model needs to run on a layout. The layout carries them, for calls that have no step."""

    kind: tuple[PrepareHook, ...]  # working copies that the same hooks have prepared are interchangeable
    prepare: Prepare
    bind: Bind
    context: tuple[ContextHook, ...]


def tell(transform: Transform, note: str) -> None:
    """Warn once that a transform could not do all its work, and keep that for the reports."""
    if note not in transform._notes:
        transform._notes.append(note)
        warnings.warn(note, stacklevel=2)


def remark(transform: Transform, topic: str, text: str) -> None:
    """Say in the step's report what a transform does, or why it does not. It replaces the last word on that topic."""
    transform._remarks[topic] = text


def remarks_of(transforms: Iterable[Transform]) -> list[str]:
    """List what the transforms have remarked."""
    return [text for transform in transforms for text in transform._remarks.values()]


def notes_of(transforms: Iterable[Transform]) -> list[str]:
    """List what the transforms have warned of so far."""
    return [note for transform in transforms for note in transform._notes]


def nest(transforms: Iterable[Transform]) -> tuple[Transform, ...]:
    """Sort the transforms, outermost first."""
    nested = tuple(sorted(transforms, key=lambda transform: (transform.depth, transform.name)))
    names = [transform.name for transform in nested]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"{name} was given twice, as a keyword or as a transform. Give it once.")
    return nested


def hooks_of(transforms: Iterable[Transform], name: str) -> tuple[Callable[..., Any], ...]:
    """Collect the transforms' hooks of one name."""
    return tuple(filter(None, (getattr(transform, name) for transform in transforms)))


def wrap(outermost_first: Sequence[Callable[..., Any]], plain: Inner) -> Inner:
    """Put a plain function inside hooks. Each gets the next as `inner`."""
    for hook in reversed(outermost_first):
        plain = cast(Inner, functools.partial(hook, plain))
    return plain

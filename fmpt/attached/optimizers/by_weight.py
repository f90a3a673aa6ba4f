"""The route that keeps any other class's state sharded: a copy of the script's optimizer steps each weight by itself.

The copy has the weight's own group, and the weight has its marks. That is faithful only if `step` reads and changes
nothing else, which trial steps must show.
"""

import copy
import enum
import functools
from collections.abc import Callable, Collection, Mapping
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from fmpt import optim
from fmpt._compat import step_without_hooks
from fmpt.attached.optimizers.groups import Group, own_attributes, setting, with_groups
from fmpt.attached.optimizers.routes import Field, Fields, Route, with_any_rate
from fmpt.errors import ConfigError, listing
from fmpt.optim.from_torch import Memory, Stepper

_SIMPLE = Number | str | enum.Enum | torch.dtype | torch.device | None


class Unsuited(ConfigError):
    """An optimizer cannot be run one weight at a time. The message says why, in a clause."""


def routes(
    optimizer: torch.optim.Optimizer, numbers: Mapping[str, int], parameters: Mapping[str, Tensor]
) -> dict[str, Route]:
    """Give a route for each weight in `numbers`, which has its group, or raise `Unsuited`."""
    _require_a_step_of_its_own(type(optimizer))
    _require_simple_values(optimizer, set(map(id, parameters.values())))
    copiers = {name: functools.partial(_copy, optimizer, numbers[name], parameters[name]) for name in numbers}
    kinds = {name: f"{numbers[name]} {_kind_of_marks(parameters[name])}" for name in numbers}
    settings = {
        "lr": setting(optimizer, numbers, "lr"),
        "kind": lambda name, shape: kinds[name],  # weights of one kind and shape share their trials
        "copier": lambda name, shape: lambda step: copiers[name],
    }
    stepper = Stepper(type(optimizer), _made, settings)
    part = optim.Optimizer(type(optimizer).__name__, stepper.update, settings=settings, slots=stepper.slots)
    part = with_any_rate(part)
    found = {}
    for name in numbers:
        shape = parameters[name].shape
        try:
            stepper.require_independent_weights(len(shape), name)
            memory = stepper.memory(shape, name)
        except Exception as error:  # whatever the class raises, it may still step the real weights
            raise Unsuited(_cause(error)) from error
        found[name] = Route(part, _fields(memory))
    return found


def _cause(error: BaseException) -> str:
    cause = error.__cause__ or error
    if isinstance(cause, Unsuited):
        return str(cause)
    if isinstance(cause, ConfigError):
        return "it shares a statistic between weights, or changes the form of its state"
    return f"a trial step on one weight raises {cause!r:.200}"


def _require_a_step_of_its_own(kind: type[torch.optim.Optimizer]) -> None:
    """What a step does beside its arithmetic, such as logging, would happen once for each weight."""
    step = step_without_hooks(kind)
    for base in kind.__mro__:
        if not issubclass(base, torch.optim.Optimizer) or base is torch.optim.Optimizer:
            continue
        if step_without_hooks(base) not in (step, step_without_hooks(torch.optim.Optimizer)):
            raise Unsuited(f"it overrides the step of {base.__name__}")
    while hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    if captured := set(step.__code__.co_freevars) - {"__class__"}:
        raise Unsuited(f"its step uses {listing(sorted(captured))} of an enclosing function")


def _require_simple_values(optimizer: torch.optim.Optimizer, ids: Collection[int]) -> None:
    """Anything else may tell weights apart by their identity, or hold state."""

    def is_simple(value: Any) -> bool:
        if type(value) in (tuple, list):
            return all(map(is_simple, value))
        return isinstance(value, _SIMPLE) and not (type(value) is int and value in ids)

    for key, value in own_attributes(optimizer).items():
        if key != "defaults" and not is_simple(value):
            raise Unsuited(f"it keeps a {type(value).__name__} as its attribute {key}")
    for group in optimizer.param_groups:
        for key, value in _settings(group).items():
            if not is_simple(value):
                raise Unsuited(f"it keeps a {type(value).__name__} as {key!r} of a group")


def _settings(group: Group) -> Group:
    found = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    if isinstance(found.get("lr"), Tensor):
        found["lr"] = found["lr"].item()
    return found


def _marks(parameter: Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(parameter).items() if not key.startswith("fmpt_")}


def _kind_of_marks(parameter: Tensor) -> str:
    kinds = []
    for key, value in _marks(parameter).items():
        kinds.append((key, value if isinstance(value, _SIMPLE) else id(value)))
    return repr(kinds)


def _fields(memory: Memory) -> Fields:
    fields = {}
    for path, example, (name, slot) in zip(
        memory.structure.paths(), memory.examples, memory.slots.items(), strict=True
    ):
        if len(path) > 2:
            raise Unsuited(f"it keeps a container as {path[1]!r} of its state")
        kind = example.device if isinstance(example, Tensor) else type(example)
        fields[path[1]] = Field(name, slot.shape, kind)
    if len(fields) != memory.structure.child(0).num_children:
        raise Unsuited("it keeps None or an empty container in its state")
    return fields


def _made(weights: list[nn.Parameter], lr: float, kind: str, copier: Callable[..., Any]) -> torch.optim.Optimizer:
    return copier(weights, lr)


def _copy(
    optimizer: torch.optim.Optimizer, number: int, parameter: Tensor, weights: list[nn.Parameter], lr: float
) -> torch.optim.Optimizer:
    """Make a copy in which `weights` stand for `parameter`, of the group `number`. The other groups are empty."""
    groups: list[Group] = [_settings(group) | {"params": []} for group in optimizer.param_groups]
    own = groups[number]
    own["params"] = weights
    if own.get("lr") is not None:
        own["lr"] = lr
    script_group = optimizer.param_groups[number]
    if "param_names" in script_group:
        at = list(map(id, script_group["params"])).index(id(parameter))
        for group in groups:
            group["param_names"] = [script_group["param_names"][at]] * len(group["params"])
    for weight in weights:
        vars(weight).update(_marks(parameter))
    instance = with_groups(optimizer, groups)
    step = step_without_hooks(type(optimizer))
    if type(optimizer).__module__.startswith("torch.optim."):
        instance.step = functools.partial(step, instance)
    else:
        instance.step = functools.partial(_watched_step, step, instance, weights)
    return instance


def _watched_step(step: Callable[..., Any], instance: torch.optim.Optimizer, weights: list[nn.Parameter]) -> None:
    """Step, and refuse whatever would be lost with the copy. The script's closure has been evaluated once already."""

    def beside_the_state() -> dict[str, Any]:
        return {
            "its attributes": copy.deepcopy(own_attributes(instance)),
            "its groups": copy.deepcopy(list(map(_settings, instance.param_groups))),
            "the marks on a weight": [{key: id(mark) for key, mark in vars(each).items()} for each in weights],
            "the keys of its state": instance.state.keys() | weights,
        }

    def closure() -> object:
        losses.append(object())
        return losses[-1]

    losses: list[object] = []
    before = beside_the_state()
    step(instance, closure)
    name = type(instance).__name__
    for what, after in beside_the_state().items():
        if after != before[what]:
            raise Unsuited(f"the step of {name} changes {what}")
    if len(losses) != 1:
        raise Unsuited(f"the step of {name} does not call its closure once")

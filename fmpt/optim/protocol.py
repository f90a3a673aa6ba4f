"""What an optimizer is: its settings, the slots that it keeps for each weight, and its update of one weight."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch

from fmpt.errors import ConfigError, invalid, require_count, require_function, require_kind, require_number
from fmpt.ops.codecs import MOMENTS
from fmpt.optim.schedules import describe

Shape = tuple[int, ...]
Setting = Any  # a value, a function of the step, or a function of a weight's name and shape that gives either
Check = Callable[[str, Any], object]  # takes the name of a setting and a value, and raises if that is not valid
COUNT = "count"
WHOLE = "whole"
RESERVED = COUNT, WHOLE  # keys of `state.opt_state` that are no slot's


@dataclass(frozen=True)
class Slot:
    """A tensor that an optimizer keeps for a weight. It starts at zero.

    By default it is fp32, and shaped and sharded as the weight is. If it `holds` a "mean" of gradients or their
    "squares", `compact` stores it in 8 bits. Given a `shape`, it has that and `dtype`, and is whole on every rank.
    """

    holds: str | None = None
    shape: Shape | None = None
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if self.holds is not None and (not isinstance(self.holds, str) or self.holds not in MOMENTS):
            raise invalid("holds", self.holds, '"mean", "squares" or None')
        require_kind("shape", self.shape, tuple | None, "a tuple of lengths, or None for the weight's own")
        for length in self.shape or ():
            require_count("shape", length, least=0)
        if not isinstance(self.dtype, torch.dtype) or (self.shape is None and self.dtype != torch.float32):
            raise invalid("dtype", self.dtype, "a torch dtype, which is float32 for a slot without a shape")


Slots = Mapping[str, Slot]


class Named(NamedTuple):
    """A trainable weight, as optimizers are chosen for it."""

    names: tuple[str, ...]
    shape: torch.Size


@dataclass(frozen=True, repr=False, eq=False)
class Optimizer:
    """An update rule, with its settings and slots. docs/optimizers.md has the rules.

    `update(weight, **settings)` changes one weight's master and slots in place.
    `slots` is a dict of `Slot`s, or a function of a weight's name and shape that gives one. `settings` must have "lr".
    """

    name: str
    update: Callable[..., Any]
    _: KW_ONLY
    settings: Mapping[str, Setting]
    slots: Slots | Callable[[str, torch.Size], Slots] = field(default_factory=dict)
    lr_scale: Setting = 1
    checks: Mapping[str, Check] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise invalid("name", self.name, "a word")
        require_function("update", self.update, "a weight and the settings")
        if not isinstance(self.settings, Mapping) or "lr" not in self.settings:
            raise invalid("settings", self.settings, 'a dict that has "lr"')
        if not isinstance(self.checks, Mapping) or not all(map(callable, self.checks.values())):
            raise invalid("checks", self.checks, "a dict of functions of a setting's name and value")
        if not callable(self.slots):
            _require_slots(self.slots)
        for key, value in self.all_settings.items():
            if not varies(value):
                self.check(key, key, value)

    @property
    def all_settings(self) -> dict[str, Setting]:
        """The settings, with "lr_scale"."""
        return {**self.settings, "lr_scale": self.lr_scale}

    def check(self, key: str, label: str, value: Any) -> None:
        """Refuse a value that the setting `key` cannot have. The message calls it `label`."""
        if key in self.checks:
            self.checks[key](label, value)
        elif key in ("lr", "lr_scale"):
            require_number(label, value)

    def slots_of(self, weight: Named) -> Slots:
        """Give the slots that are kept for one weight."""
        if callable(self.slots):
            return _require_slots(self.slots(weight.names[0], weight.shape))
        return self.slots

    def share_out(self, weights: Sequence[Named]) -> Iterator[tuple["Optimizer", Sequence[Named]]]:
        """Give each optimizer that this one is made of, with its weights. The first one's rate is reported."""
        yield self, weights

    def __repr__(self) -> str:
        settings = self.settings if self.lr_scale == 1 else self.all_settings
        arguments = ", ".join(f"{key}={describe(value)}" for key, value in settings.items())
        return f"{self.name}({arguments})"


def require_optimizer(value: object, name: str = "optimizer") -> None:
    """Refuse what is not an `Optimizer`."""
    wanted = "one such as fmpt.optim.adamw(lr), fmpt.optim.sgd(lr) or fmpt.optim.from_torch(torch.optim.RAdam)"
    require_kind(name, value, Optimizer, wanted)


def varies(setting: Setting) -> bool:
    """Tell whether a setting is a function, or has one among its members."""
    return callable(setting) or (type(setting) in (tuple, list) and any(map(callable, setting)))


def is_by_weight(key: str, setting: Setting) -> bool:
    """Tell whether a setting is a function of a weight's name and shape, and not of the step, by its arguments."""
    if not callable(setting):
        return False
    if key in ("weight_decay", "lr_scale"):
        return _takes(setting, 2)
    return not _takes(setting, 1)


def has_one_by_weight(key: str, setting: Setting) -> bool:
    """Tell whether a setting, or a member of it, is a function of a weight's name and shape."""
    members = setting if type(setting) in (tuple, list) else [setting]
    return any(is_by_weight(key, member) for member in members)


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in that does not tell
        return True
    return True


def _require_slots(slots: Any) -> Slots:
    require_kind("slots", slots, Mapping, "a dict of fmpt.optim.Slot, or a function that gives one")
    for key, slot in slots.items():
        require_kind(f"slots[{key!r}]", slot, Slot, "an fmpt.optim.Slot")
        if not isinstance(key, str) or (slot.shape is None and key in RESERVED):
            raise ConfigError(f"slots has the key {key!r}. Use a word other than {COUNT!r} and {WHOLE!r}.")
    return slots

"""An optimizer's settings for each of its weights, at any step."""

from collections.abc import Sequence
from typing import Any

from fmpt.optim.protocol import Optimizer, Setting, has_one_by_weight, is_by_weight, varies
from fmpt.sharding.layout.layout import ParamInfo

Row = dict[str, Any]


class Settings:
    """One optimizer's settings by weight. Equal ones share a row, so that a schedule is called once for them all."""

    def __init__(self, optimizer: Optimizer, weights: Sequence[ParamInfo]) -> None:
        self.optimizer = optimizer
        self.row_of: dict[int, int] = {}  # by the weight's index
        self._rows: list[Row] = []
        places: dict[tuple, int] = {}
        differing = {key: value for key, value in optimizer.all_settings.items() if has_one_by_weight(key, value)}
        for weight in weights:
            own = {key: self._for_weight(key, value, weight) for key, value in differing.items()}
            identity = tuple(map(_identity, own.values()))
            if identity not in places:
                places[identity] = len(self._rows)
                self._rows.append(optimizer.all_settings | own)
            self.row_of[weight.index] = places[identity]
        rates = {_identity(row["lr"]): row["lr"] for row in self._rows}
        self._rates = list(rates.values())
        self.are_fixed = True  # but for one rate that all weights share
        for row in self._rows:
            for key, value in row.items():
                is_the_shared_rate = key == "lr" and len(rates) == 1
                if varies(value) and not is_the_shared_rate:
                    self.are_fixed = False

    def rate(self, step: int) -> float:
        """Give the "lr" of the largest magnitude at `step`."""
        return max((float(self._at("lr", rate, step)) for rate in self._rates), key=abs)

    def rows(self, step: int) -> list[Row]:
        """Give the rows at `step`, without "lr". Each "lr_scale" is what `rate` must be multiplied by."""
        largest = self.rate(step) if len(self._rates) > 1 else None
        rows = []
        for given in self._rows:
            row = {key: self._at(key, value, step) for key, value in given.items() if key != "lr"}
            if largest:
                row["lr_scale"] *= self._at("lr", given["lr"], step) / largest
            rows.append(row)
        return rows

    def _for_weight(self, key: str, setting: Setting, weight: ParamInfo) -> Setting:
        value = by_weight(key, setting, weight)
        if not varies(value):
            self.optimizer.check(key, f"{key}({weight.name!r}, ...)", value)
        return value

    def _at(self, key: str, setting: Setting, step: int) -> Any:
        if not varies(setting):
            return setting
        value = at_step(setting, step)
        if key == "lr" and type(value) is int:
            value = float(value)
        self.optimizer.check(key, f"{key}({step})", value)
        return value


def by_weight(key: str, setting: Setting, weight: ParamInfo) -> Setting:
    """Give what the setting `key` is for one weight: a value, or a schedule."""
    if type(setting) in (tuple, list):
        return tuple(by_weight(key, member, weight) for member in setting)
    if is_by_weight(key, setting):
        return setting(weight.name, weight.size)
    return setting


def at_step(setting: Setting, step: int) -> Any:
    """Give the value of one weight's setting at `step`."""
    if type(setting) in (tuple, list):
        return tuple(at_step(member, step) for member in setting)
    value = setting(step) if callable(setting) else setting
    if getattr(value, "size", None) == 1 or getattr(value, "ndim", None) == 0:
        return value.item()
    return value


def _identity(setting: Setting) -> Any:
    if type(setting) in (tuple, list):
        return tuple(map(_identity, setting))
    if isinstance(setting, int | float | str):
        return setting
    return "object", id(setting)

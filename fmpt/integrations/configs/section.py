"""One mapping of a config file. It accounts for every key: each is read, ignored, refused, or an error."""

import contextlib
import fnmatch
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fmpt.errors import ConfigError, shown, suggestion
from fmpt.integrations.configs.python_syntax import Opaque

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a name",
    list: "a list of two numbers",
    dict: "a mapping",
}
_MOST_LISTED = 20
_FLAGS = dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True)
_FLAGS |= dict.fromkeys(["false", "f", "no", "n", "off", "0"], False)


@dataclass
class Findings:
    """What a whole file's sections have found."""

    auto: Mapping[str, Any]
    ignored: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    stated: dict[str, Any] = field(default_factory=dict)  # the values that were read, by dotted key, but for "auto"

    def settle(self) -> None:
        """Raise one error for all that is refused or missing."""
        problems = []
        if self.refused:
            more = f"; and {len(self.refused) - _MOST_LISTED} more" if len(self.refused) > _MOST_LISTED else ""
            problems.append(f"fmpt cannot honour {'; '.join(self.refused[:_MOST_LISTED])}{more}.")
        if self.missing:
            wanted = ", ".join(f"{key!r}: ..." for key in self.missing)
            problems.append(f'Some values are "auto". Supply them with auto={{{wanted}}}.')
        if problems:
            raise ConfigError(" ".join(problems))


class Section:
    """One mapping of a config, which remembers the keys that have been read."""

    def __init__(
        self, values: Mapping[str, Any], findings: Findings, path: str = "", quoted_flags: bool = False
    ) -> None:
        self.values = values
        self.findings = findings
        self.path = path
        self.quoted_flags = quoted_flags  # DeepSpeed reads "false" as false in some blocks, and as true in the others
        self.known: set[str] = set()

    def is_auto(self, key: str) -> bool:
        """Tell whether the value is "auto" and the caller has not supplied it."""
        return self.values.get(key) == "auto" and self.path + key not in self.findings.auto

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """Read the value of `key` as a `kind`. Whole floats such as 5e8 count as integers."""
        self.known.add(key)
        value = self.values.get(key)
        if self.is_auto(key):
            self.findings.missing.append(self.path + key)
            return default
        if value == "auto":
            value = self.findings.auto[self.path + key]
        if value is None:
            return default
        value = self._checked(key, self._unquoted(value, kind), kind)
        if self.values[key] != "auto":
            self.findings.stated[self.path + key] = value
        return value

    def _checked(self, key: str, value: Any, kind: type) -> Any:
        number = type(value) in (int, float) and abs(value) < 1e300 and math.isfinite(value)
        if number and (kind is float or (kind is int and value == int(value))):
            return kind(value)
        if kind is list and isinstance(value, list | tuple) and len(value) == 2:
            return [self._unquoted(item, float) for item in value]
        if kind in (bool, str, dict) and isinstance(value, kind):
            return value
        if kind is float and type(value) is float and not math.isfinite(value):
            raise ConfigError(f"{self.path}{key} is {value}. It must be a number that is finite.")
        quoted = ", without quotes" if kind is bool and _as_flag(value) is not None else ""
        written = repr(value) if isinstance(value, Opaque) else shown(value)
        raise ConfigError(f"{self.path}{key} is {written}. It must be {_KINDS[kind]}{quoted}.")

    def section(self, key: str, quoted_flags: bool = False) -> "Section":
        """Read the mapping at `key`, which is empty if the file has none."""
        values = self.get(key, dict, {})
        return Section(values, self.findings, f"{self.path}{key}.", quoted_flags or self.quoted_flags)

    def _unquoted(self, value: Any, kind: type) -> Any:
        if kind is bool and self.quoted_flags and _as_flag(value) is not None:
            return _as_flag(value)
        if kind in (int, float) and isinstance(value, str):
            with contextlib.suppress(ValueError):
                return float(value)
        return value

    def refuse(self, key: str, why: str) -> None:
        """Note that `key` cannot be honoured. `Findings.settle` raises the error."""
        self.known.add(key)
        self.findings.refused.append(f"{self.path}{key[:80]}: {why}")

    def close(self, ignore: str = "", refuse: str = "", strict: bool = True) -> None:
        """Account for the keys that were not read. `ignore` and `refuse` are patterns with spaces between them.

        Where it is not `strict`, an unknown key is ignored unless it looks like a known one misspelt.
        """
        patterns = [*ignore.split(), *refuse.split()]
        names = [*self.known, *(pattern for pattern in patterns if "*" not in pattern)]
        cutoff = 0.7 if strict else 0.85
        unread = [key for key in self.values if key not in self.known]
        for key in unread:
            if _among(key, refuse.split()):
                if _is_on(self._unquoted(self.values[key], bool)):
                    self.refuse(key, "it changes the mathematics or has no counterpart here, so remove it")
                    continue
            elif not _among(key, ignore.split()):
                hint = suggestion(key, names, cutoff)
                if strict or hint:
                    raise ConfigError(f"{self.path}{key[:80]} is not a known key.{hint or ' Remove it.'}")
            self.findings.ignored.append(self.path + key)


def _among(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)


def _as_flag(value: Any) -> bool | None:
    """Read a word or a digit as true or false, if it is one of those."""
    if type(value) is int and value in (0, 1):
        return bool(value)
    if type(value) is str:
        return _FLAGS.get(value[:6].lower())
    return None


def _is_on(value: Any) -> bool:
    """Tell whether a value, or any block in it, switches something on. A block that is shared is looked at once."""
    waiting = [value]
    seen = set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict) and "enabled" in value:
            is_on = bool(value["enabled"])
        elif isinstance(value, dict) and (blocks := [item for item in value.values() if isinstance(item, dict)]):
            waiting += blocks
            is_on = False
        else:
            is_on = bool(value)
        if is_on:
            return True
    return False

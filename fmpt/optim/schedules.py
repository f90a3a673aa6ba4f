"""What a schedule is, and those that `fmpt.schedules` offers."""

import bisect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fmpt.errors import ConfigError, invalid, require_count, require_number

Rate = float | Callable[[int], float]


@dataclass(frozen=True, repr=False)
class Schedule:
    """A function of the step that can say what it is."""

    text: str
    function: Callable[[int], float]

    def __call__(self, step: int) -> float:
        return self.function(int(step))

    def __repr__(self) -> str:
        return self.text


def value_at(rate: Rate, step: int) -> float:
    """Give a constant rate, or a schedule's at `step`."""
    if callable(rate):
        return float(rate(step))
    return float(rate)


def describe(value: Any) -> str:
    """Write a setting as text that is the same in every process."""
    if type(value) in (tuple, list) and any(map(callable, value)):
        return f"({', '.join(map(describe, value))})"
    if isinstance(value, Schedule) or not callable(value):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))


def linear(start: float, end: float, steps: int) -> Schedule:
    """Go in a straight line from `start` to `end`, which is reached at `steps` and kept.

    >>> [linear(1.0, 0.0, 4)(step) for step in (0, 1, 4, 9)]
    [1.0, 0.75, 0.0, 0.0]
    """
    _require(steps, start=start, end=end)
    return Schedule(f"linear({start}, {end}, {steps})", lambda step: start + (end - start) * min(step / steps, 1))


def cosine(start: float, steps: int, end: float = 0.0) -> Schedule:
    """Follow half a cosine wave from `start` to `end`, which is reached at `steps` and kept.

    >>> [cosine(1.0, 4)(step) for step in (0, 2, 4)]
    [1.0, 0.5, 0.0]
    """
    _require(steps, start=start, end=end)
    return Schedule(
        f"cosine({start}, {steps}, end={end})",
        lambda step: end + (start - end) * (1 + math.cos(math.pi * min(step / steps, 1))) / 2,
    )


def exponential(start: float, gamma: float, steps: int = 1) -> Schedule:
    """Multiply `start` smoothly by `gamma` every `steps` updates.

    >>> exponential(1.0, 0.5, steps=10)(20)
    0.25
    """
    _require(steps, start=start, gamma=gamma)
    return Schedule(f"exponential({start}, {gamma}, steps={steps})", lambda step: start * gamma ** (step / steps))


def warmup(then: Rate, steps: int, start: float = 0.0) -> Schedule:
    """Go linearly from `start` to where `then` begins, in `steps` updates. Then follow `then` from its step 0.

    >>> [warmup(linear(1.0, 0.0, 2), 2)(step) for step in range(5)]
    [0.0, 0.5, 1.0, 0.5, 0.0]
    """
    require_count("steps", steps, least=0)
    _require_rate("then", then)
    joined = join([linear(start, value_at(then, 0), max(steps, 1)), then], [steps])
    return Schedule(f"warmup({describe(then)}, {steps}, start={start})", joined)


def join(schedules: Sequence[Rate], boundaries: Sequence[int]) -> Schedule:
    """Follow the schedules in order, each from its own step 0. The later ones begin at the steps in `boundaries`.

    >>> [join([0.1, 0.01], [2])(step) for step in (1, 2)]
    [0.1, 0.01]
    """
    for name, given in (("schedules", schedules), ("boundaries", boundaries)):
        if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
            raise invalid(name, given, "a list")
    starts = [0, *boundaries]
    rates = list(schedules)
    for rate in rates:
        _require_rate("schedules", rate)
    for boundary in starts:
        require_number("boundaries", boundary)
    if len(starts) != len(rates) or starts != sorted(starts):
        raise ConfigError(f"join of {len(rates)} schedules needs {len(rates) - 1} rising boundaries, not {starts[1:]}.")

    def function(step: int) -> float:
        at = bisect.bisect_right(starts, step) - 1
        return value_at(rates[at], step - starts[at])

    return Schedule(f"join([{', '.join(map(describe, rates))}], {starts[1:]})", function)


def _require_rate(name: str, rate: object) -> None:
    if not callable(rate):
        require_number(name, rate)


def _require(steps: int, **numbers: float) -> None:
    require_count("steps", steps)
    for name, value in numbers.items():
        require_number(name, value)

"""An optimizer for each set of weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from fmpt.errors import ConfigError, invalid
from fmpt.model.blocks import is_at_or_below, no_match
from fmpt.optim.protocol import Named, Optimizer, require_optimizer
from fmpt.optim.schedules import describe

Pattern = str | Callable[[str, torch.Size], bool]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Partition(Optimizer):
    """An optimizer that is made of others, each for the weights of one pattern."""

    parts: Mapping[Pattern, Optimizer]
    default: Optimizer

    def share_out(self, weights: Sequence[Named]) -> Iterator[tuple[Optimizer, Sequence[Named]]]:
        """Give each optimizer with its weights, `default` first. Refuse a pattern that gets none."""
        chosen: dict[Pattern | None, list[Named]] = {pattern: [] for pattern in (None, *self.parts)}
        for weight in weights:
            chosen[self._first_match(weight)].append(weight)
        for pattern, own in chosen.items():
            if own:
                optimizer = self.default if pattern is None else self.parts[pattern]
                yield from optimizer.share_out(own)
            elif pattern is not None:
                raise _idle(pattern, weights)

    def _first_match(self, weight: Named) -> Pattern | None:
        for pattern in self.parts:
            if _matches(weight, pattern):
                return pattern
        return None

    def __repr__(self) -> str:
        parts = ", ".join(f"{describe(pattern)}: {optimizer}" for pattern, optimizer in self.parts.items())
        return f"partition({{{parts}}}, {self.default})"


def partition(parts: Mapping[Pattern, Optimizer], default: Optimizer) -> Optimizer:
    """Give each weight the optimizer of the first pattern that names it or a module above it, or else `default`.

    A key may also be a function of a weight's name and shape. The rate that a step reports is that of `default`.
    """
    if not isinstance(parts, Mapping) or not all(isinstance(key, str) or callable(key) for key in parts) or not parts:
        raise invalid("parts", parts, 'a dict of patterns and optimizers, such as {"*proj.weight": fmpt.optim.muon()}')
    for pattern, optimizer in parts.items():
        require_optimizer(optimizer, f"parts[{describe(pattern)}]")
    require_optimizer(default, "default")
    return Partition("partition", default.update, settings=default.settings, parts=dict(parts), default=default)


def _matches(weight: Named, pattern: Pattern) -> bool:
    if callable(pattern):
        return any(pattern(name, weight.shape) for name in weight.names)
    return any(is_at_or_below(name, pattern) for name in weight.names)


def _idle(pattern: Pattern, weights: Sequence[Named]) -> ConfigError:
    if any(_matches(weight, pattern) for weight in weights):
        return ConfigError(f"partition: earlier patterns take every weight of {describe(pattern)}. Put it first.")
    names = [name for weight in weights for name in weight.names]
    text = pattern if isinstance(pattern, str) else describe(pattern)
    return no_match("partition", text, names, "that is trained")

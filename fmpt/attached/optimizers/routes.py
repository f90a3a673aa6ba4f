"""What the choice of an optimizer's route gives: for each weight, who updates it and how its state is kept."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fmpt.errors import require_number
from fmpt.optim.protocol import Named, Optimizer

STEP = "step"


class Field(NamedTuple):
    """One key of `optimizer.state[weight]`."""

    slot: str | None  # in `state.opt_state`. None is the weight's count of updates.
    shape: tuple[int, ...] | None = None  # None if it is laid out like the masters
    kind: type | torch.device | None = None  # of one with a shape: the type of a number, or the device of a tensor


Fields = Mapping[str, Field]


class Route(NamedTuple):
    """How the state updates one weight for a script's optimizer."""

    part: Optimizer
    fields: Fields


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ByName(Optimizer):
    """An optimizer that is made of others. `part_of` gives the one for a weight's name."""

    parts: Sequence[Optimizer]
    part_of: Callable[[str], Optimizer]

    def share_out(self, weights: Sequence[Named]) -> Iterator[tuple[Optimizer, Sequence[Named]]]:
        """Give each part that has weights, with those."""
        chosen: dict[Optimizer, list[Named]] = {part: [] for part in self.parts}
        for weight in weights:
            chosen[self.part_of(weight.names[0])].append(weight)
        for part, own in chosen.items():
            if own:
                yield part, own

    def __repr__(self) -> str:
        return ", ".join(map(repr, self.parts))


def with_any_rate(part: Optimizer) -> Optimizer:
    """Let the rate be negative, as torch does once an optimizer has been made."""
    require_finite = functools.partial(require_number, least=-math.inf)
    return replace(part, checks={**part.checks, "lr": require_finite, "lr_scale": require_finite})


def joined(parts: Mapping[str, Optimizer], others: Optimizer) -> Optimizer:
    """Make one optimizer of the `parts`, which go by weight. `others` is for any other weight."""
    everyone: Any = list(dict.fromkeys([*parts.values(), others]))
    return ByName(
        "by_name", others.update, settings=others.settings, parts=everyone, part_of=lambda name: parts.get(name, others)
    )

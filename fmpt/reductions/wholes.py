"""Gives one piece the whole batch's totals, with the gradient that is this piece's to pass on.

Every piece's backward starts from its `share` of the batch, so a weight that is used after a total counts once.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmpt.reductions.sources import EarlierPasses, Source, WithOwnGradient
from fmpt.reductions.terms import How, Part


class Wholes:
    """The totals of the piece with this `number`."""

    def __init__(self, source: Source, number: int, share: float) -> None:
        self.source = source
        self.number = number
        self.share = share
        self.guessed: set[int] = set()  # the keys of totals that were not known
        self.fed_back: dict[int, Tensor] = {}  # each has one place in the graph, where all its gradient arrives
        self._totals: dict[int, Any] = {}

    def of(self, parts: Sequence[Part], feeds_back: bool) -> dict[int, Any]:
        """Give the totals of `parts`, by key. `feeds_back` says that the gradients differ between the pieces."""
        self._look_up([part for part in parts if part.key not in self._totals])
        return self.attached(parts, self._totals, feeds_back)

    def attached(self, parts: Sequence[Part], totals: dict[int, Any], feeds_back: bool) -> dict[int, Any]:
        """Give `totals`, with those that backward goes through attached to this piece's graph."""
        found = {part.key: totals[part.key] for part in parts}
        if not torch.is_grad_enabled():
            return found
        learning = [part for part in parts if part.learns]
        if feeds_back:
            found |= {part.key: self.fed_back[part.key] for part in learning if part.key in self.fed_back}
            learning = [part for part in learning if part.key not in self.fed_back]
        if not learning:
            return found
        plain = [Part(part.how, part.value.detach(), part.key) for part in learning]
        values = [found[part.key] for part in learning]
        backward = functools.partial(_gradients, self.source, self.number, self.share, plain, values, feeds_back)
        attached = WithOwnGradient.apply(backward, values, *(part.value for part in learning))
        for part, total in zip(learning, attached, strict=True):
            found[part.key] = total
            if feeds_back:
                self.fed_back[part.key] = total
        return found

    def _look_up(self, parts: list[Part]) -> None:
        if not parts:
            return
        self._totals |= self.source.totals(parts)
        for part in parts:
            if part.key not in self._totals:
                self.guessed.add(part.key)
                self._totals[part.key] = guess(part, self.share)


def guess(part: Part, share: float) -> Any:
    """Give the total that there would be if all pieces were like this one."""
    value = part.value
    if not isinstance(value, Tensor):
        return round(value / share, 6)
    value = value.detach()
    if part.how == How.ROWS and len(value):
        return value[torch.arange(round(len(value) / share), device=value.device) % len(value)]
    if part.how == How.SUM and share != 1:
        return (value / share).to(value.dtype)
    return value


def _gradients(
    source: Source,
    number: int,
    share: float,
    parts: list[Part],
    totals: list[Tensor],
    feeds_back: bool,
    gradients: Sequence[Tensor],
) -> list[Tensor]:
    """Turn this piece's gradients of the totals into the whole batch's gradients of its parts."""
    of_totals = {part.key: gradient / share for part, gradient in zip(parts, gradients, strict=True)}
    if feeds_back:
        own = [Part(How.SUM, gradient, part.key) for part, gradient in zip(parts, gradients, strict=True)]
        of_totals |= source.gradients(own)
    found = []
    for part, total in zip(parts, totals, strict=True):
        gradient = of_totals[part.key]
        if part.how == How.MAX:
            gradient = gradient * (part.value == total)
        elif part.how == How.ROWS:
            assert isinstance(source, EarlierPasses)
            gradient = gradient.narrow(0, source.start(part.key, number), len(part.value))
        found.append(gradient)
    return found

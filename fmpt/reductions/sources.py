"""Where a piece gets totals that it needs during forward, and their gradients during backward."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fmpt._compat import any_transform_is_on
from fmpt.errors import LossError
from fmpt.reductions.tally import Tally
from fmpt.reductions.terms import How, Part
from fmpt.sharding.comm.group import Group
from fmpt.sharding.comm.sequencer import Sequencer


class Source(Protocol):
    """The totals of one run over the pieces."""

    def totals(self, parts: Sequence[Part]) -> dict[int, Any]:
        """Give the totals of these parts, by key, as far as they are known."""

    def gradients(self, own: Sequence[Part]) -> dict[int, Any]:
        """Take this piece's parts of the gradients of some totals, and give their sums over all pieces."""


class EarlierPasses:
    """Gives what earlier passes over all pieces have added up. `seen` adds up this pass's gradients, for the next."""

    def __init__(self, values: Tally, gradients: Tally | None = None) -> None:
        self._values = values
        self._gradients = gradients or Tally(values.device)
        self.seen = Tally(values.device)

    def totals(self, parts: Sequence[Part]) -> dict[int, Any]:
        """Look up the totals."""
        found = {}
        for part in parts:
            total = self._values.totals.get(part.key)
            has_the_shape = getattr(total, "shape", ()) == getattr(part.value, "shape", ())
            if total is not None and (has_the_shape or part.how == How.ROWS):
                found[part.key] = total
        return found

    def gradients(self, own: Sequence[Part]) -> dict[int, Any]:
        """Note this piece's gradients, and look up the sums."""
        if torch.is_grad_enabled():
            raise LossError(
                "The loss differentiates through a statistic over rows by itself, as a gradient penalty through "
                "BatchNorm does. That needs one microbatch on every rank: join them, and use remat=True."
            )
        self.seen.add(own)
        return self._gradients.totals

    def start(self, key: int, piece: int) -> int:
        """Give the place of a piece's rows among those that were gathered."""
        return self._values.starts.get((key, piece), 0)


class OtherRanks:
    """Asks the other data ranks, which have one piece each and must be at the same place."""

    def __init__(self, sequencer: Sequencer, group: Group, device: torch.device) -> None:
        self._sequencer = sequencer
        self._group = group
        self._device = device

    def totals(self, parts: Sequence[Part]) -> dict[int, Any]:
        """All-reduce the parts."""
        if any_transform_is_on():
            raise LossError(
                "The loss needs a total over all ranks' rows inside torch.func's grad, vjp or the like, which cannot "
                "follow a collective. Use torch.autograd.grad(..., create_graph=True), or take the mean outside."
            )
        tally = Tally(self._device)
        tally.add(parts)
        forms = tally.forms()
        send = tally.exchange(self._group, forms)
        self._sequencer.meet(forms)
        with self._sequencer.committed(send):
            send()
        return tally.totals

    def gradients(self, own: Sequence[Part]) -> dict[int, Any]:
        """All-reduce the gradients, so that they can be differentiated again, as for a gradient penalty."""
        totals = self.totals(own)
        if not any(part.learns for part in own):
            return totals
        keys = [part.key for part in own]

        def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
            summed = self.gradients([Part(How.SUM, each, key) for each, key in zip(gradients, keys, strict=True)])
            return [summed[key] for key in keys]

        found = WithOwnGradient.apply(backward, [totals[key] for key in keys], *(part.value for part in own))
        return dict(zip(keys, found, strict=True))


class WithOwnGradient(torch.autograd.Function):
    """Gives totals in the place of the parts' values, and `backward(gradients)` as the gradients of those."""

    @staticmethod
    def forward(ctx: Any, backward: Any, totals: Sequence[Tensor], *values: Tensor) -> tuple[Tensor, ...]:
        """Give the totals."""
        ctx.function = backward
        return tuple(total.detach().clone() for total in totals)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple:
        """Give the parts' gradients."""
        return None, None, *ctx.function(gradients)

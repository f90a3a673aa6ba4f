"""Which of the classes this rank works on. Under tensor parallelism they stay split as the head's weight is."""

import torch
from torch import Tensor

from fmpt.sharding.tensor.layers import SplitWeight
from fmpt.sharding.tensor.split import Cut


class AllClasses:
    """Each method turns something that every rank of a grid has alike into this rank's part, or the reverse."""

    is_split = False
    first = 0

    def shared(self, inputs: Tensor) -> Tensor:
        return inputs

    def own(self, by_class: Tensor) -> Tensor:
        return by_class

    def joined(self, logits: Tensor) -> Tensor:
        return logits

    def combined(self, summary: Tensor) -> Tensor:
        return summary


class SplitClasses(AllClasses):
    is_split = True

    def __init__(self, weight: SplitWeight) -> None:
        self.grid, self.cut = weight.grid, weight.cuts[0]
        ((there, _),) = self.cut.runs(self.grid.mesh.cell[self.cut.axis])
        self.first, self.count = there.start, there.stop - there.start

    def shared(self, inputs: Tensor) -> Tensor:
        return self.grid.fan_out(inputs, self.cut.axis)

    def own(self, by_class: Tensor) -> Tensor:
        if isinstance(by_class, SplitWeight) and by_class.cuts.get(0) == self.cut:
            part = by_class.local()
            if 1 in by_class.cuts:
                part = self.grid.join(part, by_class.cuts[1])
        else:
            part = self.grid.take(by_class, self.cut)
        return part if len(part) == self.count else part[: self.count]  # without the padding

    def joined(self, logits: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(logits, (0, self.cut.length - self.count))
        return self.grid.join(padded, self.cut._replace(dim=1))

    def combined(self, summary: Tensor) -> Tensor:
        """The rows' summaries over all classes, from each rank's over its own."""
        everyones = self.grid.collective("stack", self.cut.axis, summary)
        total = everyones.sum(0)
        total[:, 0] = everyones[:, :, 0].logsumexp(0)
        return total


def classes_of(weight: Tensor) -> AllClasses:
    if isinstance(weight, SplitWeight) and _gives_each_rank_one_run(weight.cuts.get(0)):
        return SplitClasses(weight)
    return AllClasses()


def _gives_each_rank_one_run(cut: Cut | None) -> bool:
    return cut is not None and len(cut.sections) == 1 and cut.length * (cut.parts - 1) < cut.sections[0]

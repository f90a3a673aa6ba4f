"""How the ranks share out an output layer's classes. Under tensor parallelism they stay split, as its weight is."""

import itertools

import torch
from torch import Tensor

from fmpt.runtime.pool import recycled
from fmpt.sharding.collectives.grid import LinearMap
from fmpt.sharding.collectives.peers import Peers
from fmpt.sharding.collectives.split_weight import SplitWeight
from fmpt.sharding.layout.split import Cut
from fmpt.step.call import current


def classes_of(weight: Tensor) -> "AllClasses":
    """Choose how the ranks share out the classes of an output layer with this weight."""
    classes = AllClasses(len(weight))
    if isinstance(weight, SplitWeight) and _gives_each_rank_one_run(weight.cuts.get(0)):
        classes = SplitClasses(weight)
    call = current.get(None)
    if call is None or not 1 < call.layout.mesh.cp <= len(weight) // call.layout.mesh.tp // 2:
        return classes
    return PeersClasses(classes, Peers(call.layout.mesh, call.collectives.sequencer, weight.device))


def _gives_each_rank_one_run(cut: Cut | None) -> bool:
    return cut is not None and len(cut.sections) == 1 and cut.length * (cut.parts - 1) < cut.sections[0]


class AllClasses:
    """The classes of an output layer that is not split.

    Each method turns something that every rank of a grid has alike into this rank's part, or the reverse.
    """

    is_split = False
    first = 0

    def __init__(self, count: int) -> None:
        self.count = count

    def shared(self, inputs: Tensor) -> Tensor:
        """Give the inputs, for this rank to multiply by its classes' weights."""
        return inputs

    def own(self, by_class: Tensor) -> Tensor:
        """Give this rank's classes of a tensor that has a row for each class."""
        return by_class

    def joined(self, logits: Tensor) -> Tensor:
        """Give the logits of all classes, from this rank's."""
        return logits

    def among(self, whole: Tensor) -> Tensor:
        """Give this rank's columns of a matrix that has one for each class."""
        return whole

    def combined(self, summary: Tensor) -> Tensor:
        """Give the rows' summaries over all classes, from this rank's over its own."""
        return summary


class SplitClasses(AllClasses):
    """The classes of an output layer of which each rank holds one run."""

    is_split = True

    def __init__(self, weight: SplitWeight) -> None:
        self.grid = weight.grid
        self.cut = weight.cuts[0]
        ((there, _),) = self.cut.runs(self.grid.mesh.cell[self.cut.axis])
        self.first = there.start
        self.count = there.stop - there.start

    def shared(self, inputs: Tensor) -> Tensor:
        """Give the inputs, and all-reduce their gradient."""
        return self.grid.fan_out(inputs, self.cut.axis)

    def own(self, by_class: Tensor) -> Tensor:
        """Give this rank's classes, without the padding."""
        if isinstance(by_class, SplitWeight) and by_class.cuts.get(0) == self.cut:
            part = by_class.local()
            if 1 in by_class.cuts:
                part = self.grid.join(part, by_class.cuts[1])
        else:
            part = self.grid.take(by_class, self.cut)
        if len(part) == self.count:
            return part
        return part[: self.count]

    def joined(self, logits: Tensor) -> Tensor:
        """All-gather the ranks' logits."""
        padded = torch.nn.functional.pad(logits, (0, self.cut.length - self.count))
        return self.grid.join(padded, self.cut._replace(dim=1))

    def among(self, whole: Tensor) -> Tensor:
        """Give this rank's run of columns."""
        return whole.narrow(1, self.first, self.count)

    def combined(self, summary: Tensor) -> Tensor:
        """All-gather the ranks' summaries, and reduce them to one over all classes."""
        return _reduced(self.grid.collective("all_gather", self.cut.axis, summary))


class PeersClasses(AllClasses):
    """The classes that `outer` leaves to a rank, shared out with the ranks that have the same weights and rows.

    Sharing out the positions would leave some of those ranks with few labels.
    """

    is_split = True

    def __init__(self, outer: AllClasses, peers: Peers) -> None:
        self.outer = outer
        self.peers = peers
        self.starts = [outer.count * rank // peers.size for rank in range(peers.size + 1)]  # among those of `outer`
        self.start = self.starts[peers.rank]
        self.first = outer.first + self.start
        self.count = self.starts[peers.rank + 1] - self.start

    def shared(self, inputs: Tensor) -> Tensor:
        """Give the inputs, and all-reduce their gradient."""
        return LinearMap.apply(self.outer.shared(inputs), Tensor.detach, self._summed)

    def own(self, by_class: Tensor) -> Tensor:
        """Give this rank's classes. Their gradient is averaged later with the peers' zeros, so it is scaled up."""
        return LinearMap.apply(self.outer.own(by_class), self._own_run, self._among_zeros)

    def joined(self, logits: Tensor) -> Tensor:
        """All-gather the ranks' logits."""
        counts = [stop - start for start, stop in itertools.pairwise(self.starts)]
        padded = torch.nn.functional.pad(logits, (0, max(counts) - self.count))
        parts = [
            part[:, :count] for part, count in zip(self.peers.collective("all_gather", padded), counts, strict=True)
        ]
        return self.outer.joined(torch.cat(parts, 1))

    def among(self, whole: Tensor) -> Tensor:
        """Give this rank's run of columns."""
        return whole.narrow(1, self.first, self.count)

    def combined(self, summary: Tensor) -> Tensor:
        """All-gather the ranks' summaries, and reduce them to one over all classes."""
        return self.outer.combined(_reduced(self.peers.collective("all_gather", summary)))

    def _summed(self, grad: Tensor) -> Tensor:
        return self.peers.collective("sum", grad)

    def _own_run(self, by_class: Tensor) -> Tensor:
        return by_class.detach().narrow(0, self.start, self.count)

    def _among_zeros(self, grad: Tensor) -> Tensor:
        whole = recycled([self.outer.count, *grad.shape[1:]], grad).zero_()
        torch.mul(grad, self.peers.size, out=self._own_run(whole))
        return whole


def _reduced(summaries: Tensor) -> Tensor:
    total = summaries.sum(0)
    total[:, 0] = summaries[:, :, 0].logsumexp(0)
    return total

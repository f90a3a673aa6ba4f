"""The collectives of the *peers*, which are the ranks that share a row's positions.

Their gradients for a weight are averaged later, as those of data ranks are. So a tensor that all of them have alike has
the true gradient on each, and one that they share out has that times their number.
"""

from typing import Any

import torch
from torch import Tensor

from fmpt._compat import outside_function_modes
from fmpt.sharding.collectives.grid import Grid, LinearMap, Message
from fmpt.sharding.comm.mesh import CONTEXT, Mesh
from fmpt.sharding.comm.sequencer import Kind, Sequencer
from fmpt.sharding.comm.vote import PeerFailed


class Peers:
    """This rank and its peers, in one call."""

    def __init__(self, mesh: Mesh, sequencer: Sequencer, device: torch.device) -> None:
        self.size = mesh.cp
        self.rank = mesh.index(CONTEXT)
        self.sequencer = sequencer
        self._mesh = mesh
        self._device = device

    def collective(self, method: str, x: Tensor) -> Any:
        """Call a method of their group, at its place in the call's order and below autograd."""
        with self.sequencer.split(Message(method, CONTEXT, x.numel(), x.dtype, ()), Kind.EXCHANGE):
            return getattr(self._mesh.group(CONTEXT), method)(x)

    def fan_out(self, x: Tensor) -> Tensor:
        """Hand a tensor that all have alike to work that they share out."""
        return LinearMap.apply(x, Tensor.detach, self._mean)

    def mean(self, x: Tensor) -> Tensor:
        """Average a tensor over the peers."""
        return LinearMap.apply(x, self._mean, self._mean)

    def team_sum(self, values: Tensor) -> Tensor:
        """Add up over all ranks that run a block together, below autograd."""
        values = Grid(self._mesh, self.sequencer).total(values)
        if self.size > 1:
            values = self.collective("sum", values)
        return values

    def all_have(self, flag: bool) -> bool:
        """Tell whether all ranks that run a block together have this flag. On a GPU, the host waits."""
        with outside_function_modes():
            own = torch.tensor([1.0, flag], device=self._device)
            present, with_the_flag = self.team_sum(own).tolist()
        if present < self._mesh.team:  # one has joined with zeros, and will not remember the answer
            raise PeerFailed("another rank failed")
        return with_the_flag == present

    def _mean(self, x: Tensor) -> Tensor:
        return self.collective("sum", x / self.size)

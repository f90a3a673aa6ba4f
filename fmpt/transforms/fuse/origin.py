"""`Origin`: the very operators that a deferred tensor follows from, so that it can be made as plain PyTorch would."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor

from fmpt._compat import version
from fmpt.errors import LossError
from fmpt.runtime.scopes import autocast, grad_mode

deferring = contextvars.ContextVar("fmpt_deferring", default=True)


@contextlib.contextmanager
def not_deferring() -> Iterator[None]:
    """Have output layers give real logits: to make whole ones, or for a tool that must see every value."""
    token = deferring.set(False)
    try:
        yield
    finally:
        deferring.reset(token)


def autocast_dtype(device: torch.device) -> torch.dtype:
    """Give the dtype that autocast has now, or fp32 if it is off."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return torch.float32


@dataclass(eq=False)
class Operation:
    """One call of torch, with an `Origin` among its `leaves` for each argument that was deferred."""

    function: Callable[..., Any]
    leaves: list[Any]
    structure: optree.PyTreeSpec
    device: torch.device
    learns: bool
    autocast: torch.dtype
    versions: tuple[tuple[Tensor, int], ...] = ()  # of the arguments that are too large to copy

    @classmethod
    def now(cls, function: Any, leaves: list[Any], structure: optree.PyTreeSpec, device: torch.device) -> "Operation":
        """Note a call, to run later with gradients and autocast as they are now."""
        return cls(function, leaves, structure, device, torch.is_grad_enabled(), autocast_dtype(device))

    @property
    def parents(self) -> list["Origin"]:
        """The origins of its deferred arguments."""
        return [leaf for leaf in self.leaves if isinstance(leaf, Origin)]

    def require_unchanged(self) -> None:
        """Raise if an argument has been changed in place."""
        if any(version(tensor) != before for tensor, before in self.versions):
            raise LossError(
                "The output layer's weight was changed in place before its logits were read, which fuse puts off. "
                "Read them first, or build the step with fuse=False."
            )

    def run(self, leaves: list[Any]) -> Any:
        """Make the call, with real `leaves`."""
        self.require_unchanged()
        args, kwargs = self.structure.unflatten(leaves)
        with not_deferring(), grad_mode(self.learns), autocast(self.device, self.autocast):
            return self.function(*args, **kwargs)


class Origin:
    """How a deferred tensor comes about: by its `operation`, and by a `form` that needs no whole logits."""

    def __init__(self, operation: Operation, part: int | None, form: Any) -> None:
        self.operation = operation
        self.part = part  # of the operation's results, if it has several
        self.form = form
        self.parents = operation.parents
        self.depth: int = 1 + max((parent.depth for parent in self.parents), default=0)
        self.heads: frozenset[Operation] = frozenset().union(*(parent.heads for parent in self.parents))
        if not self.parents:
            self.heads = frozenset([operation])
        self.is_used = False  # by a later one
        self.is_bypassed = False  # by a result that was computed without its values
        self.is_watched = False  # its gradient has been asked for, so no gradient may bypass it

    def lineage(self) -> list["Origin"]:
        """List this one and all that it follows from, each after its parents."""
        found = {self: None}
        waiting = [self]
        while waiting:
            for parent in waiting.pop().parents:
                if parent not in found:
                    found[parent] = None
                    waiting.append(parent)
        return sorted(found, key=lambda origin: origin.depth)

    def picked(self, results: Any) -> Tensor:
        """Give this one's own among the results of its operation."""
        return results if self.part is None else results[self.part]

    def replayed(self, known: dict[Any, Any]) -> Tensor:
        """Make the real tensor, from whole logits. `known` has what is made already, and gets what is made now."""
        if self not in known:
            if self.operation not in known:
                known[self.operation] = self.operation.run(self._real_leaves(known))
            known[self] = self.picked(known[self.operation])
        return known[self]

    def gradients(self, grad: Tensor, needs: tuple[bool, ...]) -> list[Tensor | None]:
        """Run its operation's backward on real tensors. `needs` has a flag for each tensor and origin in its leaves."""
        create_graph = torch.is_grad_enabled()
        leaves = self._real_leaves({})
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        wanted = [at for at, needed in zip(places, needs, strict=True) if needed and leaves[at].requires_grad]
        with torch.enable_grad():
            for at in wanted:  # an alias keeps autograd from following one argument back to another
                leaves[at] = leaves[at].view_as(leaves[at])
        output = self.picked(self.operation.run(leaves))
        inputs = [leaves[at] for at in wanted]
        grads = torch.autograd.grad(output, inputs, grad, create_graph=create_graph, allow_unused=True)
        by_place = dict(zip(wanted, grads, strict=True))
        return [by_place.get(at) for at in places]

    def _real_leaves(self, known: dict[Any, Any]) -> list[Any]:
        return [leaf.replayed(known) if isinstance(leaf, Origin) else leaf for leaf in self.operation.leaves]

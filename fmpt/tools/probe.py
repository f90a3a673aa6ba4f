"""A transform that watches forward and backward for the first value that is not finite."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt._compat import next_node_number, node_number, own_children
from fmpt.model.graph import nodes_behind
from fmpt.runtime.batch import leaves
from fmpt.runtime.call import current
from fmpt.runtime.stages import Stage, Transform
from fmpt.sharding.zero.lazy import Lazy
from fmpt.tools.precision import INNERMOST

INPUT, FORWARD, BACKWARD = range(3)


class Fault(NamedTuple):
    phase: int
    microbatch: int
    where: str


def _worst(values: Any) -> int:
    """2 for NaN or +inf; 1 for -inf, which masks and log-probabilities hold on purpose; 0 if all are finite."""
    found = [
        x for _, x in leaves(values) if isinstance(x, Tensor) and x.is_floating_point() and not isinstance(x, Lazy)
    ]
    found = [x.detach().to_dense() for x in found]
    return 2 if any(not (x < torch.inf).all() for x in found) else int(any(x.isinf().any() for x in found))


class Probe:
    def __init__(self) -> None:
        self.faults: list[Fault] = []  # in the order in which they arose
        self.transform = Transform("fmpt.probe", depth=INNERMOST, forward=self._forward)

    def _forward(self, inner: Stage, model: Any, microbatch: Any, *args: Any) -> Any:
        call = current.get()
        trace = _Trace(call.microbatch, self.faults)
        for path, leaf in leaves(microbatch):
            trace.see(INPUT, path, _worst(leaf))
        with trace.watching(call.bound[0].copy.index.modules):
            loss, aux = inner(model, microbatch, *args)
        trace.see(FORWARD, "loss_fn, after the model", 2 * bool(_worst(loss)))
        trace.watch_backward(loss)
        return loss, aux


class _Trace:
    """One microbatch."""

    def __init__(self, number: int, faults: list[Fault]) -> None:
        self.number, self.faults = number, faults
        self.found = False
        self.suspect: Fault | None = None  # where -inf first appeared
        self.open: list[tuple[str, int, int]] = []  # running modules: name, first autograd node, the worst input
        self.spans: list[tuple[str, int, int]] = []  # finished ones, innermost first: name, and range of nodes

    def see(self, phase: int, where: str, worst: int, fed_minus_inf: bool = False) -> None:
        fault = Fault(phase, self.number, where)
        if worst == 2 and not self.found:
            self.found = True
            self.faults.append(self.suspect if fed_minus_inf and self.suspect else fault)
        elif worst == 1:
            self.suspect = self.suspect or fault

    @contextlib.contextmanager
    def watching(self, modules: dict[str, torch.nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module, name in {module: name for name, module in reversed(modules.items())}.items():
                label = f"{name or 'the model'} ({type(module).__name__})"
                stack.enter_context(
                    module.register_forward_pre_hook(functools.partial(self._enter, label), with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(self._leave))
            yield

    def _enter(self, label: str, module: Any, args: tuple, kwargs: dict) -> None:
        worst = _worst((args, kwargs))
        self.see(FORWARD, f"{self.open[-1][0] if self.open else 'loss_fn'}, before it calls {label}", worst)
        self.open.append((label, next_node_number(), worst))

    def _leave(self, module: Any, args: tuple, output: Any) -> None:
        label, first, fed = self.open.pop()
        self.spans.append((label, first, next_node_number()))
        self.see(FORWARD, label, _worst(output), fed == 1 and not own_children(module))

    def watch_backward(self, loss: Tensor) -> None:
        for node in nodes_behind(loss):
            number = node_number(node)
            owner = next((label for label, first, stop in self.spans if first <= number < stop), "loss_fn")
            node.register_hook(functools.partial(self._after_node, f"{node.name()} in {owner}"))

    def _after_node(self, where: str, produced: tuple, received: tuple) -> None:
        if not self.found:
            self.see(BACKWARD, where, 2 * bool(_worst(produced)))

"""`fmpt.diagnose`: replays a step, and watches forward and backward for the first value that is not finite."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt import optim
from fmpt._compat import next_node_number, node_number, own_children
from fmpt.errors import listing
from fmpt.model.guards import nodes_behind
from fmpt.report import Report
from fmpt.runtime.batch import leaves
from fmpt.runtime.lazy.tensor import LazyTensor
from fmpt.sharding.layout.flat import Flat
from fmpt.state import State, layout_of, require_state
from fmpt.step.call import current
from fmpt.step.grads import raw_sums
from fmpt.step.step import Step, recipe_of, variant
from fmpt.step.transform import Forward, Transform, notes_of
from fmpt.tools.precision import INNERMOST, in_precision
from fmpt.transforms.fuse.deferred import not_deferring

INPUT, FORWARD, BACKWARD = range(3)
_ADVICE = {
    "none": ("Every value is finite, so this step is applied.", "Nothing to do."),
    "empty": ("The batch weighs nothing, so the step is skipped.", "Check the labels, and the weight= function."),
    "weights": (
        "The state holds values that are not finite.",
        "Go back to an earlier state, with a lower rate or clip=.",
    ),
    "input": ("Bad data: an input is not finite.", "Clean or drop these rows. No loss scale can help."),
    "overflow": (
        "fp16 overflows here at any loss scale, and bf16 does not.",
        'Use amp="bf16", or keep the values here below 65,504: normalise the inputs, or compute this part in fp32.',
    ),
    "forward": (
        "The forward pass makes a value that is not finite, whatever the precision.",
        "Look there for a division by zero, the log or root of a negative number, or a mean over no rows.",
    ),
    "scale": (
        "The loss scale is too high: gradients overflow at {scale:g} and are finite at {usable:g}.",
        "A dynamic scale falls by itself, and a few such skips are normal. Lower init_scale, or a fixed loss_scale, "
        "to {usable:g}.",
    ),
    "gradient": (
        "The loss is finite but this derivative is not, at any loss scale.",
        "sqrt, log, a power, a norm or a division was given 0. Add a small epsilon there, or mask its input.",
    ),
}


class Fault(NamedTuple):
    phase: int
    microbatch: int
    where: str


def _worst(values: Any) -> int:
    """2 for NaN or +inf; 1 for -inf, which masks and log-probabilities hold on purpose; 0 if all are finite."""
    found = [
        x
        for _, x in leaves(values)
        if isinstance(x, Tensor) and x.is_floating_point() and not isinstance(x, LazyTensor)
    ]
    found = [x.detach().to_dense() for x in found]
    return 2 if any(not (x < torch.inf).all() for x in found) else int(any(x.isinf().any() for x in found))


class Probe:
    def __init__(self) -> None:
        self.faults: list[Fault] = []  # in the order in which they arose
        self.transform = Transform("fmpt.probe", depth=INNERMOST, forward=self._forward)

    def _forward(self, inner: Forward, model: Any, microbatch: Any, *args: Any) -> Any:
        call = current.get()
        trace = _Trace(call.microbatch, self.faults)
        for path, leaf in leaves(microbatch):
            trace.see(INPUT, path, _worst(leaf))
        with trace.watching(call.bound[0].runnable.index.modules):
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


@dataclass(frozen=True, repr=False, kw_only=True)
class Diagnosis(Report):
    ok: bool
    cause: str  # one of the keys of _ADVICE
    where: str | None
    rank: int | None
    microbatch: int | None
    underflow: float  # the share of gradient values that are zero in fp16 and not in bf16


class _Replay(NamedTuple):
    finite: bool
    weight: float
    fault: tuple[Fault, int] | None  # the first, and its rank
    sums: Flat


def diagnose(step: Step, state: State, batch: Any, *args: Any) -> Diagnosis:
    """Name the first place where a value of `step(state, batch, *args)` stops being finite, and why. Collective.

    The state is left as it was, also by a donating step. Under fp16 the step is replayed at lower scales and in bf16.
    """
    layout = layout_of(require_state(state, "fmpt.diagnose"))
    first = seen = _replay(step, state, batch, args)
    scale = usable = float(state.scaler.scale)
    while not seen.finite and usable > 1 and (seen.fault is None or seen.fault[0].phase == BACKWARD):
        usable = max(usable / 4, 1)
        seen = _replay(step, state.replace(scaler=state.scaler._replace(scale=torch.tensor(usable))), batch, args)
    fp32, underflow = None, 0.0
    if layout.policy.dtype == torch.float16 and first.weight:
        other = variant(step, [in_precision(torch.bfloat16)], optim.sgd(0))
        fp32 = _replay(other, other.init(state), batch, args)
        underflow = _lost(seen.sums, fp32.sums)

    spoilt = [name for name, part in itertools.chain(state.params.items(), state.buffers.items()) if part.isnan().any()]
    spoilt += [name for name, part in state.master.items() if part.isinf().any()]
    spoilt = layout.mesh.world.union(spoilt)
    cause, found = _cause(first, seen, fp32, bool(spoilt))
    fault, rank = found or (None, None)
    where = None
    if cause == "weights":
        where = listing(spoilt, 4)
    elif not first.finite:
        where = fault.where if fault else "the sum of the gradients"

    finding, remedy = (text.format(scale=scale, usable=usable) for text in _ADVICE[cause])
    rows = []
    if where:
        rows.append(("first non-finite", where))
    if fault:
        rows.append(("rank, microbatch", f"{rank}, {fault.microbatch}"))
    rows += [("computing in", layout.settings), ("loss scale", f"{scale:g}")]
    if fp32:
        rows.append(("underflow", f"{underflow:.2%} of gradient values are lost at scale {usable:g}"))
    if cause == "none" and underflow >= 0.05:
        remedy = 'Many gradients underflow. Raise the scale, or use amp="bf16".'
    microbatch = fault.microbatch if fault else None
    fields: dict[str, Any] = {"cause": cause, "where": where, "rank": rank, "microbatch": microbatch}
    return Diagnosis(
        finding,
        (),
        rows,
        [remedy, *notes_of(recipe_of(step).transforms)],
        ok=cause == "none",
        underflow=underflow,
        **fields,
    )


def _cause(first: _Replay, lowest: _Replay, fp32: _Replay | None, spoilt: bool) -> tuple[str, tuple[Fault, int] | None]:
    """From the step as it is, at the `lowest` scale that was tried, and in bf16. Also gives the fault to blame."""
    if first.finite:
        return "none" if first.weight else "empty", None
    if spoilt:
        return "weights", None
    found = lowest.fault
    if lowest.finite:
        found = first.fault
    elif fp32 and not fp32.finite:
        found = fp32.fault
    if found and found[0].phase == INPUT:
        return "input", found
    if lowest.finite:
        return "scale", found
    if fp32 and fp32.finite:
        return "overflow", found
    if found is None or found[0].phase == BACKWARD:
        return "gradient", found
    return "forward", found


def _replay(step: Step, state: State, batch: Any, args: tuple) -> _Replay:
    probe = Probe()
    with torch.compiler.set_stance("force_eager"), not_deferring():  # the probe must see each module's values
        grads = variant(step, [probe.transform]).gradients(state, batch, *args)
    found = layout_of(state).mesh.world.all_gather_object(min(probe.faults, default=None))
    faults = [(Fault(*fault), rank) for rank, fault in enumerate(found) if fault]
    first = min(faults, key=lambda fault: (fault[0][:2], fault[1]), default=None)
    return _Replay(bool(grads.finite), float(grads.weight), first, raw_sums(grads))


def _lost(half: Flat, fp32: Flat) -> float:
    pairs = list(zip(half.buckets, fp32.buckets, strict=True))
    lost = sum(int(((a == 0) & (b.abs() > 0)).sum()) for a, b in pairs)
    nonzero = sum(int((b.abs() > 0).sum()) for _, b in pairs)
    result = half.layout.mesh.world.all_reduce_host(lost=lost, nonzero=nonzero)
    return result.sum("lost") / max(result.sum("nonzero"), 1)

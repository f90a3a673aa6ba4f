"""`fmpt.diagnose`: replays a step, and watches forward and backward for the first value that is not finite."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt import optim
from fmpt._compat import next_node_number, node_number, own_children, without_function_mode
from fmpt.errors import listing
from fmpt.experts import load
from fmpt.experts.find import Experts, find_experts
from fmpt.model.guards import nodes_behind
from fmpt.reductions.terms import parts_behind
from fmpt.report import Report
from fmpt.runtime.lazy.tensor import LazyTensor
from fmpt.runtime.rows.leaves import leaves
from fmpt.runtime.scopes import without_compiler
from fmpt.sharding.layout.flat import Flat
from fmpt.state import State, layout_of, require_state, template_of
from fmpt.step.call import Call, current
from fmpt.step.grads import raw_sums, scale_of
from fmpt.step.step import Step, recipe_of, variant
from fmpt.step.transform import Forward, Transform, notes_of
from fmpt.tools.precision import INNERMOST, in_precision
from fmpt.transforms.fuse.origin import not_deferring

INPUT, FORWARD, BACKWARD = range(3)
# How bad a tensor's values are. Masks and log-probabilities hold -inf on purpose. _BAD is NaN or +inf.
_FINITE, _MINUS_INF, _BAD = range(3)
_ADVICE = {
    "none": ("Every value is finite, so this step is applied.", "Nothing to do."),
    "empty": (
        "The batch has no rows or no labels, so the step is skipped.",
        "Check the labels, and the weight= function.",
    ),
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


@dataclass(frozen=True, repr=False, kw_only=True)
class Diagnosis(Report):
    """What `fmpt.diagnose` found: where a value first stops being finite, and why."""

    ok: bool
    cause: str  # one of the keys of _ADVICE
    where: str | None
    rank: int | None
    microbatch: int | None
    underflow: float  # the share of gradient values that are zero in fp16 and not in bf16
    load: dict[str, list[int]]  # by layer of experts, the tokens that each has had


class Fault(NamedTuple):
    """The place where a value stopped being finite."""

    phase: int
    microbatch: int
    where: str


class _Found(NamedTuple):
    fault: Fault
    rank: int


class _Replay(NamedTuple):
    finite: bool
    weight: float
    found: _Found | None  # the first fault of all ranks
    sums: Flat
    scale: float
    load: dict[str, list[int]]


def diagnose(step: Step, state: State, batch: Any, *args: Any) -> Diagnosis:
    """Name the first place where a value of `step(state, batch, *args)` stops being finite, and why. Collective.

    The state is left as it was, also by a donating step. Under fp16 the step is replayed at lower scales and in bf16.
    For a mixture it also counts each expert's tokens.
    """
    layout = layout_of(require_state(state, "fmpt.diagnose"))
    first = lowest = _replay(step, state, batch, args)
    scale = usable = first.scale
    while not lowest.finite and usable > 1 and _is_after_forward(lowest.found):
        usable = max(usable / 4, 1)
        lowest = _replay(step, state.replace(scaler=state.scaler._replace(scale=torch.tensor(usable))), batch, args)
    in_bf16 = None
    underflow = 0.0
    if layout.policy.dtype == torch.float16 and first.weight:
        other = variant(step, [in_precision(torch.bfloat16)], optim.sgd(0))
        in_bf16 = _replay(other, other.init(state), batch, args)
        underflow = _lost(lowest.sums, in_bf16.sums)

    spoilt = [name for name, part in itertools.chain(state.params.items(), state.buffers.items()) if part.isnan().any()]
    spoilt += [name for name, part in state.master.items() if part.isinf().any()]
    spoilt = layout.mesh.world.union(spoilt)
    cause, found = _cause(first, lowest, in_bf16, bool(spoilt))
    where = rank = microbatch = None
    if found:
        where = found.fault.where
        rank = found.rank
        microbatch = found.fault.microbatch
    elif cause == "weights":
        where = listing(spoilt, 4)
    elif not first.finite:
        where = "the sum of the gradients"

    finding, remedy = (text.format(scale=scale, usable=usable) for text in _ADVICE[cause])
    rows = []
    if where:
        rows.append(("first non-finite", where))
    if found:
        rows.append(("rank, microbatch", f"{rank}, {microbatch}"))
    rows += [("computing in", layout.settings), ("loss scale", f"{scale:g}")]
    if in_bf16:
        rows.append(("underflow", f"{underflow:.2%} of gradient values are lost at scale {usable:g}"))
    rows += [(f"load of {name}", load.described(counts)) for name, counts in first.load.items()]
    if cause == "none" and underflow >= 0.05:
        remedy = 'Many gradients underflow. Raise the scale, or use amp="bf16".'
    return Diagnosis(
        finding,
        rows=rows,
        notes=[remedy, *notes_of(recipe_of(step).transforms)],
        ok=cause == "none",
        cause=cause,
        where=where,
        rank=rank,
        microbatch=microbatch,
        underflow=underflow,
        load=first.load,
    )


def _cause(first: _Replay, lowest: _Replay, in_bf16: _Replay | None, spoilt: bool) -> tuple[str, _Found | None]:
    """Give the cause and the fault to blame, from the step as it is, at the `lowest` scale tried, and in bf16."""
    if not first.weight and first.finite:
        return "empty", None
    if first.finite:
        return "none", None
    if spoilt:
        return "weights", None
    found = lowest.found
    if lowest.finite:
        found = first.found
    elif in_bf16 and not in_bf16.finite:
        found = in_bf16.found
    if found and found.fault.phase == INPUT:
        return "input", found
    if lowest.finite:
        return "scale", found
    if in_bf16 and in_bf16.finite:
        return "overflow", found
    if _is_after_forward(found):
        return "gradient", found
    return "forward", found


def _is_after_forward(found: _Found | None) -> bool:
    """Where no fault was found, it lies in the sum of the gradients."""
    return found is None or found.fault.phase == BACKWARD


def _replay(step: Step, state: State, batch: Any, args: tuple) -> _Replay:
    probe = _Probe(find_experts(template_of(state).index, layout_of(state).policy.experts))
    with without_compiler(), not_deferring():  # the probe must see each module's values
        grads = variant(step, [probe.transform]).gradients(state, batch, *args)
    mesh = layout_of(state).mesh
    own = load.total([each.counts for each in probe.loads.values()]) if mesh.leads_team else {}
    loads = mesh.world.all_gather_object(own)
    by_rank = mesh.world.all_gather_object(min(probe.faults, default=None))
    found = [_Found(Fault(*fault), rank) for rank, fault in enumerate(by_rank) if fault]
    first = min(found, key=lambda each: (each.fault.phase, each.fault.microbatch, each.rank), default=None)
    weight = 0.0 if grads.skipped and grads.finite else float(grads.weight)  # the loss has found nothing to count
    return _Replay(bool(grads.finite), weight, first, raw_sums(grads), float(scale_of(state, grads)), load.total(loads))


def _lost(in_fp16: Flat, in_bf16: Flat) -> float:
    lost = nonzero = 0
    for got, want in zip(in_fp16.buckets, in_bf16.buckets, strict=True):
        is_nonzero = want.abs() > 0
        lost += int(((got == 0) & is_nonzero).sum())
        nonzero += int(is_nonzero.sum())
    result = in_fp16.layout.mesh.world.all_reduce_host(lost=lost, nonzero=nonzero)
    return result.sum("lost") / max(result.sum("nonzero"), 1)


class _Probe:
    """Collects the faults of one replay, through a transform that watches each microbatch."""

    def __init__(self, layers: list[Experts]) -> None:
        self._layers = layers
        self.loads: dict[int, load.Load] = {}  # by microbatch. A step may run each twice.
        self.faults: list[Fault] = []  # in the order in which they arose
        self._call: Callable[[], Call | None] = lambda: None
        self.transform = Transform("fmpt.probe", depth=INNERMOST, forward=self._forward)

    def _forward(self, inner: Forward, model: Any, microbatch: Any, *args: Any) -> Any:
        call = current.get()
        if call.seed is None:  # a pass that only finds something out
            return inner(model, microbatch, *args)
        if call is not self._call():  # an earlier attempt was not the step's own
            self._call = weakref.ref(call)
            self.faults = []
            self.loads = {}
        counted = self.loads[call.microbatch] = load.Load(self._layers)
        trace = _Trace(call.microbatch, self.faults)
        for path, leaf in leaves(microbatch):
            trace.see(INPUT, path, _worst(leaf))
        runnable = call.bound[0].runnable
        inside = tuple(f"{experts.name}." for experts in self._layers if experts.fused)  # a hook would fetch them all
        modules = {name: module for name, module in runnable.index.modules.items() if not name.startswith(inside)}
        with trace.watching(modules), counted.counting(runnable.module):
            loss, aux = inner(model, microbatch, *args)
        term = call.piece.ledger.term_of(loss) if call.piece else None
        sums = [part.value for part in parts_behind([term])] if term else loss  # a piece's own mean may be over nothing
        if _worst(sums) != _FINITE:
            trace.see(FORWARD, "loss_fn, after the model", _BAD)
        trace.watch_backward(loss)
        return loss, aux


class _Trace:
    """One microbatch."""

    def __init__(self, number: int, faults: list[Fault]) -> None:
        self.number = number
        self.faults = faults
        self.found = False
        self.suspect: Fault | None = None  # where -inf first appeared
        self.open: list[tuple[str, int, int]] = []  # running modules: name, first autograd node, the worst input
        self.spans: list[tuple[str, int, int]] = []  # finished ones, innermost first: name, and range of nodes

    def see(self, phase: int, where: str, worst: int, fed_minus_inf: bool = False) -> None:
        """Note the `worst` value at one place. Only a microbatch's first fault is kept."""
        fault = Fault(phase, self.number, where)
        if worst == _BAD and not self.found:
            self.found = True
            if fed_minus_inf and self.suspect:
                fault = self.suspect
            self.faults.append(fault)
        elif worst == _MINUS_INF:
            self.suspect = self.suspect or fault

    @contextlib.contextmanager
    def watching(self, modules: dict[str, torch.nn.Module]) -> Iterator[None]:
        """Look at the inputs and the output of each module that is called."""
        first_names = {module: name for name, module in reversed(modules.items())}  # a shared module has several
        with contextlib.ExitStack() as stack:
            for module, name in first_names.items():
                label = f"{name or 'the model'} ({type(module).__name__})"
                stack.enter_context(
                    module.register_forward_pre_hook(functools.partial(self._enter, label), with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(self._leave))
            yield

    def _enter(self, label: str, module: Any, args: tuple, kwargs: dict) -> None:
        worst = _worst((args, kwargs))
        caller = "loss_fn"
        if self.open:
            caller, _, _ = self.open[-1]
        self.see(FORWARD, f"{caller}, before it calls {label}", worst)
        self.open.append((label, next_node_number(), worst))

    def _leave(self, module: Any, args: tuple, output: Any) -> None:
        label, first, fed = self.open.pop()
        self.spans.append((label, first, next_node_number()))
        self.see(FORWARD, label, _worst(output), fed == _MINUS_INF and not own_children(module))

    def watch_backward(self, loss: Tensor) -> None:
        """Look at what each autograd node behind `loss` produces."""
        for node in nodes_behind(loss):
            where = f"{node.name()} in {self._owner(node_number(node))}"
            node.register_hook(functools.partial(self._after_node, where))

    def _owner(self, number: int) -> str:
        for label, first, stop in self.spans:
            if first <= number < stop:
                return label
        return "loss_fn"

    def _after_node(self, where: str, produced: tuple, received: tuple) -> None:
        if not self.found and _worst(produced) != _FINITE:
            self.see(BACKWARD, where, _BAD)


def _worst(values: Any) -> int:
    with without_function_mode(current.get().piece):  # these are not the loss's calls
        return _worst_among(values)


def _worst_among(values: Any) -> int:
    worst = _FINITE
    for _, leaf in leaves(values):
        if not isinstance(leaf, Tensor) or not leaf.is_floating_point() or isinstance(leaf, LazyTensor):
            continue
        dense = leaf.detach().to_dense()
        if not (dense < torch.inf).all():
            return _BAD
        if dense.isinf().any():
            worst = _MINUS_INF
    return worst

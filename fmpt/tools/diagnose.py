"""`fmpt.diagnose`: replays a step to find why it is skipped."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fmpt import optim
from fmpt.errors import listing
from fmpt.fusion.deferred import not_deferring
from fmpt.runtime.grads import raw_sums
from fmpt.runtime.stages import notes_of
from fmpt.sharding.flat import Flat
from fmpt.state import State, layout_of, require_state
from fmpt.step import Step, recipe_of, variant
from fmpt.tools.precision import in_precision
from fmpt.tools.probe import BACKWARD, INPUT, Fault, Probe
from fmpt.tools.table import Report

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
    wide, underflow = None, 0.0
    if layout.policy.dtype == torch.float16 and first.weight:
        other = variant(step, [in_precision(torch.bfloat16)], optim.sgd(0))
        wide = _replay(other, other.init(state), batch, args)
        underflow = _lost(seen.sums, wide.sums)

    spoilt = [name for name, part in itertools.chain(state.params.items(), state.buffers.items()) if part.isnan().any()]
    spoilt += [name for name, part in state.master.items() if part.isinf().any()]
    spoilt = layout.mesh.world.union(spoilt)
    cause, found = _cause(first, seen, wide, bool(spoilt))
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
    if wide:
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


def _cause(first: _Replay, lowest: _Replay, wide: _Replay | None, spoilt: bool) -> tuple[str, tuple[Fault, int] | None]:
    """From the step as it is, at the `lowest` scale that was tried, and in bf16. Also gives the fault to blame."""
    if first.finite:
        return "none" if first.weight else "empty", None
    if spoilt:
        return "weights", None
    found = lowest.fault
    if lowest.finite:
        found = first.fault
    elif wide and not wide.finite:
        found = wide.fault
    if found and found[0].phase == INPUT:
        return "input", found
    if lowest.finite:
        return "scale", found
    if wide and wide.finite:
        return "overflow", found
    if found is None or found[0].phase == BACKWARD:
        return "gradient", found
    return "forward", found


def _replay(step: Step, state: State, batch: Any, args: tuple) -> _Replay:
    probe = Probe()
    with torch.compiler.set_stance("force_eager"), not_deferring():  # the probe must see each module's values
        grads = variant(step, [probe.transform]).gradients(state, batch, *args)
    found = layout_of(state).mesh.world.share(min(probe.faults, default=None))
    faults = [(Fault(*fault), rank) for rank, fault in enumerate(found) if fault]
    first = min(faults, key=lambda fault: (fault[0][:2], fault[1]), default=None)
    return _Replay(bool(grads.finite), float(grads.weight), first, raw_sums(grads))


def _lost(narrow: Flat, wide: Flat) -> float:
    pairs = list(zip(narrow.buckets, wide.buckets, strict=True))
    counts = [
        sum(int(((a == 0) & (b.abs() > 0)).sum()) for a, b in pairs),
        sum(int((b.abs() > 0).sum()) for _, b in pairs),
    ]
    lost, total = narrow.layout.mesh.world.poll(counts).total[:2]
    return lost / max(total, 1)

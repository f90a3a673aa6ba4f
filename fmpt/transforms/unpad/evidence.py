"""What a loss reads of the work that `unpad` would skip, and how a call finds that out.

A gradient that arrives at a hole shows in any step that the loss reads the padding. To find a loss that reads it
without a gradient, a step runs its first batch of each kind twice, with other values in the holes. A front end's
script cannot run twice, so there the first call computes everything, and watches the gradients and `twins`.
"""

import contextvars
import functools
from collections.abc import Hashable, Iterator
from enum import IntEnum, StrEnum
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import after_this_backward, outside_function_modes
from fmpt.errors import LossError, StartAgain
from fmpt.state import layout_of, template_of
from fmpt.step.call import Call
from fmpt.step.metrics import flatten
from fmpt.step.passes import Job, Passes
from fmpt.step.transform import RunPasses
from fmpt.transforms.unpad.twins import Twins

_NOISE = {False: 1e-6, True: 1e-4}  # of kernels that are not deterministic, in fp32 and in 16 bits

Place = tuple[int, str]  # a kind of call of a model, and a module within that model


class Reads(StrEnum):
    """What a loss may read that skipping would change."""

    BORDERS = "the last padding before a token"
    PADDING = "the padding"
    GRADIENTS = "the gradients of single positions"


class Use(IntEnum):
    """What a module may do about the padding."""

    WATCH = 0  # nothing: it computes every position, and sees where gradients arrive
    KEEP = 1  # it only shares prefixes
    PROBE = 2  # it skips the padding, and leaves noise there
    SKIP = 3


class Evidence:
    """What a step's calls have shown of its loss."""

    def __init__(self) -> None:
        self.reads: set[tuple[int, str]] = set()  # by the kind of call
        self.cleared: set[Place] = set()
        self.frozen: set[int] = set()  # the kinds of call that give no gradient to watch
        self.wants_twins = True  # in the next call of a front end


class Attempt:
    """One run of a job's passes. `probe` is the run before it, if that had noise in its holes."""

    def __init__(self, evidence: Evidence, job: Job, probe: "Attempt | None") -> None:
        state = job.plan.states[0]
        self.evidence = evidence
        self.training = job.training
        self.is_final = bool(template_of(state).live)
        self.found: set[tuple[int, str]] = set()
        self.padded: set[int] = set()  # the kinds of call that have had holes
        self.probed: set[Place] = set()
        self.has_ended = False
        self._probe = probe
        self._states = job.plan.states
        self._is_taken = False
        self._noise = _NOISE[layout_of(state).policy.dtype != torch.float32]
        self._results: dict[int, list[Tensor]] = {}  # by microbatch
        self.twins = Twins(layout_of(state).device) if self.is_final and evidence.wants_twins else None
        self._watched: set[Place] = set()
        self._guarded: set[int] = set()  # the kinds of call in which a gradient could arrive
        self._told: set[int] = set()  # and those in which one has, which was not all 0
        self._arrivals: list[tuple[Place, Tensor]] = []

    def takes(self, call: Call) -> bool:
        """Tell whether this is the first to ask in the job's own call. Each state of a call may bring a hook."""
        is_first = not self._is_taken
        self._is_taken = True
        return is_first and call.states is self._states

    def use_at(self, place: Place) -> Use:
        """Say what a module may do about the padding."""
        if place in self.evidence.cleared or (self._probe and place in self._probe.probed):
            return Use.SKIP
        if not self.is_final:
            return Use.PROBE
        if place[0] in self.evidence.frozen:
            return Use.KEEP
        if torch.is_grad_enabled() or not self.evidence.cleared:  # at first, a reference must round as its policy does
            return Use.WATCH
        return Use.KEEP

    def reads(self, kind: int, what: Reads) -> bool:
        """Tell whether earlier passes have shown that the loss reads this."""
        return (kind, what) in self.evidence.reads

    def note(self, kind: int, what: Reads, is_too_late: bool) -> None:
        """Note that the loss reads something. It `is_too_late` if that has been skipped already."""
        if self.is_final and is_too_late:
            self.evidence.reads.add((kind, what))
            raise LossError(
                f"The loss has begun to read {what}, which it did not in its first call. That was skipped, so this "
                "batch's gradients are not right, and no update was made from them. Pass unpad=False."
            )
        self.found.add((kind, what))

    def watch(self, place: Place) -> None:
        """Note that a module has computed every position, to see what is read."""
        if torch.is_grad_enabled():
            self._watched.add(place)

    def guard(self, place: Place, use: Use, positions: Tensor, holes: Tensor, borders: Tensor) -> None:
        """See whether a gradient arrives at the `holes`, some of which are `borders`, along dimension 0."""
        self._guarded.add(place[0])
        positions.register_hook(functools.partial(self._arrive, place, use, holes, borders))

    def record(self, microbatch: int, loss: Tensor, aux: Any) -> None:
        """Keep a microbatch's results, if they are to be compared."""
        if self.is_final or not self.padded:
            return
        values = [loss, *(value for _, value in flatten(aux))]
        with outside_function_modes():
            numbers = [value for value in values if isinstance(value, Tensor | int | float)]
            self._results[microbatch] = [torch.as_tensor(value).detach().clone() for value in numbers]

    def end(self) -> None:
        """Raise `StartAgain` unless the passes are known to have been exact."""
        self._read_arrivals()
        self.has_ended = True
        if self._probe is not None:
            self.evidence.cleared |= self._probe.probed
            if self.probed or not all(self._agreements(self._probe)):
                self.found |= {(kind, Reads.PADDING) for kind in self.padded}
        if self.is_final:
            self._keep_what_was_watched()
        elif self.found - self.evidence.reads or self.probed:
            raise StartAgain

    def _keep_what_was_watched(self) -> None:
        evidence = self.evidence
        kinds = {kind for kind, _ in self._watched}
        evidence.reads |= self.found
        evidence.frozen |= kinds - self._guarded
        if self.twins is not None:
            evidence.cleared |= {place for place in self._watched if place[0] in self._told}
            if self.twins.are_read:
                evidence.reads |= {(kind, Reads.PADDING) for kind in self.padded}
        evidence.wants_twins = any(place[0] in self._guarded for place in self._watched - evidence.cleared)

    def _arrive(self, place: Place, use: Use, holes: Tensor, borders: Tensor, grad: Tensor | None) -> None:
        """NaN shows nothing: an overflow turns even a zero into that."""
        if grad is None:
            return
        with torch.no_grad(), outside_function_modes():
            has_arrived = grad.reshape(len(grad), -1).index_select(0, holes).abs_().amax(1) > 0
            is_telling = has_arrived.new_ones(())
            if use == Use.WATCH:
                is_telling = grad.abs().amax() > 0
            flags = torch.stack([(has_arrived & borders).any(), (has_arrived & ~borders).any(), is_telling])
        if self.is_final and not self._arrivals:  # the script may make its update before the call ends
            after_this_backward(self._read_arrivals)
        self._arrivals.append((place, flags))

    def _read_arrivals(self) -> None:
        """On a GPU, the host waits once for this."""
        arrivals = self._arrivals
        self._arrivals = []
        if not arrivals:
            return
        places, flags = zip(*arrivals, strict=True)
        for place, (at_borders, elsewhere, is_telling) in zip(places, torch.stack(flags).tolist(), strict=True):
            is_watched = place in self._watched
            if elsewhere or at_borders:
                self.note(place[0], Reads.PADDING if elsewhere else Reads.BORDERS, is_too_late=not is_watched)
            if is_watched and is_telling:
                self._told.add(place[0])

    def _agreements(self, probe: "Attempt") -> Iterator[bool]:
        for microbatch in self._results.keys() & probe._results.keys():
            ours, theirs = self._results[microbatch], probe._results[microbatch]
            yield [value.shape for value in ours] == [value.shape for value in theirs]
            for first, second in zip(ours, theirs, strict=True):
                yield torch.allclose(first.double(), second.double(), rtol=self._noise, atol=0, equal_nan=True)


attempt: contextvars.ContextVar[Attempt | None] = contextvars.ContextVar("fmpt_attempt", default=None)


def run_attempts(inner: RunPasses, job: Job) -> Passes:
    """Run a job's passes, and again after a probe. This is `unpad`'s `schedule` hook.

    What the loss was found to read may have spoilt earlier passes of the call too, so then the whole call starts again.
    """
    state = job.plan.states[0]
    observed: dict[Hashable, Any] = job.recipe.fitted(state).observed
    if Evidence not in observed:
        observed[Evidence] = Evidence()
    evidence = observed[Evidence]
    probe = None
    while True:
        this = Attempt(evidence, job, probe)
        token = attempt.set(this)
        try:
            return inner(job)
        except StartAgain:
            found = set(layout_of(state).mesh.world.union(sorted((kind, str(what)) for kind, what in this.found)))
            if found - evidence.reads:
                evidence.reads |= found
                raise
        finally:
            attempt.reset(token)
        probe = this if this.has_ended else None

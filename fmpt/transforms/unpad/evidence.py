"""What a loss reads of the work that `unpad` would skip.

A gradient that arrives at a hole shows in any call that the loss reads the padding. Other reads are looked for in the
first call of each kind: by `probes.py` in a step, and by `watches.py` under a front end.
"""

import abc
import functools
from enum import IntEnum, StrEnum
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import outside_function_modes
from fmpt.step.call import Call
from fmpt.step.passes import Job
from fmpt.transforms.unpad.twins import Twins

Place = tuple[int, str]  # a kind of call of a model, and a module within that model


class Reads(StrEnum):
    """What a loss may read that skipping would change."""

    BORDERS = "the last padding before a token"
    PADDING = "the padding"
    GRADIENTS = "the gradients of single positions"
    UNKNOWN = "anything, since no gradient reaches the blocks"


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
        self.wants_twins = True  # in the next call of a front end
        self.is_past_an_update = False  # of a front end


class Attempt(abc.ABC):
    """One run of a job's passes."""

    is_final: bool  # it cannot start again
    twins: Twins | None = None

    def __init__(self, evidence: Evidence, job: Job) -> None:
        self.evidence = evidence
        self.job = job
        self.found: set[tuple[int, str]] = set()
        self.padded: set[int] = set()  # the kinds of call that have had padding to skip
        self.used: dict[Place, Use] = {}  # by the modules that could run packed
        self.reached: set[int] = set()  # the kinds of call whose blocks a gradient has reached
        self.told: set[int] = set()  # and those in which it was not all 0, as far as that was watched
        self._arrivals: list[tuple[Place, Tensor]] = []
        self._is_taken = False

    @abc.abstractmethod
    def use_at(self, place: Place) -> Use:
        """Say what a module may do about the padding."""

    @abc.abstractmethod
    def end(self) -> None:
        """Draw the conclusions, once all passes have run."""

    def record(self, call: Call, loss: Tensor, aux: Any) -> None:  # noqa: B027
        """See a microbatch's results."""

    def takes(self, call: Call) -> bool:
        """Tell whether this is the first to ask in the job's own call. Each state of a call may bring a hook."""
        is_first = not self._is_taken
        self._is_taken = True
        return is_first and call.states is self.job.plan.states

    def reads(self, kind: int, what: Reads) -> bool:
        """Tell whether earlier passes have shown that the loss reads this."""
        return (kind, what) in self.evidence.reads

    def note(self, kind: int, what: Reads, is_too_late: bool) -> None:
        """Note that the loss reads something. It `is_too_late` if that has been skipped already."""
        self.found.add((kind, what))

    def guard(self, place: Place, use: Use, positions: Tensor, holes: Tensor, borders: Tensor) -> None:
        """See whether a gradient arrives at the `holes`, some of which are `borders`, along dimension 0."""
        positions.register_hook(functools.partial(self._arrive, place, use, holes, borders))

    def keep_arrival(self, place: Place, flags: Tensor) -> None:
        """Keep what a gradient has shown, on the device."""
        self._arrivals.append((place, flags))

    def read_arrivals(self) -> None:
        """Note where gradients have arrived. On a GPU, the host waits once for this."""
        arrivals = self._arrivals
        self._arrivals = []
        if not arrivals:
            return
        places, flags = zip(*arrivals, strict=True)
        for place, (at_borders, elsewhere, is_telling) in zip(places, torch.stack(flags).tolist(), strict=True):
            kind, _ = place
            self.reached.add(kind)
            if is_telling:
                self.told.add(kind)
            if elsewhere or at_borders:
                self.note(kind, Reads.PADDING if elsewhere else Reads.BORDERS, self.used[place] != Use.WATCH)

    def _arrive(self, place: Place, use: Use, holes: Tensor, borders: Tensor, grad: Tensor | None) -> None:
        """NaN shows nothing: an overflow turns even a zero into that."""
        if grad is None:
            return
        with torch.no_grad(), outside_function_modes():
            has_arrived = grad.reshape(len(grad), -1).index_select(0, holes).abs_().amax(1) > 0
            is_telling = has_arrived.new_zeros(())
            if use == Use.WATCH:
                is_telling = grad.abs().amax() > 0
            flags = torch.stack([(has_arrived & borders).any(), (has_arrived & ~borders).any(), is_telling])
        self.keep_arrival(place, flags)

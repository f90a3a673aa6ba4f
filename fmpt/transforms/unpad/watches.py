"""A front end's script cannot run twice. Its first calls of each kind compute everything, and show what it reads."""

import torch
from torch import Tensor

from fmpt._compat import after_this_backward
from fmpt.errors import ConfigError
from fmpt.state import layout_of
from fmpt.step.passes import Job
from fmpt.transforms.unpad.evidence import Attempt, Evidence, Place, Reads, Use
from fmpt.transforms.unpad.twins import Twins


class ScriptAttempt(Attempt):
    """The passes of a script's function."""

    is_final = True

    def __init__(self, evidence: Evidence, job: Job) -> None:
        super().__init__(evidence, job)
        if evidence.wants_twins:
            self.twins = Twins(layout_of(job.plan.states[0]).device)
        self._is_waiting = False  # for the end of a backward
        self._learning: set[int] = set()  # the kinds of call that were watched with gradients on

    def use_at(self, place: Place) -> Use:
        """Watch what has not been, and all of the first update, in which a policy must round as its reference does."""
        kind, _ = place
        if place in self.evidence.cleared and self.evidence.is_past_an_update:
            return Use.SKIP
        if self.reads(kind, Reads.UNKNOWN):
            return Use.KEEP
        if torch.is_grad_enabled():
            self._learning.add(kind)
            return Use.WATCH
        if self.evidence.is_past_an_update:
            return Use.KEEP
        return Use.WATCH

    def note(self, kind: int, what: Reads, is_too_late: bool) -> None:
        """Note that the script reads something, and stop it if that has been skipped already."""
        if is_too_late:
            self.evidence.reads.add((kind, what))
            raise ConfigError(
                f"The loss has begun to read {what}, which it did not in its first call. That was skipped, so this "
                "batch's gradients are not right, and no update was made from them. Pass unpad=False."
            )
        super().note(kind, what, is_too_late)

    def keep_arrival(self, place: Place, flags: Tensor) -> None:
        """Also read it when this backward ends, since the script may make its update before the call does."""
        super().keep_arrival(place, flags)
        if not self._is_waiting:
            self._is_waiting = True
            after_this_backward(self._after_a_backward)

    def end(self) -> None:
        """Clear the modules that were watched, if that could have shown a read."""
        self.read_arrivals()
        evidence = self.evidence
        watched = {place for place, use in self.used.items() if use == Use.WATCH and place[0] in self._learning}
        evidence.is_past_an_update |= self.job.is_last
        evidence.reads |= self.found
        evidence.reads |= {(kind, Reads.UNKNOWN) for kind, _ in watched if kind not in self.reached}
        if self.twins is not None:
            self.twins.end()
            evidence.cleared |= {place for place in watched if place[0] in self.told}
            if self.twins.are_read:
                evidence.reads |= {(kind, Reads.PADDING) for kind in self.padded}
        evidence.wants_twins = any(kind in self.reached for kind, _ in watched - evidence.cleared)

    def _after_a_backward(self) -> None:
        self._is_waiting = False
        self.read_arrivals()

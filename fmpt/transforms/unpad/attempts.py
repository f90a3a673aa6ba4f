"""Runs a job's passes as attempts, until one is known to have been exact."""

import contextvars

from fmpt.errors import StartAgain
from fmpt.state import layout_of, template_of
from fmpt.step.passes import Job, Passes
from fmpt.step.transform import RunPasses
from fmpt.transforms.unpad.evidence import Attempt, Evidence
from fmpt.transforms.unpad.probes import StepAttempt
from fmpt.transforms.unpad.watches import ScriptAttempt

current_attempt: contextvars.ContextVar[Attempt | None] = contextvars.ContextVar("fmpt_attempt", default=None)


def run_attempts(inner: RunPasses, job: Job) -> Passes:
    """Run a job's passes, and again after a probe.

    What the loss was found to read may have spoilt earlier passes of the call too, so then the whole call starts again.
    """
    state = job.plan.states[0]
    evidence = job.recipe.fitted(state).observed.setdefault(Evidence, Evidence())
    if template_of(state).live:
        return _run(inner, ScriptAttempt(evidence, job))
    probe = None
    while True:
        attempt = StepAttempt(evidence, job, probe)
        try:
            return _run(inner, attempt)
        except StartAgain:
            own = sorted((kind, str(what)) for kind, what in attempt.found)
            found = set(layout_of(state).mesh.world.union(own))
            if found - evidence.reads:
                evidence.reads |= found
                raise
        probe = attempt if attempt.has_ended else None


def _run(inner: RunPasses, attempt: Attempt) -> Passes:
    token = current_attempt.set(attempt)
    try:
        return inner(attempt.job)
    finally:
        current_attempt.reset(token)

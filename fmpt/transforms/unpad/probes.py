"""A step runs its first batch of each kind twice, with other values in the holes. Nothing that it gives may differ."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import outside_function_modes, own_buffers
from fmpt.errors import StartAgain
from fmpt.sharding.layout.layout import ParamInfo
from fmpt.state import layout_of
from fmpt.step.call import Call
from fmpt.step.metrics import flatten
from fmpt.step.passes import Job
from fmpt.transforms.unpad.evidence import Attempt, Evidence, Place, Reads, Use

_OF_FP32 = 1e-5  # by which kernels that are not deterministic differ
_OF_16_BITS = 1e-3
_NOISE = 1e-2  # a gradient so much smaller than a microbatch's largest may be nothing but rounding


class StepAttempt(Attempt):
    """Passes that can start again. `probe` is the run before them, if that had noise in its holes."""

    is_final = False

    def __init__(self, evidence: Evidence, job: Job, probe: "StepAttempt | None") -> None:
        super().__init__(evidence, job)
        self.has_ended = False
        self.values: dict[Hashable, Tensor] = {}  # the losses, aux and buffers of the microbatches
        self.norms: dict[Hashable, Tensor] = {}  # of their gradients
        self._probe = probe
        self._call: Call | None = None  # whose gradients it sees

    @property
    def probed(self) -> set[Place]:
        """The modules that have left noise."""
        return {place for place, use in self.used.items() if use == Use.PROBE}

    def use_at(self, place: Place) -> Use:
        """Probe what has not been."""
        if place in self.evidence.cleared or (self._probe and self._probe.used.get(place) == Use.PROBE):
            return Use.SKIP
        return Use.PROBE

    def record(self, call: Call, loss: Tensor, aux: Any) -> None:
        """Keep a microbatch's results. One stage of a pipeline may have them, and another the holes."""
        if not self.padded:
            return
        values: dict[Hashable, Any] = {"loss": loss, **dict(flatten(aux))}
        if self._probe or Use.PROBE in self.used.values():
            values |= _kept_by_the_model(call)
            self._see_gradients(call)
        with outside_function_modes():
            for key, value in values.items():
                if isinstance(value, Tensor | int | float):
                    self.values[call.microbatch, key] = torch.as_tensor(value).detach().clone()

    def end(self) -> None:
        """Raise `StartAgain` unless the passes are known to have been exact."""
        self.read_arrivals()
        self.has_ended = True
        self._call = None
        if self._probe is not None:
            self.evidence.cleared |= self._probe.probed
            if self.probed or not self._agrees_with(self._probe):
                self.found |= {(kind, Reads.PADDING) for kind in self.padded}
        if self.job.backward is not None:  # nothing would show a later batch on which the padding is read
            skipped = self.padded & {kind for kind, _ in self.used}
            self.found |= {(kind, Reads.UNKNOWN) for kind in skipped - self.reached}
        if self.found - self.evidence.reads or self.probed:
            raise StartAgain

    def _see_gradients(self, call: Call) -> None:
        """A head that starts at 0 reads the padding only for its own gradient."""
        if self._call is None:
            self._call = call
            call.gradient_readers.append(self._measure)

    def _measure(self, weights: Sequence[ParamInfo], grads: Sequence[Tensor]) -> None:
        assert self._call is not None
        for weight, grad in zip(weights, grads, strict=True):
            self.norms[self._call.microbatch, weight.name] = torch.linalg.vector_norm(grad, dtype=torch.float32)

    def _agrees_with(self, probe: "StepAttempt") -> bool:
        is_fp32 = layout_of(self.job.plan.states[0]).policy.dtype == torch.float32
        tolerance = _OF_FP32 if is_fp32 else _OF_16_BITS
        for key in self.values.keys() & probe.values.keys():
            if not _are_close(self.values[key], probe.values[key], tolerance, floor=0):
                return False
        keys = list(self.norms.keys() & probe.norms.keys())
        if not keys:
            return True
        ours, theirs = (torch.stack([attempt.norms[key] for key in keys]) for attempt in (self, probe))
        return _are_close(ours, theirs, tolerance, floor=_NOISE * float(ours.nan_to_num(0, 0).max()))


def _are_close(first: Tensor, second: Tensor, tolerance: float, floor: float) -> bool:
    if first.shape != second.shape:
        return False
    return torch.allclose(first, second.to(first), rtol=tolerance, atol=tolerance * floor, equal_nan=True)


def _kept_by_the_model(call: Call) -> dict[Hashable, Any]:
    """Give the buffers, and the plain attributes that are tensors of statistics and not activations."""
    kept: dict[Hashable, Any] = {}
    for name, module in call.bound[0].runnable.index.modules.items():
        for key, value in (vars(module) | own_buffers(module)).items():
            if type(value) is Tensor and not value.requires_grad and not value.is_sparse:
                kept["module", name, key] = value
    return kept

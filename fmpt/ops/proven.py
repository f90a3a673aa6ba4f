"""A GPU's kernels, each variant of which has to give the reference's result before it is used."""

import warnings
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from fmpt.ops import reference, variants
from fmpt.ops.copies import to_device
from fmpt.ops.operands import Coefficients, Rule, Softmax, Update
from fmpt.ops.stored import Stored, decoded
from fmpt.ops.variants import Variant


class Proven:
    """Has the functions of `reference`. Each launches on `device`, whichever is the thread's current one."""

    def __init__(self, fused: ModuleType, device: torch.device) -> None:
        self.fused = fused
        self.device = device
        self.__name__ = fused.__name__
        self.chosen: dict[Variant, ModuleType] = {}
        self._told: set[str] = set()

    def add(self, total: Tensor, sources: Sequence[Tensor], first: bool) -> None:
        """Add `sources` into the fp32 `total`, or overwrite it if they are the `first`."""
        if not total.numel():
            return
        with torch.cuda.device(self.device):
            for values in sources:
                try:
                    kernels = self._for(variants.AddKernel.of(total, values, first))
                except torch.OutOfMemoryError:  # for the proof. A reduction's end may not fail.
                    kernels = reference
                kernels.add(total, [values], first)
                first = False

    def pack(self, total: Tensor, starts: Sequence[int], sources: Sequence[Tensor], first: bool) -> None:
        """Add each of `sources` into `total` at its start."""
        with torch.cuda.device(self.device):
            self._for(variants.PackKernel(total.dtype, sources[0].dtype, first)).pack(total, starts, sources, first)

    def squares(self, buffers: Sequence[Tensor]) -> Tensor:
        """Give the sum of squares in fp64."""
        with torch.cuda.device(self.device):
            chosen = {self._for(variants.SquaresKernel.of(values)) for values in buffers}
            if reference in chosen:
                return reference.squares(buffers)
            return self.fused.squares(buffers)

    def update(self, shard: Update, rule: Rule, coefficients: Coefficients) -> None:
        """Apply the optimizer to one shard."""
        with torch.cuda.device(self.device):
            self._for(variants.UpdateKernel.of(shard, rule)).update(shard, rule, coefficients)

    def softmax(self, job: Softmax) -> None:
        """Summarise each row of logits, or turn them into their gradient, or both."""
        with torch.cuda.device(self.device):
            self._for(variants.SoftmaxKernel.of(job)).softmax(job)

    def _for(self, variant: Variant) -> ModuleType:
        if variant not in self.chosen:
            fault = self._fault_of(variant)
            self.chosen[variant] = reference if fault else self.fused
            if fault and fault not in self._told:  # a missing compiler stops every variant alike
                self._told.add(fault)
                warnings.warn(
                    f"fmpt's Triton {variant} on {self.device} {fault}. Plain PyTorch takes its place, which gives "
                    "the right result more slowly. Triton needs to be the version that torch was installed with, and "
                    "to find a C compiler (or CC pointed at one) and Python's headers.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return self.chosen[variant]

    def _fault_of(self, variant: Variant) -> str | None:
        wanted = variant.try_out(reference, lambda tensor: tensor)
        try:
            results = variant.try_out(self.fused, lambda tensor: to_device(tensor, self.device))
            found = _on_host([result.values for result in results])
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # what Triton raises depends on which of its tools is missing
            return f"raised {type(error).__name__}: {str(error).strip().rstrip('.')[-500:]}"
        for ours, (theirs, tolerance) in zip(found, wanted, strict=True):
            got = decoded(ours).double()
            want = decoded(theirs).double()
            if not (got - want).abs().max() <= tolerance * want.abs().max():
                return "disagrees with plain PyTorch on a small input"
        return None


def _on_host(results: list[Stored]) -> list[Stored]:
    """It waits by an event, which `torch.cuda.set_sync_debug_mode` does not take for a fault."""
    copies = [variants.placed(each, lambda tensor: tensor.to("cpu", non_blocking=True)) for each in results]
    torch.cuda.current_stream().record_event().synchronize()
    return copies

"""Runs a module for a trial, so that no trace of the run remains, and compares what such runs give."""

import contextlib
import contextvars
import gc
import math
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import gradients, has_gradient_hooks
from fmpt.errors import Error
from fmpt.model.closures import changeable
from fmpt.model.huggingface import caches
from fmpt.model.recompute import BlockSnapshot
from fmpt.model.snapshots import Watch
from fmpt.runtime import rng, twisters
from fmpt.runtime.exhaustion import is_out_of_memory
from fmpt.runtime.lazy.tensor import fetched, is_used_in_parts
from fmpt.runtime.scopes import grad_mode, holding
from fmpt.runtime.tf32 import without_tf32
from fmpt.sharding.collectives.split_weight import SplitWeight

_OF_FP32 = 2e-4
_OF_16_BITS = 3e-2
_NOISE = 1e-2  # a gradient so much smaller than a module's largest may be nothing but rounding
_VANISHING = 1e-3  # a weight that is no larger hides what goes through it
_SAMPLE = 1 << 16  # values of a gradient that are compared

is_open = contextvars.ContextVar("fmpt_sandbox", default=False)  # a trial is running, on modules as they are


def says_nothing_of_a_module(error: Exception) -> bool:
    """Tell whether an error is fmpt's own, or a lack of memory."""
    return isinstance(error, Error) or is_out_of_memory(error)


class Sandbox:
    """One module's trial runs, on states like `hidden`. `leaves` are those of its arguments."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], leaves: Sequence[Any], hidden: Tensor) -> None:
        self._module = module
        self._forward = forward
        self._objects = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
        self._device = hidden.device
        self._generator = torch.Generator(hidden.device)
        is_half = torch.is_autocast_enabled(hidden.device.type) or hidden.itemsize == 2
        self._tolerance = _OF_16_BITS if is_half else _OF_FP32
        self._weights: list[Tensor] = []
        self._made: list[weakref.ref[Tensor]] = []  # the activations of all runs

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Open the scope of all runs."""
        with (
            holding(is_open, True),
            grad_mode(True),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),  # not a checkpoint's
            without_tf32,
            caches.without_checkpointing(self._module.modules()),
            _with_gradients(self._module) as self._weights,
        ):
            yield

    def attempt(self, run: Callable[[Callable[[], bool]], Any]) -> Any:
        """Call `run(has_changed)`, and undo all that it has done. Gives None if the module raises."""
        snapshot = BlockSnapshot(self._module, self._objects)
        elsewhere = Watch(changeable(_code_of(self._module, self._forward)))
        of_torch = rng.torch_states(self._device)
        of_python = twisters.get_states()

        def has_changed() -> bool:
            return snapshot.has_changed() or bool(elsewhere.changed()) or twisters.get_states() != of_python

        try:
            with snapshot.revisited():
                return run(has_changed)
        except Exception as error:  # such as shapes that do not match
            if says_nothing_of_a_module(error):
                raise
            traceback.clear_frames(error.__traceback__)
            return None
        finally:
            for each in elsewhere.changed():
                each.restore()
            rng.set_torch_states(self._device, of_torch)
            twisters.set_states(of_python)

    def generators(self) -> list[Tensor]:
        """Give the states of torch's generators."""
        return rng.torch_states(self._device)

    def note(self, result: Any) -> None:
        """See the result of one of the module's operators."""
        if type(result) is Tensor and result.grad_fn is not None:
            self._made.append(weakref.ref(result))

    def has_leaked(self) -> bool:
        """Tell whether the module has put an activation where no snapshot reaches, once all runs are over."""
        if any(reference() is not None for reference in self._made):
            gc.collect()
        return any(reference() is not None for reference in self._made)

    def noise(self, like: Tensor, seed: int = 0) -> Tensor:
        """Give noise that depends on the seed alone."""
        return torch.randn(like.shape, device=like.device, generator=self._generator.manual_seed(seed))

    def noise_as_large_as(self, hidden: Tensor) -> Tensor:
        """Give noise of the size of these states."""
        size = hidden.float().square().mean().sqrt().nan_to_num(1, 1).clamp(min=_VANISHING)
        return size * self.noise(hidden)

    def gradients(self, outputs: Sequence[Tensor], seeds: Sequence[Tensor], hidden: Tensor) -> list[Tensor]:
        """Give samples of the gradients of the hidden states and of each weight."""
        inputs = [hidden, *self._weights]
        samples = []
        for tensor, grad in zip(inputs, gradients(outputs, seeds, inputs), strict=True):
            stride = tensor.numel() // _SAMPLE | 1
            if grad is None:
                samples.append(torch.zeros(math.ceil(tensor.numel() / stride), device=tensor.device))
            else:
                samples.append(grad.to_dense().flatten()[::stride].to(torch.float32, copy=True))
        return samples

    def are_close(self, got: Sequence[Tensor], want: Sequence[Tensor]) -> bool:
        """Tell whether tensors differ by no more than rounding."""
        return self.are_small(list(map(torch.sub, got, want)), want)

    def are_small(self, errors: Sequence[Tensor], wanted: Sequence[Tensor]) -> bool:
        """Tell whether these errors are no more than the rounding of the `wanted` tensors."""
        sizes = _root_mean_squares(wanted)
        limits = self._tolerance * (sizes + _NOISE * sizes.max())
        return bool((_root_mean_squares(errors) <= limits).all() & limits.isfinite().all())


def _root_mean_squares(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([tensor.norm() / math.sqrt(max(tensor.numel(), 1)) for tensor in tensors])


def _code_of(module: nn.Module, forward: Callable[..., Any]) -> list[Any]:
    """List a module's classes and functions. Its own `forward` has fmpt's hooks around it by now."""
    code = [forward]
    for each in module.modules():
        code.append(type(each))
        code += [value for key, value in vars(each).items() if callable(value) and (key, each) != ("forward", module)]
    return code


@contextlib.contextmanager
def _with_gradients(module: nn.Module) -> Iterator[list[Tensor]]:
    """Give the weights whose gradients are compared. A frozen one counts if it may hide something until it changes."""
    weights: list[Tensor] = []
    thawed = []
    for weight in module.parameters():
        parts = [weight, weight.leaf] if isinstance(weight, SplitWeight) else [weight]
        if not weight.is_floating_point() or any(map(has_gradient_hooks, parts)):
            continue
        if any(map(is_used_in_parts, parts)):  # its whole gradient may not fit on one rank
            continue
        if not weight.requires_grad and not _vanishes(weight):
            continue
        thawed += [part for part in parts if not part.requires_grad]
        weights += parts
    try:
        for part in thawed:
            part.requires_grad_(True)
        yield weights
    finally:
        for part in thawed:
            part.requires_grad_(False)


def _vanishes(weight: Tensor) -> bool:
    return bool(weight.numel()) and bool(torch.stack(fetched(weight).aminmax()).abs().max() < _VANISHING)

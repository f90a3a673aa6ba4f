"""The models that `step.init` refuses, because a copy would lose something or a bucket could not hold it."""

import torch
from torch import Tensor, nn

from fmpt._compat import accumulation_hooks, forward_pre_hooks, has_gradient_hooks, view_base
from fmpt.errors import ModelError
from fmpt.model.bitsandbytes import Quantized
from fmpt.model.guards import CallersParameter
from fmpt.model.index import ModelIndex, dotted

_PLAIN = Tensor, nn.Parameter, CallersParameter, Quantized


def check_model(index: ModelIndex) -> None:
    """Raise a `ModelError` for a model that fmpt cannot train faithfully."""
    if not index.weights:
        raise ModelError(
            f"The model (a {type(index.model).__name__}) has no weights, so there is nothing to train. "
            "Pass an nn.Module with parameters, or a pytree of tensors."
        )
    for name, module in index.modules.items():
        _check_module(name or "The model", module)
    for name, weight in index.weights.items():
        _check_weight(name, weight)
    for name, buffer in index.buffers.items():
        _check_buffer(name, buffer)
    check_sharing(index)


def refuse_gradient_hooks(index: ModelIndex) -> None:
    """Raise a `ModelError` for hooks on the weights of a model that is to be copied."""
    for name, weight in index.weights.items():
        if has_gradient_hooks(weight) or accumulation_hooks(weight):
            raise ModelError(
                f"The weight {name} has a gradient hook, which a copy of the model would lose. Get its effect in "
                "forward, as with a parametrization, or in the adjust hook of a transform."
            )


def _check_module(name: str, module: nn.Module) -> None:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        raise ModelError(f"{name} has max_norm, which changes its weight in forward. Normalise its output instead.")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise ModelError(f"{name} is wrapped in {type(module).__name__}. Pass the plain model: its .module.")
    if type(module).__name__ == "OptimizedModule":
        raise ModelError(f"{name} went through torch.compile. Pass the plain model, and use compile=True.")


def _check_weight(name: str, weight: Tensor) -> None:
    if isinstance(weight, nn.UninitializedParameter):
        raise ModelError(f"The weight {name} has no shape yet. Run the model on one batch before step.init.")
    if type(weight) not in _PLAIN or weight.is_complex() or weight.layout != torch.strided:
        raise ModelError(
            f"The weight {name} is a {type(weight).__name__} of {weight.dtype}, {weight.layout}. fmpt holds plain, "
            "dense, real weights: load the model unsharded, with no quantisation but bitsandbytes' 4 bits, and keep "
            "complex weights as pairs."
        )


def _check_buffer(name: str, buffer: Tensor) -> None:
    if buffer.layout != torch.strided:
        raise ModelError(
            f"The buffer {name} is {buffer.layout}, and a state's buffers are dense. Keep it in a plain attribute, "
            "which fmpt moves to the device too."
        )


def check_sharing(index: ModelIndex) -> None:
    """Refuse a tensor that shares its memory with a trained weight.

    A copy keeps ties between names, but not between different tensors over one memory.
    """
    names = {}
    for name, weight in index.weights.items():
        if weight.requires_grad and weight.data_ptr():
            names[weight] = name
    starts = {weight.data_ptr(): name for weight, name in names.items()}
    trained = [(name, weight) for weight, name in names.items()]
    for name, tensor in trained + _plain_tensors(index):
        base = view_base(tensor)
        if base is None or tensor.grad_fn is None:
            base = tensor
        if starts.get(base.data_ptr(), name) != name:
            raise ModelError(
                f"{name} shares its memory with the weight {starts[base.data_ptr()]} but is another tensor. To tie "
                "weights, assign the same Parameter to both. Take any view or transpose of it in forward."
            )


def _plain_tensors(index: ModelIndex) -> list[tuple[str, Tensor]]:
    found = []
    for prefix, module in index.modules.items():
        if forward_pre_hooks(module):  # which is where weight_norm and spectral_norm remake their attribute
            continue
        for key, value in vars(module).items():
            if type(value) is Tensor and value.layout == torch.strided:
                found.append((dotted(prefix, key), value))
    return found

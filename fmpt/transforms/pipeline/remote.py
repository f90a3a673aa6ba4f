"""`RemoteTensor`: a tensor that another stage has. It has the form of the real one, so the model can pass over it.

Its values are NaN, and what is computed from it is remote too. So it can never be mistaken for a result.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import as_plain_tensors, pytree, version
from fmpt.errors import ModelError
from fmpt.runtime.metadata import GRADIENT_HOOKS, operands


class Missing(ModelError):
    """A stage needs something that it was not sent. Another trace run may show what."""

    microbatch = 0

    @classmethod
    def of(cls, what: str) -> "Missing":
        """Make the error for a stage that lacks `what`."""
        return cls(
            f"A stage of the pipeline needs {what}, which it did not get. Every stage must take the same path through "
            "the model, so branch only on the batch and on random numbers. Or use zero=3 in the place of pp."
        )


class RemoteTensor(Tensor):
    """A tensor without its values. `label` names what another stage would have to send."""

    label: str

    @classmethod
    def like(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str, label: str) -> Tensor:
        """Make a remote tensor of this form, over the memory of one element."""
        value = math.nan if dtype.is_floating_point or dtype.is_complex else 0
        return _made_remote(torch.full((), value, dtype=dtype, device=device).expand(shape).detach(), label)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if function.__name__ in GRADIENT_HOOKS:
            return function(torch.zeros((), requires_grad=True), *args[1:], **kwargs)
        if function is Tensor.detach:  # as when a weight is made a parameter, which must not give it memory
            return _made_remote(plain(args[0]), args[0].label)
        read = operands(function, args, kwargs)
        remote = [tensor for tensor in read if isinstance(tensor, RemoteTensor)]
        if not read:
            with as_plain_tensors():
                return function(*args, **kwargs)
        if not all(map(is_continuous, remote)):
            raise Missing.of(remote[0].label)
        label = remote[0].label if remote else None
        return _computed(function, args, kwargs, read, label)


def _computed(function: Any, args: tuple, kwargs: dict, read: list[Tensor], label: str | None) -> Any:
    """Really run the function, so that shapes, dtypes and the random stream come out as on the stage that has all."""
    twins = {}
    for leaf in pytree.tree_leaves((args, kwargs)):
        if isinstance(leaf, RemoteTensor):
            twins[id(leaf)] = _twin(leaf)
    args, kwargs = pytree.tree_map_only(RemoteTensor, lambda leaf: twins[id(leaf)], (args, kwargs))
    if label is None:
        return function(*args, **kwargs)
    given = [(twins.get(id(tensor), tensor), tensor) for tensor in read]
    versions = [version(used) for used, _ in given]
    with torch.no_grad():
        result = function(*args, **kwargs)
    if decides(result):
        raise Missing.of(label)
    for (used, tensor), before in zip(given, versions, strict=True):
        if version(used) != before:
            _made_remote(tensor, label).data = used
    originals = {id(used): tensor for used, tensor in given}

    def as_remote(new: Tensor) -> Tensor:
        if id(new) in originals:
            return originals[id(new)]
        return _made_remote(new.detach(), label)

    return pytree.tree_map_only(Tensor, as_remote, result)


def _twin(remote: Tensor) -> Tensor:
    values = plain(remote)
    return values if isinstance(remote, nn.Parameter) else values.contiguous()


def _made_remote(tensor: Any, label: str) -> Tensor:
    tensor.__class__ = RemoteTensor
    tensor.label = label
    return tensor


def plain(tensor: Tensor) -> Tensor:
    """Give a tensor's values, which are NaN if it is remote."""
    with as_plain_tensors():
        return tensor.detach()


def arrive(remote: Tensor, real: Tensor) -> None:
    """Make this very object a copy of `real`, for all code that holds it."""
    remote.__class__ = Tensor
    remote.detach_().data = torch.empty_like(real)
    with torch.enable_grad():
        remote.copy_(real)


def arrive_as_a_weight(remote: Tensor, real: Tensor) -> None:
    """Make this very object a parameter over the values of `real`."""
    remote.__class__ = nn.Parameter
    remote.data = real.detach()


def require_present(tree: Any) -> None:
    """Raise `Missing` if a leaf is remote."""
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, RemoteTensor):
            raise Missing.of(leaf.label)


def is_continuous(value: Any) -> bool:
    """Tell whether this is a tensor of real or complex numbers, and so could hold NaN."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def decides(result: Any) -> bool:
    """Tell whether a result may steer the model, as a number, a mask or an index may. Such a one is never remote."""
    return not all(leaf is None or is_continuous(leaf) for leaf in pytree.tree_leaves(result))
